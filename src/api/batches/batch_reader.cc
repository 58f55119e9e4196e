#include "tensorhaul/internal/batch_reader.h"

#include <algorithm>
#include <map>

#include "api/batches/batch_work.h"
#include "api/view.h"
#include "base/fail.h"
#include "exec/locate.h"
#include "exec/run_ahead.h"
#include "plan/request.h"
#include "views/arrange.h"

namespace tensorhaul::internal {
namespace {

// What one or more equal requests want.
struct Item {
  views::LogicalTensor tensor;
  DType dtype;
  bool may_stay_encoded;
  std::vector<int64_t> receivers{};
};

std::pair<std::string, Dims> KeyOf(const BatchRequest& request) {
  const views::LogicalTensor& tensor = request.tensor.state().tensor;
  Dims numbers = tensor.shape;
  numbers.push_back(-1 - static_cast<int64_t>(request.dtype));
  numbers.push_back(request.may_stay_encoded ? 1 : 0);
  if (!request.selection) return {tensor.name, std::move(numbers)};
  for (const auto& intervals : *request.selection) {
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
  return {views::Selected(tensor, request.selection.value_or(Selection())), request.dtype,
          request.may_stay_encoded};
}

void CheckDestination(const BatchRequest& request, const Item& item) {
  if (request.destination_shape.value_or(item.tensor.shape) == item.tensor.shape) return;
  Fail(ErrorKind::kInvalidArgument, request.tensor.state().source->catalog.path,
       "the part wanted of tensor {} has shape {}, but its destination has shape {}",
       Quoted(item.tensor.name), FormatDims(item.tensor.shape),
       FormatDims(*request.destination_shape));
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
  api::BatchLayout layout;
  std::map<size_t, Item> items{};  // By first request.
  std::vector<size_t> first_equal{};
  bool whole = true;  // No request is for a part of a tensor.
  // Last, since its threads use the others.
  std::unique_ptr<exec::RunAhead> running{};

  void Divide(const JobOptions& job) {
    exec::Job planning(job, 0);
    for (auto& [request, item] : items) {
      if (ElementCount(item.tensor.shape) == 0) continue;
      integrity.Expect(item.tensor, &planning);
      std::ranges::sort(item.receivers);
      item.receivers.erase(std::ranges::unique(item.receivers).begin(), item.receivers.end());
      layout.Add(request, item.tensor, item.dtype, item.may_stay_encoded, item.receivers);
    }
  }
};

BatchReader::BatchReader(std::span<const BatchRequest> requests, const BatchOptions& options,
                         const JobOptions& job)
    : state_(new State{CheckFor(requests), api::BatchLayout(options)}) {
  if (options.batch_bytes < kAlignment) {
    Fail(ErrorKind::kInvalidArgument, "", "a batch must hold at least {} bytes", kAlignment);
  }
  std::map<std::pair<std::string, Dims>, size_t> known;
  for (size_t i = 0; i < requests.size(); ++i) {
    const size_t first = known.try_emplace(KeyOf(requests[i]), i).first->second;
    if (first == i) state_->items.emplace(i, MakeItem(requests[i]));
    Item& item = state_->items.at(first);
    CheckDestination(requests[i], item);
    item.receivers.push_back(requests[i].receiver);
    state_->first_equal.push_back(first);
    if (requests[i].selection) state_->whole = false;
  }
  exec::ChunkFinder chunks;
  for (const auto& [request, item] : state_->items) chunks.Add(item.tensor);
  chunks.Locate(job);
  state_->Divide(job);
}

BatchReader::BatchReader(BatchReader&&) noexcept = default;
BatchReader& BatchReader::operator=(BatchReader&&) noexcept = default;
BatchReader::~BatchReader() = default;

const std::vector<BatchReader::Batch>& BatchReader::batches() const {
  return state_->layout.batches();
}
const std::vector<size_t>& BatchReader::first_equal() const { return state_->first_equal; }

void BatchReader::Start(std::span<const Buffer> buffers, size_t lead, const JobOptions& job) {
  for (const auto& [batch, memory] : buffers) {
    if (batch >= batches().size() || std::ssize(memory) < batches()[batch].bytes) {
      Fail(ErrorKind::kInvalidArgument, "", "there is no batch {} that fits {} bytes", batch,
           memory.size());
    }
  }
  Stop();
  exec::Work work = api::BatchWork(state_->layout, buffers, state_->integrity);
  work.batch.reads_around = state_->whole;
  state_->running = std::make_unique<exec::RunAhead>(std::move(work), buffers.size(), lead, job);
}

void BatchReader::Next() {
  if (state_->running == nullptr) Fail(ErrorKind::kInvalidArgument, "", "no batch is being read");
  state_->running->Next();
}

void BatchReader::Stop() { state_->running.reset(); }

void BatchReader::Finish(const JobOptions& job) {
  int64_t total = 0;
  for (const Batch& batch : batches()) total += batch.bytes;
  exec::Job running(job, total);
  state_->integrity.Finish(running);
}

}  // namespace tensorhaul::internal
