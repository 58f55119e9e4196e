#pragma once

#include <string>
#include <vector>

#include "base/json.h"

namespace tensorhaul::api {

inline Json JsonStrings(const std::vector<std::string>& values) {
  Json array = Json::Array();
  for (const std::string& value : values) array.Append(Json::String(value));
  return array;
}

}  // namespace tensorhaul::api
