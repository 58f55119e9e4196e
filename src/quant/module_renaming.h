#pragma once

#include <functional>
#include <set>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "quant/recognise.h"
#include "quant/skip_list.h"

namespace tensorhaul::quant {

// The name that one of a weight's stored tensors takes when the weight becomes `new_name`.
// Throws, naming `path`, if no loader could pair the two afterwards.
std::string FollowRename(const Weight& weight, const StoredTensor& stored,
                         const std::string& new_name, const std::string& path);

// Makes the names of modules in quantization configs follow a renaming of tensors.
class ModuleRenamer {
 public:
  using Rename = std::function<std::string(const std::string&)>;

  // `tensors` have their old names, and must outlive this.
  ModuleRenamer(std::span<const StoredPtr> tensors, std::span<const Weight> quantized,
                Rename rename);

  void Apply(Json& config);

  // The regular expressions that Apply has met, and left as they were.
  std::vector<std::string> expressions() const {
    return {expressions_.begin(), expressions_.end()};
  }

 private:
  struct Module {
    std::string_view before;
    std::string after;
  };

  std::string Renamed(std::string_view module) const;
  std::vector<const Module*> CoveredBy(std::string_view entry) const;
  // Returns the entry's new form, and adds the modules that this no longer covers to `lost`.
  std::string RenameEntry(const std::string& entry, std::set<std::string>& lost) const;
  void RenameList(Json& list, bool anchors);

  Rename rename_;
  std::vector<Module> modules_;
  // Each module's position, under its name and under each dotted start and end of that.
  std::unordered_multimap<std::string_view, size_t> positions_;
  std::set<std::string_view> components_;  // What lies between the dots of those names.
  SkipListSpeller speller_;
  std::set<std::string> expressions_;
};

}  // namespace tensorhaul::quant
