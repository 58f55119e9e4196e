#include "exec/scatter.h"

#include <algorithm>

namespace tensorhaul::exec {
namespace {

// Picks a share's bytes out of a range of its tensor's. They are one range of the share's too.
class Picker {
 public:
  Picker(const TensorSpec& spec, const Selection& selection)
      : selection_(selection), strides_(RowMajorStrides(spec.shape)) {
    const Dims shape = SelectedShape(selection);
    own_strides_ = RowMajorStrides(shape);
    for (size_t d = 0; d < shape.size(); ++d) {
      strides_[d] *= ElementSize(spec.dtype);
      own_strides_[d] *= ElementSize(spec.dtype);
      if (shape[d] != spec.shape[d]) last_cut_ = d;
    }
  }

  // Returns the bytes, in `buffer` unless they are one run, and their offset in the share.
  std::pair<std::span<const std::byte>, int64_t> Pick(int64_t offset,
                                                      std::span<const std::byte> bytes,
                                                      Scratch& buffer) {
    if (!last_cut_) return {bytes, offset};
    offset_ = offset;
    bytes_ = bytes;
    buffer_ = &buffer;
    Visit(0, 0, 0);
    return {picked_, own_offset_};
  }

 private:
  void Visit(size_t d, int64_t base, int64_t own_base) {
    const int64_t end = offset_ + std::ssize(bytes_);
    for (const Interval& interval : selection_[d]) {
      const int64_t start = base + (interval.start * strides_[d]);
      const int64_t from = std::max(start, offset_);
      const int64_t to = std::min(base + (interval.stop * strides_[d]), end);
      if (from < to && d == last_cut_) {
        Append(bytes_.subspan(from - offset_, to - from), own_base + from - start);
      } else if (from < to) {
        for (int64_t i = (from - start) / strides_[d]; start + (i * strides_[d]) < to; ++i) {
          Visit(d + 1, start + (i * strides_[d]), own_base + (i * own_strides_[d]));
        }
      }
      own_base += interval.size() * own_strides_[d];
    }
  }

  void Append(std::span<const std::byte> run, int64_t own_offset) {
    if (picked_.empty()) {
      picked_ = run;
      own_offset_ = own_offset;
      return;
    }
    if (gathered_ == nullptr) {
      gathered_ = buffer_->Get(std::ssize(bytes_));
      std::ranges::copy(picked_, gathered_);
    }
    std::ranges::copy(run, gathered_ + picked_.size());
    picked_ = {gathered_, picked_.size() + run.size()};
  }

  const Selection& selection_;
  Dims strides_;  // In bytes, as are the share's own.
  Dims own_strides_;
  std::optional<size_t> last_cut_;

  int64_t offset_ = 0;
  std::span<const std::byte> bytes_;
  Scratch* buffer_ = nullptr;
  std::byte* gathered_ = nullptr;
  std::span<const std::byte> picked_;
  int64_t own_offset_ = 0;
};

}  // namespace

void Scatter(const Producers& producers, const std::vector<std::vector<Share>>& shares,
             bool check_records, const JobOptions& options) {
  const std::vector<TensorSpec> specs = SpecsOf(producers);
  int64_t total = 0;
  for (const TensorSpec& spec : specs) total += spec.size_bytes;
  Job job(options, total);
  IntegrityCheck integrity(check_records);
  std::vector<size_t> all;
  std::vector<size_t> first_output = {0};
  for (const auto& producer : producers) {
    integrity.Expect(producer->input());
    all.push_back(all.size());
    first_output.push_back(first_output.back() + producer->specs().size());
  }
  const auto emit = [&](size_t producer, size_t output, int64_t offset,
                        std::span<const std::byte> bytes) {
    output += first_output[producer];
    Scratch gathered;
    for (const Share& share : shares[output]) {
      const auto [picked, at] =
          Picker(specs[output], share.selection).Pick(offset, bytes, gathered);
      if (picked.empty()) continue;
      for (const auto& [file, start] : share.places) file->WriteAt(start + at, picked);
    }
    job.AddProgress(std::ssize(bytes));
  };
  // The other half of the budget is for gathering.
  RunProducers(producers, all, job.slab_budget() / 2, job, integrity, emit);
  integrity.Finish(job);
}

}  // namespace tensorhaul::exec
