#include "tensorhaul/save.h"

#include "api/output/save_plan.h"
#include "base/fail.h"
#include "base/text.h"
#include "formats/torch/reader.h"
#include "io/store.h"

namespace tensorhaul {
namespace {

WriteResult SaveTree(Value tree, std::span<const NamedTensor> tensors,
                     std::span<const std::pair<std::string, View>> views,
                     const std::filesystem::path& destination, const SaveOptions& options,
                     const internal::ModelFiles& model) {
  const api::Destination target(io::Locate(destination), FormatToSave(destination, options),
                                api::Destination::Replace::kModel);
  api::GivenTensors given(destination.string());
  for (const auto& [name, memory] : tensors) {
    given.Add(name, views::LogicalTensor::Of(std::make_shared<const StoredTensor>(
                        StoredTensor::InMemory(name, memory))));
  }
  given.Add(views, options.job);
  auto placed = given.Place(tree, target.format(), options);
  return api::WriteOutput(target,
                          api::PlanSave(target, std::move(tree), std::move(placed), options, model),
                          given.verifies(), options.job);
}

Format FormatByName(const io::Location& path) {
  const formats::Writer& named = formats::ChooseWriter(path, {});
  if (named.kind == io::Output::Kind::kFile || path.IsFolder()) return named.format;
  // What was loaded from a torch.save file of any name can be saved there again.
  if (path.IsFile()) {
    const io::SourcePtr file = path.Open();
    if (formats::torch::Sniff(file->ReadString(0, std::min<int64_t>(file->size(), 4)))) {
      return Format::kTorch;
    }
  }
  const bool is_pickle =
      path.extension() == ".ckpt" || Lowercase(path.name()).ends_with(".pth.tar");
  return is_pickle ? Format::kTorch : named.format;
}

}  // namespace

bool internal::IsModelFolder(const std::filesystem::path& destination, Format format) {
  return formats::ChooseWriter(io::Locate(destination), format).has_index;
}

Format FormatToSave(const std::filesystem::path& destination, const SaveOptions& options) {
  const io::Location path = io::Locate(destination);
  const Format format = options.format ? *options.format : FormatByName(path);
  if (!options.config_from.empty() && !internal::IsModelFolder(destination, format)) {
    Fail(ErrorKind::kInvalidArgument, path.key(),
         "config_from makes a Hugging Face folder, which this output is not");
  }
  return format;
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
  return SaveTree(tree, tensors, {}, destination, options, {});
}

WriteResult internal::SaveModel(const Value& tree,
                                std::span<const std::pair<std::string, View>> views,
                                const std::filesystem::path& destination,
                                const SaveOptions& options, const ModelFiles& model) {
  return SaveTree(tree, {}, views, destination, options, model);
}

}  // namespace tensorhaul
