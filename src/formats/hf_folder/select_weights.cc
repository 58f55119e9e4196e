#include "formats/hf_folder/select_weights.h"

#include <algorithm>
#include <cctype>
#include <cerrno>

#include "base/fail.h"
#include "base/text.h"
#include "formats/hf_folder/index.h"
#include "formats/hf_folder/names.h"
#include "formats/hf_folder/runs.h"
#include "io/store.h"

namespace tensorhaul::formats::hf_folder {
namespace {

using Kind = WeightsName::Kind;

// A file, an index, or a series of shards.
struct Candidate {
  WeightsName name;
  std::string label;  // What `weights` takes to pick it.
  std::vector<std::string> files;
};
using Candidates = std::vector<Candidate>;

Candidates ListCandidates(const std::vector<std::string>& entries) {
  Candidates candidates;
  for (const std::string& entry : entries) {
    const auto name = ParseWeightsName(entry);
    if (!name) continue;
    const std::string& label = name->kind == Kind::kShard ? name->series : entry;
    auto same = name->kind == Kind::kShard ? std::ranges::find(candidates, label, &Candidate::label)
                                           : candidates.end();
    if (same == candidates.end()) same = candidates.insert(same, {*name, label, {}});
    same->files.push_back(entry);
  }
  return candidates;
}

// What may be offered to the user.
std::vector<std::string> Labels(const Candidates& candidates) {
  std::vector<std::string> labels(candidates.size());
  std::ranges::transform(candidates, labels.begin(), &Candidate::label);
  std::erase_if(labels, IsTrainingState);
  return labels;
}

// One of these would open, and pass for the model.
void CheckAreNoParts(const io::Location& folder, const std::vector<std::string>& names) {
  const auto is_part = [&](const std::string& name) {
    return AdviceOnPart(name, names).has_value();
  };
  std::vector<std::string> parts;
  std::vector<std::string> others;
  std::ranges::partition_copy(names, std::back_inserter(parts), std::back_inserter(others),
                              is_part);
  if (parts.empty()) return;
  Fail(ErrorKind::kUnsupported, folder.key(), "its model is stored in parts, {}; {}{}",
       QuotedList(parts, 4), AdviceOnPart(parts[0], names).value_or(""),
       others.empty() ? "" : ". Or pass one of " + QuotedList(others));
}

// Drops the shards beside an index of their own name, and any file that an index names.
void DropIndexed(const io::Location& folder, Candidates& candidates) {
  for (const Candidate& index : Candidates(candidates)) {
    if (index.name.kind != Kind::kIndex) continue;
    std::erase_if(candidates, [&](const Candidate& other) {
      return other.name.kind == Kind::kShard && other.name.stem == index.name.stem &&
             other.name.variant == index.name.variant;
    });
    if (candidates.size() == 1) return;
    const std::vector<std::string> named = ReadIndex(folder / index.label).files;
    std::erase_if(candidates, [&](const Candidate& other) {
      return other.name.kind != Kind::kIndex && std::ranges::count(named, other.files.front()) > 0;
    });
  }
}

void CheckSeriesIsWhole(const io::Location& folder, const Candidate& candidate) {
  if (candidate.name.kind != Kind::kShard) return;
  // Some publishers count from zero, and so have one shard more than the names say.
  const size_t digits = candidate.label.rfind("*-of-");
  const bool from_zero =
      candidate.files[0][candidate.files[0].find_first_not_of('0', digits)] == '-';
  const int64_t expected = candidate.name.series_size + (from_zero ? 1 : 0);
  if (std::ssize(candidate.files) < expected) {
    Fail(ErrorKind::kNotFound, folder.key(),
         "a shard is missing: there is no index, and of {} only {} {} here ({})",
         Quoted(candidate.label), candidate.files.size(),
         candidate.files.size() == 1 ? "is" : "are", QuotedList(candidate.files, 4));
  }
}

Choice ChooseNamed(const io::Location& folder, const std::vector<std::string>& entries,
                   const std::string& pattern, const Candidates& all) {
  const auto is_chosen = [&](const std::string& f) { return MatchGlob(pattern, f).has_value(); };
  Choice choice;
  std::ranges::copy_if(entries, std::back_inserter(choice.files), is_chosen);
  if (choice.files.empty()) {
    Fail(ErrorKind::kNotFound, folder.key(), "no file matches {}; the folder has {}",
         Quoted(pattern), Labels(all).empty() ? "no weights" : QuotedList(Labels(all)));
  }
  for (const Candidate& candidate : all) {
    if (std::ranges::all_of(candidate.files, is_chosen) && candidate.files[0] != pattern) {
      CheckSeriesIsWhole(folder, candidate);
    }
  }
  if (choice.files.size() == 1 && choice.files[0].ends_with(".json"))
    choice.index = choice.files[0];
  return choice;
}

// Adds those of `entries` that hold a checkpoint or lead to one. They lie in `root`, under the
// prefix `within`.
void FindInner(const io::Location& root, const std::string& within,
               const std::vector<std::string>& entries, int levels,
               std::vector<std::string>& found) {
  for (const std::string& entry : entries) {
    const std::string relative = within + entry;
    if (entry.starts_with('.') || IsTrainingState(entry) || !(root / relative).IsFolder()) continue;
    const std::vector<std::string> names = ListIfAllowed(root / relative);
    if (std::ranges::any_of(names, IsCheckpointFileName)) {
      found.push_back(relative);
    } else if (levels > 1) {
      FindInner(root, relative + '/', names, levels - 1, found);
    }
  }
}

// A lone "args.pt" or "ema.pt" beside a run's steps must not pass for its checkpoint.
void CheckIsNoRun(const io::Location& folder, std::vector<std::string> entries,
                  const Candidate& chosen) {
  if (chosen.name.is_standard() || chosen.name.kind != Kind::kSingle) return;
  std::erase_if(entries, [](const std::string& entry) {
    return std::isdigit(static_cast<unsigned char>(entry.back())) == 0;
  });
  std::vector<std::string> steps;
  FindInner(folder, {}, entries, 2, steps);
  if (steps.empty()) return;
  Fail(ErrorKind::kAmbiguous, folder.key(),
       "the folder is ambiguous: pass the file {} in it, or one of the folders {}",
       Quoted(chosen.label), QuotedList(steps, 20));
}

[[noreturn]] void FailEmpty(const io::Location& folder, const std::vector<std::string>& entries) {
  // Trainers nest a step as "checkpoints/step-10" or "global_step_10/actor".
  std::vector<std::string> inner;
  FindInner(folder, {}, entries, 2, inner);
  CheckAreNoParts(folder, inner);
  if (!inner.empty()) {
    Fail(ErrorKind::kAmbiguous, folder.key(),
         "not a checkpoint itself; pass one of the folders in it: {}", QuotedList(inner, 20));
  }
  for (const std::string& entry : entries) {
    const std::string name = Lowercase(entry);
    if (!name.ends_with(".gguf") && !name.ends_with(".onnx")) continue;
    Fail(ErrorKind::kUnsupported, folder.key(),
         "its weights, {}, are in {} format, which tensorhaul does not read", Quoted(entry),
         name.ends_with(".gguf") ? "GGUF" : "ONNX");
  }
  if (std::ranges::any_of(entries, IsTrainingState)) {
    Fail(ErrorKind::kNotFound, folder.key(),
         "no model here, only a trainer's other state; to read a file of that, pass its path");
  }
  Fail(ErrorKind::kNotFound, folder.key(), "no checkpoint here; the folder {}",
       entries.empty() ? "is empty" : "has " + QuotedList(entries));
}

}  // namespace

std::vector<std::string> ListIfAllowed(const io::Location& folder) {
  try {
    return folder.List();
  } catch (const Error& error) {
    if (error.system_error() != EACCES) throw;
    return {};
  }
}

Choice Choose(const io::Location& folder, const std::vector<std::string>& entries,
              const SourceOptions& options, const std::string& preferred) {
  const Candidates all = ListCandidates(entries);
  if (!options.weights.empty()) return ChooseNamed(folder, entries, options.weights, all);
  if (!preferred.empty() && options.variant.empty())
    return ChooseNamed(folder, entries, preferred, all);

  Candidates best = all;
  // A folder that holds one file and nothing else stands for that file.
  if (entries.size() > 1) {
    std::erase_if(best, [](const Candidate& c) { return IsTrainingState(c.label); });
  }
  if (best.empty()) FailEmpty(folder, entries);
  if (!options.variant.empty()) {
    std::erase_if(best, [&](const Candidate& c) { return c.name.variant != options.variant; });
  }
  if (best.empty()) {
    Fail(ErrorKind::kNotFound, folder.key(), "there is no variant {}; the folder has {}",
         Quoted(options.variant), QuotedList(Labels(all)));
  }
  const auto precedence = [](const Candidate& candidate) { return candidate.name.precedence(); };
  const int first = precedence(std::ranges::min(best, {}, precedence));
  std::erase_if(best, [&](const Candidate& candidate) { return precedence(candidate) != first; });
  DropIndexed(folder, best);
  CheckAreNoParts(folder, Labels(best));
  if (best.size() > 1) {
    Fail(ErrorKind::kAmbiguous, folder.key(),
         "the folder is ambiguous: it holds {}; pick one with --weights (weights= in Python){}",
         QuotedList(Labels(best)), best[0].name.variant.empty() ? "" : " or --variant");
  }
  CheckSeriesIsWhole(folder, best[0]);
  CheckIsNoRun(folder, entries, best[0]);
  Choice choice{best[0].name.kind == Kind::kIndex ? best[0].label : "", best[0].files, Labels(all)};
  std::erase(choice.others, best[0].label);
  return choice;
}

}  // namespace tensorhaul::formats::hf_folder
