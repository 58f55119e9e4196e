#pragma once

#include <string>

#include "tensorhaul/convert.h"

// What each command does once its arguments are parsed. Each returns the exit status.
namespace tensorhaul::cli {

struct Arguments {
  std::string source;
  std::string destination;
  bool json = false;
  // Its `source` and `job` serve every command.
  ConvertOptions options;
};

int RunInspect(const Arguments& arguments);
int RunConvert(const Arguments& arguments);

}  // namespace tensorhaul::cli
