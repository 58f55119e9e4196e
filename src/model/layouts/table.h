#pragma once

#include <string>
#include <vector>

#include "base/json.h"
#include "model/layouts/name_pattern.h"
#include "model/layouts/rearrangement.h"

namespace tensorhaul::model {

// How one tensor of a framework gives one or more of transformers'.
struct LayoutRule {
  struct Piece {
    NamePattern name;
    std::string size{};  // Its rows, as SizeNamed takes them. If empty, the pieces are equal.
    std::vector<Rearrangement> views{};
  };

  // In this order: the tensor is unstacked, once for each word that only the pieces' names have; it
  // loses the padding after `rows`; it goes through the views; and its rows are cut into the
  // pieces.
  NamePattern from;
  std::vector<Piece> to;
  std::vector<Rearrangement> views{};
  std::string rows{};

  // The words that it is unstacked by.
  std::vector<std::string> StackedWords() const;
};

// How a framework stores a model. All but the dropping can be done backwards too.
struct LayoutTable {
  std::string name;
  std::vector<LayoutRule> rules{};  // The first that matches counts.
  // The rest are globs. These are for what is no part of the model, such as an optimizer's state.
  std::vector<std::string> drop{};
  // For what transformers' model lacks, and can do without only if it is zero.
  std::vector<std::string> drop_if_zero{};
  // Each must match a result, or the run is of another architecture.
  std::vector<std::string> needs{};

  // A user's own. Errors name `path`.
  static LayoutTable FromJson(const Json& json, const Json& config, const std::string& path);
};

}  // namespace tensorhaul::model
