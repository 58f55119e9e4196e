#include "tensorhaul/checkpoint.h"

#include <algorithm>

#include "api/adapters.h"
#include "api/checkpoint_state.h"
#include "api/naming_path.h"
#include "base/fail.h"
#include "exec/locate.h"
#include "exec/reader.h"
#include "plan/request.h"

namespace tensorhaul {
namespace api {

Checkpoint CheckpointOf(OpenedCheckpoint source, bool dequantize) {
  const auto shared = std::make_shared<const OpenedCheckpoint>(std::move(source));
  return Checkpoint(std::make_shared<const Checkpoint::State>(
      shared, dequantize ? shared->Dequantized() : shared->AsStored(), false));
}

Checkpoint Composed(std::shared_ptr<const OpenedCheckpoint> source,
                    std::vector<views::LogicalTensor> tensors) {
  return Checkpoint(
      std::make_shared<const Checkpoint::State>(std::move(source), std::move(tensors), true));
}

// The suggestions are the names that differ only by a prefix or an ending.
std::string NoSuchTensor(const Checkpoint::State& state, std::string_view name, bool suggest) {
  std::vector<std::string> similar;
  for (size_t i = 0; suggest && i < state.tensors.size() && similar.size() < 3; ++i) {
    const std::string& other = state.tensors[i].name;
    if (other.ends_with(name) || name.ends_with(other) || name.starts_with(other)) {
      similar.push_back(other);
    }
  }
  return "there is no tensor " + Quoted(name) +
         (similar.empty() ? "" : " (there is " + QuotedList(similar) + ")");
}

void FailAll(ErrorKind kind, const std::string& path, const std::vector<std::string>& problems) {
  if (problems.size() == 1) throw Error(kind, path, problems[0]);
  std::string message = fmt::format("{} tensors cannot be read as asked:", problems.size());
  for (const std::string& problem : problems) message += "\n  " + problem;
  throw Error(kind, path, message);
}

}  // namespace api

Checkpoint::State::State(std::shared_ptr<const api::OpenedCheckpoint> opened,
                         std::vector<views::LogicalTensor> logical, bool composed)
    : source(std::move(opened)),
      path(source->catalog.path),
      tensors(std::move(logical)),
      is_composed(composed),
      positions(tensors.size()) {
  infos.reserve(tensors.size());
  for (const views::LogicalTensor& tensor : tensors) {
    positions.Insert(tensor.name, infos.size());
    infos.push_back(api::Describe(tensor));
  }
}

const views::LogicalTensor* Checkpoint::State::Find(std::string_view name) const {
  const size_t* const found = positions.Find(name);
  return found == nullptr ? nullptr : &tensors[*found];
}

Checkpoint::Checkpoint(std::shared_ptr<const State> state) : state_(std::move(state)) {}

Checkpoint Checkpoint::Open(const std::filesystem::path& path, const OpenOptions& options) {
  if (!options.merge_lora.empty() && !options.dequantize) {
    Fail(ErrorKind::kInvalidArgument, path.string(),
         "merging an adapter dequantizes, so dequantize cannot be false");
  }
  auto source = api::OpenedCheckpoint::Open(io::Locate(path), options.source, options.job);
  api::MergeAdapter(source, io::Locate(options.merge_lora), options.job);
  return api::CheckpointOf(std::move(source), options.dequantize);
}

Checkpoint Checkpoint::AsStored() const {
  if (state_->is_composed || state_->source->is_merged) {
    Fail(ErrorKind::kUnsupported, path().string(),
         "a composed checkpoint has no stored form; compose views of AsStored() instead");
  }
  return Checkpoint(
      std::make_shared<const State>(state_->source, state_->source->AsStored(), false));
}

const std::filesystem::path& Checkpoint::path() const { return state_->path; }
std::string_view Checkpoint::format() const { return state_->source->catalog.format; }
const std::vector<TensorInfo>& Checkpoint::tensors() const { return state_->infos; }

const std::map<std::string, std::string>& Checkpoint::metadata() const {
  return state_->source->catalog.metadata;
}

const std::vector<std::string>& Checkpoint::warnings() const {
  return state_->source->catalog.warnings;
}

const TensorInfo* Checkpoint::Find(std::string_view name) const {
  const size_t* const found = state_->positions.Find(name);
  return found == nullptr ? nullptr : &state_->infos[*found];
}

const TensorInfo& Checkpoint::At(std::string_view name) const {
  if (const TensorInfo* info = Find(name)) return *info;
  throw Error(ErrorKind::kNoSuchTensor, path().string(), api::NoSuchTensor(*state_, name, true));
}

void Checkpoint::Read(std::span<const ReadRequest> requests, const JobOptions& job) const {
  constexpr size_t kMostSuggestions = 5;
  std::vector<std::pair<const views::LogicalTensor*, Selection>> wanted;
  wanted.reserve(requests.size());
  std::vector<std::string> problems;
  ErrorKind kind = ErrorKind::kNoSuchTensor;
  exec::ChunkFinder chunks;
  for (const ReadRequest& request : requests) {
    const views::LogicalTensor* tensor = state_->Find(request.name);
    if (tensor == nullptr) {
      problems.push_back(
          api::NoSuchTensor(*state_, request.name, problems.size() < kMostSuggestions));
      continue;
    }
    Selection selection = request.selection ? *request.selection : SelectAll(tensor->shape);
    if (auto problem = plan::CheckRequest(*tensor, selection, request.destination)) {
      problems.push_back(std::move(*problem));
      kind = ErrorKind::kInvalidArgument;
    } else {
      chunks.AddForRead(*tensor, selection);
      wanted.emplace_back(tensor, std::move(selection));
    }
  }
  if (!problems.empty()) api::FailAll(kind, path().string(), problems);
  chunks.Locate(job);

  exec::Job planning(job, 0);
  const std::function<void()> poll = [&] { planning.Poll(); };
  plan::Plan plan;
  plan.reserve(requests.size());
  api::NamingPath(path().string(), [&] {
    for (size_t i = 0; i < requests.size(); ++i) {
      plan::AddRead(plan, *wanted[i].first, wanted[i].second, requests[i].destination, poll);
    }
  });
  for (const ReadRequest& request : requests) {
    const TensorView& out = request.destination;
    if (request.fresh_memory)
      AdviseHugePages(out.data, ElementCount(out.shape) * ElementSize(out.dtype));
  }
  const bool fresh = std::ranges::all_of(requests, &ReadRequest::fresh_memory);
  exec::RunPlan(std::move(plan),
                {state_->source->options.verify, fresh, state_->source->checks_begun}, job);
}

Tensor Checkpoint::Load(std::string_view name, std::optional<DType> dtype,
                        const std::optional<Selection>& selection, const JobOptions& job) const {
  const TensorInfo& info = At(name);
  if (const auto problem =
          selection ? plan::CheckSelection(*state_->Find(name), *selection) : std::nullopt) {
    throw Error(ErrorKind::kInvalidArgument, path().string(), *problem);
  }
  Tensor tensor(dtype.value_or(info.dtype), selection ? SelectedShape(*selection) : info.shape);
  const ReadRequest request{info.name, tensor.view(), selection, true};
  Read({&request, 1}, job);
  return tensor;
}

}  // namespace tensorhaul
