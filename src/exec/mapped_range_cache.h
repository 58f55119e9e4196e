#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "io/source.h"
#include "plan/extents.h"

namespace tensorhaul::exec {

// Lets one task use the long extents that it reads where they lie, one mapped range at a time.
class MappedRangeCache {
 public:
  // `list_extents` is called on first use. A mapped range counts as resident memory, so it stays
  // within `budget` bytes.
  MappedRangeCache(std::function<plan::Extents()> list_extents, int64_t budget);

  // Where these bytes lie, until the next call. Null if they must be read.
  const std::byte* Find(const plan::Extent& wanted);

 private:
  std::function<plan::Extents()> list_extents_;
  plan::Extents extents_;
  int64_t longest_;
  plan::Extent tried_{};
  std::unique_ptr<io::MappedRange> mapped_;  // Of `tried_`, if that could be mapped.
};

}  // namespace tensorhaul::exec
