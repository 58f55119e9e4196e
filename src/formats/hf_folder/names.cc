#include "formats/hf_folder/names.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "formats/dcp/reader.h"

namespace tensorhaul::formats::hf_folder {
namespace {

using Name = std::pair<std::string_view, std::string_view>;

constexpr auto kStandardNames = std::to_array<Name>({
    {"model", "safetensors"},
    {"diffusion_pytorch_model", "safetensors"},
    {"pytorch_model", "bin"},
    {"diffusion_pytorch_model", "bin"},
    {"consolidated", "safetensors"},
    {"adapter_model", "safetensors"},
    {"adapter_model", "bin"},
});

size_t StandardRank(std::string_view stem, std::string_view extension) {
  return std::ranges::find(kStandardNames, Name(stem, extension)) - kStandardNames.begin();
}

std::optional<int64_t> ParseShortCount(std::string_view text) {
  return text.size() < 10 ? ParseCount(text) : std::nullopt;
}

std::optional<WeightsName> ParseIndex(std::string_view file_name) {
  for (const std::string extension : {"safetensors", "bin"}) {
    for (const char* tail : {".index.json", ".index.*.json", ".*.index.json"}) {
      if (const auto parts = MatchGlob("*." + extension + tail, file_name)) {
        return WeightsName{.kind = WeightsName::Kind::kIndex,
                           .stem = std::string(parts->front()),
                           .variant = std::string(parts->size() > 1 ? parts->back() : ""),
                           .extension = extension};
      }
    }
  }
  return std::nullopt;
}

// Takes "-00001-of-00002" out of `base`, if it is there.
void ParseShardNumber(std::string& base, WeightsName& name) {
  const size_t of = base.rfind("-of-");
  const size_t dash =
      of == std::string::npos || of == 0 ? std::string::npos : base.rfind('-', of - 1);
  if (dash == std::string::npos) return;
  const size_t end = std::min(base.find('.', of), base.size());
  const auto count = ParseShortCount(base.substr(of + 4, end - of - 4));
  if (!count || !ParseShortCount(base.substr(dash + 1, of - dash - 1))) return;
  name.kind = WeightsName::Kind::kShard;
  name.series = base.substr(0, dash + 1) + "*" + base.substr(of) + "." + name.extension;
  name.series_size = *count;
  base.erase(dash, end - dash);
}

}  // namespace

bool WeightsName::is_standard() const {
  return StandardRank(stem, extension) < kStandardNames.size();
}

int WeightsName::precedence() const {
  if (!is_standard()) return extension == "safetensors" ? 20 : 21;
  return static_cast<int>(StandardRank(stem, extension)) + (variant.empty() ? 0 : 10);
}

std::optional<WeightsName> ParseWeightsName(std::string_view file_name) {
  if (file_name.starts_with('.')) return std::nullopt;
  if (auto index = ParseIndex(file_name)) return index;
  const size_t dot = file_name.rfind('.');
  if (dot == std::string_view::npos) return std::nullopt;
  WeightsName name{.stem = std::string(file_name.substr(0, dot)),
                   .extension = std::string(file_name.substr(dot + 1))};
  ParseShardNumber(name.stem, name);
  if (const size_t split = name.stem.find('.');
      split != std::string::npos &&
      StandardRank(name.stem.substr(0, split), name.extension) < kStandardNames.size()) {
    // Some publishers name shards "model.safetensors-00001-of-00002.safetensors".
    if (name.stem.substr(split + 1) != name.extension) name.variant = name.stem.substr(split + 1);
    name.stem.resize(split);
  }
  // Trainers leave other things in .bin files.
  const bool weights = name.extension == "bin"
                           ? name.stem.find("model") != std::string::npos
                           : name.extension == "safetensors" || name.extension == "pt" ||
                                 name.extension == "pth" || name.extension == "ckpt";
  return weights ? std::optional(name) : std::nullopt;
}

std::string WeightsName::safetensors_stem() const {
  return is_standard() && stem != "pytorch_model" ? stem : "model";
}

bool IsCheckpointFileName(std::string_view file_name) {
  return ParseWeightsName(file_name) || dcp::IsFileName(file_name);
}

bool IsAnyWeightsName(std::string_view file_name) {
  constexpr auto kExtensions = std::to_array<std::string_view>(
      {".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite", ".mlmodel", ".nemo"});
  return IsCheckpointFileName(file_name) || file_name == "optimizer.bin" ||
         std::ranges::any_of(kExtensions,
                             [&](std::string_view end) { return file_name.ends_with(end); });
}

}  // namespace tensorhaul::formats::hf_folder
