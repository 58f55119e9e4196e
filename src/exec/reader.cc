#include "exec/reader.h"

#include <algorithm>

#include "base/fail.h"
#include "exec/decoder.h"
#include "kernels/kernels.h"

namespace tensorhaul::exec {
namespace {

// Above this, a job's output would not stay in the cache anyway.
constexpr int64_t kStreamingBytes = int64_t{8} << 20;
// A thread takes this much at a time, so that two rarely fault on the same huge page.
constexpr int64_t kTaskBytes = int64_t{8} << 20;

void RunTiles(const plan::Block& block, int64_t first, int64_t end, const TileContext& context) {
  try {
    for (int64_t i = first; i < end; ++i) {
      (block.quantized != nullptr ? RunQuantizedTile : RunStoredTile)(block, block.Tile(i),
                                                                      context);
    }
  } catch (const Error& error) {
    throw Error(error.kind(), "",
                fmt::format("{} (reading tensor {})", error.what(), Quoted(*block.name)),
                error.system_error());
  }
  if (context.stream) kernels::BestKernels().fence();
}

// Where the bytes that a plan would copy already lie in order, or null.
const std::byte* FindInMemory(const plan::Plan& plan) {
  if (plan.size() != 1 || plan[0].chunk == nullptr) return nullptr;
  const plan::Block& block = plan[0];
  const std::byte* const memory = block.chunk->source->memory();
  const bool unchanged = block.dtype == block.destination_dtype && !block.chunk->fixups.any() &&
                         block.strides == Dims{1} && block.destination_strides == Dims{1};
  return memory != nullptr && unchanged ? memory + block.offset : nullptr;
}

}  // namespace

void RunPlan(plan::Plan plan, bool check_records, const JobOptions& options) {
  plan::SortByPosition(plan);
  int64_t total = 0;
  for (const plan::Block& block : plan) total += block.destination_bytes();
  Job job(options, total);
  Audit audit(check_records);
  audit.Expect(plan);

  const int64_t task_bytes = std::min(kTaskBytes, total / job.threads() / 4);
  const auto tiles_per_task = [&](const plan::Block& block) {
    const int64_t tile_bytes = ElementCount(block.tile) * ElementSize(block.destination_dtype);
    return std::max<int64_t>(task_bytes / tile_bytes, 1);
  };
  std::vector<int64_t> first_task = {0};
  for (const plan::Block& block : plan) {
    first_task.push_back(first_task.back() + CeilDiv(block.TileCount(), tiles_per_task(block)));
  }
  job.ParallelFor(first_task.back(), [&](int64_t task, Worker& worker) {
    const size_t b = std::ranges::upper_bound(first_task, task) - first_task.begin() - 1;
    const plan::Block& block = plan[b];
    const int64_t first = (task - first_task[b]) * tiles_per_task(block);
    const int64_t end = std::min(first + tiles_per_task(block), block.TileCount());
    RunTiles(block, first, end, {worker, audit, total >= kStreamingBytes});
    job.AddProgress(block.destination_bytes() / block.TileCount() * (end - first));
  });
  audit.Finish(job);
}

std::span<const std::byte> ReadBox(const views::LogicalTensor& tensor, const Box& box, DType dtype,
                                   std::byte* buffer, Worker& worker, Audit& audit) {
  plan::Plan plan;
  plan::AddRead(plan, tensor, plan::SelectBox(box), {buffer, dtype, box.shape});
  const size_t bytes = ElementCount(box.shape) * ElementSize(dtype);
  if (const std::byte* found = FindInMemory(plan)) return {found, bytes};
  for (const plan::Block& block : plan)
    RunTiles(block, 0, block.TileCount(), {worker, audit, false});
  return {buffer, bytes};
}

}  // namespace tensorhaul::exec
