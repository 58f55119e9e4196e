#include "extras/calls/layout.h"

#include <algorithm>
#include <cctype>
#include <random>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "formats/hf_folder/index.h"
#include "formats/torch/reader.h"
#include "formats/torch/writer.h"

namespace tensorhaul::calls {
namespace {

constexpr int64_t kVersion = 1;
constexpr std::string_view kIndexPrefix = "calls-";
constexpr std::string_view kIndexSuffix = ".json";
constexpr std::string_view kDataPrefix = "arguments-";
constexpr std::string_view kDataSuffix = ".data";
constexpr size_t kIdDigits = 16;

Dims NumbersOf(const Blob& blob) { return {blob.offset, blob.size, blob.crc32}; }

std::optional<Blob> BlobOf(const std::optional<Dims>& numbers, int64_t data_size) {
  if (!numbers || numbers->size() != 3) return std::nullopt;
  const Blob blob{(*numbers)[0], (*numbers)[1], static_cast<uint32_t>((*numbers)[2])};
  const bool is_inside = blob.offset >= 0 && blob.size >= 0 && blob.offset <= data_size &&
                         blob.size <= data_size - blob.offset;
  return is_inside ? std::optional(blob) : std::nullopt;
}

Value TupleOf(std::vector<Value> items) {
  return {.kind = Value::Kind::kTuple, .items = std::move(items)};
}

Value TupleOf(const Dims& numbers) {
  std::vector<Value> items(numbers.size());
  std::ranges::transform(numbers, items.begin(), Value::Int);
  return TupleOf(std::move(items));
}

std::optional<Dims> CountsOf(const Value& tuple) {
  Dims counts;
  for (const Value& item : tuple.items) {
    if (item.kind != Value::Kind::kInt || item.integer < 0) return std::nullopt;
    counts.push_back(item.integer);
  }
  return counts;
}

// Without its repeats, a tensor fills its blob, with its dimensions in some order.
bool FillsItsBlob(const TensorEntry& entry) {
  if (entry.strides.size() != entry.shape.size() || !CheckedByteCount(entry.shape, 1)) return false;
  if (ElementCount(entry.shape) == 0) return entry.elements.size == 0;
  std::vector<std::pair<int64_t, int64_t>> moving;
  for (size_t d = 0; d < entry.shape.size(); ++d) {
    if (entry.shape[d] > 1 && entry.strides[d] > 0)
      moving.emplace_back(entry.strides[d], entry.shape[d]);
  }
  std::ranges::sort(moving);
  int64_t count = 1;
  for (const auto& [stride, size] : moving) {
    if (stride != count) return false;
    count *= size;
  }
  return CheckedByteCount({count}, ElementSize(entry.dtype)) == entry.elements.size;
}

std::optional<TensorEntry> EntryOf(const Value& fields, int64_t data_size) {
  if (fields.items.size() != 4) return std::nullopt;
  const std::optional<DType> dtype = DTypeFromName(fields.items[0].text);
  const auto shape = CountsOf(fields.items[1]);
  const auto strides = CountsOf(fields.items[2]);
  const auto elements = BlobOf(CountsOf(fields.items[3]), data_size);
  if (!dtype || IsBitPacked(*dtype) || !shape || !strides || !elements) return std::nullopt;
  TensorEntry entry{*dtype, *shape, *strides, *elements};
  return FillsItsBlob(entry) ? std::optional(std::move(entry)) : std::nullopt;
}

std::optional<std::string_view> Between(std::string_view name, std::string_view prefix,
                                        std::string_view suffix) {
  return name.starts_with(prefix) ? WithoutSuffix(name.substr(prefix.size()), suffix)
                                  : std::nullopt;
}

}  // namespace

std::string Record::Dump() && {
  std::vector<Value> entries;
  entries.reserve(tensors.size());
  for (const TensorEntry& entry : tensors) {
    entries.push_back(
        TupleOf({Value::String(std::string(DTypeName(entry.dtype))), TupleOf(entry.shape),
                 TupleOf(entry.strides), TupleOf(NumbersOf(entry.elements))}));
  }
  const Value pair = TupleOf({std::move(arguments), TupleOf(std::move(entries))});
  return formats::torch::PickleOf(pair);
}

Record Record::Parse(std::string_view bytes, const io::Source& data) {
  Value pair = formats::torch::ReadPickle(bytes, data.name());
  if (pair.kind != Value::Kind::kTuple || pair.items.size() != 2) {
    Fail(ErrorKind::kCorrupt, data.name(), "a call is not a pair of arguments and tensors");
  }
  Record record{std::move(pair.items[0])};
  for (const Value& fields : pair.items[1].items) {
    std::optional<TensorEntry> entry = EntryOf(fields, data.size());
    if (!entry) {
      Fail(ErrorKind::kCorrupt, data.name(), "tensor {} of a call does not fit its bytes",
           record.tensors.size());
    }
    record.tensors.push_back(std::move(*entry));
  }
  return record;
}

std::string Index::Dump() const {
  Json calls = Json::Array();
  for (const Blob& record : records) calls.Append(Json::Ints(NumbersOf(record)));
  return Json::Object()
             .Append(Json::Int(kVersion), "version")
             .Append(Json::String(module), "module")
             .Append(Json::String(data_name), "data")
             .Append(Json::Int(data_size), "data_size")
             .Append(std::move(calls), "calls")
             .Dump() +
         '\n';
}

Index Index::Read(const io::Location& file) {
  const Json json = formats::hf_folder::ReadJsonFile(file);
  if (const auto version = json["version"].AsInt(); version > kVersion) {
    Fail(ErrorKind::kUnsupported, file.key(), "has version {}, so it needs a newer tensorhaul",
         version.value_or(0));
  }
  Index index{std::string(json["module"].AsString().value_or("")),
              std::string(json["data"].AsString().value_or("")),
              json["data_size"].AsInt().value_or(-1)};
  if (json["version"].AsInt() != kVersion || !IsDataName(index.data_name) || index.data_size < 0 ||
      !json["calls"].is_array()) {
    Fail(ErrorKind::kCorrupt, file.key(),
         "not an index of calls, which has a version, a module, data, data_size and calls");
  }
  for (const Json::Member& call : json["calls"].members()) {
    Dims numbers;
    for (const Json::Member& item : call.value.members())
      numbers.push_back(item.value.AsInt().value_or(-1));
    const std::optional<Blob> record = BlobOf(numbers, index.data_size);
    if (!record) {
      Fail(ErrorKind::kCorrupt, file.key(), "call {} does not lie within the data",
           index.records.size());
    }
    index.records.push_back(*record);
  }
  return index;
}

std::string IndexName(std::string_view module) {
  std::string name(kIndexPrefix);
  for (const char byte : module) {
    const auto code = static_cast<unsigned char>(byte);
    const bool is_safe = (code < 128 && std::isalnum(code) != 0) || Contains("._-", {&byte, 1});
    name += is_safe ? std::string(1, byte) : fmt::format("%{:02X}", code);
  }
  return name.append(kIndexSuffix);
}

std::optional<std::string_view> ModuleOfIndex(std::string_view file_name) {
  return Between(file_name, kIndexPrefix, kIndexSuffix);
}

std::string NewDataName() {
  std::random_device random;
  return fmt::format("{}{:08x}{:08x}{}", kDataPrefix, random(), random(), kDataSuffix);
}

bool IsDataName(std::string_view file_name) {
  const auto id = Between(file_name, kDataPrefix, kDataSuffix);
  return id && id->size() == kIdDigits &&
         id->find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace tensorhaul::calls
