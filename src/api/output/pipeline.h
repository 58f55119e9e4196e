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

// Each rank writes some of the files, and the first publishes them once all have. If it throws,
// the target is still whole, old or new.
WriteResult WriteOutput(const Destination& target, WritePlan plan, bool check_records,
                        const JobOptions& job, const std::optional<Team>& team = {});

}  // namespace tensorhaul::api
