#include "model/families.h"

#include <algorithm>
#include <optional>
#include <unordered_map>

#include "base/fail.h"
#include "model/experts.h"

namespace tensorhaul::model {

std::vector<Family> FindFamilies(std::span<const std::string> names) {
  std::vector<Family> families;
  std::unordered_map<std::string, size_t> positions;
  std::string key;
  for (size_t i = 0; i < names.size(); ++i) {
    const std::optional<NumberedExpert> name = NumberedExpert::Parse(names[i]);
    if (!name) {
      families.push_back({{{0, i}}});
      continue;
    }
    key.assign(name->before).append(name->after);
    const auto [found, is_new] = positions.try_emplace(key, families.size());
    if (is_new) families.push_back({{}, true});
    families[found->second].members.emplace_back(name->number, i);
  }
  for (Family& family : families) std::ranges::sort(family.members);
  return families;
}

std::string WithExpertNumber(const std::string& name, int64_t number) {
  const std::optional<NumberedExpert> cut = NumberedExpert::Parse(name);
  return cut ? fmt::format("{}{}{}", cut->before, number, cut->after) : name;
}

std::vector<const views::LogicalTensor*> MembersOf(const Family& family,
                                                   std::span<const views::LogicalTensor> tensors) {
  const std::string& first = tensors[family.members.front().second].name;
  std::vector<const views::LogicalTensor*> experts;
  experts.reserve(family.members.size());
  for (const auto& [number, position] : family.members) {
    if (number != std::ssize(experts)) {
      FailMissingExpert(std::ssize(experts), family.members.back().first,
                        WithExpertNumber(first, std::ssize(experts)));
    }
    experts.push_back(&tensors[position]);
  }
  return experts;
}

}  // namespace tensorhaul::model
