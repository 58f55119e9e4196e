#pragma once

#include "base/json.h"
#include "tensorhaul/dtype.h"

namespace tensorhaul::model {

// Makes a model's config say that its weights are `dtype`, if a model can run in that.
void SetConfigDType(Json& config, DType dtype);

}  // namespace tensorhaul::model
