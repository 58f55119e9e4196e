#include "model/lora/keys.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/text.h"
#include "model/architecture.h"
#include "model/wrappers.h"

namespace tensorhaul::model {
namespace {

using views::LogicalTensor;

constexpr std::string_view kPeftPrefix = "base_model.model.";
constexpr std::string_view kCopyMark = ".modules_to_save.";

// A key is the module, the mark, the adapter's name unless PEFT has saved it, and the ending.
struct KeyKind {
  std::string_view mark;
  std::string_view ending;
  std::optional<LogicalTensor> AdaptedParts::* part;
};

constexpr auto kKeyKinds = std::to_array<KeyKind>({
    {".lora_A", ".weight", &AdaptedParts::a},
    {".lora_B", ".weight", &AdaptedParts::b},
    {".lora_B", ".bias", &AdaptedParts::bias},
    {".lora_embedding_A", "", &AdaptedParts::a},
    {".lora_embedding_B", "", &AdaptedParts::b},
    {".lora_magnitude_vector", ".weight", &AdaptedParts::magnitudes},
    {".lora_magnitude_vector", "", &AdaptedParts::magnitudes},
    {".trainable_tokens_delta", "", &AdaptedParts::tokens},
});

// `path` is a name, or ends in a dot.
std::string WithoutPeftParts(std::string path) {
  for (const std::string_view part : kInsertedParts) path = WithoutPart(std::move(path), part);
  for (const std::string_view part : std::array<std::string_view, 4>{
           kPeftPrefix, kAdaptedLayer, "original_module.", "token_adapter."}) {
    path = WithoutPart(std::move(path), part);
  }
  return path;
}

std::string ModuleNamed(std::string_view path) {
  const std::string plain = WithoutPeftParts(std::string(path) + '.');
  return plain.substr(0, plain.size() - 1);
}

class Sorter {
 public:
  // In a state dict, each key has the adapter's name.
  explicit Sorter(bool has_names) : has_names_(has_names) {}

  // False if it is none of the adapter's own tensors.
  bool Take(LogicalTensor& tensor) {
    const std::string_view name = tensor.name;
    if (const size_t at = name.find(kCopyMark); at != std::string_view::npos) {
      std::string_view rest = name.substr(at + kCopyMark.size());
      if (has_names_ || rest.starts_with("default.")) {
        const size_t dot = rest.find('.');
        if (dot == std::string_view::npos) return false;
        NoteAdapter(rest.substr(0, dot));
        rest.remove_prefix(dot + 1);
      }
      tensor.name = fmt::format("{}.{}", ModuleNamed(name.substr(0, at)), rest);
      sorted.replacements.push_back({std::move(tensor), Replacement::Kind::kCopy});
      return true;
    }
    return std::ranges::any_of(kKeyKinds,
                               [&](const KeyKind& kind) { return TakeAs(kind, tensor); });
  }

  AdapterTensors sorted;

 private:
  bool TakeAs(const KeyKind& kind, LogicalTensor& tensor) {
    const std::string_view name = WithoutSuffix(tensor.name, kind.ending).value_or("");
    const size_t at = name.rfind(kind.mark);
    if (at == std::string_view::npos) return false;
    const std::string_view adapter = name.substr(at + kind.mark.size());
    if (!adapter.empty() && adapter.rfind('.') != 0) return false;
    if (!adapter.empty()) NoteAdapter(adapter.substr(1));
    const std::string_view path = name.substr(0, at);
    int depth = 0;
    for (auto rest = std::optional(path); (rest = WithoutSuffix(*rest, ".base_layer"));) ++depth;
    AdaptedParts& parts = sorted.modules[{ModuleNamed(path), depth}];
    parts.module = ModuleNamed(path);
    const size_t prefix = path.find(kPeftPrefix);
    parts.inner = ModuleNamed(path.substr(prefix == std::string_view::npos ? 0 : prefix));
    parts.is_embedding = parts.is_embedding || Contains(kind.mark, "embedding");
    if (const std::optional<LogicalTensor>& other = parts.*kind.part) {
      Fail(ErrorKind::kAmbiguous, "", "tensors {} and {} are the same part of an adapter",
           Quoted(other->name), Quoted(tensor.name));
    }
    parts.*kind.part = std::move(tensor);
    return true;
  }

  void NoteAdapter(std::string_view name) {
    if (adapter_.empty()) adapter_ = name;
    if (adapter_ == name) return;
    Fail(ErrorKind::kAmbiguous, "",
         "it holds the adapters {} and {}; save the one to merge with peft", Quoted(adapter_),
         Quoted(name));
  }

  bool has_names_;
  std::string adapter_;
};

}  // namespace

AdapterTensors AdapterTensors::OfFile(std::vector<LogicalTensor> tensors) {
  Sorter sorter(/*has_names=*/false);
  for (LogicalTensor& tensor : tensors) {
    if (sorter.Take(tensor)) continue;
    const auto kind = Contains(tensor.name, ".original_module.") ? Replacement::Kind::kOriginal
                                                                 : Replacement::Kind::kUnmarked;
    tensor.name = WithoutPeftParts(std::move(tensor.name));
    sorter.sorted.replacements.push_back({std::move(tensor), kind});
  }
  return std::move(sorter.sorted);
}

AdapterTensors AdapterTensors::TakeFrom(std::vector<LogicalTensor>& tensors) {
  // An optimizer names its state after the parameters.
  const auto is_of_model = [](const LogicalTensor& tensor) {
    return !tensor.name.starts_with("optim");
  };
  const auto is_adapter = [&](const LogicalTensor& tensor) {
    return is_of_model(tensor) && IsPeftTensor(tensor.name);
  };
  if (std::ranges::none_of(tensors, is_adapter)) return {};
  Sorter sorter(/*has_names=*/true);
  std::vector<LogicalTensor> rest;
  for (LogicalTensor& tensor : tensors) {
    if (is_of_model(tensor) && sorter.Take(tensor)) continue;
    if (is_adapter(tensor) || (is_of_model(tensor) && Contains(tensor.name, ".lora_"))) {
      Fail(ErrorKind::kUnsupported, "", "tensor {} is of no adapter that can be merged",
           Quoted(tensor.name));
    }
    if (is_of_model(tensor)) tensor.name = WithoutPeftParts(std::move(tensor.name));
    rest.push_back(std::move(tensor));
  }
  tensors = std::move(rest);
  return std::move(sorter.sorted);
}

}  // namespace tensorhaul::model
