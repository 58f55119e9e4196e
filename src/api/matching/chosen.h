#pragma once

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "api/checkpoint_state.h"
#include "model/renaming.h"
#include "tensorhaul/internal/match.h"
#include "tensorhaul/value.h"

namespace tensorhaul::api {

// A checkpoint under the names that a load's `select`, `layout` and `rename` give it.
class Chosen {
 public:
  // Throws if the subtree or a rule matches nothing.
  Chosen(const Checkpoint& whole, const internal::Naming& naming,
         std::span<const internal::Parameter> parameters);

  // The other names that safetensors' `save_model` records for tied tensors are tensors here too.
  const Checkpoint& checkpoint() const { return checkpoint_; }
  // For each tensor, whether it is such a name.
  const std::vector<bool>& is_alias() const { return is_alias_; }
  const std::vector<std::string>& warnings() const { return warnings_; }

  // The saved values that are neither tensors nor containers, by dotted name.
  std::vector<std::pair<std::string, Value>> Values() const;

 private:
  std::vector<std::pair<std::string, Value>> SelectedValues() const;

  Checkpoint whole_;
  std::string prefix_;
  model::Renamer renamer_;
  Checkpoint checkpoint_;
  std::vector<bool> is_alias_;
  std::vector<std::string> warnings_;
};

}  // namespace tensorhaul::api
