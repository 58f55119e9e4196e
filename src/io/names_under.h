#pragma once

#include <algorithm>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "base/text.h"

namespace tensorhaul::io {

// The first part of each path after `prefix`, once, in natural order.
template <typename File>
std::vector<std::string> NamesUnder(const std::map<std::string, File>& files,
                                    const std::string& prefix) {
  std::set<std::string> unique;
  for (auto at = files.lower_bound(prefix); at != files.end() && at->first.starts_with(prefix);
       ++at) {
    unique.insert(
        at->first.substr(prefix.size(), at->first.find('/', prefix.size()) - prefix.size()));
  }
  std::vector<std::string> names(unique.begin(), unique.end());
  std::ranges::sort(names, NaturalLess);
  return names;
}

}  // namespace tensorhaul::io
