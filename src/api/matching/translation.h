#pragma once

#include <span>
#include <string>
#include <utility>
#include <vector>

#include "api/matching/chosen.h"
#include "model/families.h"
#include "tensorhaul/internal/match.h"

namespace tensorhaul::api {

// A checkpoint as a model's rules have renamed and rearranged it.
struct Translated {
  Checkpoint checkpoint;
  std::vector<bool> is_alias;
  // A position among its tensors, and that of a chosen tensor which it is made from.
  std::vector<std::pair<size_t, size_t>> origins;
};

// `names` stand for those of the chosen tensors, and `families` were found among them. Of tensors
// that would share a name, one that no rule touches keeps it, and the others are left out.
Translated Translate(const Chosen& chosen, std::span<const std::string> names,
                     std::span<const model::Family> families,
                     const internal::Translation& translation);

}  // namespace tensorhaul::api
