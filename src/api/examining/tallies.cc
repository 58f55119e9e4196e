#include "api/examining/tallies.h"

#include <algorithm>
#include <deque>
#include <mutex>

#include "exec/scan.h"

namespace tensorhaul::api {
namespace {

using views::LogicalTensor;

// An expanded tensor, with the dimensions that only repeat its elements cut to size one. Nothing
// for any other tensor.
std::optional<LogicalTensor> Collapsed(const LogicalTensor& tensor) {
  if (tensor.role != LogicalTensor::Role::kPlain || tensor.stored.size() != 1 ||
      tensor.stored[0]->chunks.size() != 1) {
    return std::nullopt;
  }
  const Chunk& whole = tensor.stored[0]->chunks[0].Located();
  if (std::ranges::count(whole.strides, 0) == 0) return std::nullopt;
  Chunk chunk = whole;
  for (size_t d = 0; d < chunk.strides.size(); ++d) {
    if (chunk.strides[d] == 0) chunk.box.shape[d] = 1;
  }
  return LogicalTensor::Of(std::make_shared<const StoredTensor>(
      StoredTensor{tensor.name, tensor.stored[0]->dtype, chunk.box.shape, {chunk}}));
}

}  // namespace

std::string WhyUnreadable(const LogicalTensor& tensor) {
  for (const StoredPtr& stored : tensor.stored) {
    if (!stored->unreadable.empty()) return stored->unreadable;
  }
  return {};
}

bool IsExpanded(const LogicalTensor& tensor) { return Collapsed(tensor).has_value(); }

std::vector<kernels::Tally> TallyTensors(std::span<const LogicalTensor* const> tensors,
                                         exec::IntegrityCheck& integrity, const JobOptions& job) {
  std::deque<LogicalTensor> collapsed;
  std::vector<exec::Readings> groups;
  groups.reserve(tensors.size());
  for (const LogicalTensor* tensor : tensors) {
    if (auto smaller = Collapsed(*tensor)) tensor = &collapsed.emplace_back(std::move(*smaller));
    groups.push_back({{tensor, tensor->dtype}});
  }
  std::vector<kernels::Tally> tallies(groups.size());
  std::mutex mutex;
  exec::Scan(groups, integrity, job, [&](size_t g, auto runs) {
    const kernels::Tally found = kernels::TallyOf(groups[g][0].dtype, runs[0]);
    const std::scoped_lock lock(mutex);
    tallies[g].Add(found);
  });
  for (size_t g = 0; g < groups.size(); ++g) {
    if (groups[g][0].tensor == tensors[g]) continue;
    const int64_t repeats =
        ElementCount(tensors[g]->shape) / ElementCount(groups[g][0].tensor->shape);
    kernels::Tally& tally = tallies[g];
    for (int64_t* count : {&tally.finite, &tally.nans, &tally.infinities, &tally.zeros})
      *count *= repeats;
    tally.squares *= static_cast<long double>(repeats);
  }
  return tallies;
}

}  // namespace tensorhaul::api
