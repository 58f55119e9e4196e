#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "api/conversion/exported_model.h"
#include "api/conversion/layout_step.h"
#include "api/conversion/quantizer.h"
#include "api/opened_checkpoint.h"
#include "api/output/destination.h"
#include "api/output/output_spec.h"
#include "model/renaming.h"
#include "quant/module_renaming.h"
#include "tensorhaul/convert.h"
#include "views/block_cuts.h"

namespace tensorhaul::api {

// What Convert's options make of a source: the tensors, config and side files of the output.
// Nothing is written here. The options must outlive it.
class Conversion {
 public:
  // Checks the options, and that the destination may be replaced. The source has its `config_from`.
  Conversion(OpenedCheckpoint source, const io::Location& destination,
             const ConvertOptions& options);
  Conversion(const io::Location& source, const io::Location& destination,
             const ConvertOptions& options);
  Conversion(const Conversion&) = delete;
  Conversion& operator=(const Conversion&) = delete;

  const OpenedCheckpoint& source() const { return source_; }
  const Destination& target() const { return target_; }
  bool dequantizes() const { return dequantize_; }
  // Those of the warnings that say that the output may not be the model of its config.
  const std::vector<std::string>& doubts() const { return doubts_; }

  // The output's tensors, before any is cast or quantized, and before a tied head is left out.
  std::vector<views::LogicalTensor> WrittenTensors() const;
  // Call it once. This must outlive the writing of the result.
  OutputSpec MakeOutputSpec();

  // After MakeOutputSpec: the tensor that the outputs with this group number hold.
  const views::LogicalTensor& TensorOfGroup(int64_t group) const { return tensors_.at(group - 1); }
  // How the outputs of a tensor that is written quantized are laid out, if that is known.
  std::optional<views::BlockLayout> BlockLayoutOf(const views::LogicalTensor& tensor) const;
  // Once the contents are written: adds the warnings and the errors of quantizing.
  WriteResult Complete(WriteResult result) const;

 private:
  void ChooseTensors();
  void MergeLora();
  // Returns what the include and exclude patterns dropped.
  std::vector<views::LogicalTensor> Filter();
  void CheckNotEmpty();
  void WarnIfNothingIsQuantized();
  // The codes and scales of a weight that stays quantized, under their new names.
  std::vector<views::LogicalTensor> StoredPieces(const views::LogicalTensor& tensor) const;
  void AddTensors(OutputSpec& output);
  void AddConfig(OutputSpec& output, bool with_config);
  void RenameModules(OutputSpec& output, quant::Config& config);
  // False if this side file is to be copied instead.
  bool AddRenamedConfig(OutputSpec& output, const std::string& name);
  void AddSideFiles(OutputSpec& output);
  void AddTree(OutputSpec& output);
  std::string Unselected(const std::string& name) const;
  // What a name of the source comes to be in the output.
  std::string NewName(const std::string& name) const;

  OpenedCheckpoint source_;
  Destination target_;
  const ConvertOptions& options_;
  ExportedModel model_;
  LayoutStep layout_;
  model::Renamer renamer_;
  model::Unwrapping unwrapping_;
  bool dequantize_;
  std::unordered_map<const StoredTensor*, const quant::Weight*> weights_;  // By codes.
  std::vector<views::LogicalTensor> tensors_;
  Value tree_ = Value::Dict();  // The selected part, under its old names.
  std::vector<std::string> warnings_;
  std::vector<std::string> doubts_;
  std::optional<quant::ModuleRenamer> module_renamer_;  // If the configs must follow new names.
  std::optional<Quantizer> quantizer_;
};

}  // namespace tensorhaul::api
