#include "quant/module_renaming.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/text.h"

namespace tensorhaul::quant {
namespace {

constexpr auto kModuleLists = std::to_array<std::string_view>(
    {"modules_to_not_convert", "modules_to_convert", "ignored_layers", "ignore", "exclude_modules",
     "llm_int8_skip_modules", "targets", "exclude"});

// Objects whose keys are modules: ModelOpt's, ComfyUI's and Quark's.
constexpr auto kModuleMaps =
    std::to_array<std::string_view>({"quantized_layers", "layers", "layer_quant_config"});

// Loaders take an entry as a prefix, a suffix or a pattern of module names.
bool Covers(std::string_view entry, std::string_view module) {
  return module == entry || module.ends_with("." + std::string(entry)) ||
         MatchGlob(entry, module) || MatchGlob(std::string(entry) + ".*", module);
}

bool LooksLikeClass(std::string_view entry) {
  return entry.find('.') == std::string_view::npos && entry[0] >= 'A' && entry[0] <= 'Z';
}

}  // namespace

std::string FollowRename(const Weight& weight, const StoredTensor& stored,
                         const std::string& new_name, const std::string& path) {
  if (new_name == weight.name) return stored.name;
  const auto old_module = WithoutSuffix(weight.name, ".weight");
  const auto new_module = WithoutSuffix(new_name, ".weight");
  if (old_module && new_module)
    return std::string(*new_module) + stored.name.substr(old_module->size());
  const std::string_view ending =
      std::string_view(stored.name).substr(std::min(weight.name.size(), stored.name.size()));
  if (stored.name.starts_with(weight.name) &&
      (!old_module || ending.empty() || ending == "_scale_inv" ||
       ending.starts_with(kInsideWrapper))) {
    return new_name + std::string(ending);
  }
  Fail(ErrorKind::kInvalidArgument, path,
       "quantized weight {} cannot be renamed to {}, since {} could not follow it; keep the ending "
       "'.weight', or add --dequantize",
       Quoted(weight.name), Quoted(new_name), Quoted(stored.name));
}

ModuleRenamer::ModuleRenamer(std::span<const StoredPtr> tensors, std::span<const Weight> quantized,
                             Rename rename)
    : rename_(std::move(rename)) {
  for (const Weight& weight : quantized) {
    if (const auto module = WithoutSuffix(weight.name, ".weight")) {
      speller_.AddQuantized(Renamed(*module));
    }
  }
  for (const StoredPtr& tensor : tensors) {
    const auto module = WithoutSuffix(tensor->name, ".weight");
    if (!module) continue;
    positions_.emplace(*module, modules_.size());
    for (size_t dot = 0; dot < module->size(); ++dot) {
      if ((*module)[dot] != '.') continue;
      positions_.emplace(module->substr(0, dot), modules_.size());
      const std::string_view end = module->substr(dot + 1);
      positions_.emplace(end, modules_.size());
      components_.insert(end.substr(0, end.find('.')));
    }
    modules_.push_back({*module, Renamed(*module)});
  }
}

// Rules are written for tensors, so a module is renamed by way of a weight that it might have.
std::string ModuleRenamer::Renamed(std::string_view module) const {
  const std::string weight = rename_(std::string(module) + ".weight");
  return std::string(WithoutSuffix(weight, ".weight").value_or(module));
}

std::vector<const ModuleRenamer::Module*> ModuleRenamer::CoveredBy(std::string_view entry) const {
  std::vector<const Module*> covered;
  if (entry.find('*') != std::string_view::npos) {
    for (const Module& module : modules_) {
      if (Covers(entry, module.before)) covered.push_back(&module);
    }
  }
  for (auto [at, end] = positions_.equal_range(entry); at != end; ++at) {
    covered.push_back(&modules_[at->second]);
  }
  return covered;
}

std::string ModuleRenamer::RenameEntry(const std::string& entry,
                                       std::set<std::string>& lost) const {
  if (const auto whole = WithoutSuffix(entry, "$")) return Renamed(*whole) + "$";
  const std::vector<const Module*> covered = CoveredBy(entry);
  const std::string renamed = Renamed(entry);
  // Some loaders look for an entry such as "self_attn" anywhere in a name.
  if (covered.empty())
    return LooksLikeClass(entry) || components_.contains(entry) ? entry : renamed;
  const auto reach = [&](const std::string& form) {
    return std::ranges::count_if(covered, [&](const Module* m) { return Covers(form, m->after); });
  };
  // An ending, such as "mlp.gate", may still fit where its renamed form does not.
  const std::string& chosen = reach(entry) > reach(renamed) ? entry : renamed;
  for (const Module* module : covered) {
    if (!Covers(chosen, module->after)) lost.insert(module->after);
  }
  return chosen;
}

void ModuleRenamer::RenameList(Json& list, bool anchors) {
  const auto spell = [&](const std::string& module) {
    return Json::String(anchors ? speller_.EntryFor(module) : module);
  };
  std::set<std::string> lost;
  for (Json::Member& item : list.members()) {
    const std::string entry(item.value.AsString().value_or(""));
    if (entry.starts_with("re:")) {
      expressions_.insert(entry);
    } else if (!entry.empty()) {
      const std::string renamed = RenameEntry(entry, lost);
      const auto is_named = [&](const Module* module) { return module->after == renamed; };
      const bool moved_whole = renamed != entry && std::ranges::any_of(CoveredBy(entry), is_named);
      item.value = moved_whole ? spell(renamed) : Json::String(renamed);
    }
  }
  for (const std::string& module : lost) list.Append(spell(module));
}

void ModuleRenamer::Apply(Json& config) {
  for (auto& [key, value] : config.members()) {
    if (value.is_array() && std::ranges::count(kModuleLists, key) > 0) {
      RenameList(value, key == "modules_to_not_convert");
    }
    if (!value.is_object()) continue;
    if (!value["bits"].is_null() && key.find_first_of("*\\") == std::string::npos) {
      key = Renamed(key);  // MLX's and AutoRound's settings for one module.
    } else if (std::ranges::count(kModuleMaps, key) > 0) {
      for (Json::Member& module : value.members()) module.key = Renamed(module.key);
    } else if (key == "dynamic") {  // GPTQ's overrides.
      for (const Json::Member& rule : value.members()) expressions_.insert(rule.key);
    } else {
      Apply(value);
    }
  }
}

}  // namespace tensorhaul::quant
