#include "formats/hf_folder/runs.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/text.h"
#include "formats/hf_folder/names.h"
#include "io/source.h"
#include "io/store.h"

namespace tensorhaul::formats::hf_folder {
namespace {

// In these patterns a `*` after an underscore is a number.
constexpr auto kTrainingState = std::to_array<std::string_view>(
    {"rng_state.pth", "rng_state_*.pth", "optimizer.pt", "optimizer.pth", "optimizer.bin",
     "optimizer_*", "optimizer_*.pt", "optimizer_*.bin", "*-optimizer.pt", "scheduler.pt",
     "scaler.pt", "*_optim_states.pt", "rng_state.pt", "rng.pt", "optim.pt",
     "optimizer.safetensors", "lr_scheduler.pt"});

constexpr std::string_view kDigits = "0123456789";
constexpr std::string_view kConsolidate =
    "tensorhaul does not join them, so consolidate them with the framework that wrote them";
constexpr std::string_view kMerge =
    "if no tensor is cut, a glob for --weights (weights= in Python) merges them";

// The words after which the parts of a model are numbered.
constexpr auto kPartWords =
    std::to_array<std::pair<std::string_view, std::string_view>>({{"rank", kConsolidate},
                                                                  {"consolidated", kConsolidate},
                                                                  {"_tp", kConsolidate},
                                                                  {"part", kMerge},
                                                                  {"shard", kMerge}});

// `name` with a star for the number that follows `word`; empty if there is no such number.
std::string SeriesOf(std::string name, std::string_view word) {
  size_t first = name.rfind(word);
  if (first == std::string::npos) return "";
  first += word.size();
  if (name.find_first_of("_-.", first) == first) ++first;
  const size_t end = std::min(name.find_first_not_of(kDigits, first), name.size());
  return end == first ? "" : name.replace(first, end - first, "*");
}

// Whether `names` hold the members 0 and 1, or 1 and 2, of a series. A LoRA's ranks do not.
bool HasFirstTwo(const std::string& series, const std::vector<std::string>& names) {
  int early = 0;
  for (const std::string& name : names) {
    const auto number = MatchGlob(series, name);
    if (number && ParseCount(number->front()).value_or(INT64_MAX) <= 2) ++early;
  }
  return early >= 2;
}

constexpr std::string_view kNumberMark = "latest_checkpointed_iteration.txt";
constexpr auto kNameMarks = std::to_array<std::string_view>({"latest", "latest_universal"});

// The folder of the newest step, if the run names it in a file; else empty.
std::string LatestStep(const io::Location& folder, const std::vector<std::string>& entries) {
  constexpr int64_t kLongestMark = 255;
  for (const std::string_view name : {kNumberMark, kNameMarks[0], kNameMarks[1]}) {
    if (std::ranges::count(entries, name) == 0 || !(folder / name).IsFile()) continue;
    const io::SourcePtr mark = (folder / name).Open();
    if (mark->size() > kLongestMark) continue;
    const std::string typed = mark->ReadAll(kLongestMark);
    std::string_view plain = Trimmed(typed);
    for (const std::string_view start : {"\xEF\xBB\xBF", "./"}) {
      if (plain.starts_with(start)) plain.remove_prefix(start.size());
    }
    const std::string text(WithoutSuffix(plain, "/").value_or(plain));
    // DeepSpeed writes the name, and verl and Megatron the number.
    std::vector<std::string> steps = {text};
    if (name == kNumberMark && ParseCount(text)) {
      steps = {"global_step_" + text, fmt::format("iter_{:0>7}", text)};
    }
    for (const std::string& step : steps) {
      if (std::ranges::count(entries, step) > 0 && (folder / step).IsFolder()) return step;
    }
    Fail(ErrorKind::kNotFound, mark->name(),
         "names the step {}, which is not beside it; pass the folder of a step", Quoted(text));
  }
  return "";
}

}  // namespace

bool IsTrainingState(std::string_view name) {
  return std::ranges::any_of(kTrainingState, [&](std::string_view pattern) {
    const auto taken = MatchGlob(pattern, name);
    return taken && (pattern.find("_*") == std::string_view::npos || ParseCount(taken->front()));
  });
}

bool IsMarkOfRun(std::string_view name) {
  return name == kNumberMark || name == "zero_to_fp32.py" ||
         std::ranges::count(kNameMarks, name) > 0;
}

std::optional<std::string_view> AdviceOnPart(const std::string& name,
                                             const std::vector<std::string>& siblings) {
  if (name.starts_with("zero_pp_rank_")) {
    return "they do not list their parameters as ZeRO's do, so try the run's own zero_to_fp32.py";
  }
  // DeepSpeed's pipeline stages, experts and tensor-parallel ranks.
  const auto is_deepspeed = [](const std::string& n) { return n.ends_with("model_states.pt"); };
  if (is_deepspeed(name) && std::ranges::count_if(siblings, is_deepspeed) > 1) return kConsolidate;
  // DeepSeek's converter writes model0-mp8.safetensors and so on.
  if (MatchGlob("model*-mp*", name) && HasFirstTwo(SeriesOf(name, "model"), siblings)) {
    return kConsolidate;
  }
  for (const auto& [word, advice] : kPartWords) {
    const std::string series = SeriesOf(name, word);
    if (!series.empty() && HasFirstTwo(series, siblings)) return advice;
  }
  return std::nullopt;
}

std::optional<InnerModel> FindInnerModel(const io::Location& folder,
                                         const std::vector<std::string>& entries) {
  // verl's data.pt is the state of its data loader.
  if (std::ranges::any_of(entries, [](const std::string& name) {
        return IsCheckpointFileName(name) && !IsTrainingState(name) && name != "data.pt";
      })) {
    return std::nullopt;
  }
  const auto has = [&](const std::string& name) {
    return !name.empty() && (folder / name).IsFolder();
  };
  // Trainer and accelerate number the models that FSDP has sharded.
  if (has("pytorch_model_fsdp_0") && !has("pytorch_model_fsdp_1")) {
    return InnerModel{"pytorch_model_fsdp_0", "model"};
  }
  if (has("actor")) {
    const std::string own =
        io::Location(folder.store(), folder.store().RealKey(folder.key())).name();
    if (own.starts_with("global_step_") || (folder / "data.pt").IsFile())
      return InnerModel{"actor"};
  }
  if (const std::string step = LatestStep(folder, entries); !step.empty()) {
    return InnerModel{has(step + "/actor") ? step + "/actor" : step};
  }
  return std::nullopt;
}

}  // namespace tensorhaul::formats::hf_folder
