#include "extras/pack/copies.h"

#include <algorithm>

#include "exec/reader.h"
#include "kernels/kernels.h"

namespace tensorhaul::pack {
namespace {

constexpr int64_t kTaskBytes = int64_t{2} << 20;
// Stores bypass the cache if the output would not stay in it, and the piece is long enough to gain.
constexpr int64_t kNonTemporalTotal = int64_t{8} << 20;
constexpr int64_t kNonTemporalPiece = int64_t{32} << 10;

}  // namespace

void Copies::Add(Bytes from, std::byte* to) {
  if (from.data() == to) return;
  piece_bytes_ += std::ssize(from);
  for (int64_t at = 0; at < std::ssize(from); at += kTaskBytes) {
    pieces_.push_back({from.subspan(at, std::min(kTaskBytes, std::ssize(from) - at)), to + at});
  }
}

void Copies::AddStrided(const ConstTensorView& from, std::byte* to) {
  strided_.push_back(
      views::LogicalTensor::Of(std::make_shared<StoredTensor>(StoredTensor::InMemory("", from))));
  plan::AddRead(plan_, strided_.back(), SelectAll(from.shape), {to, from.dtype, from.shape});
}

void Copies::Run(const JobOptions& options) {
  std::vector<size_t> first_piece = {0};
  int64_t task_bytes = 0;
  for (size_t i = 0; i < pieces_.size(); ++i) {
    task_bytes += std::ssize(pieces_[i].from);
    if (task_bytes < kTaskBytes && i + 1 < pieces_.size()) continue;
    first_piece.push_back(i + 1);
    task_bytes = 0;
  }
  const kernels::Kernels& kernels = kernels::BestKernels();
  exec::Job job(options, piece_bytes_);
  job.ParallelFor(std::ssize(first_piece) - 1, [&](int64_t task, exec::TileBuffers&) {
    int64_t done = 0;
    for (size_t i = first_piece[task]; i < first_piece[task + 1]; ++i) {
      const auto& [from, to] = pieces_[i];
      const bool non_temporal =
          piece_bytes_ >= kNonTemporalTotal && std::ssize(from) >= kNonTemporalPiece;
      kernels.copy_rows({from.data(), 0}, {to, 0}, 1, std::ssize(from), non_temporal);
      done += std::ssize(from);
    }
    kernels.fence();
    job.AddProgress(done);
  });
  if (!plan_.empty()) exec::RunPlan(std::move(plan_), {}, options);
}

}  // namespace tensorhaul::pack
