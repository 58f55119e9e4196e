#include "tensorhaul/internal/batch_reader.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "api/view.h"
#include "base/fail.h"
#include "exec/prefetch.h"
#include "exec/reader.h"
#include "plan/request.h"
#include "plan/tiling.h"
#include "views/arrange.h"

namespace tensorhaul::internal {
namespace {

constexpr int64_t kAlignment = 16;
// A piece of this share of a batch travels alone, so that it can go straight to its place.
constexpr int64_t kLargeShare = 16;
constexpr int64_t kTaskBytes = int64_t{2} << 20;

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

bool AnyVerifies(std::span<const BatchRequest> requests) {
  return std::ranges::any_of(requests,
                             [](const auto& r) { return r.tensor.state().source->verify; });
}

}  // namespace

struct BatchReader::State {
  exec::IntegrityCheck integrity;
  std::map<size_t, Item> items{};  // By first request.
  std::vector<size_t> first_equal{};
  std::vector<Batch> batches{};
  bool whole = true;  // No request is for a part of a tensor.

  void Divide(int64_t batch_bytes) {
    // For each set of receivers, the batch that still takes small pieces.
    std::map<std::vector<int64_t>, size_t> open;
    for (auto& [request, item] : items) {
      if (ElementCount(item.tensor.shape) == 0) continue;
      integrity.Expect(item.tensor);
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

BatchReader::BatchReader(std::span<const BatchRequest> requests, int64_t batch_bytes)
    : state_(new State{exec::IntegrityCheck(AnyVerifies(requests))}) {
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
  state_->Divide(batch_bytes);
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
  struct Task {
    const Item* item;
    Box box;
    std::byte* out;
  };
  std::vector<Task> tasks;
  int64_t end = 0;
  for (const Piece& piece : batches()[batch].pieces) {
    const Item& item = state_->items.at(piece.request);
    const int64_t width = ElementSize(item.dtype);
    // The padding may be sent to others, and must not show what the buffer held.
    std::memset(buffer.data() + end, 0, piece.offset - end);
    end = piece.offset + (ElementCount(piece.shape) * width);
    const int64_t task_bytes = plan::GoodSlabBytes(item.tensor, 4 * kTaskBytes);
    const plan::Slabs slabs(piece.shape, std::max(task_bytes, kTaskBytes) / width);
    for (int64_t s = 0; s < slabs.count(); ++s) {
      Box box = slabs.At(s);
      std::byte* const out = buffer.data() + piece.offset + (slabs.Start(box) * width);
      for (size_t d = 0; d < box.origin.size(); ++d) box.origin[d] += piece.origin[d];
      tasks.push_back({&item, std::move(box), out});
    }
  }
  exec::Job running(job, end);
  const auto extents_of = [&](int64_t i) {
    return plan::ExtentsOf(tasks[i].item->tensor, tasks[i].box);
  };
  const auto run = [&](int64_t i, exec::TileBuffers& buffers) {
    const auto& [item, box, out] = tasks[i];
    const auto bytes =
        exec::ReadBox(item->tensor, box, item->dtype, out, buffers, state_->integrity);
    if (bytes.data() != out) std::ranges::copy(bytes, out);
    running.AddProgress(std::ssize(bytes));
  };
  running.ParallelFor(std::ssize(tasks), run, exec::PrefetchExtents(extents_of, state_->whole));
}

void BatchReader::Finish(const JobOptions& job) {
  int64_t total = 0;
  for (const Batch& batch : batches()) total += batch.bytes;
  exec::Job running(job, total);
  state_->integrity.Finish(running);
}

}  // namespace tensorhaul::internal
