#pragma once

#include <set>
#include <string>
#include <string_view>

namespace tensorhaul::quant {

// Spells entries of `modules_to_not_convert` so that they leave out no quantized module.
class SkipListSpeller {
 public:
  void AddQuantized(std::string_view module);

  // transformers takes an entry as a pattern for the start of a name, and as a plain ending, so
  // "mlp.gate" would also skip "mlp.gate_proj". Only such entries are anchored, since other loaders
  // compare whole names.
  std::string EntryFor(const std::string& module) const;

 private:
  std::set<std::string> forwards_;
  std::set<std::string> backwards_;
};

}  // namespace tensorhaul::quant
