#include "tensorhaul/convert.h"

#include "api/checkpoint_state.h"
#include "api/conversion/conversion.h"
#include "api/output/pipeline.h"
#include "base/fail.h"
#include "base/text.h"
#include "catalog/value_tree.h"

namespace tensorhaul {
namespace {

WriteResult Write(api::Conversion& conversion, const ConvertOptions& options) {
  const api::Destination& target = conversion.target();
  return conversion.Complete(
      api::WriteOutput(target, api::PlanOutput(target, conversion.MakeOutputSpec()),
                       conversion.source().options.verify, options.job, options.team));
}

}  // namespace

ExpertLayout ParseExpertLayout(std::string_view name) {
  const std::string word = Lowercase(name);
  if (word == "fused") return ExpertLayout::kFused;
  if (word == "split") return ExpertLayout::kSplit;
  Fail(ErrorKind::kInvalidArgument, "", "experts are fused or split, not {}", Quoted(name));
}

Quantization ParseQuantization(std::string_view name) {
  if (Lowercase(name) == "fp8") return Quantization::kFp8;
  Fail(ErrorKind::kInvalidArgument, "", "cannot quantize to {}; there is only fp8", Quoted(name));
}

WriteResult Convert(const std::filesystem::path& source, const std::filesystem::path& destination,
                    const ConvertOptions& options) {
  api::Conversion conversion(io::Locate(source), io::Locate(destination), options);
  return Write(conversion, options);
}

WriteResult ConvertCheckpoint(const Checkpoint& source, const std::filesystem::path& destination,
                              const ConvertOptions& options) {
  const Checkpoint::State& state = source.state();
  ConvertOptions all = options;
  if (!state.selected.empty()) {
    all.select = options.select.empty() ? state.selected : JoinPath(state.selected, options.select);
  }
  api::OpenedCheckpoint opened = state.is_composed && state.selected.empty()
                                     ? api::OpenedCheckpoint::OfViews(state.tensors, *state.source)
                                     : *state.source;
  if (!options.config_from.empty()) opened.TakeConfigFrom(io::Locate(options.config_from));
  api::Conversion conversion(std::move(opened), io::Locate(destination), all);
  return Write(conversion, all);
}

}  // namespace tensorhaul
