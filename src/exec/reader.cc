#include "exec/reader.h"

#include "base/fail.h"
#include "base/thresholds.h"
#include "exec/tile.h"
#include "plan/byte_ranges.h"

namespace tensorhaul::exec {
namespace {

// Returns the bytes that it wrote.
int64_t RunNamedTile(const plan::Copy& copy, int64_t index, const TileContext& context) {
  const Box tile = copy.Tile(index);
  try {
    RunTile(copy, tile, context);
  } catch (const Error& error) {
    throw Error(error.kind(), "",
                fmt::format("{} (reading tensor {})", error.what(), Quoted(*copy.name)),
                error.system_error());
  }
  return ElementCount(tile.shape) * ElementSize(copy.destination_dtype);
}

void RunCopies(const plan::Plan& plan, const TileContext& context) {
  context.step.job.Poll();
  for (const plan::Copy& copy : plan) {
    for (int64_t i = 0, count = copy.TileCount(); i < count; ++i) RunNamedTile(copy, i, context);
  }
}

int64_t RunLateCopy(const plan::Copy& late, const TileContext& context) {
  late.chunk->locator->Prepare(*late.chunk, context.step.batch);
  const plan::Plan placed = {plan::Placed(late)};
  context.integrity.ExpectLate(placed);
  RunCopies(placed, context);
  return late.destination_bytes();
}

}  // namespace

void RunPlan(plan::Plan plan, PlanOptions how, const JobOptions& options) {
  plan::SortByPosition(plan);
  // It holds no slabs.
  Work work{.most_task_bytes = int64_t{8} << 20, .fetched_share = 0.75};
  work.items.reserve(plan.size());
  int64_t total = 0;
  for (const plan::Copy& copy : plan) {
    work.items.push_back({copy.TileCount(), copy.destination_bytes()});
    total += work.items.back().bytes;
  }
  Job job(options, total);
  IntegrityCheck integrity(how.check_records, how.checks_begun);
  integrity.Expect(plan);

  const bool non_temporal = total >= CurrentThresholds().non_temporal_bytes;
  work.batch = {.mapping_bytes = job.slab_budget(),
                .reads_around = total >= integrity.file_bytes() / 2};
  work.add_ranges = [&](size_t copy, const Interval& tiles, io::RangeList& ranges) {
    plan::AddRanges(ranges, plan[copy], tiles);
  };
  work.run = [&](size_t copy, int64_t tile, const StepContext& step) {
    const TileContext context{step, integrity, non_temporal, how.fresh_memory};
    return plan[copy].is_late ? RunLateCopy(plan[copy], context)
                              : RunNamedTile(plan[copy], tile, context);
  };
  RunWork(work, job);
  integrity.Finish(job);
}

std::span<const std::byte> ReadBox(const views::LogicalTensor& tensor, const Box& box, DType dtype,
                                   std::byte* buffer, const StepContext& step,
                                   IntegrityCheck& integrity) {
  const int64_t bytes = ElementCount(box.shape) * ElementSize(dtype);
  const TileContext context{step, integrity, bytes >= CurrentThresholds().non_temporal_bytes};
  // The caller may read more before it uses the result.
  const TileContext lasting{.step = step, .integrity = integrity, .may_move_window = false};
  const std::byte* found = nullptr;
  plan::PlanInPieces(tensor, box, dtype, buffer, [&](const plan::Plan& plan) {
    if (plan.size() == 1 && plan[0].destination_bytes() == bytes) {
      found = FindWhole(plan, lasting);
      if (found != nullptr) return false;
    }
    RunCopies(plan, context);
    return true;
  });
  return {found != nullptr ? found : buffer, static_cast<size_t>(bytes)};
}

void CopyBox(const views::LogicalTensor& tensor, const Box& box, DType dtype, std::byte* out,
             const StepContext& step, IntegrityCheck& integrity, bool non_temporal) {
  plan::PlanInPieces(tensor, box, dtype, out, [&](const plan::Plan& plan) {
    RunCopies(plan, {step, integrity, non_temporal});
    return true;
  });
}

}  // namespace tensorhaul::exec
