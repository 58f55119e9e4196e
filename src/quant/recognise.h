#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "quant/config.h"
#include "quant/encoding.h"
#include "tensorhaul/error.h"

namespace tensorhaul::quant {

// A quantized weight.
struct Weight {
  std::string name;  // The logical one.
  std::string scheme;
  std::shared_ptr<const Encoding> encoding;
  // The logical tensor has the encoding's last two dimensions swapped.
  bool transposed = false;
  // The codes first, then all that travels with them.
  std::vector<StoredPtr> stored{};
  // What it dequantizes to by default, if the weight records that itself.
  std::optional<DType> dtype{};
  // Only the names say what the scheme is, so any further scale beside it is a reason to refuse.
  bool is_inferred = false;
};

// A quantized weight that cannot be dequantized. Its neighbours can be read.
struct Refusal {
  std::string name;  // The logical one.
  Error error;       // Of the kinds that Recognition::problem has.
  // The codes first, if they are there, then all that seems to go with them.
  std::vector<StoredPtr> stored{};
};

struct RecogniseOptions {
  std::optional<std::array<int64_t, 2>> block_size{};
  bool keep_mxfp4_layout = false;
};

struct Recognition {
  Config config;
  std::vector<Weight> weights;
  std::vector<Refusal> refusals;
  // Scales of activations and the KV cache that belong to no weight. Dequantizing drops them.
  std::vector<StoredPtr> activation_scales;
  // Why the whole checkpoint can only be read as stored: kUnsupported for a scheme that we do not
  // know, kCorrupt for a config that makes no sense.
  std::optional<Error> problem;
  // What may change the values, but is not known to.
  std::vector<std::string> warnings;
};

// Finds the quantized weights. The config gives parameters; names and dtypes decide per tensor.
Recognition Recognise(const Catalog& catalog, const RecogniseOptions& options);

}  // namespace tensorhaul::quant
