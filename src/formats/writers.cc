#include "formats/writers.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/text.h"
#include "catalog/value_tree.h"
#include "formats/dcp/writer.h"
#include "formats/hf_folder/writer.h"
#include "formats/safetensors/writer.h"
#include "formats/torch/writer.h"

namespace tensorhaul {
namespace formats {
namespace {

using Specs = std::span<const TensorSpec>;
using Warnings = std::vector<std::string>;

// Whoever writes "model.gguf" does not expect a folder.
bool LooksLikeOtherFormat(const io::Location& path) {
  constexpr auto kEndings = std::to_array<std::string_view>(
      {".ckpt", ".gguf", ".h5", ".npy", ".npz", ".onnx", ".safetensor", ".sft", ".tar", ".zip"});
  return std::ranges::count(kEndings, path.extension()) > 0;
}

void PrepareForSafetensors(Contents& contents, Warnings& warnings) {
  if (const auto plain = PathsOfPlainValues(contents.tree); !plain.empty()) {
    warnings.push_back("safetensors holds only tensors, so these values are left out: " +
                       QuotedList(plain));
  }
  // transformers 4 refuses a file without it.
  contents.metadata.try_emplace("format", "pt");
}

// Leaves in the tree just the tensors that are written, and finds the spec of each.
torch::SpecIndex PrepareTree(Contents& contents, Specs specs, Warnings& warnings) {
  std::vector<std::string> names;
  for (const TensorSpec& spec : specs) names.push_back(spec.name);
  WarnOfStrandedValues(contents.tree, names, warnings);
  KeepTensors(contents.tree, names);
  // It says that a safetensors file is for torch, which here goes without saying.
  contents.metadata.erase("format");
  torch::SpecIndex index;
  std::map<Dims, size_t> firsts;
  for (size_t i = 0; i < specs.size(); ++i) {
    const auto key = contents.tie_keys.find(names[i]);
    index[names[i]] =
        key != contents.tie_keys.end() ? firsts.emplace(key->second, i).first->second : i;
  }
  return index;
}

Layout LayOutSafetensorsFile(Contents& contents, Specs specs, const io::Location& path,
                             Warnings& warnings) {
  PrepareForSafetensors(contents, warnings);
  return {safetensors::LayOut(specs, 0, specs.size(), contents.metadata, path.key())};
}

Layout LayOutModelFolder(Contents& contents, Specs specs, const io::Location& path,
                         Warnings& warnings) {
  PrepareForSafetensors(contents, warnings);
  if (LooksLikeOtherFormat(path) && !path.Exists()) {
    warnings.push_back(Printable(path.key()) +
                       ": this is a Hugging Face folder, despite its name; for one file, end the "
                       "name in .safetensors or .pt");
  }
  return hf_folder::LayOut(specs,
                           {contents.stem, contents.max_shard_size, contents.metadata,
                            contents.parameters, contents.index_metadata},
                           path.key());
}

Layout LayOutTorchFile(Contents& contents, Specs specs, const io::Location& path,
                       Warnings& warnings) {
  const torch::SpecIndex index = PrepareTree(contents, specs, warnings);
  if (const auto globals = torch::GlobalsBeyondWeightsOnly(contents.tree); !globals.empty()) {
    warnings.push_back(
        fmt::format("{}: its pickle names {}, so torch.load refuses it with weights_only=True, and "
                    "otherwise runs these",
                    Printable(path.key()), QuotedList(globals)));
  }
  return torch::LayOutFile(contents.tree, specs, index, contents.metadata);
}

Layout LayOutDcpFolder(Contents& contents, Specs specs, const io::Location& path,
                       Warnings& warnings) {
  const torch::SpecIndex index = PrepareTree(contents, specs, warnings);
  return dcp::LayOutFolder(contents.tree, specs, index, contents.metadata,
                           dcp::FirstFileNumber(path), contents.max_shard_size, warnings);
}

struct Row {
  std::string_view name;
  std::array<std::string_view, 4> extensions;  // The names that ask for this writer.
  Writer writer;
};

using enum io::Output::Kind;

// The first row is the default, and a format's first row is that format's default.
constexpr auto kWriters = std::to_array<Row>({
    {"safetensors", {}, {Format::kSafetensors, kFolder, true, LayOutModelFolder}},
    {"safetensors", {".safetensors"}, {Format::kSafetensors, kFile, false, LayOutSafetensorsFile}},
    {"torch", {".pt", ".pth", ".bin", ".pkl"}, {Format::kTorch, kFile, false, LayOutTorchFile}},
    {"dcp", {}, {Format::kDcp, kFolder, false, LayOutDcpFolder}},
});

}  // namespace

const Writer& ChooseWriter(const io::Location& path, std::optional<Format> format) {
  const std::string extension = path.extension();
  const Writer* chosen = nullptr;
  for (const Row& row : kWriters) {
    if (format && row.writer.format != *format) continue;
    const bool is_named = !extension.empty() && std::ranges::count(row.extensions, extension) > 0;
    if (chosen == nullptr || is_named) chosen = &row.writer;
  }
  if (chosen == nullptr) Fail(ErrorKind::kInvalidArgument, path.key(), "the format is not known");
  return *chosen;
}

const Writer& SafetensorsFileWriter() {
  const auto is_it = [](const Row& row) { return row.writer.lay_out == LayOutSafetensorsFile; };
  return std::ranges::find_if(kWriters, is_it)->writer;
}

}  // namespace formats

Format ParseFormat(std::string_view name) {
  const auto* row = std::ranges::find(formats::kWriters, Lowercase(name), &formats::Row::name);
  if (row == formats::kWriters.end()) {
    Fail(ErrorKind::kInvalidArgument, "",
         "{} is not a format; there are safetensors, torch and dcp", Quoted(name));
  }
  return row->writer.format;
}

}  // namespace tensorhaul
