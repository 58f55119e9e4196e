#include "quant/skip_list.h"

namespace tensorhaul::quant {
namespace {

std::string Reversed(std::string_view text) { return {text.rbegin(), text.rend()}; }

bool AnyStartsWith(const std::set<std::string>& names, const std::string& start) {
  const auto next = names.lower_bound(start);
  return next != names.end() && next->starts_with(start);
}

}  // namespace

void SkipListSpeller::AddQuantized(std::string_view module) {
  forwards_.emplace(module);
  backwards_.insert(Reversed(module));
}

std::string SkipListSpeller::EntryFor(const std::string& module) const {
  const bool too_wide =
      AnyStartsWith(forwards_, module) || AnyStartsWith(backwards_, Reversed(module));
  return too_wide ? module + "$" : module;
}

}  // namespace tensorhaul::quant
