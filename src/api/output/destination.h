#pragma once

#include <map>
#include <string>
#include <vector>

#include "catalog/catalog.h"
#include "exec/writer.h"
#include "tensorhaul/convert.h"
#include "tensorhaul/value.h"

namespace tensorhaul::api {

// All that goes into an output, whatever its format.
struct OutputSpec {
  exec::Producers tensors{};
  int64_t parameters = 0;
  std::map<std::string, std::string> metadata{};
  // Where the tensors stand among other values. Those that it does not name are added by their
  // names.
  Value tree = Value::Dict();
  // Outputs with equal keys hold the same bytes, which some formats store once.
  std::map<std::string, Dims> tie_keys{};

  // These matter only for a folder.
  std::string stem = "model";
  int64_t max_shard_size = 0;
  Json config{};
  Json index_metadata{};
  io::Location side_folder{};
  std::vector<std::string> side_files{};  // Relative to `side_folder`.
  std::map<std::string, Json> edited_side_files{};

  // Adds a tensor's values as `dtype`, and notes what it is tied to.
  void Add(views::LogicalTensor tensor, DType dtype, int64_t group);
};

// Adds config.json and the side files to a folder's layout.
void AddFolderFiles(OutputSpec& output, Layout& layout);

// `job`, with its warnings added to `warnings`, which must outlive the result.
JobOptions CollectingWarnings(JobOptions job, std::vector<std::string>& warnings);

// For an output that has no index.
void WarnOfLostIndexMetadata(const OutputSpec& output, std::vector<std::string>& warnings);

// What an output's name says of its format.
Format FormatByName(const io::Location& path);
bool IsSafetensorsFileName(const io::Location& path);

// Where an output goes, and the rules on what it may replace.
class Destination {
 public:
  enum class Replace {
    kNothing,     // Only an empty folder.
    kCheckpoint,  // A file, or a folder that holds a checkpoint.
    kModel,       // Also a folder that holds only a model's config so far.
  };

  // Recovers what killed runs left there, then throws if what is there may not be replaced.
  // It is never allowed to be, or to contain, the `source` or any of its files.
  Destination(io::Location path, std::optional<Format> format, Replace replace,
              const Catalog* source = nullptr);

  const io::Location& path() const { return path_; }
  Format format() const { return format_; }
  bool is_folder() const { return is_folder_; }
  io::Output::Kind kind() const {
    return is_folder_ ? io::Output::Kind::kFolder : io::Output::Kind::kFile;
  }

  // Lays out, writes and publishes. If it throws, the target is still whole, old or new.
  WriteResult Write(OutputSpec output, bool check_records, const JobOptions& job) const;

  // The first and the last step of Write, for those who write the files in another way.
  Layout LayOut(OutputSpec& output, std::vector<std::string>& warnings) const;
  void Publish(io::Output& written, std::vector<std::string>& warnings) const;

 private:
  void CheckApartFrom(const Catalog& source) const;
  void CheckReplaceable() const;
  Layout LayOutTree(OutputSpec& output, std::span<const TensorSpec> specs,
                    std::vector<std::string>& warnings) const;

  io::Location path_;
  Format format_;
  bool is_folder_;
  Replace replace_;
  bool brings_config_;
  // The folder's config when the output was laid out, if the output relies on that one.
  mutable std::optional<std::string> inherited_config_;
};

}  // namespace tensorhaul::api
