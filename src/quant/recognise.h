#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "quant/config.h"
#include "quant/description.h"
#include "tensorhaul/error.h"

namespace tensorhaul::quant {

// A quantized weight.
struct Weight {
  std::string name;  // The logical one.
  std::string scheme;
  std::shared_ptr<const Description> description;
  // The logical tensor has the description's last two dimensions swapped.
  bool transposed = false;
  // The codes first, then all that travels with them.
  std::vector<formats::StoredPtr> stored{};
};

struct RecogniseOptions {
  std::optional<std::array<int64_t, 2>> block_size{};
  bool keep_mxfp4_layout = false;
};

struct Recognition {
  Config config;
  std::vector<Weight> weights;
  // Scales of activations and the KV cache that belong to no weight. Dequantizing drops them.
  std::vector<formats::StoredPtr> activation_scales;
  // Why the checkpoint can only be read as stored: kUnsupported for a scheme that we do not know,
  // kCorrupt for a scale that is missing or misshapen.
  std::optional<Error> problem;
};

// Finds the quantized weights. The config gives parameters; names and dtypes decide per tensor.
Recognition Recognise(const formats::Catalog& catalog, const RecogniseOptions& options);

}  // namespace tensorhaul::quant
