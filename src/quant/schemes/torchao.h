#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "quant/scheme.h"

namespace tensorhaul::quant {

// A tensor subclass that a file's metadata describes: one that torchao flattened, or that a pickle
// held.
struct Subclass {
  std::string name;
  Json description;
  // The tensors that are there, by the names that the description has for them.
  std::map<std::string, StoredPtr> tensors{};
};

// The subclasses that hold codes and something like a scale. Optimizers' states are left out.
std::vector<Subclass> FindSubclasses(const RecogniserInput& input);

// Throws for a class that is not one of torchao's that we know, or if something does not fit.
Weight RecogniseTorchao(const Subclass& subclass, const RecogniserInput& input);

// What a file's metadata says of single weights must follow their names, and go when they are
// dequantized. ComfyUI's list is erased here, but ModuleRenamer renames it.
void RenameWeightNotes(std::map<std::string, std::string>& metadata,
                       const std::function<std::string(const std::string&)>& rename);
void EraseWeightNotes(std::map<std::string, std::string>& metadata);

}  // namespace tensorhaul::quant
