#include "tensorhaul/shard.h"

#include <sys/resource.h>

#include <algorithm>

#include "api/conversion/conversion.h"
#include "base/fail.h"
#include "base/text.h"
#include "exec/scatter.h"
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
  Sharder(const api::Conversion& conversion, api::OutputSpec& output, const ShardPlan& plan)
      : source_(conversion.source()),
        output_(output),
        plan_(plan),
        specs_(exec::SpecsOf(output.tensors)) {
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

  // Lays out each rank's file, and so finds what cannot be cut. Returns their total size.
  int64_t Check(int64_t ranks) const {
    int64_t bytes = 0;
    std::vector<Selection> selections;
    for (int64_t rank = 0; rank < ranks; ++rank) bytes += LayOut(rank, selections).size;
    return bytes;
  }

  void Write(int64_t first, int64_t end, io::Output& folder, const JobOptions& job) const {
    std::vector<std::unique_ptr<io::OutputFile>> files;
    std::vector<std::vector<exec::Share>> shares(specs_.size());
    std::vector<Selection> selections;
    for (int64_t rank = first; rank < end; ++rank) {
      const FileLayout layout = LayOut(rank, selections);
      io::OutputFile& file = *files.emplace_back(
          folder.Create(formats::safetensors_per_rank::FileName(rank, ElementCount(plan_.mesh))));
      file.Reserve(layout.size);
      for (const Framing& framing : layout.framing({})) {
        file.WriteAt(framing.offset, io::AsBytes(framing.bytes));
      }
      for (const auto& [output, offset] : layout.slots) {
        std::vector<exec::Share>& known = shares[output];
        auto share = std::ranges::find(known, selections[output], &exec::Share::selection);
        if (share == known.end()) share = known.insert(share, {std::move(selections[output])});
        share->places.emplace_back(&file, offset);
      }
    }
    exec::Scatter(output_.tensors, shares, source_.verify, job);
    for (const auto& file : files) file->Finish();
  }

 private:
  FileLayout LayOut(int64_t rank, std::vector<Selection>& selections) const {
    selections.clear();
    for (const Unit& unit : units_) {
      std::ranges::move(unit.Select(plan_.mesh, rank), std::back_inserter(selections));
    }
    formats::safetensors_per_rank::ShardMetadata place(plan_.mesh_names, plan_.mesh, rank);
    std::vector<TensorSpec> own = specs_;
    for (size_t i = 0; i < own.size(); ++i) {
      own[i].shape = SelectedShape(selections[i]);
      if (own[i].shape == specs_[i].shape) continue;
      own[i].size_bytes = ElementCount(own[i].shape) * ElementSize(own[i].dtype);
      place.Add(own[i].name, specs_[i].shape, selections[i]);
    }
    std::map<std::string, std::string> metadata = output_.metadata;
    metadata[std::string(formats::safetensors_per_rank::kMetadataKey)] = place.Dump();
    return formats::safetensors::LayOut(own, 0, own.size(), metadata, "");
  }

  const api::OpenedCheckpoint& source_;
  api::OutputSpec& output_;
  const ShardPlan& plan_;
  std::vector<TensorSpec> specs_;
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
  WriteResult result{.tensors = std::ssize(exec::SpecsOf(output.tensors))};
  api::OutputSpec extras{.side_folder = output.side_folder,
                         .side_files = std::move(output.side_files),
                         .edited_side_files = output.edited_side_files};
  output.side_files.clear();
  // Only for its checks and warnings.
  target.LayOut(output, result.warnings);
  api::WarnOfLostIndexMetadata(output, result.warnings);
  extras.config = output.config;
  Layout extra_files;
  api::AddFolderFiles(extras, extra_files);
  EmbedQuantization(opened, output);

  std::optional<Sharder> sharder;
  try {
    sharder.emplace(conversion, output, plan);
    result.bytes = sharder->Check(ranks);
  } catch (const Error& error) {
    throw Error(error.kind(), opened.catalog.path, error.what());
  }
  const auto folder = target.path().store().Begin(target.path().key(), target.kind());
  folder->RequireSpace(result.bytes);
  const int64_t step = MostOpenFiles();
  JobOptions job = api::CollectingWarnings(options.job, result.warnings);
  for (int64_t first = 0; first < ranks; first += step) {
    sharder->Write(first, std::min(first + step, ranks), *folder, job);
    job.warn = nullptr;  // Each pass casts the same values.
  }
  exec::WriteLayout(extra_files, extras.tensors, *folder, opened.verify, options.job);
  for (const FileLayout& file : extra_files) result.bytes += file.size;
  target.Publish(*folder, result.warnings);
  return conversion.Complete(std::move(result));
}

}  // namespace tensorhaul
