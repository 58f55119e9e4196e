#include "plan/read_plan.h"

#include <algorithm>
#include <unordered_map>

#include "base/fail.h"
#include "plan/tiling.h"
#include "views/low_rank.h"

namespace tensorhaul::plan {
namespace {

using views::Progression;

// Evenly spaced indices along one dimension, and the destination's indices that they go to.
struct Run {
  Progression from;
  Progression to;
};
using Runs = std::vector<Run>;

// What is wanted of one leaf, along each of the leaf's dimensions.
struct Wanted {
  std::vector<Runs> runs;
  Dims destination_strides;
  std::byte* destination;
  DType destination_dtype;
  const std::string* name;
  const std::function<void()>* poll = nullptr;
  // If set, nothing is planned, and this gets the chunks that planning would have to locate.
  std::vector<const Chunk*>* unlocated = nullptr;
  bool allows_late = false;
};

// Adds an index to a run if it continues it, so that an interleaved shard is read in one pass.
bool Extend(Run& run, int64_t index) {
  if (run.from.count == 1 && index > run.from.start) run.from.step = index - run.from.start;
  const bool continues = index == run.from.at(run.from.count);
  if (continues) run.to.count = ++run.from.count;
  return continues;
}

Runs ToRuns(const std::vector<Interval>& intervals) {
  Runs runs;
  int64_t position = 0;
  for (const Interval& interval : intervals) {
    const int64_t count = interval.size();
    if (count > 0 && (count > 1 || runs.empty() || !Extend(runs.back(), interval.start))) {
      runs.push_back({{interval.start, count, count > 1 ? interval.step : 1}, {position, count}});
    }
    position += count;
  }
  return runs;
}

// The indices that are among `kept`, each replaced by its counterpart in `renumbered`.
Runs Clip(const Runs& runs, const Progression& kept, const Progression& renumbered) {
  Runs clipped;
  for (const Run& run : runs) {
    if (const auto overlap = views::FindOverlap(run.from, kept)) {
      clipped.push_back({renumbered.At(overlap->in_second), run.to.At(overlap->in_first)});
    }
  }
  return clipped;
}

// Calls `finish` with a copy for each choice of one run per dimension.
template <typename Finish>
void ForEachCopy(const std::vector<Runs>& runs, const Wanted& wanted, const Finish& finish) {
  const size_t rank = runs.size();
  Dims counts(rank);
  for (size_t d = 0; d < rank; ++d) counts[d] = std::ssize(runs[d]);
  if (ElementCount(counts) == 0) return;
  Dims choice(rank, 0);
  do {
    if (wanted.poll != nullptr) (*wanted.poll)();
    Copy copy{.name = wanted.name,
              .shape = Dims(rank),
              .strides = Dims(rank),
              .origin = Dims(rank),
              .destination = wanted.destination,
              .destination_dtype = wanted.destination_dtype,
              .destination_strides = wanted.destination_strides};
    for (size_t d = 0; d < rank; ++d) {
      const Run& run = runs[d][choice[d]];
      copy.origin[d] = run.from.start;
      copy.shape[d] = run.from.count;
      copy.strides[d] = run.from.step;
      copy.destination +=
          run.to.start * wanted.destination_strides[d] * ElementSize(wanted.destination_dtype);
      copy.destination_strides[d] *= run.to.step;
    }
    finish(std::move(copy));
  } while (Advance(choice, counts));
}

bool CanBeLate(const Chunk& listed, DType dtype, const std::vector<Runs>& runs) {
  constexpr int64_t kMostBytes = int64_t{4} << 20;
  if (!listed.is_unlocated() || !listed.source->costs().is_remote) return false;
  for (size_t d = 0; d < runs.size(); ++d) {
    if (runs[d].size() > 1 || runs[d][0].from.count != listed.box.shape[d]) return false;
  }
  const auto range = listed.locator->Enclosing(listed);
  // The elements lie outside the range if several chunks share a header.
  return range && range->size <= kMostBytes &&
         range->size > ElementCount(listed.box.shape) * ElementSize(dtype);
}

void AddChunk(Plan& plan, const Chunk& listed, DType dtype, const Wanted& wanted) {
  std::vector<Runs> runs(wanted.runs.size());
  for (size_t d = 0; d < runs.size(); ++d) {
    const int64_t size = listed.box.shape[d];
    runs[d] = Clip(wanted.runs[d], {listed.box.origin[d], size}, {0, size});
    if (runs[d].empty()) return;
  }
  const bool is_late = wanted.allows_late && CanBeLate(listed, dtype, runs);
  if (wanted.unlocated != nullptr) {
    if (listed.is_unlocated() && !is_late) wanted.unlocated->push_back(&listed);
    return;
  }
  ForEachCopy(runs, wanted, [&](Copy copy) {
    copy.chunk = &listed;
    copy.dtype = dtype;
    if (is_late) {
      copy.is_late = true;
      copy.offset = listed.locator->position();
      copy.tile = copy.shape;
    }
    plan.push_back(is_late ? std::move(copy) : Placed(std::move(copy)));
  });
}

Box Bounds(const std::vector<Runs>& runs) {
  Box box;
  for (const Runs& along : runs) {
    int64_t start = along.front().from.start;
    int64_t stop = start;
    for (const Run& run : along) {
      start = std::min(start, run.from.start);
      stop = std::max(stop, run.from.at(run.from.count - 1) + 1);
    }
    box.origin.push_back(start);
    box.shape.push_back(stop - start);
  }
  return box;
}

void AddLeaf(Plan& plan, const views::Leaf& leaf, const Wanted& wanted) {
  if (leaf.quantized && wanted.unlocated != nullptr) {
    for (const StoredTensor* input : leaf.quantized->inputs())
      AddUnlocated(*wanted.unlocated, *input);
  } else if (leaf.quantized) {
    ForEachCopy(wanted.runs, wanted, [&](Copy copy) {
      copy.quantized = leaf.quantized.get();
      TileQuantized(copy);
      plan.push_back(std::move(copy));
    });
  } else if (leaf.sum && wanted.unlocated != nullptr) {
    std::vector<const views::LogicalTensor*> inputs = leaf.sum->adapter();
    inputs.push_back(&leaf.sum->base);
    for (const views::LogicalTensor* input : inputs) {
      AddUnlocated(*wanted.unlocated, *input, SelectAll(input->shape));
    }
  } else if (leaf.sum) {
    ForEachCopy(wanted.runs, wanted, [&](Copy copy) {
      copy.sum = leaf.sum.get();
      TileSum(copy);
      plan.push_back(std::move(copy));
    });
  } else if (leaf.chunk_index) {
    for (const size_t i : leaf.chunk_index->Meeting(Bounds(wanted.runs))) {
      AddChunk(plan, leaf.stored->chunks[i], leaf.stored->dtype, wanted);
    }
  } else {
    for (const auto& chunk : leaf.stored->chunks) AddChunk(plan, chunk, leaf.stored->dtype, wanted);
  }
}

// Translates the runs into the coordinates of the part's leaf. False if they miss the part.
bool MapToLeaf(const views::Part& part, const std::vector<Runs>& runs, const Dims& strides,
               Wanted& wanted) {
  wanted.runs.resize(part.leaf_origin.size());
  wanted.destination_strides.assign(part.leaf_origin.size(), 0);
  for (size_t d = 0; d < runs.size(); ++d) {
    const int64_t axis = part.leaf_axes[d];
    const bool is_new = axis == views::Part::kNewAxis;
    const auto& [indices, leaf_step] = part.spans[d];
    Runs clipped =
        Clip(runs[d], indices, {is_new ? 0 : part.leaf_origin[axis], indices.count, leaf_step});
    if (clipped.empty()) return false;
    if (is_new) {
      wanted.destination +=
          clipped[0].to.start * strides[d] * ElementSize(wanted.destination_dtype);
    } else {
      wanted.runs[axis] = std::move(clipped);
      wanted.destination_strides[axis] = strides[d];
    }
  }
  for (size_t axis = 0; axis < wanted.runs.size(); ++axis) {
    if (wanted.runs[axis].empty()) wanted.runs[axis] = {{{part.leaf_origin[axis], 1}, {0, 1}}};
  }
  return true;
}

// A selection may name one index of a new axis several times; each is then planned alone.
void AddPart(Plan& plan, const views::Part& part, const std::vector<Runs>& runs,
             const Dims& strides, const Wanted& base) {
  for (size_t d = 0; d < runs.size(); ++d) {
    if (part.leaf_axes[d] != views::Part::kNewAxis || runs[d].size() < 2) continue;
    std::vector<Runs> alone = runs;
    for (const Run& run : Clip(runs[d], part.spans[d].indices, part.spans[d].indices)) {
      alone[d] = {run};
      AddPart(plan, part, alone, strides, base);
    }
    return;
  }
  Wanted wanted = base;
  if (MapToLeaf(part, runs, strides, wanted)) AddLeaf(plan, part.leaf, wanted);
}

void AddParts(Plan& plan, const views::LogicalTensor& tensor, const Selection& selection,
              const Dims& strides, const Wanted& base) {
  std::vector<Runs> runs;
  runs.reserve(selection.size());
  for (const auto& intervals : selection) runs.push_back(ToRuns(intervals));
  for (const views::Part& part : tensor.parts) AddPart(plan, part, runs, strides, base);
}

void CollectUnlocated(std::vector<const Chunk*>& chunks, const views::LogicalTensor& tensor,
                      const Selection& selection, bool allows_late) {
  const auto may_be_deferred = [](const StoredPtr& stored) {
    return stored->chunks.size() > 1 || std::ranges::any_of(stored->chunks, &Chunk::is_unlocated);
  };
  if (std::ranges::none_of(tensor.stored, may_be_deferred)) return;
  Plan unused;
  AddParts(unused, tensor, selection, Dims(selection.size(), 0),
           {{}, {}, nullptr, tensor.dtype, &tensor.name, nullptr, &chunks, allows_late});
}

int64_t ElementsIn(std::span<const Copy> copies) {
  int64_t elements = 0;
  for (const Copy& copy : copies) elements += ElementCount(copy.shape);
  return elements;
}

// Parts and chunks never overlap, so the right count means that each element is written once.
void CheckCovered(int64_t covered, const Dims& shape, const std::string& name) {
  if (covered != ElementCount(shape)) {
    Fail(ErrorKind::kCorrupt, "", "the files hold {} of the {} elements wanted of tensor {}",
         covered, ElementCount(shape), Quoted(name));
  }
}

std::vector<Runs> RunsOf(const Box& box) {
  std::vector<Runs> runs;
  runs.reserve(box.shape.size());
  for (size_t d = 0; d < box.shape.size(); ++d) {
    runs.push_back({{{box.origin[d], box.shape[d]}, {0, box.shape[d]}}});
  }
  return runs;
}

Plan PlanBox(const StoredTensor& tensor, const Box& box, Wanted wanted) {
  wanted.runs = RunsOf(box);
  Plan plan;
  for (const Chunk& chunk : tensor.chunks) AddChunk(plan, chunk, tensor.dtype, wanted);
  CheckCovered(ElementsIn(plan), box.shape, tensor.name);
  return plan;
}

// The destination of plans that are never run.
std::byte nowhere{};

std::pair<const io::Source*, int64_t> Position(const Copy& copy) {
  if (copy.chunk != nullptr) return {copy.chunk->source.get(), copy.offset};
  const StoredTensor& main =
      copy.sum != nullptr ? *copy.sum->base.stored.front() : *copy.quantized->codes.tensor;
  const Chunk& first = main.chunks.front();
  return {first.source.get(), first.offset};
}

}  // namespace

int64_t Copy::TileCount() const {
  int64_t count = 1;
  for (size_t d = 0; d < shape.size(); ++d) count *= CeilDiv(shape[d], tile[d]);
  return count;
}

Box Copy::Tile(int64_t index) const { return GridCell(shape, tile, index); }

void FailIfUnreadable(const views::LogicalTensor& tensor) {
  for (const StoredPtr& stored : tensor.stored) {
    if (!stored->unreadable.empty()) {
      Fail(ErrorKind::kUnsupported, "", "tensor {} cannot be read: {}", Quoted(stored->name),
           stored->unreadable);
    }
  }
}

void AddRead(Plan& plan, const views::LogicalTensor& tensor, const Selection& selection,
             const TensorView& destination, const std::function<void()>& poll) {
  FailIfUnreadable(tensor);
  if (ElementCount(destination.shape) == 0) return;
  const Dims strides =
      destination.strides.empty() ? RowMajorStrides(destination.shape) : destination.strides;
  const Wanted base{{},
                    {},
                    static_cast<std::byte*>(destination.data),
                    destination.dtype,
                    &tensor.name,
                    poll ? &poll : nullptr,
                    nullptr,
                    true};
  const size_t first = plan.size();
  AddParts(plan, tensor, selection, strides, base);
  CheckCovered(ElementsIn(std::span(plan).subspan(first)), destination.shape, tensor.name);
}

void AddUnlocated(std::vector<const Chunk*>& chunks, const StoredTensor& tensor) {
  for (const Chunk& chunk : tensor.chunks) {
    if (chunk.is_unlocated()) chunks.push_back(&chunk);
  }
}

void AddUnlocated(std::vector<const Chunk*>& chunks, const views::LogicalTensor& tensor,
                  const Selection& selection) {
  CollectUnlocated(chunks, tensor, selection, false);
}

void AddUnlocatedOfRead(std::vector<const Chunk*>& chunks, const views::LogicalTensor& tensor,
                        const Selection& selection) {
  CollectUnlocated(chunks, tensor, selection, true);
}

Copy Placed(Copy late) {
  Copy copy = std::move(late);
  const Chunk& chunk = copy.chunk->Known();
  copy.is_late = false;
  copy.chunk = &chunk;
  copy.offset = chunk.offset + (Dot(copy.origin, chunk.strides) * ElementSize(copy.dtype));
  for (size_t d = 0; d < copy.shape.size(); ++d) {
    copy.strides[d] *= copy.shape[d] > 1 ? chunk.strides[d] : 0;
  }
  TileStored(copy);
  return copy;
}

std::array<std::pair<const views::LogicalTensor*, Box>, 3> InputsOf(const views::LowRankSum& sum,
                                                                    const Box& box) {
  return {{{&sum.base, box},
           {&sum.left, {{box.origin[0], 0}, {box.shape[0], sum.rank()}}},
           {&sum.right, {{0, box.origin[1]}, {sum.rank(), box.shape[1]}}}}};
}

Plan PlanStoredBox(const StoredTensor& tensor, const Box& box, DType dtype, void* out) {
  return PlanBox(
      tensor, box,
      {{}, RowMajorStrides(box.shape), static_cast<std::byte*>(out), dtype, &tensor.name});
}

void PlanInPieces(const views::LogicalTensor& tensor, const Box& box, DType dtype, void* out,
                  const PlanConsumer& consume) {
  constexpr size_t kPieceCopies = 512;
  FailIfUnreadable(tensor);
  if (ElementCount(box.shape) == 0) return;
  const Dims strides = out != nullptr ? RowMajorStrides(box.shape) : Dims(box.shape.size(), 0);
  const Wanted base{
      {}, {}, out != nullptr ? static_cast<std::byte*>(out) : &nowhere, dtype, &tensor.name};
  const std::vector<Runs> runs = RunsOf(box);
  Plan plan;
  int64_t covered = 0;
  for (const views::Part& part : tensor.parts) {
    if (plan.size() >= kPieceCopies) {
      covered += ElementsIn(plan);
      if (!consume(std::exchange(plan, {}))) return;
    }
    AddPart(plan, part, runs, strides, base);
  }
  CheckCovered(covered + ElementsIn(plan), box.shape, tensor.name);
  consume(plan);
}

Plan PlanWithoutDestination(const StoredTensor& tensor, const Box& box) {
  return PlanBox(tensor, box,
                 {{}, Dims(box.shape.size(), 0), &nowhere, tensor.dtype, &tensor.name});
}

void SortByPosition(Plan& plan) {
  if (plan.size() < 2) return;
  std::unordered_map<const io::Source*, size_t> turn;
  std::vector<std::tuple<size_t, int64_t, size_t>> keys;
  keys.reserve(plan.size());
  for (const Copy& copy : plan) {
    const auto [source, offset] = Position(copy);
    keys.emplace_back(turn.try_emplace(source, turn.size()).first->second, offset, keys.size());
  }
  std::ranges::sort(keys);
  Plan sorted;
  sorted.reserve(plan.size());
  for (const auto& key : keys) sorted.push_back(std::move(plan[std::get<2>(key)]));
  plan = std::move(sorted);
}

}  // namespace tensorhaul::plan
