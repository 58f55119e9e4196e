#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "tensorhaul/dtype.h"

namespace tensorhaul::exec {

// Counts, by tensor, the finite values that were too large for the dtype that they were cast to.
class Overflows {
 public:
  // Any thread may call it.
  void Add(const std::string& tensor, DType dtype, int64_t count);

  // Starts a tensor's count anew. No thread may be adding.
  void Forget(const std::string& tensor);

  // One for each dtype. No thread may be adding.
  std::vector<std::string> Warnings() const;

 private:
  std::mutex mutex_;
  std::map<DType, std::map<std::string, int64_t>> counts_;
};

}  // namespace tensorhaul::exec
