#pragma once

#include <span>
#include <string>
#include <vector>

#include "api/opened_checkpoint.h"
#include "tensorhaul/inspect.h"

namespace tensorhaul::api {

// The values of the checkpoint's tree, and those that its trainer keeps beside it. With `select`,
// only those under that path, which is taken off.
std::vector<SavedValue> SavedValuesOf(const Catalog& catalog, const std::string& select,
                                      std::vector<std::string>& warnings);

// Keeps the tensors under `select`, if that is given. A subtree that has `values` may have no
// tensors, as a scheduler's does. Errors name `path`.
void KeepSubtreeOrValues(std::vector<views::LogicalTensor>& tensors, const std::string& select,
                         std::span<const SavedValue> values, const std::string& path);

// Reads the scalar tensors among these that count steps or the like. A damaged one is a warning.
std::vector<SavedValue> ReadCounters(std::span<const views::LogicalTensor> tensors,
                                     const std::string& select, const JobOptions& job,
                                     std::vector<std::string>& warnings);

// Of two saved values. NaN equals NaN, and a list equals a tuple.
bool AreEqual(const Value& a, const Value& b);

// Much as Python shows it. It may hold any bytes. `digits`, unless 0, rounds a float and those of a
// list or a tuple.
std::string Repr(const Value& value, int digits = 0);

}  // namespace tensorhaul::api
