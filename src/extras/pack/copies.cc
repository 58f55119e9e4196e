#include "extras/pack/copies.h"

#include <algorithm>

#include "base/thresholds.h"
#include "exec/reader.h"
#include "exec/task_loop.h"
#include "kernels/kernels.h"

namespace tensorhaul::pack {
namespace {

constexpr int64_t kStepBytes = int64_t{2} << 20;
// A shorter piece gains nothing from stores that bypass the cache.
constexpr int64_t kNonTemporalPiece = int64_t{32} << 10;

}  // namespace

void Copies::Add(Bytes from, std::byte* to) {
  if (from.data() == to) return;
  piece_bytes_ += std::ssize(from);
  pieces_.push_back({from, to});
}

void Copies::AddStrided(const ConstTensorView& from, std::byte* to) {
  strided_.push_back(
      views::LogicalTensor::Of(std::make_shared<StoredTensor>(StoredTensor::InMemory("", from))));
  plan::AddRead(plan_, strided_.back(), SelectAll(from.shape), {to, from.dtype, from.shape});
}

void Copies::Run(const JobOptions& options) {
  const bool is_large = piece_bytes_ >= CurrentThresholds().non_temporal_bytes;
  const kernels::Kernels& kernels = kernels::BestKernels();
  exec::Work work;
  work.items.reserve(pieces_.size());
  for (const Piece& piece : pieces_) {
    work.items.push_back({CeilDiv(std::ssize(piece.from), kStepBytes), std::ssize(piece.from)});
  }
  work.run = [&](size_t piece, int64_t step, const exec::StepContext&) {
    const auto& [from, to] = pieces_[piece];
    const int64_t at = step * kStepBytes;
    const int64_t size = std::min(kStepBytes, std::ssize(from) - at);
    kernels.copy_rows({from.data() + at, 0}, {to + at, 0}, 1, size,
                      is_large && size >= kNonTemporalPiece);
    return size;
  };
  exec::Job job(options, piece_bytes_);
  exec::RunWork(work, job);
  if (!plan_.empty()) exec::RunPlan(std::move(plan_), {}, options);
}

}  // namespace tensorhaul::pack
