#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "views/logical.h"

namespace tensorhaul::model {

// Whether one of the globs matches all of the name.
bool MatchesAny(std::span<const std::string> patterns, std::string_view name);

// Keeps the tensors that match an `include` pattern, if there is any, and no `exclude` pattern.
// Throws, naming `path`, if a pattern matches nothing or nothing is left.
void Filter(std::vector<views::LogicalTensor>& tensors, std::span<const std::string> include,
            std::span<const std::string> exclude, const std::string& path);

// Whether Filter would keep a tensor of this name.
bool PassesFilter(std::string_view name, std::span<const std::string> include,
                  std::span<const std::string> exclude);

// Keeps the tensors under a dotted path, and takes it off their names. Throws, naming `path`, if
// there are none.
void KeepSubtree(std::vector<views::LogicalTensor>& tensors, const std::string& subtree,
                 const std::string& path);

// Rules of the form "old.*=new.*", each applied to the result of those before it.
class Renamer {
 public:
  explicit Renamer(std::span<const std::string> rules);

  bool empty() const { return rules_.empty(); }
  std::string Apply(std::string name) const;
  // Throws, naming `path`, if two tensors get one name, or if a rule matches neither a tensor nor
  // one of the `other_names`.
  void Apply(std::vector<views::LogicalTensor>& tensors, std::vector<std::string> other_names,
             const std::string& path) const;

 private:
  struct Rule {
    std::string from;
    std::string to;

    bool Apply(std::string& name) const;
  };

  std::vector<Rule> rules_;
};

}  // namespace tensorhaul::model
