#include "api/matching/match_warnings.h"

#include <algorithm>

#include "base/fail.h"
#include "model/architecture.h"
#include "model/names.h"
#include "model/wrappers.h"

namespace tensorhaul::api {
namespace {

using internal::Match;

template <typename... Args>
void Warn(Match& match, fmt::format_string<Args...> message, Args&&... args) {
  match.warnings.push_back(Printable(match.checkpoint.path().string()) + ": " +
                           fmt::format(message, std::forward<Args>(args)...));
}

// The names that lie under one of the modules' paths.
std::vector<std::string_view> Within(std::span<const std::string> modules,
                                     std::span<const std::string> names) {
  std::vector<std::string> paths;
  paths.reserve(modules.size());
  for (const std::string& path : modules) paths.push_back(model::Unwrapped(path));
  std::vector<std::string_view> within;
  for (const std::string& name : names) {
    const std::string plain = model::Unwrapped(name);
    if (std::ranges::any_of(paths, [&](auto& path) { return plain.starts_with(path); })) {
      within.push_back(name);
    }
  }
  return within;
}

}  // namespace

void WarnOfUnread(std::span<const std::string_view> read, std::span<const std::string> names,
                  const internal::MatchPolicy& policy, Match& match) {
  if (match.to_read.empty() && !match.missing.empty()) {
    Warn(match,
         "nothing was loaded: the target has names such as {}, and the checkpoint such as {}; see "
         "select and rename",
         Quoted(match.missing[0]), Quoted(match.unexpected[0]));
    return;
  }
  const std::vector<std::string_view> unread = Within(policy.modules, match.unexpected);
  if (unread.empty()) return;
  if (const auto adapters = model::UnreadAdapters(read, unread, names); !adapters.empty()) {
    Warn(match, "the model has no place for these adapter tensors, so it is not the tuned one: {}",
         QuotedList(adapters));
  }
  if (!policy.strict) return;
  if (const auto layers = model::UnreadLayers(read, unread); !layers.empty()) {
    Warn(match,
         "the model lacks these layers, so they were not read: {}; if that is meant, pass "
         "strict=False",
         QuotedList(layers));
  }
}

void WarnOfIntegerWeights(const Pairing& pairing, std::span<const internal::Parameter> parameters,
                          std::span<const std::string> names, Match& match) {
  std::vector<std::string> integers;
  for (const size_t i : pairing.to_read) {
    const views::LogicalTensor& tensor = *pairing.found[i].tensor();
    if ((tensor.dtype == DType::kI8 || tensor.dtype == DType::kU8) && tensor.shape.size() > 1 &&
        IsFloating(parameters[i].dtype) && model::EndsInComponents(names[i], "weight")) {
      integers.push_back(tensor.name);
    }
  }
  if (integers.empty()) return;
  Warn(match,
       "no scale was found for these 8-bit integers, so they were cast as numbers, though they may "
       "be codes: {}",
       QuotedList(integers));
}

void WarnOfBrokenTie(const internal::Parameter& rival, const internal::Parameter& filler,
                     Match& match) {
  Warn(match, "the target ties {} to {}, but their saved values differ; {}", Quoted(rival.name),
       Quoted(filler.name),
       rival.separable ? "as in from_pretrained, the first is now a new parameter with its own "
                         "values, so make any optimizer after the load"
                       : "the second was loaded. To load both, give the first a parameter of its "
                         "own, before any sharding");
}

}  // namespace tensorhaul::api
