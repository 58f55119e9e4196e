#include "pack_memory.h"

#include <algorithm>

namespace tensorhaul::binding {
namespace {

using nb::dlpack::dtype_code;

constexpr const char* kCapsuleName = "dltensor";

// DLPack's DLManagedTensor, and what ours manages.
struct Exported {
  nb::dlpack::dltensor tensor{};
  void* context = nullptr;
  void (*deleter)(Exported*) = nullptr;
  Dims shape{};
  PyObject* owner = nullptr;
};

// torch may free a tensor on any thread, and while the interpreter ends.
void DeleteExported(Exported* exported) {
  if (nb::is_alive() && Py_IsInitialized() != 0) {
    const nb::gil_scoped_acquire gil;
    Py_DECREF(exported->owner);
  }
  delete exported;
}

// A consumer renames the capsule, and then calls the deleter itself.
void DeleteUnconsumed(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, kCapsuleName) == 0) return;
  DeleteExported(static_cast<Exported*>(PyCapsule_GetPointer(capsule, kCapsuleName)));
}

dtype_code CodeOf(DType dtype) {
  if (dtype == DType::kBool) return dtype_code::Bool;
  if (dtype == DType::kBF16) return dtype_code::Bfloat;
  if (dtype == DType::kC64 || dtype == DType::kC128) return dtype_code::Complex;
  if (IsFloating(dtype)) return dtype_code::Float;
  return dtype == DType::kU8 ? dtype_code::UInt : dtype_code::Int;
}

nb::object Export(const pack::Array& array, dtype_code code, int64_t width, nb::handle owner) {
  auto exported = std::make_unique<Exported>();
  exported->shape = array.shape;
  exported->deleter = DeleteExported;
  nb::dlpack::dltensor& tensor = exported->tensor;
  tensor.data = const_cast<std::byte*>(array.bytes.data());
  tensor.device = {nb::device::cpu::value, 0};
  tensor.ndim = static_cast<int32_t>(array.shape.size());
  tensor.dtype = {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * width), 1};
  tensor.shape = exported->shape.data();
  PyObject* const capsule = PyCapsule_New(exported.get(), kCapsuleName, DeleteUnconsumed);
  if (capsule == nullptr) throw nb::python_error();
  exported.release()->owner = owner.inc_ref().ptr();
  return nb::steal(capsule);
}

nb::object Checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

// The result of a call, or an invalid object if it raised an ordinary exception.
nb::object Tolerated(PyObject* result) {
  if (result != nullptr) return nb::steal(result);
  if (PyErr_ExceptionMatches(PyExc_Exception) == 0) throw nb::python_error();
  PyErr_Clear();
  return {};
}

// These two return a new reference, or null with an exception set.
PyObject* Call(nb::handle function, nb::handle argument) {
  return PyObject_CallFunctionObjArgs(function.ptr(), argument.ptr(), nullptr);
}

PyObject* CallMethod(nb::handle object, nb::handle name) {
  return PyObject_CallMethodObjArgs(object.ptr(), name.ptr(), nullptr);
}

// Describes a memoryview's memory. What the result points to belongs to the memoryview, and lasts
// as long as that does.
Py_buffer BufferOf(nb::handle memoryview) {
  Py_buffer lent;
  if (PyObject_GetBuffer(memoryview.ptr(), &lent, PyBUF_FULL_RO) != 0) throw nb::python_error();
  const Py_buffer buffer = lent;
  PyBuffer_Release(&lent);
  return buffer;
}

// The bytes of a row-major tensor.
std::optional<Memory> DenseBytes(Borrowed tensor) {
  const ConstTensorView& view = tensor.view;
  int64_t count = 1;
  bool dense = true;
  for (size_t d = view.shape.size(); d-- > 0; count *= view.shape[d]) {
    dense &= view.strides.empty() || view.shape[d] == 1 || view.strides[d] == count;
  }
  if (!dense && count > 0) return std::nullopt;
  auto* const data = static_cast<std::byte*>(const_cast<void*>(view.data));
  return Memory{std::span(data, count * ElementSize(view.dtype)), false, std::move(tensor.owner)};
}

}  // namespace

nb::object Memory::View(pack::Bytes part) const {
  static uint8_t nowhere = 0;
  auto* const data =
      part.empty() ? &nowhere : reinterpret_cast<uint8_t*>(const_cast<std::byte*>(part.data()));
  if (read_only) return nb::ndarray<nb::memview, const uint8_t>(data, {part.size()}, owner).cast();
  return nb::ndarray<nb::memview, uint8_t>(data, {part.size()}, owner).cast();
}

Memory Memory::CopyOf(pack::Bytes bytes) {
  constexpr size_t kWorthTheGil = size_t{1} << 20;
  auto* const own = new Tensor(DType::kU8, {std::ssize(bytes)});
  nb::capsule owner(own, [](void* it) noexcept { delete static_cast<Tensor*>(it); });
  const std::span copy(static_cast<std::byte*>(own->data()), bytes.size());
  {
    std::optional<nb::gil_scoped_release> released;
    if (bytes.size() >= kWorthTheGil) released.emplace();
    std::ranges::copy(bytes, copy.begin());
  }
  return {copy, false, std::move(owner)};
}

const nb::object& Anchors::Of(nb::handle tensor) {
  nb::object storage = Checked(CallMethod(tensor, storage_name_));
  if (!storage.is(last_storage_)) {
    last_anchor_ = exchange_.hooks().attr("Anchor")(storage);
    last_storage_ = std::move(storage);
  }
  return last_anchor_;
}

Exchange::Exchange(nb::object hooks)
    : hooks_(std::move(hooks)),
      array_type_(nb::module_::import_("numpy").attr("ndarray")),
      array_dtypes_(ReadRows(hooks_.attr("numpy_dtypes")())),
      dtype_name_(Checked(PyUnicode_InternFromString("dtype"))),
      is_neg_name_(Checked(PyUnicode_InternFromString("is_neg"))) {}

std::vector<Exchange::DTypeRow> Exchange::ReadRows(nb::handle rows) {
  std::vector<DTypeRow> result;
  for (const nb::handle row : rows) {
    const DType dtype = ParseDType(nb::cast<std::string>(row[1]));
    result.push_back({row[0], dtype, DTypeName(dtype), row[2]});
  }
  return result;
}

const Exchange::Torch* Exchange::FindTorch(bool required) {
  if (torch_) return torch_.get();
  const nb::object found = hooks_.attr("torch_interface")(required);
  if (found.is_none()) return nullptr;
  auto torch = std::make_unique<Torch>(found[0], found[1], found[2], found[3], ReadRows(found[4]));
  // Another thread may have got here while the hook ran.
  if (!torch_) torch_ = std::move(torch);
  return torch_.get();
}

std::optional<Borrowed> Exchange::BorrowTensor(nb::handle object) {
  const Torch* const torch = FindTorch(false);
  const nb::handle type = object.type();
  if (torch == nullptr || !(type.is(torch->tensor_type) || type.is(torch->parameter_type))) {
    return std::nullopt;
  }
  const nb::object dtype = nb::getattr(object, dtype_name_);
  const auto row =
      std::ranges::find_if(torch->dtypes, [&](const DTypeRow& it) { return it.object.is(dtype); });
  // DLPack would drop a lazy sign.
  const bool is_complex = row != torch->dtypes.end() && row->name.starts_with("complex");
  if (row == torch->dtypes.end() || (is_complex && object.attr("is_conj")().is(Py_True)) ||
      Checked(CallMethod(object, is_neg_name_)).is(Py_True)) {
    return std::nullopt;
  }
  nb::object carried = nb::borrow(object);
  if (!row->carrier.is_none()) {
    carried = Tolerated(PyObject_CallMethod(object.ptr(), "view", "O", row->carrier.ptr()));
    if (!carried.is_valid()) return std::nullopt;
  }
  // It raises for the sparse, nested and meta tensors, which are too rare to ask about first.
  nb::object capsule = Tolerated(Call(torch->to_dlpack, carried));
  if (!capsule.is_valid()) return std::nullopt;
  const auto* const tensor =
      static_cast<const nb::dlpack::dltensor*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
  if (tensor == nullptr) throw nb::python_error();
  if (tensor->device.device_type != nb::device::cpu::value) return std::nullopt;
  ConstTensorView view{static_cast<const std::byte*>(tensor->data) + tensor->byte_offset,
                       row->dtype, Dims(tensor->shape, tensor->shape + tensor->ndim)};
  const bool plain_vector =
      tensor->ndim == 1 && tensor->strides != nullptr && *tensor->strides == 1;
  if (tensor->strides != nullptr && !plain_vector) {
    view.strides.assign(tensor->strides, tensor->strides + tensor->ndim);
  }
  return Borrowed{std::move(view), false, std::move(capsule)};
}

std::optional<Borrowed> Exchange::BorrowArray(nb::handle object) const {
  if (!object.type().is(array_type_)) return std::nullopt;
  const nb::object dtype = nb::getattr(object, dtype_name_);
  const auto row =
      std::ranges::find_if(array_dtypes_, [&](const DTypeRow& it) { return it.object.is(dtype); });
  if (row == array_dtypes_.end()) return std::nullopt;
  nb::object owner = Checked(PyMemoryView_FromObject(object.ptr()));
  const Py_buffer buffer = BufferOf(owner);
  ConstTensorView view{buffer.buf, row->dtype, Dims(buffer.shape, buffer.shape + buffer.ndim)};
  for (int d = 0; d < buffer.ndim; ++d) {
    if (buffer.strides[d] < 0 || buffer.strides[d] % buffer.itemsize != 0) return std::nullopt;
    view.strides.push_back(buffer.strides[d] / buffer.itemsize);
  }
  return Borrowed{std::move(view), buffer.readonly != 0, std::move(owner)};
}

Memory Exchange::BorrowBytes(nb::handle object, const char* role, size_t index, Anchors* anchors) {
  const bool has_buffer = PyObject_CheckBuffer(object.ptr()) != 0;
  const Torch* const torch = anchors != nullptr && !has_buffer ? FindTorch(false) : nullptr;
  if (torch != nullptr && nb::isinstance(object, torch->tensor_type)) {
    Memory memory = BorrowBytes(object, role, index);
    memory.owner = anchors->Of(object);
    return memory;
  }
  nb::object view;
  if (has_buffer) {
    view = Tolerated(PyMemoryView_FromObject(object.ptr()));
  } else if (std::optional<Borrowed> tensor = BorrowTensor(object)) {
    if (std::optional<Memory> memory = DenseBytes(std::move(*tensor))) return std::move(*memory);
  }
  Py_buffer buffer = view.is_valid() ? BufferOf(view) : Py_buffer{};
  if (!view.is_valid() || PyBuffer_IsContiguous(&buffer, 'C') == 0) {
    view = Checked(PyMemoryView_FromObject(hooks_.attr("as_bytes")(object, role, index).ptr()));
    buffer = BufferOf(view);
  }
  return {std::span(static_cast<std::byte*>(buffer.buf), buffer.len), buffer.readonly != 0, view};
}

nb::object Exchange::Wrap(const pack::Array& array, const Memory& memory) {
  if (array.kind != pack::ArrayKind::kTorch) {
    return hooks_.attr("make_array")(memory.View(array.bytes), array.dtype, array.shape,
                                     array.kind == pack::ArrayKind::kNumPyScalar);
  }
  const Torch& torch = *FindTorch(true);
  const auto row = std::ranges::find(torch.dtypes, array.dtype, &DTypeRow::name);
  const int64_t width = row != torch.dtypes.end() ? ElementSize(row->dtype) : 0;
  const bool would_fault = width == 16 && reinterpret_cast<uintptr_t>(array.bytes.data()) % 16 != 0;
  if (width == 0 || would_fault || array.bytes.empty()) {
    return hooks_.attr("make_tensor")(memory.View(array.bytes), array.dtype, array.shape);
  }
  const bool direct = row->carrier.is_none();
  const dtype_code code = direct ? CodeOf(row->dtype) : dtype_code::Int;
  nb::object tensor = Checked(Call(torch.from_dlpack, Export(array, code, width, memory.owner)));
  return direct ? tensor : tensor.attr("view")(row->object);
}

}  // namespace tensorhaul::binding
