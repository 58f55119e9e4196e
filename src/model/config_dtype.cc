#include "model/config_dtype.h"

#include "base/dtypes.h"

namespace tensorhaul::model {
namespace {

// transformers casts every weight to the config's dtype, also within the configs of sub-models.
bool ReplaceDType(Json& config, DType dtype) {
  bool found = false;
  for (Json::Member& member : config.members()) {
    if ((member.key == "dtype" || member.key == "torch_dtype") && member.value.AsString()) {
      member.value = Json::String(DTypeName(dtype));
      found = true;
    } else if (member.key.ends_with("_config") && member.value.is_object()) {
      ReplaceDType(member.value, dtype);
    }
  }
  return found;
}

}  // namespace

void SetConfigDType(Json& config, DType dtype) {
  if (IsWideFloat(dtype) && !ReplaceDType(config, dtype) && !config["model_type"].is_null()) {
    config.Set("dtype", Json::String(DTypeName(dtype)));
  }
}

}  // namespace tensorhaul::model
