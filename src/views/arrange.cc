#include "views/arrange.h"

#include <algorithm>
#include <unordered_map>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/flat_map.h"
#include "views/low_rank.h"

namespace tensorhaul::views {
namespace {

using Role = LogicalTensor::Role;

void CheckFits(const LogicalTensor& first, const LogicalTensor& next, size_t free_dim) {
  bool fits = first.shape.size() == next.shape.size();
  for (size_t d = 0; fits && d < first.shape.size(); ++d) {
    fits = d == free_dim || first.shape[d] == next.shape[d];
  }
  if (!fits) {
    Fail(ErrorKind::kInvalidArgument, "", "tensors {} {} and {} {} cannot be joined",
         Quoted(first.name), FormatDims(first.shape), Quoted(next.name), FormatDims(next.shape));
  }
}

// Gives `joined` a dtype and a role that are true of `next` too.
void MergeKinds(LogicalTensor& joined, const LogicalTensor& next) {
  const bool as_stored = joined.is_stored_form() || next.is_stored_form();
  const bool widens = IsWideFloat(joined.dtype) && IsWideFloat(next.dtype) && !as_stored;
  if ((joined.dtype != next.dtype && !widens) || (as_stored && joined.role != next.role)) {
    Fail(ErrorKind::kInvalidArgument, "",
         "tensors {} ({}) and {} ({}) hold different kinds of values, and cannot be joined",
         Quoted(joined.name), DTypeName(joined.dtype), Quoted(next.name), DTypeName(next.dtype));
  }
  if (joined.dtype != next.dtype) joined.dtype = std::max({joined.dtype, next.dtype, DType::kF32});
  if (next.role != Role::kDequantized) return;
  joined.scheme =
      joined.role == Role::kPlain || joined.scheme == next.scheme ? next.scheme : "mixed";
  joined.role = Role::kDequantized;
}

const StoredTensor* FirstStored(const Leaf& leaf) {
  return leaf.quantized ? leaf.quantized->codes.tensor.get() : leaf.stored.get();
}

// Forgets the stored tensors that only parts other than the `kept` ones were made from.
void DropUnusedStored(LogicalTensor& tensor, const std::vector<Part>& kept) {
  if (tensor.parts.size() < 2 || kept.empty() || IsComputed(tensor)) return;
  std::unordered_map<const StoredTensor*, bool> used;
  for (const Part& part : tensor.parts) used[FirstStored(part.leaf)] = false;
  for (const Part& part : kept) used[FirstStored(part.leaf)] = true;
  std::vector<StoredPtr> remaining;
  bool keeping = true;
  for (StoredPtr& stored : tensor.stored) {
    // What travels with a weight's codes follows them in the list.
    if (const auto found = used.find(stored.get()); found != used.end()) keeping = found->second;
    if (keeping) remaining.push_back(std::move(stored));
  }
  tensor.stored = std::move(remaining);
}

void Take(LogicalTensor& tensor, size_t dim, const std::vector<Interval>& intervals) {
  if (intervals.size() == 1 && intervals[0] == Interval{0, tensor.shape[dim]}) return;
  CheckArrangeable(tensor);
  std::vector<Part> parts;
  int64_t position = 0;
  for (const Interval& interval : intervals) {
    const Progression taken{interval.start, interval.size(), interval.step};
    for (const Part& part : tensor.parts) {
      const std::optional<Overlap> overlap = FindOverlap(part.spans[dim].indices, taken);
      if (!overlap) continue;
      Part& cut = parts.emplace_back(part);
      cut.Keep(dim, overlap->in_first);
      cut.spans[dim].indices = Progression{position, taken.count}.At(overlap->in_second);
    }
    position += taken.count;
  }
  DropUnusedStored(tensor, parts);
  tensor.parts = std::move(parts);
  tensor.shape[dim] = position;
}

// Adds all of `next` but its parts, which are to take up `size` more indices of `dim`.
void Extend(LogicalTensor& joined, const LogicalTensor& next, size_t dim, int64_t size,
            const std::string& name) {
  const bool first_quantized = joined.role == Role::kPlain && next.role == Role::kDequantized;
  MergeKinds(joined, next);
  joined.stored.insert(first_quantized ? joined.stored.begin() : joined.stored.end(),
                       next.stored.begin(), next.stored.end());
  joined.shape[dim] += size;
  if (!CheckedByteCount(joined.shape, ElementSize(joined.dtype))) {
    Fail(ErrorKind::kInvalidArgument, "", "tensor {} would be impossibly large", Quoted(name));
  }
}

LogicalTensor Finished(LogicalTensor joined, std::string name) {
  FlatMap<const StoredTensor*, bool> seen(joined.stored.size());
  std::erase_if(joined.stored,
                [&](const auto& one) { return !seen.Insert(one.get(), true).second; });
  joined.name = std::move(name);
  return joined;
}

// As Part::InsertDimension on a copy, with no list allocated twice. Models stack 10^5 of them.
Part WithDimension(const Part& part, size_t dim, int64_t index) {
  Part copy{.leaf = part.leaf, .leaf_origin = part.leaf_origin};
  copy.spans.reserve(part.spans.size() + 1);
  copy.spans = part.spans;
  copy.leaf_axes.reserve(part.spans.size() + 1);
  copy.leaf_axes = part.leaf_axes;
  copy.InsertDimension(dim, index);
  return copy;
}

}  // namespace

void CheckArrangeable(const LogicalTensor& tensor) {
  if (IsBitPacked(tensor.dtype)) {
    Fail(ErrorKind::kUnsupported, "", "tensor {} is {}, which can only be copied whole",
         Quoted(tensor.name), DTypeName(tensor.dtype));
  }
}

LogicalTensor Concatenated(std::string name, std::vector<LogicalTensor> tensors, size_t dim) {
  LogicalTensor joined = std::move(tensors.front());
  CheckArrangeable(joined);
  for (LogicalTensor& next : std::span(tensors).subspan(1)) {
    CheckFits(joined, next, dim);
    for (Part& part : next.parts) {
      joined.parts.emplace_back(std::move(part)).spans[dim].indices.start += joined.shape[dim];
    }
    Extend(joined, next, dim, next.shape[dim], name);
  }
  return Finished(std::move(joined), std::move(name));
}

LogicalTensor Stacked(std::string name, std::span<const LogicalTensor* const> tensors, size_t dim) {
  const LogicalTensor& first = *tensors.front();
  if (first.shape.size() == kMaxRank) {
    Fail(ErrorKind::kUnsupported, "", "tensor {} would have too many dimensions", Quoted(name));
  }
  CheckArrangeable(first);
  LogicalTensor joined = Unsqueezed(first, dim);
  joined.parts.reserve(tensors.size());
  for (const LogicalTensor* next : tensors.subspan(1)) {
    CheckFits(first, *next, kMaxRank);
    for (const Part& part : next->parts) {
      joined.parts.push_back(WithDimension(part, dim, joined.shape[dim]));
    }
    Extend(joined, *next, dim, 1, name);
  }
  return Finished(std::move(joined), std::move(name));
}

LogicalTensor Selected(LogicalTensor tensor, const Selection& selection) {
  for (size_t d = 0; d < selection.size(); ++d) Take(tensor, d, selection[d]);
  return tensor;
}

LogicalTensor Narrowed(LogicalTensor tensor, size_t dim, int64_t start, int64_t stop) {
  Take(tensor, dim, {{start, stop}});
  return tensor;
}

LogicalTensor Unsqueezed(LogicalTensor tensor, size_t dim) {
  tensor.shape.insert(tensor.shape.begin() + static_cast<ptrdiff_t>(dim), 1);
  for (Part& part : tensor.parts) part.InsertDimension(dim, 0);
  return tensor;
}

LogicalTensor Indexed(LogicalTensor tensor, size_t dim, int64_t index) {
  CheckArrangeable(tensor);
  Take(tensor, dim, {{index, index + 1}});
  tensor.shape.erase(tensor.shape.begin() + static_cast<ptrdiff_t>(dim));
  for (Part& part : tensor.parts) part.EraseDimension(dim);
  return tensor;
}

}  // namespace tensorhaul::views
