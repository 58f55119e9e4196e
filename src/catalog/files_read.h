#pragma once

#include <set>
#include <string>
#include <string_view>

#include "catalog/catalog.h"

namespace tensorhaul {

// The files that hold a catalog's tensors. The catalog must outlive it.
class FilesRead {
 public:
  explicit FilesRead(const Catalog& catalog);

  // Whether this entry of `folder` is one of them, or a folder that holds one.
  bool Include(const io::Location& folder, const std::string& relative) const;

 private:
  std::set<std::string_view> names_;
};

}  // namespace tensorhaul
