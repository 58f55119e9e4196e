#include "tensorhaul/internal/match.h"

#include <algorithm>
#include <unordered_map>

#include "base/fail.h"
#include "jobs/checkpoint_state.h"
#include "plan/request.h"
#include "views/experts.h"
#include "views/naming.h"

namespace tensorhaul::internal {
namespace {

using views::ExpertName;
using views::LogicalTensor;

// Parts of a parameter's name, and what files of the same models have in their place.
constexpr auto kAliases = std::to_array<std::pair<std::string_view, std::string_view>>({
    {".mlp.", ".block_sparse_moe."},
    {".block_sparse_moe.", ".mlp."},
    {".mlp.router.", ".block_sparse_moe.gate."},
});

class Matcher {
 public:
  Matcher(const Checkpoint& checkpoint, std::span<const Parameter> parameters)
      : checkpoint_(checkpoint),
        state_(checkpoint.state()),
        parameters_(parameters),
        used_(state_.tensors.size()) {}

  Match Run(bool strict) {
    // Tied parameters are filled once, under the last name that the checkpoint has.
    std::unordered_map<int64_t, size_t> filler;
    std::vector<Found> found(parameters_.size());
    for (size_t i = 0; i < parameters_.size(); ++i) {
      found[i] = FindAndCheck(parameters_[i]);
      if (found[i].tensor() != nullptr && parameters_[i].tie >= 0) filler[parameters_[i].tie] = i;
    }
    Match match{checkpoint_};
    bool as_it_is = true;
    for (size_t i = 0; i < parameters_.size(); ++i) {
      const std::string& name = parameters_[i].name;
      const auto tied = filler.find(parameters_[i].tie);
      if (found[i].failed || (tied != filler.end() && tied->second != i)) continue;
      if (found[i].tensor() != nullptr) {
        match.to_read.push_back(i);
        as_it_is = as_it_is && !found[i].made && found[i].existing->name == name;
        continue;
      }
      constexpr size_t kMostSuggestions = 5;
      if (strict) {
        problems_.push_back(jobs::NoSuchTensor(state_, name, problems_.size() < kMostSuggestions));
      }
      match.missing.push_back(name);
    }
    if (!problems_.empty()) jobs::FailAll(kind_, state_.path.string(), problems_);
    for (size_t i = 0; i < used_.size(); ++i) {
      if (!used_[i]) match.unexpected.push_back(state_.tensors[i].name);
    }
    if (!as_it_is) match.checkpoint = Collect(found, match.to_read);
    return match;
  }

 private:
  struct Found {
    const LogicalTensor* existing = nullptr;
    std::unique_ptr<LogicalTensor> made{};
    bool failed = false;

    const LogicalTensor* tensor() const { return made ? made.get() : existing; }
  };

  Checkpoint Collect(std::vector<Found>& found, std::span<const size_t> positions) const {
    std::vector<LogicalTensor> tensors;
    tensors.reserve(positions.size());
    for (const size_t i : positions) {
      tensors.push_back(found[i].made ? std::move(*found[i].made)
                                      : LogicalTensor(*found[i].existing));
      tensors.back().name = parameters_[i].name;
    }
    return jobs::Composed(state_.source, std::move(tensors));
  }

  views::Experts& experts() {
    if (!experts_) experts_.emplace(state_.tensors, state_.source->quantization.weights);
    return *experts_;
  }

  const LogicalTensor* Use(const LogicalTensor* tensor) {
    used_[tensor - state_.tensors.data()] = true;
    return tensor;
  }

  // Whether the model has [E, 2I, H] and [E, H, I] where the files have their transposes. One
  // tensor's shape does not tell, since it may be square.
  bool WantsTransposed(const ExpertName& name, std::string_view own_layer) {
    if (name.number || name.kind != ExpertName::kWeight || !experts().IsTransposed(name.layer) ||
        (name.projection != ExpertName::kGateUp && name.projection != ExpertName::kDown)) {
      return false;
    }
    return std::ranges::all_of(
        std::array{ExpertName::kGateUp, ExpertName::kDown}, [&](ExpertName::Projection projection) {
          const auto own = std::ranges::find(
              parameters_, ExpertName{own_layer, std::nullopt, projection}.Spell(),
              &Parameter::name);
          const Dims& stored =
              state_.Find(ExpertName{name.layer, std::nullopt, projection}.Spell())->shape;
          return own != parameters_.end() && own->shape == Dims{stored[0], stored[2], stored[1]};
        });
  }

  Found FindAs(std::string_view name, const Parameter& parameter) {
    const LogicalTensor* tensor = state_.Find(name);
    const std::optional<ExpertName> expert = ExpertName::Parse(name);
    if (tensor != nullptr) {
      const std::optional<ExpertName> own = expert ? ExpertName::Parse(parameter.name) : expert;
      if (!expert || !own || !WantsTransposed(*expert, own->layer)) return {Use(tensor)};
      return {.made = std::make_unique<LogicalTensor>(views::Transposed(*Use(tensor), 1, 2))};
    }
    if (!expert) return {};
    for (const bool numbered : {false, true}) {
      if (const LogicalTensor* same = state_.Find(expert->Spell(numbered))) return {Use(same)};
    }
    std::optional<views::Experts::Made> made = experts().Make(*expert);
    if (!made) return {};
    for (const LogicalTensor* from : made->from) Use(from);
    return {.made = std::make_unique<LogicalTensor>(std::move(made->tensor))};
  }

  Found Find(const Parameter& parameter) {
    Found found = FindAs(parameter.name, parameter);
    for (const auto& [ours, theirs] : kAliases) {
      if (found.tensor() != nullptr) break;
      // The leading dot lets a name begin with the part.
      std::string alias = "." + parameter.name;
      const size_t at = alias.rfind(ours);
      if (at == std::string::npos) continue;
      found = FindAs(std::string_view(alias.replace(at, ours.size(), theirs)).substr(1), parameter);
    }
    return found;
  }

  static void Check(const LogicalTensor& tensor, const Parameter& parameter) {
    if (tensor.declared_shape() != parameter.shape) {
      Fail(ErrorKind::kInvalidArgument, "",
           "tensor {} has shape {}, but its destination has shape {}", Quoted(tensor.name),
           FormatDims(tensor.declared_shape()), FormatDims(parameter.shape));
    }
    if (const auto problem = plan::CheckDType(tensor, parameter.dtype)) {
      throw Error(ErrorKind::kInvalidArgument, "", *problem);
    }
    for (const formats::StoredPtr& stored : tensor.stored) {
      if (stored->unreadable.empty()) continue;
      Fail(ErrorKind::kUnsupported, "", "tensor {} cannot be read: {}", Quoted(stored->name),
           stored->unreadable);
    }
  }

  Found FindAndCheck(const Parameter& parameter) {
    Found found;
    try {
      found = Find(parameter);
      if (found.tensor() != nullptr) Check(*found.tensor(), parameter);
    } catch (const Error& error) {
      if (problems_.empty() || problems_.back() != error.what())
        problems_.emplace_back(error.what());
      if (error.kind() != ErrorKind::kNoSuchTensor) kind_ = error.kind();
      found.failed = true;
    }
    return found;
  }

  const Checkpoint& checkpoint_;
  const Checkpoint::State& state_;
  std::span<const Parameter> parameters_;
  std::vector<bool> used_;
  std::optional<views::Experts> experts_;
  std::vector<std::string> problems_;
  ErrorKind kind_ = ErrorKind::kNoSuchTensor;
};

}  // namespace

Checkpoint Subtree(const Checkpoint& checkpoint, const std::string& path) {
  std::vector<LogicalTensor> tensors = checkpoint.state().tensors;
  views::KeepSubtree(tensors, path, checkpoint.path().string());
  return jobs::Composed(checkpoint.state().source, std::move(tensors));
}

Match MatchParameters(const Checkpoint& checkpoint, std::span<const Parameter> parameters,
                      bool strict) {
  return Matcher(checkpoint, parameters).Run(strict);
}

}  // namespace tensorhaul::internal
