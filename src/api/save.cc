#include "tensorhaul/save.h"

#include <unordered_map>

#include "api/conversion/exported_model.h"
#include "api/output/pipeline.h"
#include "api/view.h"
#include "base/fail.h"
#include "catalog/value_tree.h"
#include "exec/locate.h"
#include "formats/torch/reader.h"
#include "io/store.h"

namespace tensorhaul {
namespace {

// A tensor to save, which is one of the two.
struct Given {
  const ConstTensorView* memory = nullptr;
  const views::LogicalTensor* lazy = nullptr;

  views::LogicalTensor Named(const std::string& name) const {
    if (lazy == nullptr) {
      return views::LogicalTensor::Of(
          std::make_shared<const StoredTensor>(StoredTensor::InMemory(name, *memory)));
    }
    views::LogicalTensor tensor = *lazy;
    tensor.name = name;
    return tensor;
  }
};

}  // namespace

Format FormatToSave(const std::filesystem::path& destination, const SaveOptions& options) {
  if (options.format) return *options.format;
  const io::Location path = io::Locate(destination);
  const formats::Writer& named = formats::ChooseWriter(path, {});
  // What was loaded from "last.ckpt" can be saved there again.
  if (named.kind == io::Output::Kind::kFolder && path.IsFile()) {
    const io::SourcePtr file = path.Open();
    if (formats::torch::Sniff(file->ReadString(0, std::min<int64_t>(file->size(), 4)))) {
      return Format::kTorch;
    }
  }
  return named.format;
}

WriteResult Save(std::span<const NamedTensor> tensors, const std::filesystem::path& destination,
                 const SaveOptions& options) {
  Value tree = Value::Dict();
  for (const NamedTensor& tensor : tensors) {
    tree.Add(Value::String(tensor.name), Value::TensorNamed(tensor.name));
  }
  return Save(tree, tensors, destination, options);
}

WriteResult Save(const Value& tree, std::span<const NamedTensor> tensors,
                 const std::filesystem::path& destination, const SaveOptions& options) {
  return Save(tree, tensors, {}, destination, options);
}

WriteResult Save(const Value& tree, std::span<const NamedTensor> tensors,
                 std::span<const std::pair<std::string, View>> views,
                 const std::filesystem::path& destination, const SaveOptions& options) {
  const api::Destination target(io::Locate(destination), FormatToSave(destination, options),
                                api::Destination::Replace::kModel);
  const std::string path = destination.string();
  std::unordered_map<std::string_view, Given> given;
  const auto add = [&](const std::string& name, const Given& tensor) {
    if (!given.emplace(name, tensor).second) {
      Fail(ErrorKind::kInvalidArgument, path, "two tensors would be named {}", Quoted(name));
    }
  };
  for (const NamedTensor& tensor : tensors) add(tensor.name, {.memory = &tensor.view});
  bool verify = false;
  exec::ChunkFinder chunks;
  for (const auto& [name, view] : views) {
    add(name, {.lazy = &view.state().tensor});
    chunks.Add(view.state().tensor);
    verify = verify || view.state().source->options.verify;
  }
  chunks.Locate(options.job);

  api::OutputSpec output;
  output.metadata = options.metadata;
  output.tree = tree;
  output.max_shard_size = options.max_shard_size;
  UniqueNames names;
  std::vector<std::string> unused;
  std::vector<views::LogicalTensor> listed;
  VisitTensors(output.tree, "", [&](Value& leaf, const std::string& dotted) {
    const auto found = given.find(leaf.text);
    if (found == given.end()) {
      Fail(ErrorKind::kInvalidArgument, path, "the tree names tensor {}, which is not given",
           Quoted(leaf.text));
    }
    // Only a torch.save file keeps apart two paths that are spelled alike.
    leaf.text = target.format() == Format::kTorch ? names.Claim(dotted, path, unused) : dotted;
    views::LogicalTensor tensor = found->second.Named(leaf.text);
    listed.push_back({.name = tensor.name, .shape = tensor.declared_shape(), .role = tensor.role});
    output.parameters += ElementCount(tensor.declared_shape());
    const DType dtype = tensor.dtype;
    output.Add(std::move(tensor), dtype, std::ssize(output.tensors));
  });
  std::vector<std::string> warnings;
  if (target.format() == Format::kSafetensors) {
    if (const auto plain = PathsOfPlainValues(output.tree); !plain.empty()) {
      Fail(ErrorKind::kInvalidArgument, path,
           "safetensors holds only tensors, so not {}; save to a .pt file instead",
           QuotedList(plain));
    }
    // FSDP gives the other ranks an empty state dict, which would replace rank 0's model.
    if (listed.empty() && target.is_folder()) {
      Fail(ErrorKind::kInvalidArgument, path, "there are no tensors, so the model would be empty");
    }
    api::ExportedModel(target, {}, {}, output.stem).Check(listed, {}, warnings);
  }
  WriteResult result =
      api::WriteOutput(target, api::PlanOutput(target, std::move(output)), verify, options.job);
  result.warnings.insert(result.warnings.begin(), warnings.begin(), warnings.end());
  return result;
}

}  // namespace tensorhaul
