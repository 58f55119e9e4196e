#include "api/output/destination.h"

#include <algorithm>
#include <unordered_set>

#include "api/output/replace_rules.h"
#include "base/fail.h"
#include "formats/dcp/reader.h"

namespace tensorhaul::api {

Destination::Destination(const io::Location& path, std::optional<Format> format, Replace replace,
                         const Catalog* source)
    : Destination(path, formats::ChooseWriter(path, format), replace, source) {}

Destination::Destination(io::Location path, const formats::Writer& writer, Replace replace,
                         const Catalog* source)
    : path_(std::move(path)),
      writer_(&writer),
      replace_(replace),
      brings_config_(source != nullptr && !source->config.is_null()) {
  path_.store().Recover(path_.key(), writer_->kind);
  if (!path_.Exists()) return;
  if (source != nullptr) CheckApartFrom(*source);
  CheckReplaceable();
}

void Destination::CheckApartFrom(const Catalog& source) const {
  std::unordered_set<std::string_view> paths = {source.path};
  for (const StoredPtr& tensor : source.tensors) {
    for (const Chunk& chunk : tensor->chunks) paths.insert(chunk.source->name());
  }
  for (const std::string_view path : paths) {
    if (path_.store().Contains(path_.key(), std::string(path))) {
      Fail(ErrorKind::kExists, path_.key(),
           "the output is or contains the source {}; write it somewhere else", Quoted(path));
    }
  }
}

void Destination::CheckReplaceable() const {
  // A link that leads nowhere counts as a file.
  const io::EntryKind found = path_.Examine();
  if (is_folder() ? found != io::EntryKind::kFolder
                  : found == io::EntryKind::kFolder || found == io::EntryKind::kSpecial) {
    Fail(ErrorKind::kExists, path_.key(), "already exists, and is not a {} as the output would be",
         is_folder() ? "folder" : "regular file");
  }
  if (is_folder()) {
    std::vector<std::string> entries = path_.List();
    std::erase(entries, "lost+found");
    if (entries.empty() || replace_ == Replace::kDcpFiles) return;
    if (!HoldsCheckpoint(path_) && !path_.store().IsHalfWritten(path_.key()) &&
        (replace_ != Replace::kModel || std::ranges::count(entries, "config.json") == 0)) {
      Fail(
          ErrorKind::kExists, path_.key(),
          "this folder holds no checkpoint, so it will not be replaced; choose a new or empty one");
    }
  }
  if (replace_ == Replace::kNothing) {
    Fail(ErrorKind::kExists, path_.key(),
         "already exists; replace it with --force (force=True in Python)");
  }
}

void Destination::Publish(io::Output& written, const std::function<void()>& also_check,
                          const std::function<void()>& poll,
                          std::vector<std::string>& warnings) const {
  const auto check = [&]() -> io::EntryNames {
    if (replace_ == Replace::kNothing && path_.Exists() &&
        (!path_.IsFolder() || HoldsCheckpoint(path_))) {
      CheckReplaceable();
    }
    if (also_check) also_check();
    if (!is_folder() || !path_.IsFolder()) return {};
    if (format() == Format::kDcp && path_.store().is_remote()) CheckDataFilesAreNew(written);
    if (replace_ == Replace::kDcpFiles) {
      std::vector<std::string> names = path_.List();
      std::erase_if(names, std::not_fn(formats::dcp::IsFileName));
      return {names.begin(), names.end()};
    }
    return OutdatedEntries(path_, written.Entries(), brings_config_, warnings);
  };
  io::ReplaceRules rules{replace_ != Replace::kNothing, check, poll};
  if (is_folder() && path_.store().is_remote()) {
    rules.last_file_is_all_that_counts = format() == Format::kDcp;
    rules.last_file =
        format() == Format::kDcp ? ".metadata" : FileThatLoadersTake(written.Entries());
  }
  written.Publish(rules);
}

void Destination::CheckDataFilesAreNew(const io::Output& written) const {
  for (const std::string& name : written.Entries()) {
    if (!name.ends_with(".distcp") || !(path_ / name).Exists()) continue;
    Fail(ErrorKind::kExists, path_.key(),
         "another run wrote this while the output was made, so it was not replaced");
  }
}

}  // namespace tensorhaul::api
