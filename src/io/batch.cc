#include "io/batch.h"

#include <algorithm>
#include <utility>

#include "base/thresholds.h"
#include "tensorhaul/error.h"

namespace tensorhaul::io {
namespace {

constexpr int64_t kLongestMapping = int64_t{16} << 20;

std::pair<uintptr_t, int64_t> StartOf(const Range& range) {
  return {reinterpret_cast<uintptr_t>(range.source), range.offset};
}

int64_t TotalSize(const std::vector<Range>& ranges) {
  int64_t bytes = 0;
  for (const Range& range : ranges) bytes += range.size;
  return bytes;
}

// At most `most` bytes of one of the sorted ranges, from `wanted` on. Empty if none holds it.
Range PartAround(const std::vector<Range>& sorted, const Range& wanted, int64_t most) {
  const auto after = std::ranges::upper_bound(sorted, StartOf(wanted), {}, StartOf);
  if (after == sorted.begin() || !after[-1].Contains(wanted) || wanted.size > most) return {};
  const Range& around = after[-1];
  const int64_t start = std::max(around.offset, std::min(wanted.offset, around.end() - most));
  return {wanted.source, start, std::min(most, around.end() - start)};
}

}  // namespace

Batch::Batch(RangeList wanted, const BatchOptions& options, Scratch memory)
    : options_(options), buffer_memory_(std::move(memory)) {
  RangeList buffered;
  std::erase_if(wanted, [&](const StridedRange& ranges) {
    const Source& source = *ranges.first.source;
    if (source.memory() != nullptr) return true;
    const bool is_buffered = options.buffers_all || source.costs().has_latency;
    if (is_buffered) buffered.push_back(ranges);
    return is_buffered;
  });
  SortRanges(wanted);
  regions_ = DenseRegions(wanted);
  requests_ = MergeRequests(buffered, options.most_gap_bytes);
  // More requests at once are better than a window, which asks for its parts in turn.
  const auto is_remote = [](const Range& range) { return range.source->costs().is_remote; };
  for (int64_t gap = std::min(options.buffer_bytes / 16, options.most_gap_bytes);
       gap > ReadCosts().gap_bytes && TotalSize(requests_) > options.buffer_bytes &&
       std::ranges::any_of(requests_, is_remote);
       gap /= 4) {
    requests_ = MergeRequests(buffered, gap);
  }
}

// Waits for the last byte of the longest region, and tells whether it had to.
bool Batch::EndOfRegionsIsCold() const {
  if (TotalSize(regions_) < CurrentThresholds().prefetch_bytes) return false;
  const Range& longest =
      *std::ranges::max_element(regions_.rbegin(), regions_.rend(), {}, &Range::size);
  return longest.source->IsCold(longest.end() - 1);
}

bool Batch::IsCold() const {
  const auto waits = [](const Range& range) { return range.source->costs().has_latency; };
  return std::ranges::any_of(requests_, waits) || EndOfRegionsIsCold();
}

void Batch::Fetch() {
  for (const auto& [source, offset, size] : regions_) {
    source->Prefetch(offset, size,
                     options_.reads_around && size >= CurrentThresholds().prefetch_bytes);
  }
  FillBuffers();
  EndOfRegionsIsCold();
}

// If not all requests fit, the shortest get half of the memory, and the window gets the rest.
void Batch::FillBuffers() {
  if (std::exchange(is_filled_, true) || requests_.empty()) return;
  const int64_t total = TotalSize(requests_);
  const int64_t room = total <= options_.buffer_bytes ? total : options_.buffer_bytes / 2;
  std::byte* const memory = buffer_memory_.Get(room);
  std::ranges::sort(requests_, {}, &Range::size);
  auto request = requests_.begin();
  for (int64_t used = 0; request != requests_.end() && request->size <= room - used; ++request) {
    buffers_.push_back({*request, memory + used});
    used += request->size;
  }
  requests_.erase(requests_.begin(), request);
  std::ranges::sort(requests_, {}, StartOf);
  std::ranges::sort(buffers_, {}, [](const Buffer& buffer) { return StartOf(buffer.range); });

  for (auto first = buffers_.begin(), last = first; first != buffers_.end(); first = last) {
    const Source* const source = first->range.source;
    std::vector<Source::Request> reads;
    for (; last != buffers_.end(); ++last) {
      const auto& [own, offset, size] = last->range;
      if (own != source && !(own->costs().is_remote && source->costs().is_remote)) break;
      reads.push_back({offset, std::span(last->data, size), own});
    }
    try {
      source->ReadBatch(reads);
    } catch (const Error&) {
      for (Buffer& buffer : std::span(first, last)) buffer.failure = std::current_exception();
    }
  }
}

const std::byte* Batch::Find(const Range& range) {
  if (const std::byte* memory = range.source->memory()) return memory + range.offset;
  FillBuffers();
  const auto after = std::ranges::upper_bound(
      buffers_, StartOf(range), {}, [](const Buffer& buffer) { return StartOf(buffer.range); });
  if (after == buffers_.begin() || !after[-1].range.Contains(range)) return nullptr;
  const Buffer& buffer = after[-1];
  if (buffer.failure) std::rethrow_exception(buffer.failure);
  return buffer.data + (range.offset - buffer.range.offset);
}

void Batch::MoveWindow(const Range& range) {
  mapped_.reset();
  window_data_ = nullptr;
  window_ = {};
  if (const Range part = PartAround(requests_, range, options_.buffer_bytes / 2); part.size > 0) {
    const std::span memory(window_memory_.Get(part.size), part.size);
    part.source->ReadAt(part.offset, memory);
    window_ = part;
    window_data_ = memory.data();
    return;
  }
  const int64_t longest = std::min(kLongestMapping, options_.mapping_bytes - (2 * kHugePage));
  const Range part = PartAround(regions_, range, longest);
  if (part.size < CurrentThresholds().mapping_bytes) return;
  window_ = part;
  mapped_ = part.source->Map(part.offset, part.size);
  if (mapped_ != nullptr) window_data_ = mapped_->data();
}

const std::byte* Batch::FindInWindow(const Range& range) {
  if (mapped_ != nullptr && mapped_->IsWantedBack()) {
    mapped_.reset();
    window_data_ = nullptr;
  }
  if (const std::byte* found = Find(range)) return found;
  if (!window_.Contains(range)) MoveWindow(range);
  return window_data_ != nullptr ? window_data_ + (range.offset - window_.offset) : nullptr;
}

void Batch::Read(const Source& source, int64_t offset, std::span<std::byte> out) {
  if (const std::byte* found = Find({&source, offset, std::ssize(out)})) {
    std::copy_n(found, out.size(), out.begin());
  } else {
    source.ReadAt(offset, out);
  }
}

}  // namespace tensorhaul::io
