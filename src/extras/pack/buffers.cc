// The packed buffer: u32 count, count x (u32 offset, u32 size), then the frames.

#include <algorithm>
#include <cstring>

#include "base/dims.h"
#include "base/fail.h"
#include "base/little_endian.h"
#include "extras/pack/copies.h"
#include "extras/pack/wire.h"
#include "io/source.h"

namespace tensorhaul::pack {
namespace {

using Payload = Parts::Payload;

constexpr int64_t TableSize(int64_t frames) { return 4 + (8 * frames); }

int64_t RoundUp(int64_t value, int64_t power_of_two) {
  return (value + power_of_two - 1) & -power_of_two;
}

void Store32(std::byte* at, int64_t value) {
  for (int i = 0; i < 4; ++i) at[i] = static_cast<std::byte>(value >> (8 * i));
}

int64_t Load32(Bytes buffer, int64_t at) {
  return static_cast<int64_t>(ReadLittle(AsText(buffer.subspan(at, 4))));
}

// Frames in the order that they are packed.
struct Contents {
  Payload first;
  std::span<const Payload> others;

  Contents(Bytes head, std::span<const Payload> rest) : others(rest) { first.bytes = head; }
  explicit Contents(const Parts& parts) : Contents(io::AsBytes(parts.head), parts.payloads) {}

  int64_t count() const { return 1 + std::ssize(others); }
  const Payload& operator[](int64_t i) const { return i == 0 ? first : others[i - 1]; }
};

// Calls place(i, end of the frame before, offset) for each frame, and returns the buffer's size.
template <typename Place>
int64_t LayOut(const Contents& frames, const Place& place) {
  int64_t end = TableSize(frames.count());
  int64_t widest = 1;
  for (int64_t i = 0; i < frames.count(); ++i) {
    const int64_t size = std::ssize(frames[i].bytes);
    widest = std::max(widest, frames[i].alignment);
    // As with a struct, the whole is a multiple of the widest alignment, so that like buffers stay
    // aligned end to end. The gap comes before the last frame: a cut in it could not be noticed.
    const int64_t offset = i + 1 < frames.count() ? RoundUp(end, frames[i].alignment)
                                                  : RoundUp(end + size, widest) - size;
    if (offset > kMaxField || size > kMaxField) {
      Fail(ErrorKind::kUnsupported, "",
           "frame {} would have {} bytes at offset {}, but a packed buffer's offsets and sizes "
           "must be under 4 GiB; split the value",
           i, size, offset);
    }
    place(i, end, offset);
    end = offset + size;
  }
  return end;
}

int64_t SizeOf(const Contents& frames) {
  return LayOut(frames, [](int64_t, int64_t, int64_t) {});
}

// Writes the table and the padding, and leaves the frames to `copies`.
void Write(const Contents& frames, std::byte* buffer, Copies& copies) {
  Store32(buffer, frames.count());
  LayOut(frames, [&](int64_t i, int64_t gap, int64_t offset) {
    Store32(buffer + TableSize(i), offset);
    Store32(buffer + TableSize(i) + 4, std::ssize(frames[i].bytes));
    std::memset(buffer + gap, 0, offset - gap);
    if (frames[i].strided.data != nullptr) {
      copies.AddStrided(frames[i].strided, buffer + offset);
    } else {
      copies.Add(frames[i].bytes, buffer + offset);
    }
  });
}

struct Range {
  uintptr_t begin;
  uintptr_t end;
  size_t index;
};

Range RangeOf(const void* data, int64_t size, size_t index) {
  const auto begin = reinterpret_cast<uintptr_t>(data);
  return {begin, begin + size, index};
}

// Sorts the ranges, and returns the first that the next one overlaps.
auto FindOverlap(std::vector<Range>& ranges) {
  if (!std::ranges::is_sorted(ranges, {}, &Range::begin)) {
    std::ranges::sort(ranges, {}, &Range::begin);
  }
  return std::ranges::adjacent_find(ranges,
                                    [](const Range& a, const Range& b) { return a.end > b.begin; });
}

void CheckBuffers(std::span<const Contents> batch, std::span<const std::span<std::byte>> buffers) {
  std::vector<Range> written;
  written.reserve(batch.size());
  for (size_t i = 0; i < batch.size(); ++i) {
    const int64_t size = SizeOf(batch[i]);
    if (std::ssize(buffers[i]) < size) {
      Fail(ErrorKind::kInvalidArgument, "", "buffer {} is too short: it has {} bytes and needs {}",
           i, buffers[i].size(), size);
    }
    written.push_back(RangeOf(buffers[i].data(), size, i));
  }
  if (const auto first = FindOverlap(written); first != written.end()) {
    Fail(ErrorKind::kInvalidArgument, "", "buffers {} and {} overlap", first[0].index,
         first[1].index);
  }
  for (size_t i = 0; i < batch.size(); ++i) {
    LayOut(batch[i], [&](int64_t frame, int64_t, int64_t offset) {
      const auto& [bytes, alignment, strided] = batch[i][frame];
      const bool dense = strided.data == nullptr;
      if (bytes.empty() || (dense && bytes.data() == buffers[i].data() + offset)) return;
      const int64_t extent =
          dense ? std::ssize(bytes)
                : StridedExtent(strided.shape, strided.strides) * ElementSize(strided.dtype);
      const Range read = RangeOf(bytes.data(), extent, i);
      const auto next = std::ranges::upper_bound(written, read.begin, {}, &Range::end);
      if (next != written.end() && next->begin < read.end) {
        Fail(ErrorKind::kInvalidArgument, "",
             "buffer {} overlaps frame {} of value {}, which packing would overwrite", next->index,
             frame, i);
      }
    });
  }
}

void Pack(std::span<const Contents> batch, std::span<const std::span<std::byte>> buffers,
          const JobOptions& job) {
  CheckBuffers(batch, buffers);
  Copies copies;
  for (size_t i = 0; i < batch.size(); ++i) Write(batch[i], buffers[i].data(), copies);
  copies.Run(job);
}

std::vector<Payload> Unaligned(std::span<const Bytes> frames) {
  std::vector<Payload> payloads;
  payloads.reserve(frames.size());
  for (const Bytes frame : frames) payloads.push_back({frame});
  return payloads;
}

}  // namespace

int64_t Message::PackedSize() const { return SizeOf(Contents(Parts(*this))); }

void PackBatch(std::span<const Message> messages, std::span<const std::span<std::byte>> buffers,
               const JobOptions& job) {
  if (messages.size() != buffers.size()) {
    Fail(ErrorKind::kInvalidArgument, "", "there are {} values but {} buffers", messages.size(),
         buffers.size());
  }
  std::vector<Contents> batch;
  batch.reserve(messages.size());
  for (const Message& message : messages) batch.emplace_back(Parts(message));
  Pack(batch, buffers, job);
}

int64_t PackedSize(std::span<const Bytes> frames) {
  if (frames.empty()) return TableSize(0);
  return SizeOf({frames[0], Unaligned(frames.subspan(1))});
}

void PackFrames(std::span<const Bytes> frames, std::span<std::byte> buffer, const JobOptions& job) {
  if (frames.empty()) {
    if (std::ssize(buffer) < TableSize(0)) {
      Fail(ErrorKind::kInvalidArgument, "", "the buffer is too short: it has {} bytes and needs 4",
           buffer.size());
    }
    Store32(buffer.data(), 0);
    return;
  }
  const std::vector<Payload> others = Unaligned(frames.subspan(1));
  const Contents contents{frames[0], others};
  Pack({&contents, 1}, {&buffer, 1}, job);
}

std::vector<Bytes> UnpackFrames(Bytes buffer) {
  const int64_t count = std::ssize(buffer) >= TableSize(0) ? Load32(buffer, 0) : 0;
  if (TableSize(count) > std::ssize(buffer)) {
    Fail(ErrorKind::kTruncated, "", "truncated: the table ends at byte {}; the buffer has {}",
         TableSize(count), buffer.size());
  }
  std::vector<Bytes> frames;
  frames.reserve(count);
  std::vector<Range> taken;
  taken.reserve(count);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t offset = Load32(buffer, TableSize(i));
    const int64_t size = Load32(buffer, TableSize(i) + 4);
    if (offset + size > std::ssize(buffer)) {
      Fail(ErrorKind::kTruncated, "", "truncated: frame {} ends at byte {}; the buffer has {}", i,
           offset + size, buffer.size());
    }
    frames.push_back(buffer.subspan(offset, size));
    if (size == 0) continue;
    if (offset < TableSize(count)) {
      Fail(ErrorKind::kCorrupt, "", "frame {} starts at byte {}, inside the table", i, offset);
    }
    taken.push_back(RangeOf(frames.back().data(), size, i));
  }
  if (const auto first = FindOverlap(taken); first != taken.end()) {
    Fail(ErrorKind::kCorrupt, "", "frames {} and {} overlap", first[0].index, first[1].index);
  }
  return frames;
}

}  // namespace tensorhaul::pack
