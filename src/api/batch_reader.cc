#include "tensorhaul/internal/batch_reader.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "api/view.h"
#include "base/fail.h"
#include "exec/locate.h"
#include "exec/reader.h"
#include "exec/task_loop.h"
#include "plan/byte_ranges.h"
#include "plan/request.h"
#include "plan/tiling.h"
#include "views/arrange.h"

namespace tensorhaul::internal {
namespace {

constexpr int64_t kAlignment = 16;
// A piece of this share of a batch travels alone, so that it can go straight to its place.
constexpr int64_t kLargeShare = 16;
constexpr int64_t kMostSlabBytes = int64_t{8} << 20;

// What one or more equal requests want.
struct Item {
  views::LogicalTensor tensor;
  DType dtype;
  std::vector<int64_t> receivers{};
};

std::pair<std::string, Dims> KeyOf(const BatchRequest& request) {
  const views::LogicalTensor& tensor = request.tensor.state().tensor;
  Dims numbers = tensor.shape;
  numbers.push_back(-1 - static_cast<int64_t>(request.dtype));
  for (const auto& intervals : request.selection.value_or(SelectAll(tensor.shape))) {
    for (const Interval& i : intervals) numbers.insert(numbers.end(), {i.start, i.stop, i.step});
    numbers.push_back(-1);
  }
  return {tensor.name, std::move(numbers)};
}

Item MakeItem(const BatchRequest& request) {
  const auto& [source, tensor] = request.tensor.state();
  auto problem =
      request.selection ? plan::CheckSelection(tensor, *request.selection) : std::nullopt;
  if (!problem) problem = plan::CheckDType(tensor, request.dtype);
  if (problem) throw Error(ErrorKind::kInvalidArgument, source->catalog.path, *problem);
  views::CheckArrangeable(tensor);
  return {views::Selected(tensor, request.selection.value_or(Selection())), request.dtype};
}

// As strict as the strictest of the requests' checkpoints.
exec::IntegrityCheck CheckFor(std::span<const BatchRequest> requests) {
  bool verify = false;
  bool checks_begun = false;
  for (const BatchRequest& request : requests) {
    const api::OpenedCheckpoint& source = *request.tensor.state().source;
    verify = verify || source.options.verify;
    checks_begun = checks_begun || source.checks_begun;
  }
  return exec::IntegrityCheck(verify, checks_begun);
}

}  // namespace

struct BatchReader::State {
  exec::IntegrityCheck integrity;
  std::map<size_t, Item> items{};  // By first request.
  std::vector<size_t> first_equal{};
  std::vector<Batch> batches{};
  bool whole = true;  // No request is for a part of a tensor.

  void Divide(int64_t batch_bytes, const JobOptions& job) {
    exec::Job planning(job, 0);
    // For each set of receivers, the batch that still takes small pieces.
    std::map<std::vector<int64_t>, size_t> open;
    for (auto& [request, item] : items) {
      if (ElementCount(item.tensor.shape) == 0) continue;
      integrity.Expect(item.tensor, &planning);
      std::ranges::sort(item.receivers);
      item.receivers.erase(std::ranges::unique(item.receivers).begin(), item.receivers.end());
      const int64_t width = ElementSize(item.dtype);
      const plan::Slabs slabs(item.tensor.shape, batch_bytes / width);
      for (int64_t s = 0; s < slabs.count(); ++s) {
        Box box = slabs.At(s);
        const int64_t bytes = ElementCount(box.shape) * width;
        size_t index = batches.size();
        if (bytes < batch_bytes / kLargeShare) {
          size_t& last = open.try_emplace(item.receivers, index).first->second;
          if (last != index && batches[last].bytes + kAlignment + bytes > batch_bytes) last = index;
          index = last;
        }
        if (index == batches.size()) batches.push_back({item.receivers});
        Batch& batch = batches[index];
        const int64_t offset = CeilDiv(batch.bytes, kAlignment) * kAlignment;
        batch.pieces.push_back({request, std::move(box.origin), std::move(box.shape), offset});
        batch.bytes = offset + bytes;
      }
    }
  }
};

BatchReader::BatchReader(std::span<const BatchRequest> requests, int64_t batch_bytes,
                         const JobOptions& job)
    : state_(new State{CheckFor(requests)}) {
  if (batch_bytes < kAlignment) {
    Fail(ErrorKind::kInvalidArgument, "", "a batch must hold at least {} bytes", kAlignment);
  }
  std::map<std::pair<std::string, Dims>, size_t> known;
  for (size_t i = 0; i < requests.size(); ++i) {
    const size_t first = known.try_emplace(KeyOf(requests[i]), i).first->second;
    if (first == i) state_->items.emplace(i, MakeItem(requests[i]));
    state_->items.at(first).receivers.push_back(requests[i].receiver);
    state_->first_equal.push_back(first);
    if (requests[i].selection) state_->whole = false;
  }
  exec::ChunkFinder chunks;
  for (const auto& [request, item] : state_->items) chunks.Add(item.tensor);
  chunks.Locate(job);
  state_->Divide(batch_bytes, job);
}

BatchReader::BatchReader(BatchReader&&) noexcept = default;
BatchReader& BatchReader::operator=(BatchReader&&) noexcept = default;
BatchReader::~BatchReader() = default;

const std::vector<BatchReader::Batch>& BatchReader::batches() const { return state_->batches; }
const std::vector<size_t>& BatchReader::first_equal() const { return state_->first_equal; }

void BatchReader::Read(size_t batch, std::span<std::byte> buffer, const JobOptions& job) {
  if (batch >= batches().size() || std::ssize(buffer) < batches()[batch].bytes) {
    Fail(ErrorKind::kInvalidArgument, "", "there is no batch {} that fits {} bytes", batch,
         buffer.size());
  }
  const std::vector<Piece>& pieces = batches()[batch].pieces;
  std::vector<plan::Slabs> slabs;
  exec::Work work{.batch = {.reads_around = state_->whole}};
  int64_t end = 0;
  for (const Piece& piece : pieces) {
    const Item& item = state_->items.at(piece.request);
    const int64_t width = ElementSize(item.dtype);
    // The padding may be sent to others, and must not show what the buffer held.
    std::memset(buffer.data() + end, 0, piece.offset - end);
    end = piece.offset + (ElementCount(piece.shape) * width);
    slabs.emplace_back(piece.shape, plan::GoodSlabBytes(item.tensor, kMostSlabBytes) / width);
    work.items.push_back({slabs.back().count(), end - piece.offset});
  }
  const auto box_of = [&](size_t p, int64_t slab) {
    Box box = slabs[p].At(slab);
    for (size_t d = 0; d < box.origin.size(); ++d) box.origin[d] += pieces[p].origin[d];
    return box;
  };
  work.add_ranges = [&](size_t p, const Interval& steps, io::RangeList& ranges) {
    for (int64_t slab = steps.start; slab < steps.stop; ++slab) {
      plan::AddRanges(ranges, state_->items.at(pieces[p].request).tensor, box_of(p, slab));
    }
  };
  work.run = [&](size_t p, int64_t slab, const exec::StepContext& context) {
    const Item& item = state_->items.at(pieces[p].request);
    const int64_t width = ElementSize(item.dtype);
    const int64_t offset = pieces[p].offset + (slabs[p].Start(slabs[p].At(slab)) * width);
    const Box box = box_of(p, slab);
    exec::CopyBox(item.tensor, box, item.dtype, &buffer[offset], context, state_->integrity);
    return ElementCount(box.shape) * width;
  };
  exec::Job running(job, end);
  exec::RunWork(work, running);
}

void BatchReader::Finish(const JobOptions& job) {
  int64_t total = 0;
  for (const Batch& batch : batches()) total += batch.bytes;
  exec::Job running(job, total);
  state_->integrity.Finish(running);
}

}  // namespace tensorhaul::internal
