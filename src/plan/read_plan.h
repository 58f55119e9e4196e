#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "tensorhaul/sharding.h"
#include "views/logical.h"

namespace tensorhaul::plan {

// An evenly strided piece of one leaf, and where it goes. It has rank 1 or
// more, and points into the tensor that it was planned from. Its tiles are counted, not listed, so
// a plan's size does not depend on the tensors' sizes.
struct Copy {
  const std::string* name = nullptr;  // Of the tensor, for messages.
  Dims shape{};

  // For stored values: dimensions run from the slowest in the file to the fastest.
  const Chunk* chunk = nullptr;
  DType dtype = DType::kU8;
  int64_t offset = 0;  // In bytes, from the start of the chunk's source.
  Dims strides{};      // In elements. For other leaves: steps along their dimensions.
  // A tile's dimensions from this one on are fetched by one read, small gaps included.
  size_t read_axis = 0;

  // For a quantized weight or a computed matrix: dimensions are its own.
  const quant::Encoding* quantized = nullptr;
  const views::LowRankSum* sum = nullptr;
  Dims origin{};

  std::byte* destination = nullptr;
  DType destination_dtype = DType::kU8;
  Dims destination_strides{};

  Dims tile{};  // The shape of a full tile.

  // Its chunk is located only as it is read. It is then one tile, and must go through Placed.
  bool is_late = false;

  int64_t TileCount() const;
  Box Tile(int64_t index) const;
  int64_t destination_bytes() const { return ElementCount(shape) * ElementSize(destination_dtype); }
};

using Plan = std::vector<Copy>;

void FailIfUnreadable(const views::LogicalTensor& tensor);

// Appends the copies that fill `destination` with `selection` of `tensor`, and checks that they add
// up to it. The request must be valid (see CheckRequest), and its chunks located (see
// AddUnlocatedOfRead). `poll` is called for each copy, and may throw to stop.
void AddRead(Plan& plan, const views::LogicalTensor& tensor, const Selection& selection,
             const TensorView& destination, const std::function<void()>& poll = {});

// These append the deferred chunks that a read touches, and that have not been located yet.
void AddUnlocated(std::vector<const Chunk*>& chunks, const StoredTensor& tensor);
void AddUnlocated(std::vector<const Chunk*>& chunks, const views::LogicalTensor& tensor,
                  const Selection& selection);
// The same without those that AddRead leaves to late copies: small remote chunks that are wanted
// whole, for each of whose headers a request would cost more than the elements do.
void AddUnlocatedOfRead(std::vector<const Chunk*>& chunks, const views::LogicalTensor& tensor,
                        const Selection& selection);

// A late copy as an ordinary one. Its chunk must have been located.
Copy Placed(Copy late);

// What a box of a computed matrix reads of its base and its two factors.
std::array<std::pair<const views::LogicalTensor*, Box>, 3> InputsOf(const views::LowRankSum& sum,
                                                                    const Box& box);

// The copies that copy a box of a stored tensor into row-major memory.
Plan PlanStoredBox(const StoredTensor& tensor, const Box& box, DType dtype, void* out);

// Takes the next copies of a box, and returns whether it wants more.
using PlanConsumer = std::function<bool(const Plan&)>;

// Plans a box into row-major memory a few parts at a time, since a tensor of many parts and chunks
// can need more memory for its copies than for its values. With a null `out`, the copies are to be
// counted or located but not run.
void PlanInPieces(const views::LogicalTensor& tensor, const Box& box, DType dtype, void* out,
                  const PlanConsumer& consume);

// The copies of a box, to be counted or located but not run.
Plan PlanWithoutDestination(const StoredTensor& tensor, const Box& box);

// Orders the copies by file and offset.
void SortByPosition(Plan& plan);

}  // namespace tensorhaul::plan
