#include <algorithm>

#include "base/dims.h"
#include "base/dtypes.h"
#include "base/fail.h"
#include "extras/pack/copies.h"
#include "tensorhaul/internal/pack.h"

namespace tensorhaul::internal {
namespace {

int64_t DimensionThatDiffers(std::span<const pack::Array> components) {
  const Dims& first = components[0].shape;
  for (const pack::Array& component : components) {
    const auto differing = std::ranges::mismatch(first, component.shape).in1;
    if (differing != first.end()) return differing - first.begin();
  }
  return 0;
}

[[noreturn]] void FailToJoin(std::string_view cause) {
  Fail(ErrorKind::kCorrupt, "", "the components do not make a nested tensor: {}", cause);
}

}  // namespace

JaggedLayout LayOutJagged(const pack::Nested& nested) {
  const std::vector<pack::Array>& components = nested.components;
  if (components.empty()) FailToJoin("there are none");
  JaggedLayout layout{components[0].shape,
                      nested.ragged_dim ? *nested.ragged_dim : DimensionThatDiffers(components),
                      {0}};
  const int64_t dim = layout.ragged_dim;
  if (dim < 0 || dim >= std::ssize(layout.shape)) FailToJoin("they lack the ragged dimension");
  for (const pack::Array& component : components) {
    layout.shape[dim] = component.shape[dim];
    if (component.shape != layout.shape) FailToJoin("they differ in another dimension");
    int64_t end = 0;
    if (__builtin_add_overflow(layout.offsets.back(), component.shape[dim], &end)) {
      FailToJoin("they are too long");
    }
    layout.offsets.push_back(end);
  }
  layout.shape[dim] = layout.offsets.back();
  if (!CheckedByteCount(layout.shape, 1)) FailToJoin("they are too long");
  return layout;
}

void JoinComponents(const pack::Nested& nested, const JaggedLayout& layout,
                    std::span<std::byte> values, const JobOptions& job) {
  const int64_t count = ElementCount(layout.shape);
  const int64_t width = count == 0 ? 0 : std::ssize(values) / count;
  for (const pack::Array& component : nested.components) {
    if (std::ssize(component.bytes) != ElementCount(component.shape) * width) {
      FailToJoin("their bytes do not fit their dtype");
    }
  }
  if (values.empty()) return;
  const auto& shape = layout.shape;
  const int64_t planes = ElementCount(Dims(shape.begin(), shape.begin() + layout.ragged_dim));
  const int64_t plane_bytes = std::ssize(values) / planes;
  const int64_t row_bytes = plane_bytes / layout.offsets.back();
  pack::Copies copies;
  for (size_t i = 0; i < nested.components.size(); ++i) {
    const pack::Bytes bytes = nested.components[i].bytes;
    const int64_t size = std::ssize(bytes) / planes;
    std::byte* const first = values.data() + (layout.offsets[i] * row_bytes);
    for (int64_t plane = 0; size > 0 && plane < planes; ++plane) {
      copies.Add(bytes.subspan(plane * size, size), first + (plane * plane_bytes));
    }
  }
  copies.Run(job);
}

std::vector<ConstTensorView> SplitJagged(const ConstTensorView& values, int64_t ragged_dim,
                                         std::span<const int64_t> offsets) {
  if (ragged_dim < 0 || ragged_dim >= std::ssize(values.shape) || offsets.empty() ||
      offsets.front() < 0 || offsets.back() > values.shape[ragged_dim] ||
      !std::ranges::is_sorted(offsets)) {
    Fail(ErrorKind::kInvalidArgument, "", "a jagged tensor's offsets do not fit its values");
  }
  const Dims strides = values.strides.empty() ? RowMajorStrides(values.shape) : values.strides;
  const int64_t step = strides[ragged_dim] * ElementSize(values.dtype);
  std::vector<ConstTensorView> components(offsets.size() - 1, values);
  for (size_t i = 0; i < components.size(); ++i) {
    ConstTensorView& component = components[i];
    component.shape[ragged_dim] = offsets[i + 1] - offsets[i];
    if (ragged_dim > 0) component.strides = strides;
    if (ElementCount(component.shape) == 0) continue;
    component.data = static_cast<const std::byte*>(values.data) + (offsets[i] * step);
  }
  return components;
}

}  // namespace tensorhaul::internal
