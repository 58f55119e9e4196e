#pragma once

#include <string>

#include "tensorhaul/convert.h"
#include "tensorhaul/diff.h"

// What each command does once its arguments are parsed. Each returns the exit status.
namespace tensorhaul::cli {

struct Arguments {
  std::string source;
  std::string destination;
  std::string mesh;
  std::string plan;
  bool json = false;
  bool all = false;
  bool stats = false;
  bool strict = false;
  double atol = 0;
  double rtol = 0;
  DiffSide a;
  DiffSide b;
  // Every command takes the options that it shares with convert from here.
  ConvertOptions options;
};

int RunInspect(const Arguments& arguments);
int RunConvert(const Arguments& arguments);
int RunShard(const Arguments& arguments);
// Compares `source` with `destination`.
int RunDiff(const Arguments& arguments);
int RunVerify(const Arguments& arguments);

}  // namespace tensorhaul::cli
