#pragma once

#include <functional>
#include <optional>

#include "api/output/destination.h"
#include "api/output/output_spec.h"
#include "exec/writer.h"
#include "tensorhaul/convert.h"

// Every output is planned, written and then committed, by one process or by a team.
namespace tensorhaul::api {

// An output's files, before any is made. Every rank of a team makes the same plan.
struct WritePlan {
  exec::FilePlan files{};
  exec::Producers producers{};
  WriteResult result{};  // The count of tensors, and the warnings so far.
  // Throws if the target has changed in a way that the plan does not suit. It may be empty.
  std::function<void()> check_target{};
};

// Checks an output, whose tensors are `specs`, and fits it to the folder that it replaces, if it
// has no config of its own. The plan has no files yet.
WritePlan BeginPlan(const Destination& target, std::span<const TensorSpec> specs,
                    OutputSpec& output);

// The plan for the target's own format.
WritePlan PlanOutput(const Destination& target, OutputSpec output);

// The first rank begins the output, of about `bytes`, and each other joins it by its token.
std::unique_ptr<io::Output> BeginOutput(const Destination& target, int64_t bytes);
std::unique_ptr<io::Output> JoinOutput(const io::Location& path, io::Output::Kind kind,
                                       const std::string& token, int64_t rank);

// The rank that writes each file: the largest that is left goes to the rank that has least.
Dims ChooseOwners(const Dims& sizes, int64_t ranks);

// Each rank writes some of the files, and the first publishes them once all have. If it throws,
// the target is still whole, old or new.
WriteResult WriteOutput(const Destination& target, WritePlan plan, bool check_records,
                        const JobOptions& job, const std::optional<Team>& team = {});

}  // namespace tensorhaul::api
