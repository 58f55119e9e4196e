#include "formats/dcp/metadata.h"

#include "base/fail.h"
#include "catalog/value_tree.h"
#include "formats/dcp/metadata_writer.h"

namespace tensorhaul::formats::dcp {
namespace {

using pickle::Node;

constexpr std::string_view kChunkClass = "ChunkStorageMetadata";
constexpr std::string_view kIndexClass = "MetadataIndex";
constexpr std::string_view kPlaceClass = "_StorageInfo";

bool IsFolded(const Node& node, std::string_view class_name) {
  return node.kind == Node::Kind::kFolded && node.text == class_name;
}

std::string ReadWhole(const io::Source& file) {
  if (file.size() > pickle::kMaxBytes) {
    Fail(ErrorKind::kUnsupported, file.name(), "has {} bytes; the limit for a pickle is {}",
         file.size(), pickle::kMaxBytes);
  }
  std::string contents = file.ReadString(0, file.size());
  if (!PassesChecksum(contents)) {
    Fail(ErrorKind::kCorrupt, file.name(), "fails its checksum: the file is damaged");
  }
  return contents;
}

std::optional<Box> ReadBox(const Node& chunk) {
  auto origin = chunk["offsets"].AsDims();
  auto shape = chunk["sizes"].AsDims();
  if (!origin || !shape) return std::nullopt;
  return Box{std::move(*origin), std::move(*shape)};
}

void AppendKey(Dims& keys, int64_t name_number, const Dims& origin) {
  keys.insert(keys.end(), {std::ssize(origin), name_number});
  keys.insert(keys.end(), origin.begin(), origin.end());
}

std::string_view KeyBytes(const int64_t* key) {
  return {reinterpret_cast<const char*>(key), (2 + key[0]) * sizeof(int64_t)};
}

}  // namespace

Metadata::Metadata(const io::Source& file)
    : path_(file.name()),
      bytes_(ReadWhole(file)),
      document_(pickle::Document::Parse(bytes_, path_, INT64_MAX,
                                        [this](const Node& object) { return Fold(object); })) {
  const Node& places = document_.root()["storage_data"];
  if (!entries().is_dict() || !places.is_dict()) {
    Fail(ErrorKind::kCorrupt, path_, "not DCP metadata: it lists no tensors or no places");
  }
  IndexPlaces(places);
  const Node& paths = document_.root()["planner_data"];
  for (size_t i = 0; paths.is_dict() && i < paths.items.size(); i += 2) {
    if (paths.items[i]->text.size() > kMaxNameBytes) continue;
    paths_[paths.items[i]->text] = paths.items[i + 1];
  }
}

std::optional<int64_t> Metadata::Fold(const Node& object) {
  const std::string_view class_name = object.maker_name();
  if (class_name == kIndexClass) return AddKey(object);
  if (class_name == kPlaceClass) {
    folded_places_.push_back(ReadPlace(object));
    return std::ssize(folded_places_) - 1;
  }
  const std::optional<Box> box = class_name == kChunkClass ? ReadBox(object) : std::nullopt;
  if (!box || box->origin.size() != box->shape.size()) return std::nullopt;
  const int64_t start = std::ssize(boxes_);
  boxes_.push_back(std::ssize(box->shape));
  for (const Dims* dims : {&box->origin, &box->shape})
    std::ranges::copy(*dims, std::back_inserter(boxes_));
  return start;
}

int64_t Metadata::AddKey(const Node& index) {
  const int64_t start = std::ssize(keys_);
  const int64_t name = *name_numbers_.Insert(Name(index["fqn"]), std::ssize(name_numbers_)).first;
  AppendKey(keys_, name, index["offset"].AsDims().value_or(Dims()));
  return start;
}

Metadata::Place Metadata::ReadPlace(const Node& place) const {
  const Node& transforms = place["transform_descriptors"];
  const bool is_zstd = transforms.at(0).AsString() == "stream.zstd/1";
  const size_t known = is_zstd ? 1 : 0;
  return {
      Name(place["relative_path"]), place["offset"].AsInt().value_or(-1),
      place["length"].AsInt().value_or(-1), is_zstd,
      transforms.items.size() > known ? std::optional(transforms.at(known).text) : std::nullopt};
}

void Metadata::IndexPlaces(const Node& table) {
  // The keys must all be there before anything points into them.
  Dims starts;
  for (size_t i = 0; i < table.items.size(); i += 2) {
    const Node& index = *table.items[i];
    starts.push_back(IsFolded(index, kIndexClass) ? index.integer : AddKey(index));
  }
  places_ = FlatMap<std::string_view, const Node*>(starts.size());
  for (size_t i = 0; i < starts.size(); ++i) {
    *places_.Insert(KeyBytes(&keys_[starts[i]]), nullptr).first = table.items[(2 * i) + 1];
  }
}

std::string_view Metadata::Name(const Node& node) const {
  if (!node.AsString() || node.text.size() > kMaxNameBytes) {
    Fail(ErrorKind::kCorrupt, path_, "a name is no string of at most {} bytes", kMaxNameBytes);
  }
  return node.text;
}

const Node* Metadata::PathOf(std::string_view name) const {
  const auto found = paths_.find(name);
  return found != paths_.end() ? found->second : &document_.root();
}

std::optional<Box> Metadata::BoxOf(const Node& chunk) const {
  if (!IsFolded(chunk, kChunkClass)) return ReadBox(chunk);
  const int64_t rank = boxes_[chunk.integer];
  const auto origin = boxes_.begin() + chunk.integer + 1;
  return Box{Dims(origin, origin + rank), Dims(origin + rank, origin + (2 * rank))};
}

std::optional<Metadata::Place> Metadata::PlaceOf(std::string_view name, const Dims& origin) const {
  const int64_t* const number = name_numbers_.Find(name);
  if (number == nullptr) return std::nullopt;
  Dims key;
  key.reserve(2 + origin.size());
  AppendKey(key, *number, origin);
  const Node* const* const found = places_.Find(KeyBytes(key.data()));
  if (found == nullptr) return std::nullopt;
  return IsFolded(**found, kPlaceClass) ? folded_places_[(*found)->integer] : ReadPlace(**found);
}

}  // namespace tensorhaul::formats::dcp
