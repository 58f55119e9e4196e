#include "api/view.h"

#include <algorithm>
#include <unordered_set>

#include "api/naming_path.h"
#include "base/fail.h"
#include "views/arrange.h"
#include "views/reshape.h"

namespace tensorhaul {
namespace {

using views::LogicalTensor;

View Derive(const View& from, LogicalTensor tensor) {
  return api::ViewOf(from.state().source, std::move(tensor));
}

// `added` counts the dimensions that the result has more.
size_t Dimension(const View& view, int64_t dim, int64_t added = 0) {
  const LogicalTensor& tensor = view.state().tensor;
  const int64_t rank = std::ssize(tensor.shape) + added;
  if (dim < -rank || dim >= rank) {
    Fail(ErrorKind::kInvalidArgument, view.state().source->catalog.path,
         "tensor {} has shape {}, so there is no dimension {}", Quoted(tensor.name),
         FormatDims(tensor.shape), dim);
  }
  views::CheckArrangeable(tensor);
  return (dim + rank) % rank;
}

View Join(std::span<const View> inputs, int64_t dim, bool stack) {
  if (inputs.empty()) Fail(ErrorKind::kInvalidArgument, "", "there are no tensors to join");
  const size_t axis = Dimension(inputs[0], dim, stack ? 1 : 0);
  std::vector<const LogicalTensor*> tensors;
  for (const View& view : inputs) tensors.push_back(&view.state().tensor);
  std::string name = fmt::format("{}({}, ...)", stack ? "stack" : "concatenate", tensors[0]->name);
  // The result is checked if any input would be.
  const auto verified = std::ranges::find_if(
      inputs, [](const View& view) { return view.state().source->options.verify; });
  const View& origin = verified != inputs.end() ? *verified : inputs[0];
  return api::NamingPath(inputs[0].state().source->catalog.path, [&] {
    if (stack) return Derive(origin, views::Stacked(std::move(name), tensors, axis));
    std::vector<LogicalTensor> copies;
    copies.reserve(tensors.size());
    for (const LogicalTensor* tensor : tensors) copies.push_back(*tensor);
    return Derive(origin, views::Concatenated(std::move(name), std::move(copies), axis));
  });
}

}  // namespace

View::View(std::shared_ptr<const State> state) : state_(std::move(state)) {}

View::View(const Checkpoint& checkpoint, std::string_view name)
    : state_(std::make_shared<const State>(
          State{checkpoint.state().source, *checkpoint.state().Find(checkpoint.At(name).name)})) {}

View View::Stack(std::span<const View> views, int64_t dim) { return Join(views, dim, true); }
View View::Concatenate(std::span<const View> views, int64_t dim) { return Join(views, dim, false); }

std::vector<View> View::Split(const Dims& sizes, int64_t dim) const {
  const size_t axis = Dimension(*this, dim);
  const LogicalTensor& tensor = state_->tensor;
  std::vector<View> pieces;
  int64_t start = 0;
  for (const int64_t size : sizes) {
    if (size < 0 || size > tensor.shape[axis] - start) break;
    pieces.push_back(Derive(*this, views::Narrowed(tensor, axis, start, start + size)));
    start += size;
  }
  if (pieces.size() != sizes.size() || start != tensor.shape[axis]) {
    Fail(ErrorKind::kInvalidArgument, state_->source->catalog.path,
         "tensor {} has shape {}, so dimension {} does not split into {}", Quoted(tensor.name),
         FormatDims(tensor.shape), dim, FormatDims(sizes));
  }
  return pieces;
}

std::vector<View> View::Unstack(int64_t dim) const {
  const size_t axis = Dimension(*this, dim);
  const LogicalTensor& tensor = state_->tensor;
  if (tensor.shape[axis] > kMaxTensors) {
    Fail(ErrorKind::kUnsupported, state_->source->catalog.path,
         "unstacking {} would give more than {} tensors", Quoted(tensor.name), kMaxTensors);
  }
  std::vector<View> pieces;
  pieces.reserve(tensor.shape[axis]);
  for (int64_t i = 0; i < tensor.shape[axis]; ++i) {
    pieces.push_back(Derive(*this, views::Indexed(tensor, axis, i)));
  }
  return pieces;
}

View View::Transpose(int64_t a, int64_t b) const {
  return Derive(*this, views::Transposed(state_->tensor, Dimension(*this, a), Dimension(*this, b)));
}

View View::Reshape(const Dims& shape) const {
  const LogicalTensor& tensor = state_->tensor;
  const std::string& path = state_->source->catalog.path;
  const int64_t elements = ElementCount(tensor.declared_shape());
  Dims sizes = shape;
  if (const auto open = std::ranges::find(sizes, -1); open != sizes.end()) {
    *open = 1;
    const int64_t others = CheckedByteCount(sizes, 1).value_or(0);
    *open = others > 0 ? elements / others : -1;
  }
  if (CheckedByteCount(sizes, 1) != elements) {
    Fail(ErrorKind::kInvalidArgument, path, "tensor {} has shape {}, which cannot become {}",
         Quoted(tensor.name), FormatDims(tensor.declared_shape()), FormatDims(shape));
  }
  return Derive(*this, api::NamingPath(path, [&] { return views::Reshaped(tensor, sizes); }));
}

TensorInfo View::info() const { return api::Describe(state_->tensor); }

Checkpoint Compose(std::span<const std::pair<std::string, View>> views) {
  if (views.empty()) Fail(ErrorKind::kInvalidArgument, "", "there are no tensors to read from");
  std::shared_ptr<const api::OpenedCheckpoint> source = views[0].second.state().source;
  std::vector<LogicalTensor> tensors;
  std::unordered_set<std::string_view> names;
  for (const auto& [name, view] : views) {
    if (!names.insert(name).second) {
      Fail(ErrorKind::kInvalidArgument, "", "two tensors would be named {}", Quoted(name));
    }
    tensors.emplace_back(view.state().tensor).name = name;
    if (!source->options.verify && view.state().source->options.verify)
      source = view.state().source;
  }
  return api::Composed(source, std::move(tensors));
}

}  // namespace tensorhaul
