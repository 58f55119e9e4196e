#pragma once

#include <memory>
#include <string>
#include <vector>

#include "jobs/source.h"
#include "tensorhaul/views.h"

struct tensorhaul::View::State {
  // Of the first tensor that it is made from: gives the path for messages, and says whether to
  // verify.
  std::shared_ptr<const jobs::Source> source;
  views::LogicalTensor tensor;
};

namespace tensorhaul::jobs {

// Says that the tensor is missing, and names those that the user may have meant if `suggest`.
std::string NoSuchTensor(const Checkpoint::State& state, std::string_view name, bool suggest);

// Throws one error that lists all the problems.
[[noreturn]] void FailAll(ErrorKind kind, const std::string& path,
                          const std::vector<std::string>& problems);

}  // namespace tensorhaul::jobs
