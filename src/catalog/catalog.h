#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "base/dims.h"
#include "base/json.h"
#include "io/batch.h"
#include "io/store.h"
#include "tensorhaul/dtype.h"

namespace tensorhaul {

struct Value;

inline constexpr int64_t kMaxTensors = 4'000'000;

// A range of a source with a known CRC-32. Chunks that lie in one record share the object.
struct ChecksummedRange {
  int64_t offset = 0;
  int64_t size = 0;
  uint32_t crc32 = 0;
  // What the tensors in it add up to, up to its size; 0 if that is not known.
  int64_t used_bytes = 0;
};

// What must be done to stored elements to get their values.
struct Fixups {
  bool swap_bytes = false;
  bool conjugate = false;
  bool negate = false;

  bool any() const { return swap_bytes || conjugate || negate; }
  bool operator==(const Fixups&) const = default;
};

class ChunkLocator;

// Where one box of a tensor lies. The format has checked that all of it is within the source.
struct Chunk {
  Box box{};
  Dims strides{};  // In elements; never negative, but maybe zero.
  io::SourcePtr source{};
  int64_t offset = 0;  // In bytes, of the box's first element. Not necessarily aligned.
  std::shared_ptr<const ChecksummedRange> record{};
  Fixups fixups{};
  // Set where finding the elements takes a read of its own, which a DCP folder with a million
  // chunks cannot afford on opening. Only `box` and the name of `source` then mean anything.
  std::shared_ptr<ChunkLocator> locator{};

  // The chunk with all its fields, which may take a read. Call it only for a chunk whose elements
  // are wanted.
  const Chunk& Located() const;
  // The same without a read, once the chunk's locator has been prepared.
  const Chunk& Known() const;
  bool is_unlocated() const;

  // A chunk of `file` that `locator` finds on first use.
  static Chunk Deferred(Box box, io::SourcePtr file, std::shared_ptr<ChunkLocator> locator);
  // A chunk that `derive` makes on first use, after `inputs` have been located.
  static Chunk Derived(Box box, std::vector<Chunk> inputs,
                       std::function<Chunk(const std::vector<Chunk>&)> derive);
};

// Finds a deferred chunk once, on any thread. `listed` is always that chunk.
class ChunkLocator {
 public:
  virtual ~ChunkLocator() = default;

  // Where in its file the search begins.
  virtual int64_t position() const = 0;
  // Appends what the search will read.
  virtual void AddRanges(const Chunk& listed, io::RangeList& ranges) const = 0;
  // One range that holds the elements and all that the search will read, if there is such a range.
  virtual std::optional<io::Range> Enclosing(const Chunk& /*listed*/) const { return std::nullopt; }

  bool is_done() const { return done_; }
  // Finds the chunk ahead of its use. A failure is kept until the next try.
  void Prepare(const Chunk& listed, io::Batch& batch);
  // What Prepare found, or its failure.
  const Chunk& Result();
  // The same, but this searches unless a failure has yet to be reported.
  const Chunk& Get(const Chunk& listed);

 private:
  virtual Chunk Find(const Chunk& listed, io::Batch& batch) const = 0;

  std::mutex mutex_;
  std::atomic<bool> done_ = false;
  std::atomic<bool> failure_is_unreported_ = false;
  std::unique_ptr<Chunk> chunk_;
  std::exception_ptr failure_;
};

// A tensor as the files hold it. Its chunks are not empty, and cover it exactly once.
struct StoredTensor {
  std::string name{};
  DType dtype = DType::kU8;
  Dims shape{};
  std::vector<Chunk> chunks{};
  // For the bit-packed dtypes: `shape` is the number of bytes, and this is the declared shape.
  std::optional<Dims> packed_shape{};
  // If not empty, the tensor is listed but has no chunks, and reading it fails for this reason.
  std::string unreadable{};
  // It is unreadable because the files contradict each other, not because of its kind.
  bool is_damaged = false;
  // What only `verify` reads: other ranks' copies, and the parts of an unreadable tensor.
  std::vector<Chunk> spare_chunks{};
  // It is being saved from a process's memory. Its chunks may then be one rank's only, and may be
  // moved before they are read, so a view must refer to them and never copy them.
  bool is_held = false;

  // A row-major tensor in one piece.
  static StoredTensor Dense(std::string name, DType dtype, Dims shape, io::SourcePtr source,
                            int64_t offset);
  // The caller's memory, which must outlive the result.
  static StoredTensor InMemory(std::string name, const ConstTensorView& view);

  int64_t size_bytes() const { return ElementCount(shape) * ElementSize(dtype); }
  // For messages: the file that holds the first chunk, or `otherwise`.
  const std::string& file(const std::string& otherwise) const {
    // NOLINTNEXTLINE(bugprone-return-const-ref-from-parameter): callers pass the catalog's path.
    return chunks.empty() ? otherwise : chunks.front().source->name();
  }
};

using StoredPtr = std::shared_ptr<const StoredTensor>;

// What lies between the name of a tensor subclass and that of an attribute: the place of its state.
inline constexpr std::string_view kInsideWrapper = ".3.";
// After a weight's name, these are the keys in the metadata of plain values that were saved beside
// it: bitsandbytes' `weight_format`, and a scale that is a Python number.
inline constexpr std::string_view kFormatNote = "_format";
inline constexpr std::string_view kScaleNote = "_scale";

// Python's names for the types that a format does not keep, by dotted path.
struct LostTypes {
  std::map<std::string, std::string> keys{};  // Those that have become strings.
  // "ndarray", or "DTensor" for one that a rank held whole.
  std::map<std::string, std::string> tensors{};
};

// All that a format knows of a checkpoint.
struct Catalog {
  std::string format;
  std::string path;                        // As the user gave it.
  std::shared_ptr<const io::Store> store;  // Null if only open files were given.
  std::vector<StoredPtr> tensors;          // Their names are unique.
  std::map<std::string, std::string> metadata;
  std::vector<std::string> warnings;
  // What was saved, with each tensor by its name; null for a format that holds only tensors.
  std::shared_ptr<const Value> tree;
  LostTypes lost_types;
  // What the trainer recorded outside that tree, such as its step; null if nothing.
  std::shared_ptr<const Value> trainer_values;

  // The model's config.json, or null, and the file that it came from.
  Json config;
  std::string config_path;
  // The trainer's own record of the model's sizes, or null, and its file: Megatron's arguments, or
  // params.json. If that could not be read, the error stands in its place.
  Json settings;
  std::string settings_path;
  std::exception_ptr settings_failure;
  // What the index's "metadata" holds besides the totals; null if nothing.
  Json index_metadata;
  // The model's folder, where the tokenizer and other side files lie; empty if there is none.
  io::Location folder;
  // The folder of a run's step, if its torch.save files hold state that `tensors` leave out.
  io::Location state_folder;
  // What the folder's weight files are called: "model", "diffusion_pytorch_model".
  std::string stem = "model";
};

}  // namespace tensorhaul
