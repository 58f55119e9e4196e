#pragma once

#include <deque>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "api/collective/holdings.h"
#include "plan/piece_writers.h"

namespace tensorhaul::api {

// What all ranks hold together. Only rank 0 has one. Its steps are called in their order.
class Roster {
 public:
  struct Entry {
    std::string name;
    std::vector<Value> path;
    EntryKind kind;
    int64_t first_rank;
    DType dtype = DType::kU8;
    Dims shape{};
    internal::Copies copies{};
    std::vector<plan::Piece> pieces{};
  };

  // Errors name `path`.
  Roster(std::string path, int64_t ranks) : path_(std::move(path)), ranks_(ranks) {}

  // Throws if the rank has another kind, dtype or shape under a name.
  void Add(int64_t rank, MessageReader& manifest);

  // Throws unless the pieces cover each tensor exactly once. Returns, for each rank, the numbers of
  // the pieces that must be compared.
  std::vector<Dims> Close();

  // Takes the checksums of those, and throws if copies differ that may not. Then each piece gets
  // its writer.
  void AssignWriters(std::span<const Dims> checksums, std::vector<std::string>& warnings);

  const std::deque<Entry>& entries() const { return entries_; }
  const LostTypes& lost_types() const { return lost_types_; }

 private:
  void AddTensor(Entry& entry, int32_t rank, MessageReader& manifest) const;
  void JoinReplicas(Entry& entry) const;
  void ReconcileContainers();

  std::string path_;
  int64_t ranks_;
  std::deque<Entry> entries_;
  std::unordered_map<std::string_view, Entry*> by_name_;
  LostTypes lost_types_;
};

}  // namespace tensorhaul::api
