#include "formats/dcp/writer.h"

#include "base/fail.h"
#include "base/text.h"
#include "formats/dcp/flatten.h"

namespace tensorhaul::formats::dcp {

Place DataFiles::Add(const Value& item) {
  const bool is_chunk = item.kind == Value::Kind::kTensor;
  const size_t spec = is_chunk ? index_.at(item.text) : 0;
  if (is_chunk) {
    if (const auto tied = written_.find(spec); tied != written_.end()) return tied->second;
    if (file_.size() > 0 && file_.size() + specs_[spec].size_bytes > max_file_size_) FinishFile();
  }
  Place place = Next();
  file_.AddArchive(torch::ArchiveRecords(item, specs_, index_));
  place.length = file_.size() - place.offset;
  if (is_chunk) written_[spec] = place;
  return place;
}

void DataFiles::FinishFile() {
  std::string name = Next().file_name();
  layout_.push_back(std::exchange(file_, {}).Finish(std::move(name)));
}

Layout DataFiles::Finish(bool is_of_a_run) {
  FinishFile();
  for (FileLayout& file : layout_) file.bypasses_cache = is_of_a_run;
  return std::move(layout_);
}

int64_t FirstFileNumber(const io::Location& folder) {
  if (!folder.store().is_remote()) return 0;
  int64_t first = 0;
  for (const std::string& name : folder.List()) {
    const auto numbers = MatchGlob("__*_*.distcp", name);
    const int64_t taken = numbers ? ParseCount(numbers->back()).value_or(-1) : -1;
    if (taken < INT64_MAX / 2) first = std::max(first, taken + 1);
  }
  return first;
}

Layout LayOutFolder(const Value& tree, std::span<const TensorSpec> specs,
                    const torch::SpecIndex& index,
                    const std::map<std::string, std::string>& metadata, int64_t first_file,
                    int64_t max_file_size, std::vector<std::string>& warnings) {
  std::vector<std::string> names;
  for (const TensorSpec& spec : specs) names.push_back(spec.name);
  const FlatTree flat = Flatten(tree, names);
  if (!flat.respelled.empty()) {
    warnings.push_back(
        "DCP holds only string keys, so for all readers but restore the keys of these dicts become "
        "strings: " +
        QuotedList(flat.respelled) +
        ". save_async keeps an optimizer's state by its parameters' names");
  }
  DataFiles files(0, first_file, max_file_size, specs, index);
  std::vector<Listed> entries;
  for (const auto& [name, path, value] : flat.items) {
    Listed& entry = entries.emplace_back(Listed{name, path});
    if (value.kind == Value::Kind::kTensor) {
      const TensorSpec& spec = specs[index.at(value.text)];
      entry.dtype = spec.dtype;
      entry.shape = spec.shape;
    }
    entry.chunks.emplace_back(Box::Whole(entry.shape), files.Add(value));
  }
  Layout layout = files.Finish(/*is_of_a_run=*/false);
  layout.push_back(
      FileLayout::OfText(".metadata", WriteMetadata(entries, metadata, flat.lost_types)));
  return layout;
}

}  // namespace tensorhaul::formats::dcp
