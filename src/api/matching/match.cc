#include "tensorhaul/internal/match.h"

#include <algorithm>
#include <unordered_set>

#include "api/adapters.h"
#include "api/matching/chosen.h"
#include "api/matching/match_warnings.h"
#include "api/matching/pairing.h"
#include "api/matching/translation.h"
#include "api/ties.h"
#include "api/view.h"
#include "base/fail.h"
#include "catalog/value_tree.h"
#include "model/architecture.h"
#include "model/families.h"
#include "model/names.h"
#include "model/wrappers.h"
#include "views/arrange.h"

namespace tensorhaul::internal {
namespace {

using views::LogicalTensor;
using Names = std::unordered_set<std::string_view>;

}  // namespace

class Matcher::State {
 public:
  State(const Checkpoint& checkpoint, std::vector<Parameter> wanted, const Naming& naming)
      : parameters(std::move(wanted)),
        chosen(checkpoint, naming, parameters),
        best{chosen.checkpoint()} {
    for (const Parameter& parameter : parameters) names.push_back(parameter.name);
    best = api::Pair(chosen.checkpoint(), {parameters, names, chosen.is_alias()});
    used = best.used;
    if (!Settled()) TryUnwrapped();
  }

  const std::vector<LogicalTensor>& listed() const { return chosen.checkpoint().state().tensors; }
  const auto& source() const { return chosen.checkpoint().state().source; }
  bool IsUnread(size_t i) const { return !used[i] && !chosen.is_alias()[i]; }

  bool Settled() const {
    if (!best.problems.empty()) return false;
    for (size_t i = 0; i < used.size() && !(best.missing.empty() && best.borrowed.empty()); ++i) {
      if (IsUnread(i)) return false;
    }
    return true;
  }

  void TryUnwrapped() {
    stored.reserve(listed().size());
    for (const LogicalTensor& tensor : listed()) stored.push_back(tensor.name);
    if (!model::UnwrapBoth(stored, names)) return;
    api::Pairing pairing =
        api::Pair(chosen.checkpoint(), {parameters, names, chosen.is_alias(), stored});
    if (!pairing.IsBetterThan(best)) return;
    best = std::move(pairing);
    used = best.used;
  }

  void FailIfUnfit(const Match& match, bool strict) {
    constexpr size_t kMostSuggestions = 5;
    std::vector<std::string>& problems = best.problems;
    if (strict && !match.missing.empty() &&
        std::ranges::all_of(match.missing, model::IsPeftTensor) && problems.empty()) {
      Fail(best.kind, match.checkpoint.path().string(),
           "it lacks the model's adapters: {}; pass strict=False to leave them as they are",
           QuotedList(match.missing));
    }
    for (size_t i = 0; strict && i < match.missing.size(); ++i) {
      problems.push_back(api::NoSuchTensor(chosen.checkpoint().state(), match.missing[i],
                                           problems.size() < kMostSuggestions));
    }
    if (!problems.empty()) api::FailAll(best.kind, match.checkpoint.path().string(), problems);
  }

  std::vector<std::string_view> ReadNames() const {
    std::vector<std::string_view> read;
    for (size_t i = 0; i < used.size(); ++i) {
      if (used[i]) read.push_back(listed()[i].name);
    }
    return read;
  }

  void CompareTiedTensors(Match& match, const MatchPolicy& policy, JobOptions job) {
    job.warn = nullptr;  // The load itself tells of a cast that overflows.
    for (const auto& [filler, rival] : best.rivals) {
      LogicalTensor kept = *best.found[filler].tensor();
      LogicalTensor dropped = *best.found[rival].tensor();
      if (const Dims key = api::TieKey(kept); !key.empty() && key == api::TieKey(dropped)) {
        continue;
      }
      if (const std::optional<Selection> held = policy.held ? policy.held(filler) : std::nullopt) {
        kept = views::Selected(std::move(kept), *held);
        dropped = views::Selected(std::move(dropped), *held);
      }
      if (api::SameValues(kept, dropped, parameters[filler].dtype, source()->options.verify, job))
        continue;
      if (parameters[rival].separable) {
        best.to_read.push_back(rival);
        match.separated.push_back(parameters[rival].name);
      }
      api::WarnOfBrokenTie(parameters[rival], parameters[filler], match);
    }
  }

  // The tensors that are to be read, under the parameters' names.
  Checkpoint Collect() {
    const auto is_as_named = [&](size_t i) {
      return best.found[i].existing != nullptr &&
             best.found[i].existing->name == parameters[i].name;
    };
    if (std::ranges::all_of(best.to_read, is_as_named)) return best.checkpoint;
    std::vector<LogicalTensor> tensors;
    tensors.reserve(best.to_read.size());
    for (const size_t i : best.to_read) {
      const api::Pairing::Found& found = best.found[i];
      tensors.push_back(found.made ? std::move(*found.made) : LogicalTensor(*found.existing));
      tensors.back().name = parameters[i].name;
    }
    return api::Composed(source(), std::move(tensors));
  }

  std::vector<Parameter> parameters;
  api::Chosen chosen;
  // The names of the chosen tensors and of the parameters. Unless the first pairing settles all,
  // they are unwrapped; if it does, the former are not listed.
  std::vector<std::string> stored;
  std::vector<std::string> names;
  std::vector<model::Family> families;
  api::Pairing best;
  std::vector<bool> used;  // For each chosen tensor, by the best pairing.
};

Checkpoint Subtree(const Checkpoint& checkpoint, const std::string& path) {
  std::vector<LogicalTensor> tensors = checkpoint.state().tensors;
  model::KeepSubtree(tensors, path, checkpoint.path().string());
  return api::Composed(checkpoint.state().source, std::move(tensors));
}

Checkpoint Selected(const Checkpoint& checkpoint, const std::string& path) {
  const Checkpoint::State& whole = checkpoint.state();
  const auto& saved = whole.source->catalog.tree;
  const Value part = saved ? SelectSubtree(*saved, path) : Value::Dict();
  const bool has_only_values = !HoldsTensor(part) && !(part.is_dict() && part.items.empty());
  std::vector<LogicalTensor> tensors;
  if (!has_only_values) tensors = Subtree(checkpoint, path).state().tensors;
  auto state = std::make_shared<Checkpoint::State>(whole.source, std::move(tensors), true);
  state->selected = path;
  return Checkpoint(std::move(state));
}

Checkpoint WithAdapter(const Checkpoint& checkpoint, const std::filesystem::path& adapter,
                       const JobOptions& job) {
  api::OpenedCheckpoint source = *checkpoint.state().source;
  source.composed = checkpoint.state().tensors;
  api::MergeAdapter(source, io::Locate(adapter), job);
  return api::CheckpointOf(std::move(source), /*dequantize=*/true);
}

std::vector<std::string> InsertedParts() {
  return {model::kInsertedParts.begin(), model::kInsertedParts.end()};
}

std::string UnwrappedName(std::string_view name) { return model::Unwrapped(name); }

std::string NameInBaseModel(std::string_view name) {
  return model::NameInBaseModel(model::Unwrapped(name));
}

Matcher::Matcher(const Checkpoint& checkpoint, std::vector<Parameter> parameters,
                 const Naming& naming)
    : state_(std::make_unique<State>(checkpoint, std::move(parameters), naming)) {}

Matcher::~Matcher() = default;

bool Matcher::settled() const { return state_->Settled(); }
const std::vector<std::string>& Matcher::missing() const { return state_->best.missing; }

std::vector<std::string> Matcher::PlainNames() const {
  std::vector<std::string> names;
  for (const std::string& name : state_->names) names.push_back(model::NameInBaseModel(name));
  for (const Parameter& parameter : state_->parameters) {
    if (!parameter.tied_to.empty()) names.push_back(parameter.tied_to);
  }
  return names;
}

std::vector<Family> Matcher::Families() {
  state_->families = model::FindFamilies(state_->stored);
  std::vector<Family> families;
  for (const model::Family& family : state_->families) {
    const size_t first = family.members[0].second;
    families.push_back({state_->stored[first], state_->listed()[first].is_stored_form()});
  }
  return families;
}

std::vector<View> Matcher::Members(size_t family) const {
  std::vector<View> views;
  for (const auto* member : model::MembersOf(state_->families.at(family), state_->listed())) {
    views.push_back(api::ViewOf(state_->source(), *member));
  }
  return views;
}

View Matcher::Stacked(size_t family) const {
  const auto members = model::MembersOf(state_->families.at(family), state_->listed());
  return api::ViewOf(state_->source(),
                     views::Stacked(fmt::format("stack({}, ...)", members[0]->name), members, 0));
}

void Matcher::Try(const Translation& translation) {
  State& state = *state_;
  const api::Translated translated =
      api::Translate(state.chosen, state.stored, state.families, translation);
  api::Pairing pairing =
      api::Pair(translated.checkpoint,
                {state.parameters, state.names, translated.is_alias, {}, translation.failures});
  if (!pairing.IsBetterThan(state.best)) return;
  state.best = std::move(pairing);
  state.used.assign(state.used.size(), false);
  for (const auto& [made, from] : translated.origins) {
    if (state.best.used[made]) state.used[from] = true;
  }
}

std::vector<std::string> Matcher::Unexpected() const {
  std::vector<std::string> names;
  for (size_t i = 0; i < state_->used.size(); ++i) {
    if (state_->IsUnread(i)) names.push_back(state_->listed()[i].name);
  }
  return names;
}

std::vector<std::pair<std::string, Value>> Matcher::SavedValues() const {
  auto values = state_->chosen.Values();
  for (auto& [name, value] : values) name = model::Unwrapped(name);
  return values;
}

Match Matcher::Finish(const MatchPolicy& policy, const JobOptions& job) {
  State& state = *state_;
  Match match{state.best.checkpoint, state.best.to_read, missing(), Unexpected(),
              state.chosen.warnings()};
  const Names excused(policy.excused.begin(), policy.excused.end());
  for (std::vector<std::string>* names : {&match.missing, &match.unexpected}) {
    std::erase_if(*names, [&](const std::string& name) { return excused.contains(name); });
  }
  state.FailIfUnfit(match, policy.strict);
  if (!match.unexpected.empty()) api::WarnOfUnread(state.ReadNames(), state.names, policy, match);
  api::WarnOfIntegerWeights(state.best, state.parameters, state.names, match);
  state.CompareTiedTensors(match, policy, job);
  match.to_read = state.best.to_read;
  match.borrowed = state.best.borrowed;
  match.checkpoint = state.Collect();
  return match;
}

}  // namespace tensorhaul::internal
