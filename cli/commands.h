#pragma once

#include <string>

#include "tensorhaul/convert.h"

// What each command does once its arguments are parsed. Each returns the exit status.
namespace tensorhaul::cli {

struct Arguments {
  std::string source;
  std::string destination;
  std::string mesh;
  std::string plan;
  bool json = false;
  double atol = 0;
  double rtol = 0;
  // Its `source` and `job` serve every command.
  ConvertOptions options;
};

int RunInspect(const Arguments& arguments);
int RunConvert(const Arguments& arguments);
int RunShard(const Arguments& arguments);
// Compares `source` with `destination`.
int RunDiff(const Arguments& arguments);
int RunVerify(const Arguments& arguments);

}  // namespace tensorhaul::cli
