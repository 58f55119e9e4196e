// Reads the mesh and the plan that people write for `shard`.
#include <algorithm>
#include <cctype>
#include <charconv>

#include "base/fail.h"
#include "base/json.h"
#include "base/text.h"
#include "io/store.h"
#include "tensorhaul/shard.h"

namespace tensorhaul {
namespace {

constexpr int64_t kMaxPlanBytes = int64_t{64} << 20;

std::string WithoutSpaces(std::string_view text) {
  std::string result(text);
  std::erase_if(result, [](unsigned char c) { return std::isspace(c) != 0; });
  return result;
}

std::vector<std::string_view> SplitAtCommas(std::string_view text) {
  std::vector<std::string_view> items;
  for (size_t at = 0; at < text.size(); at += items.back().size() + 1) {
    items.push_back(text.substr(at, text.find(',', at) - at));
  }
  return items;
}

// Splits "key=3" or "3". The number is absent unless it is all of the rest.
std::pair<std::string_view, std::optional<int64_t>> ParseSetting(std::string_view text) {
  const size_t equals = text.find('=');
  const std::string_view digits = text.substr(equals + 1);
  const char* const end = digits.data() + digits.size();
  int64_t number = 0;
  const auto [after, error] = std::from_chars(digits.data(), end, number);
  return {equals == std::string_view::npos ? "" : text.substr(0, equals),
          error == std::errc() && after == end ? std::optional(number) : std::nullopt};
}

// Takes ours and torch's ways to print one: "Shard(0)", "S(0)", "_StridedShard(dim=0, sf=2)".
std::optional<Placement> ParsePlacement(const Json& json) {
  if (!json.AsString()) return std::nullopt;
  std::string text = Lowercase(WithoutSpaces(*json.AsString()));
  std::erase(text, '_');
  if (text == "r" || text == "replicate" || text == "replicate()") return Placement::Replicate();
  const auto call = MatchGlob("*(*)", text);
  if (!call) return std::nullopt;
  std::array<std::optional<int64_t>, 2> values;  // The dimension and the split factor.
  size_t position = 0;
  for (const std::string_view argument : SplitAtCommas(call->back())) {
    const auto [key, number] = ParseSetting(argument);
    size_t index = key.empty() ? position++ : values.size();
    if (key == "dim") index = 0;
    if (key == "sf" || key == "splitfactor") index = 1;
    if (index >= values.size() || values[index] || !number) return std::nullopt;
    values[index] = number;
  }
  const std::string_view kind = call->front();
  const auto [dim, factor] = values;
  if (dim && !factor && (kind == "shard" || kind == "s")) return Placement::Shard(*dim);
  if (dim && factor && *factor > 0 && (kind == "stridedshard" || kind == "s")) {
    return Placement::StridedShard(*dim, *factor);
  }
  return std::nullopt;
}

std::vector<Placement> ParseRule(const Json::Member& rule, const ShardPlan& plan,
                                 const std::string& path) {
  const bool lone = !rule.value.is_object() && !rule.value.is_array();
  const std::vector<Json::Member> items =
      lone ? std::vector<Json::Member>{{"", rule.value}} : rule.value.members();
  std::vector<Placement> placements(plan.mesh.size());
  std::vector<bool> given(plan.mesh.size());
  if (lone && ParsePlacement(rule.value) == Placement::Replicate()) return placements;
  if (!rule.value.is_object() && items.size() != plan.mesh.size()) {
    Fail(
        ErrorKind::kInvalidArgument, path,
        R"x(rule {} must give one placement for each of {}, or name those that it cuts, as in {{"{}": "Shard(0)"}})x",
        Quoted(rule.key), QuotedList(plan.mesh_names), Printable(plan.mesh_names.back()));
  }
  for (size_t i = 0; i < items.size(); ++i) {
    const size_t m = rule.value.is_object() ? std::ranges::find(plan.mesh_names, items[i].key) -
                                                  plan.mesh_names.begin()
                                            : i;
    if (m == plan.mesh.size() || given[m]) {
      Fail(ErrorKind::kInvalidArgument, path, "rule {} names {}{}, and the mesh has {}",
           Quoted(rule.key), Quoted(items[i].key), m == plan.mesh.size() ? "" : " twice",
           QuotedList(plan.mesh_names));
    }
    const std::optional<Placement> placement = ParsePlacement(items[i].value);
    if (!placement) {
      Fail(
          ErrorKind::kInvalidArgument, path,
          R"x(rule {} has {}, which is not "Replicate", "Shard(DIM)" or "StridedShard(DIM, FACTOR)")x",
          Quoted(rule.key), Quoted(items[i].value.Dump()));
    }
    placements[m] = *placement;
    given[m] = true;
  }
  return placements;
}

}  // namespace

ShardPlan ShardPlan::Read(std::string_view mesh, const std::filesystem::path& file) {
  ShardPlan plan;
  const std::string text = WithoutSpaces(mesh);
  bool valid = !text.empty();
  for (const std::string_view item : SplitAtCommas(text)) {
    const auto [key, size] = ParseSetting(item);
    std::string name = key.empty() ? std::to_string(plan.mesh.size()) : std::string(key);
    valid = valid && size > 0 && std::ranges::count(plan.mesh_names, name) == 0;
    plan.mesh.push_back(size.value_or(0));
    plan.mesh_names.push_back(std::move(name));
  }
  if (!valid) {
    Fail(ErrorKind::kInvalidArgument, "", "{} is not a mesh; write it like dp=2,tp=4",
         Quoted(mesh));
  }
  const std::string path = file.string();
  const Json rules = Json::Parse(io::Locate(path).Open()->ReadAll(kMaxPlanBytes), path);
  if (!rules.is_object()) {
    Fail(ErrorKind::kInvalidArgument, path, "a plan is an object that maps patterns to placements");
  }
  for (const Json::Member& rule : rules.members()) {
    plan.rules.emplace_back(rule.key, ParseRule(rule, plan, path));
  }
  return plan;
}

}  // namespace tensorhaul
