#include "exec/reader.h"

#include <algorithm>

#include "base/fail.h"
#include "exec/decode/dequantize_tile.h"
#include "exec/prefetch.h"
#include "kernels/kernels.h"

namespace tensorhaul::exec {
namespace {

// Above this, a job's output would not stay in the cache anyway.
constexpr int64_t kNonTemporalBytes = int64_t{8} << 20;
constexpr int64_t kPrefetchBytes = int64_t{1} << 20;

// Several tasks for each thread, but large ones, so that two rarely fault on the same huge page.
int64_t TaskBytes(int64_t total, int64_t threads) {
  const int64_t share = CeilDiv(total, threads);
  return std::min(share, std::clamp(share / 4, int64_t{2} << 20, int64_t{8} << 20));
}

void RunTiles(const plan::Copy& copy, int64_t first, int64_t end, const TileContext& context) {
  try {
    for (int64_t i = first; i < end; ++i) {
      (copy.quantized != nullptr ? RunQuantizedTile : RunStoredTile)(copy, copy.Tile(i), context);
    }
  } catch (const Error& error) {
    throw Error(error.kind(), "",
                fmt::format("{} (reading tensor {})", error.what(), Quoted(*copy.name)),
                error.system_error());
  }
}

// Cuts a plan's tiles, in order, into tasks of about equal output. Small tensors share a task.
class Tasks {
 public:
  Tasks(const plan::Plan& plan, int64_t task_bytes) : plan_(plan) {
    int64_t room = 0;
    for (size_t b = 0; b < plan.size(); ++b) {
      const int64_t count = plan[b].TileCount();
      const int64_t tile_bytes = CeilDiv(plan[b].destination_bytes(), count);
      for (int64_t tile = 0; tile < count;) {
        if (room <= 0) {
          starts_.push_back({b, tile});
          room = std::max<int64_t>(task_bytes, 1);
        }
        const int64_t taken = std::min(count - tile, CeilDiv(room, tile_bytes));
        tile += taken;
        room -= taken * tile_bytes;
      }
    }
    starts_.push_back({plan.size(), 0});
  }

  int64_t count() const { return std::ssize(starts_) - 1; }

  // Calls visit(block, first tile, end) for each block of a task.
  template <typename Visit>
  void ForEachCopy(int64_t task, const Visit& visit) const {
    const Start end = starts_[task + 1];
    for (Start at = starts_[task]; at < end; at = {at.copy + 1, 0}) {
      const plan::Copy& copy = plan_[at.copy];
      visit(copy, at.tile, at.copy == end.copy ? end.tile : copy.TileCount());
    }
  }

 private:
  struct Start {
    size_t copy;
    int64_t tile;
    auto operator<=>(const Start&) const = default;
  };

  const plan::Plan& plan_;
  std::vector<Start> starts_;
};

}  // namespace

void RunPlan(plan::Plan plan, PlanOptions how, const JobOptions& options) {
  plan::SortByPosition(plan);
  int64_t total = 0;
  for (const plan::Copy& copy : plan) total += copy.destination_bytes();
  Job job(options, total);
  IntegrityCheck integrity(how.check_records);
  integrity.Expect(plan);

  const Tasks tasks(plan, TaskBytes(total, job.threads()));
  const bool non_temporal = total >= kNonTemporalBytes;
  const auto extents_of = [&](int64_t task) {
    plan::Extents extents;
    tasks.ForEachCopy(task, [&](const plan::Copy& copy, int64_t first, int64_t end) {
      plan::AddExtents(extents, copy, first, end);
    });
    return extents;
  };
  const auto run = [&](int64_t task, TileBuffers& buffers) {
    MappedRangeCache mapped_ranges(total < kPrefetchBytes ? plan::Extents() : extents_of(task),
                                   job.slab_budget());
    tasks.ForEachCopy(task, [&](const plan::Copy& copy, int64_t first, int64_t end) {
      RunTiles(copy, first, end,
               {buffers, integrity, non_temporal, how.fresh_memory, &mapped_ranges});
      job.AddProgress(copy.destination_bytes() / copy.TileCount() * (end - first));
    });
    if (non_temporal) kernels::BestKernels().fence();
  };
  job.ParallelFor(tasks.count(), run,
                  total < kPrefetchBytes
                      ? Prefetch()
                      : PrefetchExtents(extents_of, total >= integrity.file_bytes() / 2));
  integrity.Finish(job);
}

std::span<const std::byte> ReadBox(const views::LogicalTensor& tensor, const Box& box, DType dtype,
                                   std::byte* buffer, TileBuffers& buffers,
                                   IntegrityCheck& integrity) {
  plan::Plan plan;
  plan::AddRead(plan, tensor, plan::SelectBox(box), {buffer, dtype, box.shape});
  const size_t bytes = ElementCount(box.shape) * ElementSize(dtype);
  const TileContext context{buffers, integrity};
  if (const std::byte* found = FindWhole(plan, context)) return {found, bytes};
  for (const plan::Copy& copy : plan) RunTiles(copy, 0, copy.TileCount(), context);
  return {buffer, bytes};
}

}  // namespace tensorhaul::exec
