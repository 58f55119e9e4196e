#include "model/renaming.h"

#include <algorithm>
#include <set>
#include <unordered_map>

#include "base/fail.h"
#include "base/text.h"

namespace tensorhaul::model {

using views::LogicalTensor;

namespace {

[[noreturn]] void FailUnmatched(std::string_view option, std::string_view pattern,
                                const std::vector<LogicalTensor>& tensors,
                                const std::string& path) {
  const bool like_regex = pattern.find_first_of("[]{}()?|^$\\") != std::string_view::npos;
  Fail(ErrorKind::kInvalidArgument, path, "the {} pattern {} matches no tensor{}{}", option,
       Quoted(pattern), like_regex ? " (only * is special)" : "",
       tensors.empty() ? ""
                       : "; a pattern must match a whole name, such as " + Quoted(tensors[0].name));
}

void CheckEachMatches(std::string_view option, std::span<const std::string> patterns,
                      const std::vector<LogicalTensor>& tensors, const std::string& path) {
  for (const std::string& pattern : patterns) {
    const auto matches = [&](const LogicalTensor& tensor) {
      return MatchGlob(pattern, tensor.name).has_value();
    };
    if (std::ranges::none_of(tensors, matches)) FailUnmatched(option, pattern, tensors, path);
  }
}

}  // namespace

bool MatchesAny(std::span<const std::string> patterns, std::string_view name) {
  return std::ranges::any_of(
      patterns, [&](const std::string& pattern) { return MatchGlob(pattern, name).has_value(); });
}

bool PassesFilter(std::string_view name, std::span<const std::string> include,
                  std::span<const std::string> exclude) {
  return (include.empty() || MatchesAny(include, name)) && !MatchesAny(exclude, name);
}

void Filter(std::vector<LogicalTensor>& tensors, std::span<const std::string> include,
            std::span<const std::string> exclude, const std::string& path) {
  if (include.empty() && exclude.empty()) return;
  CheckEachMatches("include", include, tensors, path);
  CheckEachMatches("exclude", exclude, tensors, path);
  std::erase_if(tensors, [&](const LogicalTensor& tensor) {
    return !PassesFilter(tensor.name, include, exclude);
  });
  if (tensors.empty()) {
    Fail(ErrorKind::kInvalidArgument, path, "the include and exclude patterns leave no tensor");
  }
}

void KeepSubtree(std::vector<LogicalTensor>& tensors, const std::string& subtree,
                 const std::string& path) {
  const std::string prefix = subtree + ".";
  const auto is_outside = [&](const LogicalTensor& tensor) {
    return !tensor.name.starts_with(prefix);
  };
  if (std::ranges::all_of(tensors, is_outside)) {
    std::set<std::string> tops;
    for (const LogicalTensor& tensor : tensors)
      tops.insert(tensor.name.substr(0, tensor.name.find('.')));
    Fail(ErrorKind::kInvalidArgument, path, "no tensor lies under {}; the top level has {}",
         Quoted(subtree), QuotedList(std::vector(tops.begin(), tops.end())));
  }
  std::erase_if(tensors, is_outside);
  for (LogicalTensor& tensor : tensors) tensor.name.erase(0, prefix.size());
}

Renamer::Renamer(std::span<const std::string> rules) {
  for (const std::string& text : rules) {
    const size_t equals = text.find('=');
    Rule rule{text.substr(0, equals), equals == std::string::npos ? "" : text.substr(equals + 1)};
    if (rule.from.empty() || rule.to.empty() ||
        std::ranges::count(rule.to, '*') > std::ranges::count(rule.from, '*')) {
      Fail(ErrorKind::kInvalidArgument, "",
           "{} is not a rename rule; write it like 'old.*=new.*', with no more stars on the right "
           "than on the left",
           Quoted(text));
    }
    rules_.push_back(std::move(rule));
  }
}

bool Renamer::Rule::Apply(std::string& name) const {
  const auto captures = MatchGlob(from, name);
  if (!captures) return false;
  std::string renamed;
  size_t next = 0;
  for (const char c : to) renamed += c == '*' ? (*captures)[next++] : std::string_view(&c, 1);
  name = std::move(renamed);
  return true;
}

std::string Renamer::Apply(std::string name) const {
  for (const Rule& rule : rules_) rule.Apply(name);
  return name;
}

void Renamer::Apply(std::vector<LogicalTensor>& tensors, std::vector<std::string> other_names,
                    const std::string& path) const {
  std::vector<std::string> before(tensors.size());
  std::ranges::transform(tensors, before.begin(), &LogicalTensor::name);
  for (const Rule& rule : rules_) {
    bool used = false;
    for (LogicalTensor& tensor : tensors) used = rule.Apply(tensor.name) || used;
    for (std::string& name : other_names) used = rule.Apply(name) || used;
    if (!used) FailUnmatched("rename", rule.from, tensors, path);
  }
  std::unordered_map<std::string_view, size_t> holder;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (const auto [other, is_new] = holder.try_emplace(tensors[i].name, i); !is_new) {
      Fail(ErrorKind::kInvalidArgument, path, "tensors {} and {} would both be renamed to {}",
           Quoted(before[other->second]), Quoted(before[i]), Quoted(tensors[i].name));
    }
  }
}

}  // namespace tensorhaul::model
