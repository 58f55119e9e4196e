#include "exec/overflows.h"

#include "base/fail.h"

namespace tensorhaul::exec {
namespace {

constexpr size_t kMostTensorsShown = 8;

std::string_view ResultOfOverflow(DType dtype) {
  switch (dtype) {
    case DType::kF8E4M3:
      return "were clipped";
    case DType::kF8E4M3Fnuz:
    case DType::kF8E5M2Fnuz:
    case DType::kF8E8M0:
      return "became NaN";
    default:
      return "became infinite";
  }
}

}  // namespace

void Overflows::Add(const std::string& tensor, DType dtype, int64_t count) {
  if (count == 0) return;
  const std::scoped_lock lock(mutex_);
  counts_[dtype][tensor] += count;
}

void Overflows::Forget(const std::string& tensor) {
  for (auto& [dtype, tensors] : counts_) tensors.erase(tensor);
}

std::vector<std::string> Overflows::Warnings() const {
  std::vector<std::string> warnings;
  for (const auto& [dtype, tensors] : counts_) {
    std::string text =
        fmt::format("the cast to {} overflowed, and these values {}:", DTypeName(dtype),
                    ResultOfOverflow(dtype));
    size_t seen = 0;
    int64_t rest = 0;
    for (const auto& [name, count] : tensors) {
      if (++seen > kMostTensorsShown) {
        rest += count;
      } else {
        text += fmt::format("{} {} in tensor {}", seen > 1 ? "," : "", count, Quoted(name));
      }
    }
    if (rest > 0) text += fmt::format(", and {} in {} more", rest, seen - kMostTensorsShown);
    warnings.push_back(std::move(text));
  }
  return warnings;
}

}  // namespace tensorhaul::exec
