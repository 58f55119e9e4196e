#include "api/matching/pairing.h"

#include <algorithm>
#include <tuple>
#include <unordered_map>

#include "base/fail.h"
#include "model/architecture.h"
#include "model/experts.h"
#include "model/names.h"
#include "plan/read_plan.h"
#include "plan/request.h"

namespace tensorhaul::api {
namespace {

using internal::Parameter;
using model::ExpertName;
using views::LogicalTensor;
using Found = Pairing::Found;

void Check(const LogicalTensor& tensor, const Parameter& parameter) {
  plan::FailIfRefused(tensor);
  if (tensor.declared_shape() != parameter.shape) {
    Fail(ErrorKind::kInvalidArgument, "",
         "tensor {} has shape {}, but its destination has shape {}", Quoted(tensor.name),
         FormatDims(tensor.declared_shape()), FormatDims(parameter.shape));
  }
  if (const auto problem = plan::CheckDType(tensor, parameter.dtype)) {
    throw Error(ErrorKind::kInvalidArgument, "", *problem);
  }
  plan::FailIfUnreadable(tensor);
}

class Finder {
 public:
  Finder(const PairingInput& input, Pairing& pairing)
      : input_(input),
        pairing_(pairing),
        state_(pairing.checkpoint.state()),
        positions_(input.stored_names.size()) {
    for (size_t i = 0; i < input.stored_names.size(); ++i)
      positions_.Insert(input.stored_names[i], i);
  }

  // With `borrowing`, it looks for the tensor that the parameter is tied to.
  Found FindAndCheck(size_t position, bool borrowing = false) {
    Found found;
    try {
      found = borrowing ? Borrow(position) : Find(position);
      if (found.tensor() != nullptr) Check(*found.tensor(), input_.parameters[position]);
    } catch (const Error& error) {
      std::vector<std::string>& problems = pairing_.problems;
      if (problems.empty() || problems.back() != error.what()) problems.emplace_back(error.what());
      if (error.kind() != ErrorKind::kNoSuchTensor) pairing_.kind = error.kind();
      found = {.failed = true};
    }
    return found;
  }

 private:
  const LogicalTensor* Lookup(std::string_view name) const {
    if (input_.stored_names.empty()) return state_.Find(name);
    const size_t* const position = positions_.Find(name);
    return position == nullptr ? nullptr : &state_.tensors[*position];
  }

  model::Experts& experts() {
    if (!experts_) {
      experts_.emplace(state_.tensors, state_.source->quantization.weights, input_.stored_names);
    }
    return *experts_;
  }

  bool has_adapters() {
    if (!has_adapters_) {
      has_adapters_ =
          std::ranges::any_of(state_.tensors, model::IsPeftTensor, &LogicalTensor::name);
    }
    return *has_adapters_;
  }

  const LogicalTensor* Use(const LogicalTensor* tensor) {
    pairing_.used[tensor - state_.tensors.data()] = true;
    return tensor;
  }

  // An alias is also recorded for a view of a part of a tensor.
  bool IsFalseAlias(const LogicalTensor& tensor, const Parameter& parameter) const {
    const size_t position = &tensor - state_.tensors.data();
    return position < input_.is_alias.size() && input_.is_alias[position] &&
           tensor.shape != parameter.shape;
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
              input_.names, ExpertName{own_layer, std::nullopt, projection}.Spell());
          const Dims& stored =
              Lookup(ExpertName{name.layer, std::nullopt, projection}.Spell())->shape;
          return own != input_.names.end() && input_.parameters[own - input_.names.begin()].shape ==
                                                  Dims{stored[0], stored[2], stored[1]};
        });
  }

  Found FindAs(std::string_view name, size_t position) {
    const LogicalTensor* tensor = Lookup(name);
    const std::optional<ExpertName> expert = ExpertName::Parse(name);
    if (tensor != nullptr) {
      if (IsFalseAlias(*tensor, input_.parameters[position])) return {};
      const std::optional<ExpertName> own =
          expert ? ExpertName::Parse(input_.names[position]) : expert;
      if (!expert || !own || !WantsTransposed(*expert, own->layer)) return {Use(tensor)};
      return {.made = std::make_unique<LogicalTensor>(views::Transposed(*Use(tensor), 1, 2))};
    }
    if (!expert) return {};
    for (const bool numbered : {false, true}) {
      if (const LogicalTensor* same = Lookup(expert->Spell(numbered))) return {Use(same)};
    }
    std::optional<model::Experts::Made> made = experts().Make(*expert);
    if (!made) return {};
    for (const LogicalTensor* from : made->from) Use(from);
    return {.made = std::make_unique<LogicalTensor>(std::move(made->tensor))};
  }

  // Under the name of an embedding, an adapter's file may have a trained copy that is not tied.
  Found Borrow(size_t position) {
    const Parameter& parameter = input_.parameters[position];
    if (parameter.tied_to.empty() || has_adapters()) return {};
    // A head of another shape has been put in the place of the tied one.
    const LogicalTensor* const other = Lookup(parameter.tied_to);
    return other != nullptr && other->shape == parameter.shape ? Found{Use(other)} : Found();
  }

  Found Find(size_t position) {
    const std::string& name = input_.names[position];
    for (const auto& failure : input_.failures) {
      if (failure.name == name) throw Error(ErrorKind::kInvalidArgument, "", failure.reason);
    }
    Found found = FindAs(name, position);
    if (found.tensor() != nullptr) return found;
    const bool is_copy = model::NameInBaseModel(name) != name;
    for (const std::string& other : model::OtherNames(name, is_copy && has_adapters())) {
      found = FindAs(other, position);
      if (found.tensor() != nullptr) break;
    }
    return found;
  }

  const PairingInput& input_;
  Pairing& pairing_;
  const Checkpoint::State& state_;
  FlatMap<std::string_view, size_t> positions_;
  std::optional<model::Experts> experts_;
  std::optional<bool> has_adapters_;
};

// For each tie, the parameter that fills it: an embedding, else the last that has a tensor.
std::unordered_map<int64_t, size_t> ChooseFillers(const PairingInput& input,
                                                  const std::vector<Found>& found) {
  const auto is_embedding = [&](size_t i) {
    return input.parameters[i].is_embedding || model::LooksLikeEmbedding(input.names[i]);
  };
  std::unordered_map<int64_t, size_t> fillers;
  for (size_t i = 0; i < found.size(); ++i) {
    if (found[i].tensor() == nullptr || input.parameters[i].tie < 0) continue;
    const auto [filler, is_new] = fillers.try_emplace(input.parameters[i].tie, i);
    if (!is_new && !is_embedding(filler->second)) filler->second = i;
  }
  return fillers;
}

}  // namespace

bool Pairing::IsBetterThan(const Pairing& other) const {
  return std::tuple(to_read.size(), other.missing.size(), other.borrowed.size()) >
         std::tuple(other.to_read.size(), missing.size(), borrowed.size());
}

Pairing Pair(const Checkpoint& checkpoint, const PairingInput& input) {
  Pairing pairing{.checkpoint = checkpoint, .used = std::vector<bool>(checkpoint.tensors().size())};
  Finder finder(input, pairing);
  const size_t count = input.parameters.size();
  pairing.found.reserve(count);
  for (size_t i = 0; i < count; ++i) pairing.found.push_back(finder.FindAndCheck(i));
  auto fillers = ChooseFillers(input, pairing.found);
  for (size_t i = 0; i < count; ++i) {
    Found& found = pairing.found[i];
    const Parameter& parameter = input.parameters[i];
    if (found.tensor() != nullptr || found.failed || fillers.contains(parameter.tie)) continue;
    found = finder.FindAndCheck(i, /*borrowing=*/true);
    if (found.tensor() == nullptr) continue;
    pairing.borrowed.push_back(parameter.name);
    if (parameter.tie >= 0) fillers[parameter.tie] = i;
  }
  for (size_t i = 0; i < count; ++i) {
    const Found& found = pairing.found[i];
    const auto filler = fillers.find(input.parameters[i].tie);
    if (filler != fillers.end() && filler->second != i) {
      if (found.tensor() != nullptr) pairing.rivals.emplace_back(filler->second, i);
    } else if (found.tensor() != nullptr) {
      pairing.to_read.push_back(i);
    } else if (!found.failed) {
      pairing.missing.push_back(input.parameters[i].name);
    }
  }
  return pairing;
}

}  // namespace tensorhaul::api
