#include "formats/dcp/metadata_writer.h"

#include <fmt/core.h>

#include <unordered_map>

#include "base/crc.h"
#include "formats/containers/pickle/writer.h"
#include "io/source.h"

namespace tensorhaul::formats::dcp {
namespace {

using pickle::Op;
using Strings = std::map<std::string, std::string>;

constexpr std::string_view kChecksumMark = "tensorhaul-crc32:";
constexpr size_t kChecksumBytes = kChecksumMark.size() + 8;

std::string ChecksumOf(std::string_view pickle) {
  return fmt::format("{}{:08x}", kChecksumMark, Crc32(io::AsBytes(pickle)));
}

// There may be millions of chunks, so each name and each string is written once, and recalled.
class MetadataWriter {
 public:
  std::string Run(std::span<const Listed> entries, const Strings& metadata,
                  const LostTypes& types) {
    Begin("metadata:Metadata").String("state_dict_metadata").Emit(Op::kEmptyDict).Mark();
    for (const Listed& entry : entries) Description(entry);
    out_.Emit(Op::kSetItems).String("planner_data").Emit(Op::kEmptyDict).Mark();
    for (const Listed& entry : entries) {
      Text(entry.name).Mark();
      for (const Value& key : entry.path) {
        key.kind == Value::Kind::kInt ? out_.Int(key.integer) : out_.String(key.text);
      }
      out_.Tuple();
    }
    out_.Emit(Op::kSetItems).String("storage_data").Emit(Op::kEmptyDict);
    for (const Listed& entry : entries) Locations(entry);
    out_.String("storage_meta").None().String("version").String("1.0.0");
    OwnField("tensorhaul_metadata", metadata);
    OwnField("tensorhaul_key_types", types.keys);
    OwnField("tensorhaul_tensor_types", types.tensors);
    return End().Finish();
  }

 private:
  pickle::Writer& Text(std::string_view text) {
    const auto [known, is_new] = strings_.try_emplace(text);
    if (!is_new) return out_.Recall(known->second);
    known->second = out_.String(text).Remember();
    return out_;
  }
  pickle::Writer& Global(std::string_view name, std::string_view package = "") {
    const auto [known, is_new] = globals_.try_emplace(name);
    if (!is_new) return out_.Recall(known->second);
    known->second = out_.Global(fmt::format("{}{}", package, name)).Remember();
    return out_;
  }
  pickle::Writer& Class(std::string_view name) {
    return Global(name, "torch.distributed.checkpoint.");
  }
  pickle::Writer& New(std::string_view name) {
    return Class(name).Mark().Tuple().Emit(Op::kNewObj);
  }
  // An instance's attributes go between these two, each as a name and a value.
  pickle::Writer& Begin(std::string_view name) { return New(name).Emit(Op::kEmptyDict).Mark(); }
  pickle::Writer& End() { return out_.Emit(Op::kSetItems).Emit(Op::kBuild); }

  void SizeField(std::string_view name, const Dims& dims) {
    Text(name);
    Global("torch:Size").Mark().Ints(dims).Call();
  }

  void OwnField(std::string_view name, const Strings& strings) {
    if (strings.empty()) return;
    out_.String(name).Emit(Op::kEmptyDict).Mark();
    for (const auto& [key, value] : strings) out_.String(key).String(value);
    out_.Emit(Op::kSetItems);
  }

  void Description(const Listed& entry) {
    Text(entry.name);
    if (!entry.dtype) {
      New("metadata:BytesStorageMetadata");
      return;
    }
    Begin("metadata:TensorStorageMetadata").String("properties");
    New("metadata:TensorProperties").Mark();
    Global(DTypeName(*entry.dtype), "torch:");
    Global("torch.serialization:_get_layout").Mark().String("torch.strided").Call().Bool(false);
    Class("metadata:_MEM_FORMAT_ENCODING").Mark().Int(0).Call();
    out_.Bool(false).Tuple().Emit(Op::kBuild);
    SizeField("size", entry.shape);
    out_.String("chunks").Emit(Op::kEmptyList);
    for (const auto& [box, place] : entry.chunks) {
      Begin("metadata:ChunkStorageMetadata");
      SizeField("offsets", box.origin);
      SizeField("sizes", box.shape);
      End().Emit(Op::kAppend);
    }
    End();
  }

  void Locations(const Listed& entry) {
    out_.Mark();
    for (const auto& [box, place] : entry.chunks) {
      Begin("metadata:MetadataIndex");
      Text("fqn");
      Text(entry.name);
      Text("index").None();
      if (entry.dtype) SizeField("offset", box.origin);
      End();
      Begin("filesystem:_StorageInfo");
      Text("relative_path");
      std::string& file = file_names_[{place.rank, place.file}];
      if (file.empty()) file = place.file_name();
      Text(file);
      Text("offset").Int(place.offset);
      Text("length").Int(place.length);
      End();
    }
    out_.Emit(Op::kSetItems);
  }

  pickle::Writer out_;
  std::unordered_map<std::string_view, int64_t> strings_;
  std::unordered_map<std::string_view, int64_t> globals_;
  std::map<std::pair<int64_t, int64_t>, std::string> file_names_;
};

}  // namespace

std::string Place::file_name() const { return fmt::format("__{}_{}.distcp", rank, file); }

std::string WithChecksum(std::string pickle) {
  pickle += ChecksumOf(pickle);
  return pickle;
}

std::string WriteMetadata(std::span<const Listed> entries, const Strings& metadata,
                          const LostTypes& types) {
  return WithChecksum(MetadataWriter().Run(entries, metadata, types));
}

bool PassesChecksum(std::string_view contents) {
  if (contents.size() < kChecksumBytes) return true;
  const size_t end = contents.size() - kChecksumBytes;
  const std::string_view ending = contents.substr(end);
  return !ending.starts_with(kChecksumMark) || ending == ChecksumOf(contents.substr(0, end));
}

}  // namespace tensorhaul::formats::dcp
