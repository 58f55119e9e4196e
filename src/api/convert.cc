#include "tensorhaul/convert.h"

#include "api/conversion/conversion.h"
#include "api/output/team.h"
#include "base/fail.h"
#include "base/text.h"

namespace tensorhaul {

Format ParseFormat(std::string_view name) {
  const std::string word = Lowercase(name);
  if (word == "safetensors") return Format::kSafetensors;
  if (word == "torch") return Format::kTorch;
  if (word == "dcp") return Format::kDcp;
  Fail(ErrorKind::kInvalidArgument, "", "{} is not a format; there are safetensors, torch and dcp",
       Quoted(name));
}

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
  const api::Destination& target = conversion.target();
  const bool verify = conversion.source().verify;
  api::OutputSpec output = conversion.MakeOutputSpec();
  return conversion.Complete(options.team ? api::WriteTogether(target, std::move(output),
                                                               *options.team, verify, options.job)
                                          : target.Write(std::move(output), verify, options.job));
}

}  // namespace tensorhaul
