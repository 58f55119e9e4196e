#pragma once

#include <string_view>

#include "tensorhaul/export.h"

namespace tensorhaul {

enum class Format {
  kSafetensors,  // One file if the name ends in ".safetensors", else a Hugging Face folder.
  kTorch,        // A torch.save file.
  kDcp,          // A folder of torch.distributed.checkpoint.
};

// "safetensors", "torch" or "dcp", in any case.
TENSORHAUL_API Format ParseFormat(std::string_view name);

}  // namespace tensorhaul
