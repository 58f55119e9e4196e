#include "api/batches/batch_work.h"

#include <algorithm>
#include <memory>

#include "base/thresholds.h"
#include "exec/reader.h"
#include "plan/byte_ranges.h"
#include "plan/tiling.h"
#include "quant/tables.h"

namespace tensorhaul::api {
namespace {

constexpr int64_t kMostSlabBytes = int64_t{8} << 20;
// Exponents pass through a thread's own buffer.
constexpr int64_t kMostExponentSlabBytes = int64_t{512} << 10;

// Reads a segment into its buffer, a slab at a time.
class SegmentReader {
 public:
  // `padding` starts where the segment before it ends.
  SegmentReader(const BatchSegment& segment, std::byte* buffer, int64_t padding)
      : segment_(&segment),
        out_(buffer + segment.offset),
        padding_(buffer + padding),
        slabs_(segment.box.shape, SlabBytes(segment) / ElementSize(segment.dtype)) {}

  int64_t steps() const { return slabs_.count(); }

  void AddRanges(const Interval& steps, io::RangeList& ranges) const {
    for (int64_t step = steps.start; step < steps.stop; ++step) {
      plan::AddRanges(ranges, *segment_->tensor, BoxOf(step));
    }
  }

  int64_t Run(int64_t step, const exec::StepContext& context, exec::IntegrityCheck& integrity,
              bool non_temporal) const {
    // The padding may be sent to others, and must not show what the buffer held.
    if (step == 0) std::fill(padding_, out_, std::byte{0});
    const views::LogicalTensor& tensor = *segment_->tensor;
    const int64_t width = ElementSize(segment_->dtype);
    const Box box = BoxOf(step);
    const int64_t count = ElementCount(box.shape);
    std::byte* const out = out_ + (slabs_.Start(slabs_.At(step)) * width);
    if (const quant::Encoding* weight = segment_->exponents_of) {
      std::byte* const buffer = context.buffers.slab.Get(count);
      quant::WidenExponents(*weight,
                            exec::ReadBox(tensor, box, tensor.dtype, buffer, context, integrity),
                            reinterpret_cast<uint16_t*>(out));
    } else {
      exec::CopyBox(tensor, box, segment_->dtype, out, context, integrity, non_temporal);
    }
    return count * width;
  }

 private:
  static int64_t SlabBytes(const BatchSegment& segment) {
    return plan::GoodSlabBytes(
        *segment.tensor, segment.exponents_of != nullptr ? kMostExponentSlabBytes : kMostSlabBytes);
  }

  Box BoxOf(int64_t step) const {
    Box box = slabs_.At(step);
    for (size_t d = 0; d < box.origin.size(); ++d) box.origin[d] += segment_->box.origin[d];
    return box;
  }

  const BatchSegment* segment_;
  std::byte* out_;
  std::byte* padding_;
  plan::Slabs slabs_;
};

}  // namespace

exec::Work BatchWork(const BatchLayout& layout,
                     std::span<const internal::BatchReader::Buffer> buffers,
                     exec::IntegrityCheck& integrity) {
  exec::Work work{.most_task_bytes = kMostSlabBytes};
  int64_t total = 0;
  const auto readers = std::make_shared<std::vector<SegmentReader>>();
  for (size_t stage = 0; stage < buffers.size(); ++stage) {
    int64_t end = 0;
    for (const BatchSegment& segment : layout.segments(buffers[stage].batch)) {
      readers->emplace_back(segment, buffers[stage].memory.data(), end);
      work.items.push_back({readers->back().steps(), segment.bytes(), stage});
      end = segment.offset + segment.bytes();
    }
    total += end;
  }
  work.add_ranges = [readers](size_t item, const Interval& steps, io::RangeList& ranges) {
    (*readers)[item].AddRanges(steps, ranges);
  };
  const bool non_temporal = total >= CurrentThresholds().non_temporal_bytes;
  work.run = [readers, &integrity, non_temporal](size_t item, int64_t step,
                                                 const exec::StepContext& context) {
    return (*readers)[item].Run(step, context, integrity, non_temporal);
  };
  return work;
}

}  // namespace tensorhaul::api
