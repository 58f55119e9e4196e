#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "tensorhaul/views.h"

// Only for the Python extension: neither installed nor stable.
namespace tensorhaul {
struct StoredTensor;
}

namespace tensorhaul::internal {

// What is known of the copies that other ranks have of a tensor.
struct Copies {
  // Ranks that give one number other than 0 keep their copies equal, which then go uncompared.
  int64_t replica_set = 0;
  // A module's buffer may differ by rank, as running statistics do. The lowest rank's is saved.
  bool is_buffer = false;

  bool operator==(const Copies&) const = default;
};

// A tensor in a process's own memory or on its device, or one rank's part of such a tensor.
class HeldTensor {
 public:
  // Copies bytes from an offset after the first element. Any thread may call it.
  using Fetch = std::function<void(int64_t offset, std::span<std::byte> out)>;

  // The rank holds the `selection` of `shape`, side by side; all of it if there is none.
  HeldTensor(std::string name, DType dtype, Dims shape, std::optional<Selection> selection,
             Copies copies);

  // These say where the held elements are, which must stay there while they are read. The tensor
  // may be moved by binding it again, but not while it is being read.
  void Bind(const ConstTensorView& memory);
  void Bind(const Dims& strides, Fetch fetch);

  // Copies the held elements of each to its place, in row-major order, and binds it there.
  static void MoveAll(std::span<const std::pair<HeldTensor*, std::span<std::byte>>> places,
                      const JobOptions& job);

  // It has the whole shape, but only what is held can be read. A tensor that was not bound before
  // holds nothing.
  View view() const;

  const StoredTensor* stored() const { return stored_.get(); }
  const Copies& copies() const { return copies_; }

 private:
  void Spread(StoredTensor local);

  std::shared_ptr<StoredTensor> stored_;
  Selection selection_;
  Copies copies_;
};

}  // namespace tensorhaul::internal
