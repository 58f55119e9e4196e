#include "api/collective/roster.h"

#include <algorithm>
#include <tuple>

#include "base/fail.h"
#include "catalog/coverage.h"
#include "catalog/value_tree.h"

namespace tensorhaul::api {
namespace {

using Entry = Roster::Entry;

constexpr std::string_view kAdvice =
    "wrap a value that belongs to one rank in PerRank, and give pipeline stages different keys";

std::vector<Value> ReadPath(MessageReader message) {
  std::vector<Value> path;
  while (!message.at_end()) {
    const int64_t index = message.Int();
    path.push_back(index > 0 ? Value::Int(index - 1)
                             : Value::String(std::string(message.String())));
  }
  return path;
}

[[noreturn]] void FailKinds(const std::string& path, const Entry& entry, int64_t rank) {
  Fail(ErrorKind::kInvalidArgument, path, "ranks {} and {} hold different kinds of value as {}; {}",
       entry.first_rank, rank, Quoted(entry.name), kAdvice);
}

bool MustCompare(const Entry& entry, const plan::Piece& piece) {
  return piece.replicas.size() > 1 && entry.copies.replica_set == 0;
}

}  // namespace

void Roster::Add(int64_t rank, MessageReader& manifest) {
  for (auto* types : {&lost_types_.keys, &lost_types_.tensors}) {
    for (int64_t left = manifest.Int(); left > 0; --left) {
      std::string& type = (*types)[std::string(manifest.String())];
      type = manifest.String();
    }
  }
  while (!manifest.at_end()) {
    const std::string_view name = manifest.String();
    const MessageReader path(manifest.String());
    const auto kind = static_cast<EntryKind>(manifest.Int());
    auto known = by_name_.find(name);
    if (known == by_name_.end()) {
      Entry& added = entries_.emplace_back(Entry{std::string(name), ReadPath(path), kind, rank});
      known = by_name_.emplace(added.name, &added).first;
    }
    Entry& entry = *known->second;
    if (entry.kind != kind) FailKinds(path_, entry, rank);
    if (kind == EntryKind::kTensor) {
      AddTensor(entry, static_cast<int32_t>(rank), manifest);
      continue;
    }
    const plan::Replica copy{static_cast<int32_t>(rank), static_cast<int32_t>(manifest.Int())};
    entry.pieces.resize(1);
    entry.pieces[0].bytes = manifest.Int();
    entry.pieces[0].replicas.push_back(copy);
  }
}

void Roster::AddTensor(Entry& entry, int32_t rank, MessageReader& manifest) const {
  const auto dtype = static_cast<DType>(manifest.Int());
  const Dims shape = manifest.Ints();
  const internal::Copies copies{manifest.Int(), manifest.Int() != 0};
  if (rank == entry.first_rank) {
    std::tie(entry.dtype, entry.shape, entry.copies) = std::tie(dtype, shape, copies);
  }
  if (dtype != entry.dtype || shape != entry.shape) {
    Fail(ErrorKind::kInvalidArgument, path_,
         "tensor {} is {} {} on rank {}, but {} {} on rank {}; {}", Quoted(entry.name),
         DTypeName(entry.dtype), FormatDims(entry.shape), entry.first_rank, DTypeName(dtype),
         FormatDims(shape), rank, kAdvice);
  }
  if (copies.replica_set != entry.copies.replica_set) entry.copies.replica_set = 0;
  for (int64_t number = manifest.Int(), end = manifest.Int(); number < end; ++number) {
    Box box = manifest.Region();
    const int64_t bytes = ElementCount(box.shape) * ElementSize(dtype);
    if (entry.pieces.empty() || entry.pieces.back().box != box) {
      entry.pieces.push_back({std::move(box), bytes});
    }
    entry.pieces.back().replicas.push_back({rank, static_cast<int32_t>(number)});
  }
}

void Roster::JoinReplicas(Entry& entry) const {
  std::vector<plan::Piece> listed = std::exchange(entry.pieces, {});
  std::ranges::stable_sort(listed, {}, [](const plan::Piece& piece) {
    return std::tie(piece.box.origin, piece.box.shape);
  });
  StoredTensor tiled{entry.name, entry.dtype, entry.shape};
  for (plan::Piece& piece : listed) {
    if (!entry.pieces.empty() && entry.pieces.back().box == piece.box) {
      std::ranges::copy(piece.replicas, std::back_inserter(entry.pieces.back().replicas));
    } else {
      tiled.chunks.push_back({.box = piece.box});
      entry.pieces.push_back(std::move(piece));
    }
  }
  try {
    if (ElementCount(entry.shape) > 0) CheckTiling(tiled, "");
  } catch (const Error& error) {
    Fail(ErrorKind::kInvalidArgument, path_,
         "{}. Every rank of its mesh must be in the group, and all must shard it alike",
         error.what());
  }
}

// What is a container on one rank may be nothing else on another, though it may be empty there.
void Roster::ReconcileContainers() {
  for (const Entry& entry : entries_) {
    std::string container;
    for (size_t depth = 0; depth + 1 < entry.path.size(); ++depth) {
      container = JoinPath(container, KeyName(entry.path[depth], 0));
      const auto found = by_name_.find(container);
      if (found == by_name_.end() || found->second->path.size() != depth + 1) continue;
      if (found->second->kind != EntryKind::kEmptyDict)
        FailKinds(path_, *found->second, entry.first_rank);
      found->second->pieces.clear();
    }
  }
  by_name_.clear();
  std::erase_if(entries_, [](const Entry& entry) {
    return entry.kind == EntryKind::kEmptyDict && entry.pieces.empty();
  });
}

std::vector<Dims> Roster::Close() {
  ReconcileContainers();
  std::vector<Dims> doubtful(ranks_);
  for (Entry& entry : entries_) {
    if (entry.kind == EntryKind::kTensor) JoinReplicas(entry);
    for (const plan::Piece& piece : entry.pieces) {
      if (!MustCompare(entry, piece)) continue;
      for (const auto& [rank, number] : piece.replicas) doubtful[rank].push_back(number);
    }
  }
  return doubtful;
}

void Roster::AssignWriters(std::span<const Dims> checksums, std::vector<std::string>& warnings) {
  std::vector<size_t> next(ranks_, 0);
  const auto copies_differ = [&](const plan::Piece& piece) {
    Dims own;
    for (const plan::Replica& copy : piece.replicas)
      own.push_back(checksums[copy.rank].at(next[copy.rank]++));
    return std::ranges::min(own) != std::ranges::max(own);
  };
  std::vector<std::string> values;
  std::vector<std::string> buffers;
  std::vector<plan::Piece*> pieces;
  for (Entry& entry : entries_) {
    bool differs = false;
    for (plan::Piece& piece : entry.pieces) {
      if (MustCompare(entry, piece) && copies_differ(piece)) differs = true;
      if (entry.copies.is_buffer) piece.replicas.resize(1);
      pieces.push_back(&piece);
    }
    if (differs) (entry.copies.is_buffer ? buffers : values).push_back(entry.name);
  }
  if (!values.empty()) {
    Fail(ErrorKind::kInvalidArgument, path_, "these differ between the ranks: {}; {}",
         QuotedList(values), kAdvice);
  }
  if (!buffers.empty()) {
    warnings.push_back(fmt::format(
        "{}: these buffers differ between the ranks, and the lowest rank's are saved: {}",
        Printable(path_), QuotedList(buffers)));
  }
  plan::ChooseWriters(std::move(pieces), ranks_);
}

}  // namespace tensorhaul::api
