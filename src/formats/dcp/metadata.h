#pragma once

#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/dims.h"
#include "base/flat_map.h"
#include "formats/containers/pickle/reader.h"
#include "io/source.h"

namespace tensorhaul::formats::dcp {

// One metadata file, with its tables indexed. It has three objects for each chunk, and may have
// millions of chunks, so those objects are folded into plain numbers as they are parsed.
class Metadata {
 public:
  // Where a chunk or a bytes item is stored. A missing number is -1.
  struct Place {
    std::string_view file;
    int64_t offset;
    int64_t length;
    bool is_zstd;
    std::optional<std::string_view> unknown_transform;
  };

  explicit Metadata(const io::Source& file);

  const std::string& path() const { return path_; }
  int64_t size() const { return document_.size(); }
  const pickle::Node& entries() const { return document_.root()["state_dict_metadata"]; }
  const pickle::Node& own_metadata() const { return document_.root()["tensorhaul_metadata"]; }
  const pickle::Node& key_types() const { return document_.root()["tensorhaul_key_types"]; }
  const pickle::Node& tensor_types() const { return document_.root()["tensorhaul_tensor_types"]; }

  // Throws unless the node is a string of a sensible length.
  std::string_view Name(const pickle::Node& node) const;
  // The name's entry in planner_data, or else a node that is no path.
  const pickle::Node* PathOf(std::string_view name) const;
  // Nothing if the node does not describe a chunk.
  std::optional<Box> BoxOf(const pickle::Node& chunk) const;
  // Nothing if no file holds it.
  std::optional<Place> PlaceOf(std::string_view name, const Dims& origin) const;

 private:
  std::optional<int64_t> Fold(const pickle::Node& object);
  int64_t AddKey(const pickle::Node& index);
  Place ReadPlace(const pickle::Node& place) const;
  void IndexPlaces(const pickle::Node& table);

  std::string path_;
  std::string bytes_;
  FlatMap<std::string_view, int64_t> name_numbers_;
  Dims keys_;                  // For each: the origin's rank, the name's number and the origin.
  std::deque<int64_t> boxes_;  // For each: the rank, the origin and the shape.
  std::deque<Place> folded_places_;
  pickle::Document document_;                              // Parsing it fills the four above.
  FlatMap<std::string_view, const pickle::Node*> places_;  // By the bytes of a key.
  std::unordered_map<std::string_view, const pickle::Node*> paths_;
};

}  // namespace tensorhaul::formats::dcp
