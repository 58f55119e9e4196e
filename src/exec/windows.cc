#include "exec/windows.h"

#include <algorithm>

#include "base/memory.h"

namespace tensorhaul::exec {
namespace {

constexpr int64_t kWorthMapping = int64_t{3} << 20;
constexpr int64_t kLongest = Windows::kMemory - (2 * kHugePage);

bool Contains(const plan::Extent& outer, const plan::Extent& inner) {
  return outer.source == inner.source && outer.offset <= inner.offset &&
         inner.offset + inner.size <= outer.offset + outer.size;
}

}  // namespace

Windows::Windows(plan::Extents extents) : extents_(std::move(extents)) {
  std::erase_if(extents_, [](const plan::Extent& extent) { return extent.size < kWorthMapping; });
}

const std::byte* Windows::Find(const plan::Extent& wanted) {
  if (window_ != nullptr && window_->IsWantedBack()) window_.reset();
  if (!Contains(tried_, wanted)) {
    window_.reset();
    tried_ = {};
    const auto around = std::ranges::find_if(
        extents_, [&](const auto& extent) { return Contains(extent, wanted); });
    if (around == extents_.end() || wanted.size > kLongest) return nullptr;
    const int64_t end = around->offset + around->size;
    const int64_t start = std::max(around->offset, std::min(wanted.offset, end - kLongest));
    tried_ = {wanted.source, start, std::min(kLongest, end - start)};
    window_ = wanted.source->Map(tried_.offset, tried_.size);
  }
  return window_ != nullptr ? window_->data() + (wanted.offset - tried_.offset) : nullptr;
}

}  // namespace tensorhaul::exec
