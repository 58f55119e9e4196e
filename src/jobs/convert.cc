#include "tensorhaul/convert.h"

#include "jobs/conversion.h"

namespace tensorhaul {

WriteResult Convert(const std::filesystem::path& source, const std::filesystem::path& destination,
                    const ConvertOptions& options) {
  using Replace = jobs::Target::Replace;
  const jobs::Source opened = jobs::Source::Open(source, options.source);
  jobs::Conversion conversion(opened, options);
  const jobs::Target target(destination, options.force ? Replace::kCheckpoint : Replace::kNothing,
                            &opened.catalog);
  WriteResult result =
      target.Write(conversion.MakeContents(target.is_folder()), opened.verify, options.job);
  result.warnings.insert(result.warnings.begin(), conversion.warnings().begin(),
                         conversion.warnings().end());
  return result;
}

}  // namespace tensorhaul
