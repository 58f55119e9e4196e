#include "tensorhaul/convert.h"

#include "base/fail.h"
#include "base/text.h"
#include "jobs/conversion.h"

namespace tensorhaul {

Format ParseFormat(std::string_view name) {
  const std::string word = Lowercase(name);
  if (word == "safetensors") return Format::kSafetensors;
  if (word == "torch") return Format::kTorch;
  if (word == "dcp") return Format::kDcp;
  Fail(ErrorKind::kInvalidArgument, "", "{} is not a format; there are safetensors, torch and dcp",
       Quoted(name));
}

WriteResult Convert(const std::filesystem::path& source, const std::filesystem::path& destination,
                    const ConvertOptions& options) {
  using Replace = jobs::Target::Replace;
  const jobs::Source opened =
      jobs::Source::Open(source, options.source, false, options.config_from);
  jobs::Conversion conversion(opened, options);
  const jobs::Target target(destination, options.format,
                            options.force ? Replace::kCheckpoint : Replace::kNothing,
                            &opened.catalog);
  WriteResult result = target.Write(conversion.MakeContents(target.format(), target.is_folder()),
                                    opened.verify, options.job);
  result.warnings.insert(result.warnings.begin(), conversion.warnings().begin(),
                         conversion.warnings().end());
  return result;
}

}  // namespace tensorhaul
