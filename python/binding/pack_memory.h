#pragma once

#include <memory>
#include <span>

#include "common.h"
#include "tensorhaul/pack.h"

namespace tensorhaul::binding {

// Contiguous bytes, and the Python object that keeps them in place.
struct Memory {
  std::span<std::byte> bytes{};
  bool read_only = false;
  nb::object owner{};

  // A memoryview of a part, which keeps the owner alive.
  nb::object View(pack::Bytes part) const;

  // In new, aligned memory.
  static Memory CopyOf(pack::Bytes bytes);
};

// A tensor or array where it lies.
struct Borrowed {
  ConstTensorView view{};
  bool read_only = false;
  nb::object owner{};
};

class Anchors;

// The quick ways between the core and the objects of torch and NumPy: DLPack and the buffer
// protocol, with no Python code run. What they cannot take is left to the `hooks` module,
// tensorhaul._extras.packing. All of it needs the GIL.
class Exchange {
 public:
  explicit Exchange(nb::object hooks);

  const nb::object& hooks() const { return hooks_; }

  // Nothing unless the object is a plain, dense tensor on the CPU, of one of our dtypes.
  std::optional<Borrowed> BorrowTensor(nb::handle object);
  std::optional<Borrowed> BorrowArray(nb::handle object) const;

  // The bytes of a tensor, or of anything with the buffer protocol. `role` and `index` name it.
  // Bytes that are to outlive the call need `anchors`.
  Memory BorrowBytes(nb::handle object, const char* role, size_t index, Anchors* anchors = nullptr);

  // A torch tensor or NumPy array over bytes that lie in `memory`.
  nb::object Wrap(const pack::Array& array, const Memory& memory);

 private:
  struct DTypeRow {
    nb::object object;
    DType dtype;
    std::string_view name;
    // Where DLPack does not have the type in every release: the integer type that stands in.
    nb::object carrier;
  };
  struct Torch {
    nb::object tensor_type;
    nb::object parameter_type;
    nb::object to_dlpack;
    nb::object from_dlpack;
    std::vector<DTypeRow> dtypes;
  };

  static std::vector<DTypeRow> ReadRows(nb::handle rows);
  // Null if torch has not been imported, and is not `required`.
  const Torch* FindTorch(bool required);

  nb::object hooks_;
  nb::object array_type_;
  std::vector<DTypeRow> array_dtypes_;
  std::unique_ptr<const Torch> torch_;
  nb::object dtype_name_;
  nb::object is_neg_name_;
};

// Makes the objects of tensorhaul._extras.anchors, which keep tensors' memory where it is.
class Anchors {
 public:
  explicit Anchors(const Exchange& exchange) : exchange_(exchange) {}

  // A batch's buffers are mostly slices of one tensor, so they get one anchor.
  const nb::object& Of(nb::handle tensor);

 private:
  const Exchange& exchange_;
  nb::object storage_name_ = nb::steal(PyUnicode_InternFromString("untyped_storage"));
  nb::object last_storage_;
  nb::object last_anchor_;
};

}  // namespace tensorhaul::binding
