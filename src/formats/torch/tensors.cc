#include "formats/torch/tensors.h"

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"

namespace tensorhaul::formats::torch {
namespace {

using pickle::Node;

constexpr int kMaxWrappers = 8;

bool IsTrue(const Node& node) { return node.kind == Node::Kind::kBool && node.integer != 0; }

// Elements from the storage's start to one past the view's last; nothing on overflow.
std::optional<int64_t> Reach(int64_t offset, const Dims& shape, const Dims& strides) {
  int64_t last = offset;
  for (size_t d = 0; d < shape.size(); ++d) {
    int64_t step = 0;
    if (strides[d] < 0 || __builtin_mul_overflow(shape[d] - 1, strides[d], &step) ||
        __builtin_add_overflow(last, step, &last)) {
      return std::nullopt;
    }
  }
  return last < INT64_MAX ? std::optional(last + 1) : std::nullopt;
}

Chunk ChunkOf(const Storage& storage, const StoredTensor& tensor, int64_t offset, Dims strides) {
  const int64_t width = ElementSize(tensor.dtype);
  if (ChecksummedRange* record = storage.contents.record.get()) {
    record->used_bytes = std::min(record->size, record->used_bytes + tensor.size_bytes());
  }
  return {.box = Box::Whole(tensor.shape),
          .strides = std::move(strides),
          .source = storage.contents.bytes.source,
          .offset = storage.contents.bytes.offset + (offset * width),
          .record = storage.contents.record,
          .fixups = {.swap_bytes = storage.big_endian && width > 1}};
}

// One call of a function of torch's that rebuilds a tensor.
class Rebuild {
 public:
  Rebuild(Container& container, const Node& arguments, int depth)
      : container_(container), path_(container.path()), arguments_(arguments), depth_(depth) {}

  std::optional<SavedTensor> Run(const Node& function) {
    if (function.kind != Node::Kind::kGlobal || !function.text.starts_with("torch")) return {};
    const std::string_view name = function.text.substr(function.text.rfind(':') + 1);
    if (name == "_rebuild_tensor" || name == "_rebuild_npu_tensor") return View(nullptr, nullptr);
    if (name == "_rebuild_tensor_v2") return View(nullptr, &At(6));
    if (name == "_rebuild_tensor_v3") return View(&At(6), &At(7));
    if (name == "_rebuild_parameter" || name == "_rebuild_parameter_with_state") return Parameter();
    if (name == "_rebuild_from_type_v2" || name == "_rebuild_from_type") return Subclass();
    if (name == "_rebuild_device_tensor_from_cpu_tensor") return FromCpu();
    if (name == "_rebuild_sparse_tensor") return Sparse();
    if (name == "_rebuild_qtensor") {
      SavedTensor saved =
          Listed(StorageAt(0).dtype, At(2), "it is quantized by torch; save its dequantize()");
      saved.stored.spare_chunks = Inner(At(0)).chunks;
      return saved;
    }
    if (name == "_rebuild_meta_tensor_no_storage") {
      return Listed(At(0), At(1), "it was saved from the meta device, and has no data");
    }
    if (name == "_rebuild_device_tensor_from_numpy") {
      const Node* array = At(0).state;
      return Listed(At(1), array != nullptr ? array->at(1) : At(0),
                    "it was saved from an XLA-like device as a NumPy array; save its cpu()");
    }
    if (name == "_rebuild_nested_tensor" || name == "_rebuild_njt") {
      SavedTensor nested{Inner(name == "_rebuild_njt" ? At(0)["values"] : At(0))};
      nested.stored.spare_chunks.swap(nested.stored.chunks);
      nested.stored.unreadable = "it is a nested tensor; save its unbind()";
      return nested;
    }
    return std::nullopt;
  }

 private:
  const Node& At(size_t index) const { return arguments_.at(index); }

  Storage StorageAt(size_t index) {
    const auto storage = container_.FindStorage(At(index));
    if (!storage) Fail(ErrorKind::kCorrupt, path_, "a tensor has no storage");
    return *storage;
  }

  StoredTensor Inner(const Node& node) {
    auto tensor = FindTensor(container_, node, depth_ + 1);
    if (!tensor) Fail(ErrorKind::kCorrupt, path_, "a tensor is built from something that is none");
    container_.ChargeInnerTensors(std::ssize(tensor->stored.chunks) +
                                  std::ssize(tensor->stored.spare_chunks));
    if (tensor->is_shard) {
      tensor->stored.chunks.clear();
      tensor->stored.unreadable = "it is a distributed tensor inside another tensor";
    }
    return std::move(tensor->stored);
  }

  // (storage, offset, size, stride, requires_grad, ...)
  SavedTensor View(const Node* dtype, const Node* bits) {
    const Storage storage = StorageAt(0);
    SavedTensor saved{.stored = {.dtype = storage.dtype}, .requires_grad = IsTrue(At(4))};
    StoredTensor& tensor = saved.stored;
    if (dtype != nullptr) SetDType(tensor, *dtype, path_);
    SetShape(tensor, At(2), path_);
    if (ElementCount(tensor.shape) == 0 || !tensor.unreadable.empty()) return saved;
    const int64_t offset = At(1).AsInt().value_or(-1);
    Dims strides = At(3).AsDims().value_or(Dims(kMaxRank + 1));
    const int64_t capacity = storage.contents.bytes.size / ElementSize(tensor.dtype);
    if (offset < 0 || strides.size() != tensor.shape.size() ||
        Reach(offset, tensor.shape, strides).value_or(INT64_MAX) > capacity) {
      Fail(ErrorKind::kCorrupt, path_,
           "a tensor of shape {} at offset {} does not fit its storage of {}",
           FormatDims(tensor.shape), offset, Counted(capacity, "element"));
    }
    // The stride of a dimension of size one is arbitrary, and could overflow later arithmetic.
    const Dims dense = RowMajorStrides(tensor.shape);
    for (size_t d = 0; d < strides.size(); ++d) {
      if (tensor.shape[d] == 1) strides[d] = dense[d];
    }
    Chunk& chunk = tensor.chunks.emplace_back(ChunkOf(storage, tensor, offset, std::move(strides)));
    if (bits != nullptr) {
      chunk.fixups.conjugate = IsTrue((*bits)["conj"]) && IsComplex(tensor.dtype);
      chunk.fixups.negate = IsTrue((*bits)["neg"]);
    }
    return saved;
  }

  // (tensor, requires_grad, hooks[, state])
  std::optional<SavedTensor> Parameter() {
    auto saved = FindTensor(container_, At(0), depth_ + 1);
    if (!saved) return std::nullopt;
    saved->is_parameter = true;
    saved->requires_grad = IsTrue(At(1));
    if (At(3).kind != Node::Kind::kNone) saved->state = &At(3);
    return saved;
  }

  // (function, class, arguments, state). A wrapper of an unknown class has no data of its own,
  // so it is no tensor to us, but an object with tensors inside.
  std::optional<SavedTensor> Subclass() {
    if (depth_ > kMaxWrappers) Fail(ErrorKind::kCorrupt, path_, "a tensor is wrapped too often");
    const std::string_view type = At(1).text;
    const bool distributed = type.starts_with("torch.distributed.");
    if (distributed && (type.ends_with(":DTensor") || type.ends_with(":ShardedTensor"))) {
      SavedTensor saved{.is_shard = true, .requires_grad = IsTrue(At(2).at(7))};
      SetDType(saved.stored, At(2).at(1), path_);
      SetShape(saved.stored, At(2).at(2), path_);
      const auto add = type.ends_with(":DTensor") ? AddDTensorChunks : AddShardedTensorChunks;
      add(saved.stored, At(3), [&](const Node& node) { return Inner(node); }, container_);
      return saved;
    }
    auto saved = Rebuild(container_, At(2), depth_ + 1).Run(At(0));
    if (saved && saved->stored.unreadable.empty()) saved->state = &At(3);
    return saved;
  }

  // (tensor, dtype, device, requires_grad)
  SavedTensor FromCpu() {
    SavedTensor saved{.stored = Inner(At(0)), .requires_grad = IsTrue(At(3))};
    if (At(1).text != fmt::format("torch:{}", DTypeName(saved.stored.dtype))) {
      saved.stored.chunks.clear();
      saved.stored.unreadable = "its device saved it in another dtype than its own";
    }
    return saved;
  }

  // (layout, (indices, values, size, ...)), or with two index tensors.
  SavedTensor Sparse() {
    const size_t values = At(1).at(2).AsDims() ? 1 : 2;
    SavedTensor saved = Listed(Inner(At(1).at(values)).dtype, At(1).at(values + 1),
                               "it is a sparse tensor; save its to_dense()");
    for (size_t i = 0; i <= values; ++i) {
      for (Chunk& chunk : Inner(At(1).at(i)).chunks)
        saved.stored.spare_chunks.push_back(std::move(chunk));
    }
    return saved;
  }

  SavedTensor Listed(DType dtype, const Node& size, std::string why) {
    SavedTensor saved{{.dtype = dtype, .unreadable = std::move(why)}};
    SetShape(saved.stored, size, path_);
    return saved;
  }
  SavedTensor Listed(const Node& dtype, const Node& size, std::string why) {
    StoredTensor typed;
    SetDType(typed, dtype, path_);
    return Listed(typed.dtype, size, std::move(why));
  }

  Container& container_;
  const std::string& path_;
  const Node& arguments_;
  int depth_;
};

}  // namespace

void SetDType(StoredTensor& tensor, const Node& dtype, const std::string& path) {
  if (dtype.kind != Node::Kind::kGlobal || !dtype.text.starts_with("torch:")) {
    Fail(ErrorKind::kCorrupt, path, "a tensor has no valid dtype");
  }
  const std::string_view name = dtype.text.substr(6);
  const auto known = DTypeFromName(name);
  if (known && !IsBitPacked(*known)) {
    tensor.dtype = *known;
  } else {
    tensor.unreadable = fmt::format("its dtype {} is not supported", Quoted(name));
  }
}

void SetShape(StoredTensor& tensor, const Node& size, const std::string& path) {
  auto shape = size.AsDims();
  if (!shape || !CheckedByteCount(*shape, ElementSize(tensor.dtype))) {
    Fail(ErrorKind::kCorrupt, path, "a tensor has no valid shape");
  }
  tensor.shape = std::move(*shape);
}

std::optional<SavedTensor> FindTensor(Container& container, const Node& node, int depth) {
  if (depth > kMaxWrappers) {
    Fail(ErrorKind::kCorrupt, container.path(), "a tensor is wrapped too often");
  }
  // The caller has a budget of its own for the outermost.
  if (depth > 0) container.ChargeInnerTensors(1);
  if (const auto storage = container.FindStorage(node)) {
    StoredTensor flat{.dtype = storage->dtype,
                      .shape = {storage->contents.bytes.size / ElementSize(storage->dtype)}};
    if (flat.shape[0] > 0) flat.chunks.push_back(ChunkOf(*storage, flat, 0, {1}));
    return SavedTensor{std::move(flat)};
  }
  if (node.kind != Node::Kind::kCall) return std::nullopt;
  return Rebuild(container, node.arguments(), depth).Run(node.callable());
}

}  // namespace tensorhaul::formats::torch
