#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "api/checkpoint_state.h"
#include "tensorhaul/internal/match.h"

namespace tensorhaul::api {

// One attempt to find a checkpoint's tensor for each parameter. Nothing is read.
struct Pairing {
  // A tensor of the checkpoint, or one made of several; or neither.
  struct Found {
    const views::LogicalTensor* existing = nullptr;
    std::unique_ptr<views::LogicalTensor> made{};
    bool failed = false;

    const views::LogicalTensor* tensor() const { return made ? made.get() : existing; }
  };

  Checkpoint checkpoint;
  std::vector<Found> found{};  // For each parameter.
  std::vector<bool> used{};    // For each of the checkpoint's tensors.
  // Positions among the parameters. Tied ones are read once.
  std::vector<size_t> to_read{};
  // A tied parameter that is read, and another of the tie that has a tensor of its own.
  std::vector<std::pair<size_t, size_t>> rivals{};
  std::vector<std::string> borrowed{};  // Filled from the tensor that they are tied to.
  std::vector<std::string> missing{};
  std::vector<std::string> problems{};
  ErrorKind kind = ErrorKind::kNoSuchTensor;  // Of the problems.

  // Whether it fills more parameters, or as many and can say what is wrong with more of the rest,
  // or else borrows for fewer.
  bool IsBetterThan(const Pairing& other) const;
};

struct PairingInput {
  std::span<const internal::Parameter> parameters;
  // What each parameter is looked for under.
  std::span<const std::string> names;
  // For each tensor, whether it is only another name that a writer recorded for one. May be short.
  std::vector<bool> is_alias{};
  // If not empty, these stand for the tensors' own names.
  std::span<const std::string> stored_names{};
  std::span<const internal::Translation::Failure> failures{};
};

Pairing Pair(const Checkpoint& checkpoint, const PairingInput& input);

}  // namespace tensorhaul::api
