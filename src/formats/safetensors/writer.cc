#include "formats/safetensors/writer.h"

#include <algorithm>

#include "base/fail.h"
#include "base/json.h"
#include "base/text.h"
#include "formats/safetensors/dtypes.h"

namespace tensorhaul::formats::safetensors {
namespace {

// The format counts 4-bit values one by one, so a pair needs a dimension to lie along.
const DTypeName* FindDType(DType dtype, const Dims& shape) {
  const bool pairs = dtype == DType::kF4x2 && !shape.empty();
  return std::ranges::find(kDTypeNames, pairs ? DType::kF4 : dtype, &DTypeName::dtype);
}

const DTypeName* CheckedDType(const TensorSpec& spec, const std::string& path) {
  if (spec.name == kMetadataKey || !IsUtf8(spec.name)) {
    Fail(ErrorKind::kUnsupported, path, "safetensors cannot hold a tensor named {}; rename it",
         Quoted(spec.name));
  }
  const DTypeName* const known = FindDType(spec.dtype, spec.shape);
  if (known == kDTypeNames.end()) {
    Fail(ErrorKind::kUnsupported, path,
         "safetensors cannot hold tensor {}, which is {}; exclude it", Quoted(spec.name),
         tensorhaul::DTypeName(spec.dtype));
  }
  return known;
}

}  // namespace

std::pair<std::string_view, Dims> EntryOf(DType dtype, Dims shape) {
  if (dtype == DType::kF4x2) shape.back() *= 2;
  return {FindDType(dtype, shape)->name, std::move(shape)};
}

FileLayout LayOut(std::span<const TensorSpec> specs, size_t first, size_t end,
                  const std::map<std::string, std::string>& metadata, const std::string& path,
                  bool keeps_empty_metadata) {
  std::vector<std::tuple<const DTypeName*, std::string_view, size_t>> order;
  for (size_t i = first; i < end; ++i)
    order.emplace_back(CheckedDType(specs[i], path), specs[i].name, i);
  std::ranges::sort(order);

  Json header = Json::Object();
  if (!metadata.empty() || keeps_empty_metadata) {
    Json members = Json::Object();
    for (const auto& [key, value] : metadata) members.Append(Json::String(value), key);
    header.Append(std::move(members), kMetadataKey);
  }
  std::vector<FileLayout::Slot> slots;
  int64_t data_bytes = 0;
  for (const auto& [dtype, name, i] : order) {
    const Dims shape = EntryOf(specs[i].dtype, specs[i].shape).second;
    Json entry = Json::Object();
    entry.Append(Json::String(dtype->name), "dtype")
        .Append(Json::Ints(shape), "shape")
        .Append(Json::Ints({data_bytes, data_bytes + specs[i].size_bytes}), "data_offsets");
    header.Append(std::move(entry), name);
    slots.push_back({i, data_bytes});
    data_bytes += specs[i].size_bytes;
  }

  std::string text = header.Dump();
  text.append(-text.size() % 8, ' ');
  const int64_t length = std::ssize(text);
  if (length > kMaxHeaderBytes) {
    Fail(ErrorKind::kUnsupported, path,
         "the header would take {} bytes, and the limit is {}; write smaller shards", length,
         kMaxHeaderBytes);
  }
  text.insert(0, reinterpret_cast<const char*>(&length), sizeof(length));
  FileLayout file = FileLayout::OfText("", std::move(text));
  for (FileLayout::Slot& slot : slots) slot.offset += file.size;
  file.slots = std::move(slots);
  file.size += data_bytes;
  return file;
}

}  // namespace tensorhaul::formats::safetensors
