#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "views/logical.h"

// What the names of PEFT's tensors say, in its own files and in the state dict of a wrapped model.
namespace tensorhaul::model {

// What PEFT has added to one module. Each tensor may be missing.
struct AdaptedParts {
  std::string module{};  // Its path in the base.
  std::string inner{};   // The same from the wrapped model on, which is what the config names.
  bool is_embedding = false;
  std::optional<views::LogicalTensor> a{};
  std::optional<views::LogicalTensor> b{};
  std::optional<views::LogicalTensor> bias{};
  std::optional<views::LogicalTensor> magnitudes{};
  std::optional<views::LogicalTensor> tokens{};
};

// A tensor that takes the place of the base's of that name.
struct Replacement {
  enum class Kind {
    kOriginal,  // PEFT keeps it beside a copy that it trains. It may have grown.
    kUnmarked,  // The config says whether it is a copy.
    kCopy,      // Of one of the modules_to_save.
  };

  views::LogicalTensor tensor;
  Kind kind = Kind::kUnmarked;
};

struct AdapterTensors {
  // By module, and by how many other adapters of it are wrapped around this one.
  std::map<std::pair<std::string, int>, AdaptedParts> modules{};
  std::vector<Replacement> replacements{};

  // An adapter's file, in which any other tensor is a replacement. Errors have no path.
  static AdapterTensors OfFile(std::vector<views::LogicalTensor> tensors);
  // Takes the adapter out of a state dict, and gives the rest the names that they have in the base.
  // If there is none, nothing changes.
  static AdapterTensors TakeFrom(std::vector<views::LogicalTensor>& tensors);
};

}  // namespace tensorhaul::model
