#include "model/wrappers.h"

#include <algorithm>
#include <unordered_set>

#include "base/flat_map.h"

namespace tensorhaul::model {
namespace {

constexpr auto kPeftLayers = std::to_array<std::string_view>({kAdaptedLayer, "token_adapter."});

// The length of the wrapper's part that `rest` begins with, or 0.
size_t WrapperPartLength(std::string_view rest) {
  for (const std::string_view part : kInsertedParts) {
    if (rest.starts_with(part)) return part.size();
  }
  for (const std::string_view part : kWrapperPrefixes) {
    if (rest.starts_with(part)) return part.size();
  }
  for (const std::string_view part : kPeftLayers) {
    if (rest.starts_with(part)) return part.size();
  }
  return 0;
}

// Empty if no name changes.
std::vector<std::string> UnwrapAll(const std::vector<std::string>& names) {
  const auto stays = [](const std::string& name) { return Unwrapped(name).size() == name.size(); };
  std::vector<std::string> plain;
  if (std::ranges::all_of(names, stays)) return plain;
  plain.reserve(names.size());
  for (const std::string& name : names) plain.push_back(Unwrapped(name));
  return plain;
}

void AddRepeated(const std::vector<std::string>& names, std::unordered_set<std::string>& repeated) {
  FlatMap<std::string_view, bool> seen(names.size());
  for (const std::string& name : names) {
    if (!seen.Insert(name, true).second) repeated.insert(name);
  }
}

}  // namespace

std::optional<std::string_view> AdaptedModule(std::string_view name) {
  const size_t at = name.find(kAdaptedLayer);
  if (at == std::string_view::npos || !name.substr(0, at).ends_with('.')) return std::nullopt;
  return name.substr(0, at);
}

std::string WithoutPart(std::string name, std::string_view part) {
  for (size_t at = name.find(part); at != std::string::npos; at = name.find(part, at)) {
    if (at == 0 || name[at - 1] == '.') {
      name.erase(at, part.size());
    } else {
      ++at;
    }
  }
  return name;
}

std::string Unwrapped(std::string_view name) {
  std::string plain;
  plain.reserve(name.size());
  bool within_peft = false;
  while (!name.empty()) {
    if (const size_t length = WrapperPartLength(name); length > 0) {
      within_peft = within_peft || name.starts_with("base_model.");
      name.remove_prefix(length);
      continue;
    }
    const std::string_view component =
        name.substr(0, std::min(name.find('.'), name.size() - 1) + 1);
    name.remove_prefix(component.size());
    within_peft = within_peft || component.starts_with("lora_") || component == "modules_to_save.";
    if (!within_peft || plain.empty() || (component != "default." && component != "default")) {
      plain += component;
    } else if (!component.ends_with('.')) {
      plain.pop_back();
    }
  }
  return plain;
}

bool UnwrapBoth(std::vector<std::string>& first, std::vector<std::string>& second) {
  std::vector<std::string> plain_first = UnwrapAll(first);
  std::vector<std::string> plain_second = UnwrapAll(second);
  std::unordered_set<std::string> repeated;
  AddRepeated(plain_first, repeated);
  AddRepeated(plain_second, repeated);
  const auto adopt = [&](std::vector<std::string>& names, std::vector<std::string>& plain) {
    for (size_t i = 0; i < plain.size(); ++i) {
      if (repeated.empty() || !repeated.contains(plain[i])) names[i] = std::move(plain[i]);
    }
  };
  adopt(first, plain_first);
  adopt(second, plain_second);
  return !plain_first.empty() || !plain_second.empty();
}

}  // namespace tensorhaul::model
