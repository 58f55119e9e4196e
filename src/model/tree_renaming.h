#pragma once

#include <string>
#include <vector>

#include "model/renaming.h"
#include "tensorhaul/value.h"

// What rename rules do to the tree around the tensors.
namespace tensorhaul::model {

// The dotted paths, through dicts, of the values that hold no tensor.
std::vector<std::string> NamesOfPlainValues(const Value& tree);

// Moves those values as the rules say. A dict, list or object whose contents all move alike moves
// whole, and its tensors take their new names; other tensors are left to KeepTensors.
// `tree` is a dict. Throws, naming `file`, if a value would take the place of another.
void RenameTree(Value& tree, const Renamer& renamer, const std::string& file);

}  // namespace tensorhaul::model
