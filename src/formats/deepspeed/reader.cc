#include "formats/deepspeed/reader.h"

#include <algorithm>
#include <array>
#include <map>
#include <unordered_set>

#include "base/fail.h"
#include "base/text.h"
#include "catalog/value_tree.h"
#include "formats/deepspeed/partitions.h"

namespace tensorhaul::formats::deepspeed {
namespace {

using Names = std::vector<std::string>;

constexpr std::string_view kWholeModel = "mp_rank_00_model_states.pt";
constexpr std::string_view kModelOfRank = "zero_pp_rank_*_mp_rank_00_model_states.pt";
constexpr std::string_view kOptimizerOfRank = "zero_pp_rank_*_mp_rank_00_optim_states.pt";

// Files that show a model to be cut in a way that the step does not record.
constexpr auto kOtherCuts = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"*expert_*_states.pt", "expert parallelism"},
    {"expp_rank_*_states.pt", "expert parallelism"},
    {"layer_*model_states.pt", "pipeline parallelism"},
    {"*mp_rank_01_*_states.pt", "tensor or pipeline parallelism"},
});

[[noreturn]] void FailCut(const std::string& path, std::string_view by) {
  Fail(ErrorKind::kUnsupported, path,
       "its model is stored in parts, by {}; tensorhaul does not join them, so consolidate them "
       "with the framework that wrote them",
       by);
}

void CheckIsWhole(const io::Location& folder, const Names& entries) {
  for (const auto& [pattern, cut] : kOtherCuts) {
    for (const std::string& entry : entries) {
      if (MatchGlob(pattern, entry))
        FailCut(folder.key(), fmt::format("{} ({})", cut, Quoted(entry)));
    }
  }
}

void CheckIsWhole(const StateFile& model) {
  const Value& degrees = model["checkpoint_parallel_dimensions"];
  if (EntryOf(degrees, "pp_degree").integer > 1) FailCut(model.path(), "pipeline parallelism");
  if (model["mp_world_size"].integer > 1 || EntryOf(degrees, "tp_degree").integer > 1) {
    FailCut(model.path(), "tensor parallelism");
  }
  if (!model["ds_autoep_layers"].items.empty()) FailCut(model.path(), "expert parallelism");
  const Value& zero = EntryOf(model["ds_config"], "zero_optimization");
  if (EntryOf(zero, "zero_quantized_nontrainable_weights").integer != 0) {
    Fail(ErrorKind::kUnsupported, model.path(),
         "zero_quantized_nontrainable_weights has left its frozen weights without their scales");
  }
}

// The files whose names have a rank's number in place of the pattern's star.
class RankFiles {
 public:
  RankFiles(io::Location folder, const Names& entries, std::string pattern)
      : folder_(std::move(folder)), pattern_(std::move(pattern)) {
    for (const std::string& entry : entries) {
      const auto number = MatchGlob(pattern_, entry);
      if (const auto rank = number ? ParseCount(number->front()) : std::nullopt)
        names_[*rank] = entry;
    }
  }

  bool empty() const { return names_.empty(); }

  io::Location Of(int64_t rank) const {
    if (const auto found = names_.find(rank); found != names_.end()) return folder_ / found->second;
    std::string name = pattern_;
    name.replace(name.find('*'), 1, std::to_string(rank));
    Fail(ErrorKind::kNotFound, (folder_ / name).key(), "the file of rank {} is missing", rank);
  }

  // Throws unless there are exactly this many.
  std::vector<io::Location> All(int64_t count) const {
    std::vector<io::Location> files;
    files.reserve(names_.size());
    for (int64_t rank = 0; rank < count; ++rank) files.push_back(Of(rank));
    if (const auto& [rank, name] = *names_.rbegin(); rank >= count) {
      Fail(ErrorKind::kCorrupt, (folder_ / name).key(),
           "the step has only {}; is this file left from another run?", Counted(count, "rank"));
    }
    return files;
  }

 private:
  io::Location folder_;
  std::string pattern_;
  std::map<int64_t, std::string> names_;
};

std::vector<StateFile> ReadAll(const std::vector<io::Location>& paths, const HeaderLoop& loop) {
  std::vector<StateFile> files(paths.size());
  loop(std::ssize(paths), [&](int64_t i) { files[i] = StateFile(paths[i]); });
  return files;
}

std::vector<StoredTensor> ReadUniversal(const io::Location& folder, const StateFile& model,
                                        const Groups& groups, const HeaderLoop& loop) {
  std::vector<const Parameter*> parameters;
  for (const auto& group : groups) {
    for (const Parameter& parameter : group) parameters.push_back(&parameter);
  }
  std::vector<StoredTensor> tensors(parameters.size());
  loop(std::ssize(parameters), [&](int64_t i) {
    const io::Location own = (folder / "zero").Inside(parameters[i]->name, model.path());
    tensors[i] = UniversalMaster(*parameters[i], StateFile(own / "fp32.pt"));
  });
  return tensors;
}

// The model file's state dict, in which better values take the place of its own.
class StateDict {
 public:
  explicit StateDict(const StateFile& model) : model_(model) {
    const Value& module = model["module"];
    for (size_t i = 0; module.is_dict() && i < module.items.size(); i += 2) {
      const StoredPtr tensor = model.Find(module.items[i + 1]);
      if (tensor != nullptr) Set(KeyName(module.items[i], i / 2), *tensor);
    }
    // Not every version lists the tied names, but they share a storage.
    std::map<std::tuple<const io::Source*, int64_t, Dims, Dims>, Names> by_place;
    for (const StoredTensor& tensor : tensors_) {
      if (tensor.chunks.size() != 1) continue;
      const Chunk& chunk = tensor.chunks[0];
      by_place[{chunk.source.get(), chunk.offset, tensor.shape, chunk.strides}].push_back(
          tensor.name);
    }
    for (const auto& [place, names] : by_place) {
      for (size_t i = 0; names.size() > 1 && i < names.size(); ++i) ties_[names[i]] = names;
    }
    const Value& shared = model["shared_params"];
    for (size_t i = 0; shared.is_dict() && i < shared.items.size(); i += 2) {
      ties_[shared.items[i + 1].text].push_back(shared.items[i].text);
    }
  }

  void Overlay(const std::vector<StoredTensor>& better) {
    for (const StoredTensor& tensor : better) {
      const auto own = positions_.find(tensor.name);
      if (own != positions_.end() && !IsEmptied(tensors_[own->second]) &&
          tensors_[own->second].shape != tensor.shape) {
        Fail(ErrorKind::kCorrupt, model_.path(), "parameter {} has shape {}, but is listed with {}",
             Quoted(tensor.name), FormatDims(tensors_[own->second].shape),
             FormatDims(tensor.shape));
      }
      overlaid_.insert(tensor.name);
      Set(tensor.name, tensor);
    }
    for (const StoredTensor& tensor : better) {
      for (const std::string& alias : ties_[tensor.name]) {
        if (overlaid_.insert(alias).second) Set(alias, tensor);
      }
    }
  }

  Catalog Finish(bool is_stage_3) && {
    for (const Value& buffer : model_["buffer_names"].items) overlaid_.insert(buffer.text);
    Catalog catalog;
    catalog.format = "deepspeed";
    Value values = Value::Dict();
    for (const char* key : {"global_steps", "global_samples", "skipped_steps", "lr_scheduler",
                            "dp_world_size", "ds_version", "ds_config"}) {
      if (model_[key].kind != Value::Kind::kNone) values.Add(Value::String(key), model_[key]);
    }
    catalog.trainer_values = std::make_shared<const Value>(std::move(values));
    Names lost;
    for (StoredTensor& tensor : tensors_) {
      if (is_stage_3 && IsEmptied(tensor) && !overlaid_.contains(tensor.name)) {
        lost.push_back(tensor.name);
      } else {
        catalog.tensors.push_back(std::make_shared<const StoredTensor>(std::move(tensor)));
      }
    }
    if (!lost.empty()) {
      catalog.warnings.push_back(fmt::format("{}: the step has no values for {}",
                                             Printable(model_.path()), QuotedList(lost)));
    }
    return catalog;
  }

 private:
  static bool IsEmptied(const StoredTensor& tensor) { return tensor.shape == Dims{0}; }

  void Set(const std::string& name, StoredTensor tensor) {
    tensor.name = name;
    const auto [position, is_new] = positions_.try_emplace(name, tensors_.size());
    (is_new ? tensors_.emplace_back() : tensors_[position->second]) = std::move(tensor);
  }

  const StateFile& model_;
  std::vector<StoredTensor> tensors_;
  std::unordered_map<std::string, size_t> positions_;
  std::unordered_map<std::string, Names> ties_;
  std::unordered_set<std::string> overlaid_;
};

RankFiles OptimizerFiles(const io::Location& folder, const Names& entries) {
  RankFiles files(folder, entries, fmt::format("bf16_{}", kOptimizerOfRank));
  return files.empty() ? RankFiles(folder, entries, std::string(kOptimizerOfRank)) : files;
}

}  // namespace

std::optional<Catalog> OpenFolder(const io::Location& folder, const Names& entries,
                                  const HeaderLoop& loop) {
  const auto has = [&](std::string_view name) { return std::ranges::count(entries, name) > 0; };
  const RankFiles models(folder, entries, std::string(kModelOfRank));
  const bool is_stage_3 = !models.empty();
  if (!is_stage_3 && !has(kWholeModel)) return std::nullopt;
  CheckIsWhole(folder, entries);
  const RankFiles optimizers = OptimizerFiles(folder, entries);
  // Without ZeRO's files, the model's is a torch.save file like any other.
  if (!is_stage_3 && optimizers.empty() && !has("zero")) return std::nullopt;
  const StateFile model(is_stage_3 ? models.Of(0) : folder / kWholeModel);
  if (model["param_shapes"].kind != Value::Kind::kList) return std::nullopt;
  CheckIsWhole(model);
  if (has("offloaded_tensors")) {
    Fail(ErrorKind::kUnsupported, folder.key(),
         "its masters are in 'offloaded_tensors', as NVMe offloading leaves them, which tensorhaul "
         "does not read");
  }
  Groups groups;
  for (const Value& group : model["param_shapes"].items) {
    groups.push_back(ParametersIn(group, model.path()));
  }
  StateDict state(model);
  int64_t ranks = model["dp_world_size"].integer;
  if (has("zero")) {
    state.Overlay(ReadUniversal(folder, model, groups, loop));
  } else {
    ranks = PartitionCount(StateFile(optimizers.Of(0)));
    state.Overlay(JoinMasters(groups, ReadAll(optimizers.All(ranks), loop)));
  }
  if (is_stage_3) {
    const std::vector<io::Location> paths = models.All(ranks);
    if (!model["frozen_param_shapes"].items.empty())
      state.Overlay(JoinFrozen(ReadAll(paths, loop)));
  }
  Catalog catalog = std::move(state).Finish(is_stage_3);
  catalog.state_folder = folder;
  return catalog;
}

}  // namespace tensorhaul::formats::deepspeed
