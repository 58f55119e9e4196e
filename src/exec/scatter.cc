#include "exec/scatter.h"

#include <algorithm>
#include <unordered_set>

#include "exec/task_loop.h"
#include "plan/byte_ranges.h"
#include "plan/tiling.h"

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

Dims KeyOf(const Selection& part) {
  Dims key;
  for (const auto& intervals : part) {
    for (const Interval& interval : intervals)
      key.insert(key.end(), {interval.start, interval.stop});
    key.push_back(-1);
  }
  return key;
}

}  // namespace

Scatter::Scatter(const Producers& producers, IntegrityCheck& integrity)
    : producers_(producers), integrity_(integrity), has_run_(producers.size()) {
  for (size_t p = 0; p < producers.size(); ++p) {
    plan::FailIfUnreadable(producers[p]->input());
    first_tensor_.push_back(specs_.size());
    std::ranges::move(producers[p]->specs(), std::back_inserter(specs_));
    producer_of_.resize(specs_.size(), p);
  }
}

int64_t Scatter::Add(size_t tensor, Selection part, const Place& place) {
  const TensorSpec& spec = specs_[tensor];
  const int64_t bytes =
      part.empty() ? spec.size_bytes : ElementCount(SelectedShape(part)) * ElementSize(spec.dtype);
  std::map<Dims, Share>& shares = shares_[tensor];
  if (shares.empty()) wanted_tensors_.push_back(tensor);
  Dims key = KeyOf(part);
  // The ranks come in order, so a new share is usually the last.
  const auto share =
      shares.try_emplace(shares.end(), std::move(key), Share{std::move(part), bytes});
  share->second.places.push_back(place);
  has_streamed_file_ = has_streamed_file_ || place.file->is_streamed();
  return bytes;
}

int64_t Scatter::Deliver(size_t tensor, int64_t offset, std::span<const std::byte> bytes) const {
  const auto shares = shares_.find(tensor);
  if (shares == shares_.end()) return 0;
  int64_t written = 0;
  Scratch gathered;
  for (const auto& [key, share] : shares->second) {
    const auto [picked, at] =
        share.part.empty() ? std::pair(bytes, offset)
                           : Picker(specs_[tensor], share.part).Pick(offset, bytes, gathered);
    if (picked.empty()) continue;
    for (const Place& place : share.places) {
      if (place.crc != nullptr) place.crc->Add(picked, share.bytes - at - std::ssize(picked));
      place.file->WriteAt(place.offset + at, picked);
      written += std::ssize(picked);
    }
  }
  return written;
}

void Scatter::Run(Job& job) {
  const bool gathers = std::ranges::any_of(
      shares_, [](const auto& shares) { return !shares.second.rbegin()->first.empty(); });
  // A part that is not one run is gathered, in a buffer as large as the producer's.
  const int64_t budget = job.slab_budget() / (gathers ? 2 : 1);
  // What the longest slabs leave of the budget may be mapped.
  Work work{.batch = {.mapping_bytes = budget - plan::kLongestSlab}};
  // What is fetched out of order waits in a streamed file's parts too.
  if (has_streamed_file_) work.fetched_share = 0.3;
  std::vector<size_t> order;
  std::unordered_set<size_t> seen;
  for (const size_t tensor : wanted_tensors_) {
    const size_t p = producer_of_[tensor];
    if (!seen.insert(p).second) continue;
    job.Poll();
    const views::LogicalTensor& input = producers_[p]->input();
    if (has_run_[p]) {
      // The same values are about to be cast again.
      integrity_.overflows().Forget(input.name);
    } else {
      integrity_.Expect(input, &job);
    }
    has_run_[p] = true;
    order.push_back(p);
    work.items.push_back({producers_[p]->Divide(budget), input.size_bytes()});
  }
  work.add_ranges = [&](size_t i, const Interval& steps, io::RangeList& ranges) {
    const Producer& producer = *producers_[order[i]];
    for (int64_t step = steps.start; step < steps.stop; ++step) {
      plan::AddRanges(ranges, producer.input(), producer.BoxOf(step));
    }
  };
  work.run = [&](size_t i, int64_t step, const StepContext& context) {
    int64_t written = 0;
    const auto emit = [&](size_t output, int64_t offset, std::span<const std::byte> bytes) {
      written += Deliver(first_tensor_[order[i]] + output, offset, bytes);
    };
    producers_[order[i]]->Produce(step, context, integrity_, emit);
    return written;
  };
  RunWork(work, job);
  wanted_tensors_.clear();
  shares_ = {};
}

}  // namespace tensorhaul::exec
