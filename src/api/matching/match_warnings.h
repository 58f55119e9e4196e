#pragma once

#include <span>
#include <string>
#include <string_view>

#include "api/matching/pairing.h"
#include "tensorhaul/internal/match.h"

// The warnings of a load that succeeds, but may not give the model. Each adds to `match.warnings`.
// `names` are those of the parameters, and may be unwrapped.
namespace tensorhaul::api {

// Tells of adapters and whole layers among `match.unexpected`, which must not be empty, or that
// nothing was loaded. `read` names the checkpoint's tensors that are read.
void WarnOfUnread(std::span<const std::string_view> read, std::span<const std::string> names,
                  const internal::MatchPolicy& policy, internal::Match& match);

// Tells of floating weights that are filled from 8-bit integers. Those may be codes whose scale has
// a name that says nothing, or lies in another file.
void WarnOfIntegerWeights(const Pairing& pairing, std::span<const internal::Parameter> parameters,
                          std::span<const std::string> names, internal::Match& match);

// Tells that two tied parameters have different saved values, of which the tie gets `filler`'s.
void WarnOfBrokenTie(const internal::Parameter& rival, const internal::Parameter& filler,
                     internal::Match& match);

}  // namespace tensorhaul::api
