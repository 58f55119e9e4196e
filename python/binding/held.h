#pragma once

#include "common.h"
#include "tensorhaul/internal/held_tensor.h"

namespace tensorhaul::binding {

// Keeps alive what a tensor is bound to. Python keeps this alive while the tensor may be read.
struct Held {
  internal::HeldTensor tensor;
  ConstArray memory{};
  nb::object fetch{};
};

// Lends bytes to Python for the length of a call.
inline nb::object Lend(std::span<std::byte> bytes) {
  PyObject* view = PyMemoryView_FromMemory(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes),
                                           PyBUF_WRITE);
  if (view == nullptr) throw nb::python_error();
  return nb::steal(view);
}

}  // namespace tensorhaul::binding
