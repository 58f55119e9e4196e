#include "formats/torch/container.h"

#include <algorithm>

#include "base/fail.h"
#include "base/little_endian.h"
#include "base/text.h"
#include "formats/torch/storage_classes.h"

namespace tensorhaul::formats::torch {
namespace {

using pickle::Node;

constexpr std::string_view kLegacyMagic = "\x6C\xFC\x9C\x46\xF9\x20\x6A\xA8\x50\x19";
constexpr int64_t kNewestVersion = 10;
constexpr int64_t kMaxMetadataBytes = 100'000'000;

// ('storage', class, key, location, count), and in the legacy format a view or None.
struct StorageId {
  std::string key;
  DType dtype;
  int64_t bytes;
};

bool IsStorageId(const Node& id) { return id.at(0).AsString() == "storage"; }

StorageId ParseId(const Node& id, const std::string& path) {
  const Node& type = id.at(1);
  const std::string_view name = type.text.substr(type.text.rfind(':') + 1);
  const auto* row = std::ranges::find(kStorageClasses, name, &StorageClass::name);
  if (type.kind != Node::Kind::kGlobal || row == kStorageClasses.end()) {
    Fail(ErrorKind::kUnsupported, path, "storage class {} is not known", Quoted(type.text));
  }
  const auto bytes = CheckedByteCount({id.at(4).AsInt().value_or(-1)}, ElementSize(row->dtype));
  if (!bytes || !id.at(2).AsString() || id.at(2).text.size() > 256) {
    Fail(ErrorKind::kCorrupt, path, "a storage has no valid key or size");
  }
  return {std::string(id.at(2).text), row->dtype, *bytes};
}

}  // namespace

Container::Container(const io::Extent& bytes, std::shared_ptr<zip::Inflater> inflater)
    : bytes_(bytes), inflater_(std::move(inflater)) {
  if (bytes.Part(0, std::min<int64_t>(bytes.size, 4)).Read() == zip::kLocalMagic) {
    OpenZip();
    return;
  }
  int64_t at = 0;
  pickle_ = NextPickle(at);
  const Node& first = document().root();
  if (first.kind == Node::Kind::kBigInt && first.text == kLegacyMagic) OpenLegacy(at);
}

void Container::OpenZip() {
  const zip::Archive& archive = archive_.emplace(bytes_, inflater_);
  root_ = archive.first_name().substr(0, archive.first_name().find('/') + 1);
  if (!archive.Has(root_ + "data.pkl")) {
    Fail(ErrorKind::kUnsupported, path(),
         "a zip archive, but not of torch.save: it has no data.pkl");
  }
  for (const char* name : {".data/version", "version"}) {
    if (!archive.Has(root_ + name)) continue;
    const int64_t version = std::strtoll(archive.Read(root_ + name, 64).c_str(), nullptr, 10);
    if (version <= kNewestVersion) break;
    Fail(ErrorKind::kUnsupported, path(), "the archive has version {}; the newest known is {}",
         version, kNewestVersion);
  }
  if (archive.Has(root_ + "byteorder")) {
    const std::string order = archive.Read(root_ + "byteorder", 64);
    big_endian_ = order == "big";
    if (!big_endian_ && order != "little") {
      Fail(ErrorKind::kCorrupt, path(), "the byte order {} is not known", Quoted(order));
    }
  }
  pickle_.bytes =
      std::make_unique<std::string>(archive.Read(root_ + "data.pkl", pickle::kMaxBytes));
  pickle_.document = pickle::Document::Parse(*pickle_.bytes, path());
}

std::map<std::string, std::string> Container::ReadMetadata() const {
  const std::string name = root_ + std::string(kMetadataRecord);
  std::map<std::string, std::string> metadata;
  if (!archive_ || !archive_->Has(name)) return metadata;
  const Json object = Json::Parse(archive_->Read(name, kMaxMetadataBytes), path());
  for (const Json::Member& member : object.members()) {
    metadata[member.key] = member.value.AsString().value_or("");
  }
  return metadata;
}

Container::Pickle Container::NextPickle(int64_t& at) const {
  // Nothing gives a pickle's length, and gigabytes of weights may follow it.
  const int64_t left = bytes_.size - at;
  const int64_t limit = left > pickle::kMaxBytes ? pickle::kMaxBytes : INT64_MAX;
  for (int64_t length = 1 << 16;; length = std::min(length * 4, pickle::kMaxBytes)) {
    Pickle next{std::make_unique<std::string>(bytes_.Part(at, std::min(length, left)).Read()), {}};
    try {
      next.document = pickle::Document::Parse(*next.bytes, path(), limit);
      at += next.document->size();
      return next;
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::kTruncated || length >= left) throw;
    }
  }
}

// Legacy files are little-endian, whichever machine wrote them.
void Container::OpenLegacy(int64_t at) {
  if (NextPickle(at).document->root().AsInt() != 1001) {
    Fail(ErrorKind::kUnsupported, path(), "this version of the legacy torch format is not known");
  }
  NextPickle(at);
  pickle_ = NextPickle(at);
  const Pickle keys = NextPickle(at);
  std::unordered_map<std::string, int64_t> element_sizes;
  for (const Node* node : document().persistent_ids()) {
    if (!IsStorageId(*node->items[0])) continue;
    const StorageId id = ParseId(*node->items[0], path());
    element_sizes.emplace(id.key, ElementSize(id.dtype));
  }
  for (const Node* key : keys.document->root().items) {
    const auto known = element_sizes.find(std::string(key != nullptr ? key->text : ""));
    const auto count = static_cast<int64_t>(ReadLittle(bytes_.Part(at, 8).Read()));
    const auto size =
        known != element_sizes.end() ? CheckedByteCount({count}, known->second) : std::nullopt;
    if (!size) Fail(ErrorKind::kCorrupt, path(), "the storage at byte {} has no valid size", at);
    by_key_[known->first] = {bytes_.Part(at + 8, *size)};
    at += 8 + *size;
  }
}

Storage Container::Resolve(const Node& id) {
  const StorageId parsed = ParseId(id, path());
  auto found = by_key_.find(parsed.key);
  if (found == by_key_.end()) {
    if (!archive_) Fail(ErrorKind::kCorrupt, path(), "storage {} is missing", Quoted(parsed.key));
    found = by_key_.emplace(parsed.key, archive_->Locate(root_ + "data/" + parsed.key)).first;
  }
  Storage storage{found->second, parsed.dtype, big_endian_};
  io::Extent& bytes = storage.contents.bytes;
  if (bytes.size != parsed.bytes) {
    Fail(ErrorKind::kCorrupt, path(), "storage {} has {}, but the pickle says {}",
         Quoted(parsed.key), Counted(bytes.size, "byte"), parsed.bytes);
  }
  if (const Node& view = id.at(5); view.is_sequence()) {
    const auto in_bytes = [&](const Node& count) {
      return CheckedByteCount({count.AsInt().value_or(-1)}, ElementSize(parsed.dtype)).value_or(-1);
    };
    bytes = bytes.Part(in_bytes(view.at(1)), in_bytes(view.at(2)));
  }
  return storage;
}

// A storage that was pickled without torch.save is a whole legacy file inside the pickle.
Storage Container::Embedded(const Node& bytes) {
  if (const auto found = embedded_.find(&bytes); found != embedded_.end()) return found->second;
  if (bytes.kind == Node::Kind::kBytes && bytes.text.starts_with('\x80')) {
    const auto copy = std::make_shared<const std::string>(bytes.text);
    Container inner(io::Extent::Whole(io::WrapMemory(io::AsBytes(*copy), path(), copy)), inflater_);
    const Node& root = inner.document().root();
    if (root.kind == Node::Kind::kPersistent)
      return embedded_[&bytes] = inner.Resolve(*root.items[0]);
  }
  Fail(ErrorKind::kCorrupt, path(), "an embedded storage is malformed");
}

void Container::ChargeInnerTensors(int64_t steps) {
  constexpr int64_t kFreeSteps = 500'000;
  inner_steps_ += steps;
  if (inner_steps_ > kFreeSteps + document().size()) {
    Fail(ErrorKind::kUnsupported, path(),
         "the pickle expands to far more than its size, by using its tensors over and over");
  }
}

std::optional<Storage> Container::FindStorage(const Node& node) {
  if (node.maker() == "torch.storage:_load_from_bytes") return Embedded(node.arguments().at(0));
  if (node.kind != Node::Kind::kPersistent || !IsStorageId(*node.items[0])) return std::nullopt;
  return Resolve(*node.items[0]);
}

}  // namespace tensorhaul::formats::torch
