#include "quant/renaming.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/text.h"

namespace tensorhaul::quant {
namespace {

constexpr auto kModuleLists = std::to_array<std::string_view>(
    {"modules_to_not_convert", "modules_to_convert", "ignored_layers", "ignore", "exclude_modules",
     "llm_int8_skip_modules", "targets"});

using Rename = std::function<std::string(const std::string&)>;

// Rules are written for tensors, so a module is renamed by way of a weight that it might have.
std::string RenameModule(const std::string& module, const Rename& rename) {
  const std::string weight = rename(module + ".weight");
  return std::string(WithoutSuffix(weight, ".weight").value_or(module));
}

// Loaders take an entry as a prefix, a suffix or a pattern of module names.
bool Covers(std::string_view entry, std::string_view module) {
  return module == entry || module.ends_with("." + std::string(entry)) ||
         MatchGlob(entry, module) || MatchGlob(std::string(entry) + ".*", module);
}

void RenameList(Json& list, std::span<const std::string> old_names, const Rename& rename) {
  std::vector<std::pair<std::string_view, std::string>> moved;
  for (const std::string& name : old_names) {
    const auto module = WithoutSuffix(name, ".weight");
    if (!module) continue;
    std::string renamed = RenameModule(std::string(*module), rename);
    if (renamed != *module) moved.emplace_back(*module, std::move(renamed));
  }
  Json added = Json::Array();
  for (Json::Member& item : list.members()) {
    const std::string entry(item.value.AsString().value_or(""));
    if (entry.empty() || entry.starts_with("re:") || entry == "Linear") continue;
    const std::string renamed = RenameModule(entry, rename);
    // A bare ending, such as "gate", may still fit every module that it covered.
    bool still_fits = entry.find('.') == std::string::npos;
    bool covered_any = false;
    for (const auto& [before, after] : moved) {
      if (!Covers(entry, before)) continue;
      covered_any = true;
      still_fits = still_fits && Covers(entry, after) && before != entry;
      if (!Covers(renamed, after) && !Covers(entry, after)) added.Append(Json::String(after));
    }
    if (!covered_any || !still_fits) item.value = Json::String(renamed);
  }
  for (Json::Member& item : added.members()) list.Append(std::move(item.value));
}

}  // namespace

std::string FollowRename(const Weight& weight, const formats::StoredTensor& stored,
                         const std::string& new_name, const std::string& path) {
  if (new_name == weight.name) return stored.name;
  const auto old_module = WithoutSuffix(weight.name, ".weight");
  const auto new_module = WithoutSuffix(new_name, ".weight");
  if (old_module && new_module)
    return std::string(*new_module) + stored.name.substr(old_module->size());
  const std::string_view ending =
      std::string_view(stored.name).substr(std::min(weight.name.size(), stored.name.size()));
  if (stored.name.starts_with(weight.name) &&
      (!old_module || ending.empty() || ending == "_scale_inv")) {
    return new_name + std::string(ending);
  }
  Fail(ErrorKind::kInvalidArgument, path,
       "quantized weight {} cannot be renamed to {}, since {} could not follow it; keep the ending "
       "'.weight', or add --dequantize",
       Quoted(weight.name), Quoted(new_name), Quoted(stored.name));
}

void RenameModuleLists(Json& config, std::span<const std::string> old_names, const Rename& rename) {
  if (old_names.empty()) return;
  for (Json::Member& member : config.members()) {
    if (member.value.is_array() && std::ranges::count(kModuleLists, member.key) > 0) {
      RenameList(member.value, old_names, rename);
    } else if (member.value.is_object()) {
      RenameModuleLists(member.value, old_names, rename);
    }
  }
}

}  // namespace tensorhaul::quant
