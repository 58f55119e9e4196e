#pragma once

#include "base/json.h"
#include "tensorhaul/diff.h"
#include "tensorhaul/inspect.h"
#include "tensorhaul/verify.h"

// The reports for programs. A released key keeps its name and its meaning.
namespace tensorhaul::api {

Json ToJson(const InspectResult& result);
Json ToJson(const DiffResult& result);
Json ToJson(const VerifyResult& result);

}  // namespace tensorhaul::api
