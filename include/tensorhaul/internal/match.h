#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tensorhaul/checkpoint.h"
#include "tensorhaul/value.h"
#include "tensorhaul/views.h"

// Only for the Python extension: neither installed nor stable.
namespace tensorhaul::internal {

// The tensors under a dotted path, with that taken off their names. Throws if there are none.
Checkpoint Subtree(const Checkpoint& checkpoint, const std::string& path);

// The same for a checkpoint as it was opened, but with the values there that are no tensors. Throws
// if there is nothing at all.
Checkpoint Selected(const Checkpoint& checkpoint, const std::string& path);

// The checkpoint with a PEFT LoRA merged into it. Its warnings include the earlier ones.
Checkpoint WithAdapter(const Checkpoint& checkpoint, const std::filesystem::path& adapter,
                       const JobOptions& job);

// What torch.compile, activation checkpointing and FSDP insert into names, each with its dot.
std::vector<std::string> InsertedParts();
// A name, or a path that ends in a dot, without what wrappers of modules have added to it.
std::string UnwrappedName(std::string_view name);
// That, and without the part that PEFT adds when it makes a trainable copy of a module.
std::string NameInBaseModel(std::string_view name);

// A tensor that a model wants filled.
struct Parameter {
  std::string name;
  DType dtype = DType::kU8;
  Dims shape{};  // Of the whole, if it is sharded.
  // Parameters with one non-negative number are the same memory, which any one of them can fill.
  int64_t tie = -1;
  bool is_embedding = false;
  // The unwrapped name of the tensor that a config ties it to, which fills it if nothing else does.
  std::string tied_to{};
  // It can leave its tie, and does if its own tensor differs from the one that fills the tie.
  bool separable = false;
};

// Tensors whose unwrapped names differ only in the number of an expert; or one tensor alone. A rule
// treats them alike, so it is asked about one name of each family, not about each name.
struct Family {
  std::string first_name;
  // They are codes or scales, which only the matcher knows how to rearrange.
  bool as_stored = false;
};

// What a model's own rules make of the families, which are known by their positions.
struct Translation {
  struct Made {
    std::string name;
    View view;
    std::vector<size_t> families;
  };
  struct Failure {
    std::string name;
    std::string reason;
  };

  std::vector<std::pair<size_t, std::string>> renamed{};  // With the first member's new name.
  std::vector<Made> made{};
  std::vector<Failure> failures{};
};

struct MatchPolicy {
  // A missing parameter is an error, and a module's unread layers get a warning.
  bool strict = true;
  // Names that the model knows to be missing or unexpected without harm.
  std::vector<std::string> excused{};
  // Where modules stand among the parameters: paths that end in a dot, or the empty one.
  std::vector<std::string> modules{};
  // What is wanted of the parameter at a position; nothing for all of it.
  std::function<std::optional<Selection>(size_t)> held{};
};

struct Match {
  // Holds a tensor of the right name and shape for each parameter that is to be read.
  Checkpoint checkpoint;
  std::vector<size_t> to_read{};  // Positions among the parameters.
  std::vector<std::string> missing{};
  std::vector<std::string> unexpected{};
  std::vector<std::string> warnings{};
  // The parameters that are filled through `tied_to`, and those that must leave their ties.
  std::vector<std::string> borrowed{};
  std::vector<std::string> separated{};
};

// What is done to a checkpoint's names before they are matched. Each means what it does to Convert.
struct Naming {
  std::string select{};
  std::vector<std::string> rename{};
  // If empty, it is recognised in the checkpoint or among the parameters.
  std::string layout = "none";
  // The text of the config of the transformers model that has the parameters; else empty.
  std::string config{};
};

// Finds the tensor for each parameter, fusing or splitting experts to fit. It tries the names as
// they are, then unwrapped, then as translated, and keeps the first that fills the most.
class Matcher {
 public:
  Matcher(const Checkpoint& checkpoint, std::vector<Parameter> parameters, const Naming& naming);
  ~Matcher();
  Matcher(const Matcher&) = delete;
  Matcher& operator=(const Matcher&) = delete;

  // Whether no translation is needed, since all parameters are filled or all tensors are read.
  bool settled() const;
  // These five are for a matcher that is not settled.
  // The parameters' names as a model without wrappers has them, and those that they are tied to.
  std::vector<std::string> PlainNames() const;
  std::vector<Family> Families();
  // A family's tensors, apart or along a new first dimension. Both throw for a gap in the experts.
  std::vector<View> Members(size_t family) const;
  View Stacked(size_t family) const;
  void Try(const Translation& translation);

  const std::vector<std::string>& missing() const;
  std::vector<std::string> Unexpected() const;
  // The values that are no tensors, by their unwrapped dotted names.
  std::vector<std::pair<std::string, Value>> SavedValues() const;

  // Call it once, and last. Throws one error that lists each wrong shape or dtype, each gap in the
  // experts and each missing parameter that is required. It reads only to compare tied tensors.
  Match Finish(const MatchPolicy& policy, const JobOptions& job);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace tensorhaul::internal
