#include "tensorhaul/internal/runs.h"

#include <algorithm>

#include "api/checkpoint_state.h"
#include "base/fail.h"
#include "base/text.h"

namespace tensorhaul::internal {
namespace {

constexpr std::string_view kStepPrefix = "step-";

std::string StepName(int64_t number) { return fmt::format("{}{}", kStepPrefix, number); }

}  // namespace

Checkpoint OpenToRestore(const std::filesystem::path& path, const JobOptions& job) {
  api::OpenedCheckpoint source = api::OpenedCheckpoint::Open(io::Locate(path), {}, job);
  source.checks_begun = true;
  return api::CheckpointOf(std::move(source), /*dequantize=*/false);
}

const std::map<std::string, std::string>& KeyTypesOf(const Checkpoint& checkpoint) {
  return checkpoint.state().source->catalog.lost_types.keys;
}

const std::map<std::string, std::string>& TensorTypesOf(const Checkpoint& checkpoint) {
  return checkpoint.state().source->catalog.lost_types.tensors;
}

bool IsSharded(const Checkpoint& checkpoint, std::string_view name) {
  return checkpoint.state().Find(checkpoint.At(name).name)->stored.at(0)->chunks.size() > 1;
}

std::filesystem::path StepPath(const std::filesystem::path& folder, int64_t number) {
  return folder / StepName(number);
}

std::vector<Step> ListSteps(const std::filesystem::path& folder) {
  const io::Location run = io::Locate(folder);
  std::vector<std::string> names;
  // A folder that cannot be read must not pass for that of a new run.
  try {
    names = run.List();
  } catch (const Error& error) {
    if (error.system_error() != ENOENT || run.Exists()) throw;
  }
  if (names.empty() && run.IsFile()) FailSystem(run.key(), "list the folder", ENOTDIR);
  std::vector<Step> steps;
  for (const std::string& name : names) {
    if (!name.starts_with(kStepPrefix)) continue;
    const auto number = ParseCount(std::string_view(name).substr(kStepPrefix.size()));
    if (number && name == StepName(*number)) steps.push_back({*number, folder / name});
  }
  std::ranges::sort(steps, std::greater(), &Step::number);
  for (Step& step : steps) {
    if (!run.store().is_remote() || (run / StepName(step.number) / ".metadata").IsFile()) break;
    step.is_uncommitted = true;
  }
  // Some servers go on listing a prefix whose keys are gone.
  std::erase_if(steps, [&](const Step& step) {
    return step.is_uncommitted && (run / StepName(step.number)).List().empty();
  });
  return steps;
}

void RemoveOldSteps(const std::filesystem::path& folder, int64_t committed, int64_t keep,
                    const Dims& damaged) {
  for (const auto& [number, path, is_uncommitted] : ListSteps(folder)) {
    const io::Location step = io::Locate(path);
    if (number > committed || !(step.store().is_remote() || step.IsFolder())) continue;
    if (keep == 0) {
      step.store().RemoveFolder(step.key());
    } else if ((step / ".metadata").IsFile() && std::ranges::count(damaged, number) == 0) {
      --keep;
    }
  }
}

}  // namespace tensorhaul::internal
