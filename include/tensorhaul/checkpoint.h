#pragma once

#include <array>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorhaul/dtype.h"
#include "tensorhaul/export.h"
#include "tensorhaul/job.h"
#include "tensorhaul/sharding.h"
#include "tensorhaul/source_options.h"
#include "tensorhaul/tensor.h"

namespace tensorhaul {

struct OpenOptions {
  SourceOptions source{};
  // Show each quantized weight as one floating tensor. If false, show the tensors as stored.
  bool dequantize = true;
  // For reading the headers of a folder's files.
  JobOptions job{};
  // The folder of a PEFT LoRA, which is merged into the weights as they are read.
  std::filesystem::path merge_lora{};
};

struct TensorInfo {
  std::string name;
  // What a read gives unless it asks for a cast.
  DType dtype = DType::kU8;
  Dims shape{};
  // The quantization scheme that a read undoes; empty for a plain tensor.
  std::string scheme{};
  // Bytes in the files, scales included.
  int64_t stored_bytes = 0;
  // Whether an option such as `dtype`, which casts "every floating tensor", applies to this one.
  // Not so for integers, nor for codes and scales that are shown as stored.
  bool follows_dtype = false;
};

struct ReadRequest {
  std::string name;
  // Must have the selection's shape. Values are cast to its dtype.
  TensorView destination{};
  // The whole tensor if absent.
  std::optional<Selection> selection{};
  // The destination is newly allocated and untouched, so it may be given huge pages.
  bool fresh_memory = false;
};

// An open checkpoint. Copies are cheap and share it, and any number of threads may use it at once.
class TENSORHAUL_API Checkpoint {
 public:
  // Reads and validates the headers, but no weights. The format is recognised by content.
  static Checkpoint Open(const std::filesystem::path& path, const OpenOptions& options = {});

  // The same checkpoint as if opened with `dequantize` false. Throws for a composed one.
  Checkpoint AsStored() const;

  const std::filesystem::path& path() const;
  std::string_view format() const;
  const std::vector<TensorInfo>& tensors() const;
  const std::map<std::string, std::string>& metadata() const;
  // What the user should hear of, such as tensors that an index leaves out.
  const std::vector<std::string>& warnings() const;

  // Null if there is no such tensor.
  const TensorInfo* Find(std::string_view name) const;
  // Throws kNoSuchTensor if there is none.
  const TensorInfo& At(std::string_view name) const;

  // Fills all destinations. Every request is checked before the first byte is written, and one
  // error lists every mismatch. After a later failure the destinations' contents are unspecified.
  void Read(std::span<const ReadRequest> requests, const JobOptions& job = {}) const;

  // Reads one tensor, or part of it, into new memory.
  Tensor Load(std::string_view name, std::optional<DType> dtype = {},
              const std::optional<Selection>& selection = {}, const JobOptions& job = {}) const;

  // For the library itself; not stable.
  struct __attribute__((visibility("hidden"))) State;
  explicit Checkpoint(std::shared_ptr<const State> state);
  const State& state() const { return *state_; }

 private:
  std::shared_ptr<const State> state_;
};

}  // namespace tensorhaul
