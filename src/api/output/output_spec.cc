#include "api/output/output_spec.h"

#include "api/ties.h"
#include "base/fail.h"

namespace tensorhaul::api {

void OutputSpec::Add(views::LogicalTensor tensor, DType dtype, int64_t group) {
  if (Dims key = TieKey(tensor); !key.empty()) {
    key.push_back(static_cast<int64_t>(dtype));
    tie_keys[tensor.name] = std::move(key);
  }
  tensors.push_back(exec::ProduceTensor(std::move(tensor), dtype, group));
}

Layout OutputSpec::LayOutSideFiles() {
  Layout layout;
  if (!config.is_null()) layout.push_back(FileLayout::OfText("config.json", config.Dump(2) + "\n"));
  for (const auto& [name, json] : edited_side_files) {
    layout.push_back(FileLayout::OfText(name, json.Dump(2) + "\n"));
  }
  for (const auto& [name, text] : text_files) layout.push_back(FileLayout::OfText(name, text));
  size_t next_tensor = side_files.empty() ? 0 : exec::SpecsOf(tensors).size();
  for (const std::string& name : side_files) {
    const io::SourcePtr file = (side_folder / name).Open();
    const auto bytes = std::make_shared<const StoredTensor>(
        StoredTensor::Dense(name, DType::kU8, {file->size()}, file, 0));
    tensors.push_back(exec::ProduceTensor(views::LogicalTensor::Of(bytes), DType::kU8));
    layout.push_back({.name = name, .size = file->size(), .slots = {{next_tensor++, 0}}});
  }
  return layout;
}

void CheckCastsFloats(std::optional<DType> dtype) {
  if (dtype && !IsFloating(*dtype)) {
    Fail(ErrorKind::kInvalidArgument, "", "dtype casts the floating tensors, so it cannot be {}",
         DTypeName(*dtype));
  }
}

void WarnOfLostIndexMetadata(const OutputSpec& output, std::vector<std::string>& warnings) {
  std::vector<std::string> keys;
  for (const Json::Member& member : output.index_metadata.members()) keys.push_back(member.key);
  if (keys.empty()) return;
  warnings.push_back("the output has no index, so this metadata of the source's is left out: " +
                     QuotedList(keys));
}

}  // namespace tensorhaul::api
