#include "plan/request.h"

#include <algorithm>

#include "base/dtypes.h"
#include "base/fail.h"
#include "kernels/cast.h"

namespace tensorhaul::plan {
namespace {

using Role = views::LogicalTensor::Role;

bool OverlapsItself(const TensorView& view) {
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (size_t d = 0; d < view.strides.size(); ++d) {
    if (view.shape[d] > 1) axes.emplace_back(std::abs(view.strides[d]), view.shape[d]);
  }
  std::ranges::sort(axes);
  int64_t extent = 1;
  for (const auto& [stride, size] : axes) {
    if (stride < extent) return true;
    extent += stride * (size - 1);
  }
  return false;
}

// Whether a cast would take a companion's bytes for numbers, or its numbers for bytes.
bool MisreadsCompanion(const views::LogicalTensor& tensor, DType dtype) {
  if (IsFloating(tensor.dtype)) return !IsFloating(dtype);
  const bool is_zero_point = tensor.dtype == DType::kU8 && tensor.name.ends_with("zero_point");
  return IsFloating(dtype) && !is_zero_point &&
         (tensor.dtype == DType::kU8 || tensor.dtype == DType::kI32 || tensor.dtype == DType::kU32);
}

}  // namespace

void FailIfRefused(const views::LogicalTensor& tensor) {
  if (tensor.scheme.empty()) return;
  for (const StoredPtr& stored : tensor.stored) {
    if (stored->unreadable.empty()) continue;
    Fail(stored->is_damaged ? ErrorKind::kCorrupt : ErrorKind::kUnsupported, "",
         "tensor {} cannot be read: {}", Quoted(stored->name), stored->unreadable);
  }
}

std::optional<std::string> CheckSelection(const views::LogicalTensor& tensor,
                                          const Selection& selection) {
  FailIfRefused(tensor);
  if (selection.size() != tensor.shape.size()) {
    return fmt::format("tensor {} has shape {}, but the selection has {} dimensions",
                       Quoted(tensor.name), FormatDims(tensor.shape), selection.size());
  }
  for (size_t d = 0; d < selection.size(); ++d) {
    for (const Interval& interval : selection[d]) {
      if (interval.start < 0 || interval.stop < interval.start || interval.stop > tensor.shape[d] ||
          interval.step < 1) {
        return fmt::format("tensor {} has shape {}, so {}:{}:{} is not a range of dimension {}",
                           Quoted(tensor.name), FormatDims(tensor.shape), interval.start,
                           interval.stop, interval.step, d);
      }
    }
  }
  return std::nullopt;
}

std::optional<std::string> CheckDType(const views::LogicalTensor& tensor, DType dtype) {
  FailIfRefused(tensor);
  if (tensor.role == Role::kDequantized && !IsWideFloat(dtype)) {
    return fmt::format(
        "tensor {} is quantized, and dequantizes to bfloat16, float16 or float32, not {}; pass "
        "dequantize=False to get the stored codes and scales",
        Quoted(tensor.name), DTypeName(dtype));
  }
  if (tensor.role == Role::kCodes && dtype != tensor.dtype) {
    return fmt::format(
        "tensor {} holds {} codes, which mean nothing as {} without their scale; dequantize it, or "
        "read it as stored",
        Quoted(tensor.name), DTypeName(tensor.dtype), DTypeName(dtype));
  }
  if (tensor.role == Role::kCompanion && MisreadsCompanion(tensor, dtype)) {
    return fmt::format(
        "tensor {} goes with a quantized weight, and as {} it would mean something else than as "
        "{}; dequantize the weight, or read this as stored",
        Quoted(tensor.name), DTypeName(dtype), DTypeName(tensor.dtype));
  }
  if (!kernels::CanCast(tensor.dtype, dtype)) {
    return fmt::format("tensor {} is {}, which cannot be cast to {}", Quoted(tensor.name),
                       DTypeName(tensor.dtype), DTypeName(dtype));
  }
  return std::nullopt;
}

std::optional<std::string> CheckRequest(const views::LogicalTensor& tensor,
                                        const Selection& selection, const TensorView& destination) {
  if (IsBitPacked(tensor.dtype)) {
    return fmt::format("tensor {} is {}, which has no form in memory; convert can copy it",
                       Quoted(tensor.name), DTypeName(tensor.dtype));
  }
  if (auto problem = CheckSelection(tensor, selection)) return problem;
  const Dims shape = SelectedShape(selection);
  if (shape != destination.shape) {
    return fmt::format("tensor {} has shape {}{}, but its destination has shape {}",
                       Quoted(tensor.name), FormatDims(tensor.shape),
                       shape == tensor.shape ? "" : " and the part wanted " + FormatDims(shape),
                       FormatDims(destination.shape));
  }
  if (auto problem = CheckDType(tensor, destination.dtype)) return problem;
  if (ElementCount(shape) == 0) return std::nullopt;
  if (destination.data == nullptr ||
      (!destination.strides.empty() && destination.strides.size() != shape.size())) {
    return fmt::format("the destination of tensor {} is not a valid view", Quoted(tensor.name));
  }
  if (OverlapsItself(destination)) {
    return fmt::format("the destination of tensor {} has elements that share memory (strides {})",
                       Quoted(tensor.name), FormatDims(destination.strides));
  }
  return std::nullopt;
}

}  // namespace tensorhaul::plan
