#include "exec/mapped_range_cache.h"

#include <algorithm>

#include "base/memory.h"
#include "base/thresholds.h"

namespace tensorhaul::exec {
namespace {

constexpr int64_t kLongest = int64_t{16} << 20;

bool Contains(const plan::Extent& outer, const plan::Extent& inner) {
  return outer.source == inner.source && outer.offset <= inner.offset &&
         inner.offset + inner.size <= outer.offset + outer.size;
}

}  // namespace

MappedRangeCache::MappedRangeCache(std::function<plan::Extents()> list_extents, int64_t budget)
    : list_extents_(std::move(list_extents)),
      longest_(std::min(kLongest, budget - (2 * kHugePage))) {}

const std::byte* MappedRangeCache::Find(const plan::Extent& wanted) {
  if (list_extents_) {
    extents_ = std::exchange(list_extents_, nullptr)();
    std::erase_if(extents_, [&](const plan::Extent& extent) {
      return std::min(extent.size, longest_) < CurrentThresholds().mapping_bytes;
    });
  }
  if (mapped_ != nullptr && mapped_->IsWantedBack()) mapped_.reset();
  if (!Contains(tried_, wanted)) {
    mapped_.reset();
    tried_ = {};
    const auto around = std::ranges::find_if(
        extents_, [&](const auto& extent) { return Contains(extent, wanted); });
    if (around == extents_.end() || wanted.size > longest_) return nullptr;
    const int64_t end = around->offset + around->size;
    const int64_t start = std::max(around->offset, std::min(wanted.offset, end - longest_));
    tried_ = {wanted.source, start, std::min(longest_, end - start)};
    mapped_ = wanted.source->Map(tried_.offset, tried_.size);
  }
  return mapped_ != nullptr ? mapped_->data() + (wanted.offset - tried_.offset) : nullptr;
}

}  // namespace tensorhaul::exec
