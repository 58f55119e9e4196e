#include "tensorhaul/shard.h"

#include <sys/resource.h>

#include <algorithm>

#include "api/conversion/conversion.h"
#include "api/naming_path.h"
#include "api/output/pipeline.h"
#include "base/fail.h"
#include "base/text.h"
#include "formats/safetensors/writer.h"
#include "formats/safetensors_per_rank/shard_metadata.h"
#include "views/arrange.h"
#include "views/block_cuts.h"

namespace tensorhaul {
namespace {

using views::LogicalTensor;

// A logical tensor, and the outputs that hold it: itself, or its codes and then its scales.
struct Unit {
  const LogicalTensor* tensor;
  std::span<const TensorSpec> outputs;
  std::optional<views::BlockLayout> layout{};
  const std::vector<Placement>* placements = nullptr;  // Null if it is replicated.

  std::vector<Selection> Select(const Dims& mesh, int64_t rank) const {
    Selection selection = SelectAll(tensor->shape);
    try {
      if (placements != nullptr)
        selection = Sharding(mesh, *placements, rank).Intervals(tensor->shape);
    } catch (const Error& error) {
      Fail(error.kind(), "", "tensor {}: {}", Quoted(tensor->name), error.what());
    }
    const bool is_codes = outputs.size() > 1 || tensor->role == LogicalTensor::Role::kCodes;
    if (is_codes || SelectedShape(selection) == tensor->shape) {
      return views::SelectStored(*tensor, std::move(selection), layout, outputs);
    }
    views::CheckArrangeable(*tensor);
    return {std::move(selection)};
  }
};

void AssignRules(std::vector<Unit>& units, const ShardPlan& plan) {
  for (const auto& [pattern, placements] : plan.rules) {
    bool matches = false;
    bool counts = false;
    for (Unit& unit : units) {
      if (!MatchGlob(pattern, unit.tensor->name)) continue;
      matches = true;
      counts = counts || unit.placements == nullptr;
      if (unit.placements == nullptr) unit.placements = &placements;
    }
    // A last rule for "all the others" may have none left.
    if (counts || (pattern == "*" && &placements == &plan.rules.back().second)) continue;
    Fail(ErrorKind::kInvalidArgument, "", "the plan's pattern {} {}", Quoted(pattern),
         matches || units.empty()
             ? "matches no tensor that an earlier one does not; put the narrower pattern first"
             : "matches no tensor; a pattern must match a whole name, such as " +
                   Quoted(units[0].tensor->name));
  }
}

// All ranks' files are open at once, unless the process may not open so many.
int64_t MostOpenFiles() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return 1;
  return static_cast<int64_t>(
      std::clamp<rlim_t>(limit.rlim_cur / 2, 1, formats::safetensors_per_rank::kMaxRanks));
}

class Sharder {
 public:
  Sharder(const api::Conversion& conversion, std::span<const TensorSpec> specs,
          std::map<std::string, std::string> metadata, const ShardPlan& plan)
      : metadata_(std::move(metadata)), plan_(plan), specs_(specs) {
    for (auto first = specs_.begin(); first != specs_.end();) {
      const auto end = std::find_if(first, specs_.end(),
                                    [&](const TensorSpec& s) { return s.group != first->group; });
      const LogicalTensor& tensor = conversion.TensorOfGroup(first->group);
      units_.push_back({&tensor, {first, end}});
      if (end - first > 1) units_.back().layout = conversion.BlockLayoutOf(tensor);
      first = end;
    }
    AssignRules(units_, plan);
  }

  // Throws if a tensor cannot be cut so.
  FileLayout LayOut(int64_t rank) const {
    std::vector<Selection> selections;
    for (const Unit& unit : units_) {
      std::ranges::move(unit.Select(plan_.mesh, rank), std::back_inserter(selections));
    }
    formats::safetensors_per_rank::ShardMetadata place(plan_.mesh_names, plan_.mesh, rank);
    std::vector<TensorSpec> own(specs_.begin(), specs_.end());
    for (size_t i = 0; i < own.size(); ++i) {
      own[i].shape = SelectedShape(selections[i]);
      if (own[i].shape == specs_[i].shape) {
        selections[i].clear();
        continue;
      }
      own[i].size_bytes = ElementCount(own[i].shape) * ElementSize(own[i].dtype);
      place.Add(own[i].name, specs_[i].shape, selections[i]);
    }
    std::map<std::string, std::string> metadata = metadata_;
    metadata[std::string(formats::safetensors_per_rank::kMetadataKey)] = place.Dump();
    FileLayout file = formats::safetensors::LayOut(own, 0, own.size(), metadata, "");
    file.name = formats::safetensors_per_rank::FileName(rank, ElementCount(plan_.mesh));
    for (FileLayout::Slot& slot : file.slots) slot.part = std::move(selections[slot.tensor]);
    return file;
  }

 private:
  std::map<std::string, std::string> metadata_;
  const ShardPlan& plan_;
  std::span<const TensorSpec> specs_;
  std::vector<Unit> units_;
};

// A rank that opens only its own file must still learn the size of the blocks.
void EmbedQuantization(const api::OpenedCheckpoint& source, api::OutputSpec& output) {
  const Json* own = quant::FindInModelConfig(output.config);
  if (own == nullptr) return;
  quant::Config config = source.quantization.config;
  // This one is a key of the model's config.
  const Json expert_dtype = config.json["expert_dtype"];
  config.json = *own;
  if (!expert_dtype.is_null()) config.json.Set("expert_dtype", expert_dtype);
  config.method = config.Word("quant_method").empty() ? "unnamed" : config.Word("quant_method");
  std::map<std::string, std::string> embedded;
  quant::Embed(config, embedded);
  output.metadata.merge(embedded);
}

}  // namespace

WriteResult Shard(const std::filesystem::path& source, const std::filesystem::path& destination,
                  const ShardPlan& plan, const ConvertOptions& options) {
  const int64_t ranks = CheckedByteCount(plan.mesh, 1).value_or(0);
  if (ranks < 1 || ranks > formats::safetensors_per_rank::kMaxRanks ||
      ElementCount(plan.mesh) == 0) {
    Fail(ErrorKind::kInvalidArgument, "", "mesh {} must have from 1 to {} ranks",
         FormatDims(plan.mesh), formats::safetensors_per_rank::kMaxRanks);
  }
  api::Conversion conversion(io::Locate(source), io::Locate(destination), options);
  const api::OpenedCheckpoint& opened = conversion.source();
  const api::Destination& target = conversion.target();
  if (target.format() != Format::kSafetensors || !target.is_folder() || options.team) {
    Fail(ErrorKind::kInvalidArgument, destination.string(),
         "shard writes a folder of safetensors files, from one process");
  }
  api::OutputSpec output = conversion.MakeOutputSpec();
  const std::vector<TensorSpec> specs = exec::SpecsOf(output.tensors);
  api::WritePlan write = api::BeginPlan(target, specs, output);
  // The whole model's layout is made only for its checks and warnings.
  target.writer().lay_out(output, specs, target.path(), write.result.warnings);
  api::WarnOfLostIndexMetadata(output, write.result.warnings);
  const exec::FilePlan side_files = exec::FilePlan::Of(output.LayOutSideFiles());
  EmbedQuantization(opened, output);

  std::optional<Sharder> sharder;
  exec::Job planning(options.job, 0);
  api::NamingPath(opened.catalog.path, [&] {
    sharder.emplace(conversion, specs, output.metadata, plan);
    for (int64_t rank = 0; rank < ranks; ++rank) {
      planning.Poll();
      write.files.sizes.push_back(sharder->LayOut(rank).size);
    }
  });
  std::ranges::copy(side_files.sizes, std::back_inserter(write.files.sizes));
  write.files.lay_out = [&](size_t file) {
    return std::cmp_less(file, ranks) ? sharder->LayOut(static_cast<int64_t>(file))
                                      : side_files.lay_out(file - ranks);
  };
  // Each open file of a bucket holds a part in memory.
  constexpr int64_t kMostUploads = 16;
  write.files.files_at_once = target.path().store().is_remote() ? kMostUploads : MostOpenFiles();
  write.producers = std::move(output.tensors);
  return conversion.Complete(
      api::WriteOutput(target, std::move(write), opened.options.verify, options.job));
}

}  // namespace tensorhaul
