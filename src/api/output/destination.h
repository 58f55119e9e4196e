#pragma once

#include <optional>
#include <string>
#include <vector>

#include "catalog/catalog.h"
#include "formats/writers.h"

namespace tensorhaul::api {

// Where an output goes, and the rules on what it may replace.
class Destination {
 public:
  enum class Replace {
    kNothing,     // Only an empty folder.
    kCheckpoint,  // A file, or a folder that holds a checkpoint.
    kModel,       // Also a folder that holds only a model's config so far.
    kDcpFiles,    // Any folder, and of that only what torch's DCP writer would overwrite.
  };

  // Recovers what killed runs left there, then throws if what is there may not be replaced.
  // It is never allowed to be, or to contain, the `source` or any of its files.
  Destination(const io::Location& path, std::optional<Format> format, Replace replace,
              const Catalog* source = nullptr);
  // The same with a writer that the path's name does not choose.
  Destination(io::Location path, const formats::Writer& writer, Replace replace,
              const Catalog* source = nullptr);

  const io::Location& path() const { return path_; }
  const formats::Writer& writer() const { return *writer_; }
  Format format() const { return writer_->format; }
  bool is_folder() const { return writer_->kind == io::Output::Kind::kFolder; }

  // Applies the rules again, since another run may have published there meanwhile, and replaces
  // the target. `also_check` is called while no other run can publish a folder there, and `poll`
  // while another does.
  void Publish(io::Output& written, const std::function<void()>& also_check,
               const std::function<void()>& poll, std::vector<std::string>& warnings) const;

 private:
  void CheckApartFrom(const Catalog& source) const;
  void CheckReplaceable() const;
  void CheckDataFilesAreNew(const io::Output& written) const;

  io::Location path_;
  const formats::Writer* writer_;
  Replace replace_;
  bool brings_config_;
};

}  // namespace tensorhaul::api
