#include "model/run_parts.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "model/architecture.h"

namespace tensorhaul::model {
namespace {

constexpr auto kMoments = std::to_array<std::string_view>(
    {"exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg"});
// These are words of a key, as in "model_ema" and "optimizer_state_dict".
constexpr auto kOptimizerWords =
    std::to_array<std::string_view>({"opt", "optim", "optims", "optimizer", "optimizers"});
constexpr auto kTrainerWords = std::to_array<std::string_view>(
    {"callbacks", "dataloader", "ema", "epoch", "iteration", "loader", "loops", "loss", "rng",
     "scaler", "scheduler", "schedulers", "step", "train"});

template <size_t kSize>
bool HasWord(std::string_view key, const std::array<std::string_view, kSize>& words) {
  for (size_t at = 0, end = 0; at <= key.size(); at = end + 1) {
    end = std::min(key.find_first_of("_/", at), key.size());
    if (std::ranges::count(words, key.substr(at, end - at)) > 0) return true;
  }
  return false;
}

}  // namespace

bool IsMoment(std::string_view name) {
  return std::ranges::any_of(kMoments,
                             [&](std::string_view last) { return EndsInComponents(name, last); });
}

RunPart PartOfRun(std::string_view name) {
  if (IsMoment(name) || MatchGlob("state.*.step", name)) return RunPart::kOptimizer;
  // torch's tutorials put all of the state under this key.
  if (name.starts_with("app.")) name.remove_prefix(4);
  const std::string key = Lowercase(name.substr(0, name.find('.')));
  if (HasWord(key, kOptimizerWords)) return RunPart::kOptimizer;
  return HasWord(key, kTrainerWords) ? RunPart::kTrainer : RunPart::kModel;
}

}  // namespace tensorhaul::model
