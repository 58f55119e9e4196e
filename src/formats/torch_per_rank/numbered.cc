#include "formats/torch_per_rank/numbered.h"

#include <algorithm>
#include <map>

#include "base/fail.h"
#include "base/text.h"
#include "formats/hf_folder/names.h"
#include "formats/hf_folder/runs.h"
#include "formats/torch/reader.h"
#include "formats/torch_per_rank/reader.h"

namespace tensorhaul::formats::torch_per_rank {
namespace {

using Series = std::map<int64_t, std::string>;  // The names by their numbers.

// The name with a star for one of its numbers, and that number; the likeliest rank first.
std::vector<std::pair<std::string, int64_t>> ReadingsOf(const std::string& name) {
  constexpr std::string_view kDigits = "0123456789";
  std::vector<std::pair<std::string, int64_t>> readings;
  for (size_t start = 0, end = 0;
       (start = name.find_first_of(kDigits, end)) != std::string::npos;) {
    end = std::min(name.find_first_not_of(kDigits, start), name.size());
    if (const auto number = ParseCount(name.substr(start, end - start))) {
      readings.emplace(readings.begin(), name.substr(0, start) + '*' + name.substr(end), *number);
    }
  }
  const auto follows = [](const std::string& pattern,
                          std::initializer_list<std::string_view> words) {
    std::string_view before = std::string_view(pattern).substr(0, pattern.find('*'));
    before = before.substr(0, before.find_last_not_of("_-=.") + 1);
    return std::ranges::any_of(words,
                               [&](std::string_view word) { return before.ends_with(word); });
  };
  std::ranges::stable_partition(
      readings, [&](const auto& one) { return !follows(one.first, {"epoch", "step", "iter"}); });
  std::ranges::stable_partition(readings,
                                [&](const auto& one) { return follows(one.first, {"rank"}); });
  return readings;
}

class SeriesIndex {
 public:
  explicit SeriesIndex(const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      for (const auto& [pattern, number] : ReadingsOf(name)) all_[pattern][number] = name;
    }
  }

  // Null if no other file is numbered like this one. Ranks count from 0 or 1, and steps seldom do.
  const Series* Of(const std::string& name) const {
    for (const auto& [pattern, number] : ReadingsOf(name)) {
      const auto found = all_.find(pattern);
      if (found == all_.end()) continue;
      if (found->second.size() > 1 && found->second.begin()->first <= 1) return &found->second;
    }
    return nullptr;
  }

 private:
  std::map<std::string, Series> all_;
};

// A missing last rank shows as a hole in the tensors.
Catalog MergeSeries(const io::Location& folder, const Series& series) {
  std::vector<io::SourcePtr> files;
  int64_t rank = series.begin()->first;
  for (const auto& [number, name] : series) {
    if (number != rank) {
      Fail(ErrorKind::kNotFound, folder.key(), "the file of rank {} is missing, though {} is there",
           rank, Quoted(name));
    }
    files.push_back((folder / name).Open());
    ++rank;
  }
  return Merge(files, folder.key());
}

bool IsOfRanks(const io::Location& file) {
  try {
    return HoldsParts(torch::OpenFile(file.Open()));
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kCancelled) throw;
    return false;
  }
}

}  // namespace

bool HoldsParts(const Catalog& file) {
  return std::ranges::any_of(file.tensors, [](const StoredPtr& tensor) {
    return tensor->unreadable == torch::kOneRanksPart;
  });
}

std::optional<Catalog> OpenNumberedSet(const io::Location& file) {
  const SeriesIndex index(file.parent().List());
  const Series* const series = index.Of(file.name());
  return series != nullptr ? std::optional(MergeSeries(file.parent(), *series)) : std::nullopt;
}

std::optional<Catalog> OpenNumberedFolder(const io::Location& folder,
                                          const std::vector<std::string>& entries,
                                          const HeaderLoop& loop) {
  std::vector<std::string> names;
  for (const std::string& entry : entries) {
    const auto weights = hf_folder::ParseWeightsName(entry);
    if (!weights || hf_folder::IsTrainingState(entry) || entry.starts_with("optim")) continue;
    // Those are preferred to any torch.save file.
    if (weights->extension == "safetensors") return std::nullopt;
    names.push_back(entry);
  }
  const SeriesIndex index(names);
  std::vector<std::string> firsts;
  for (const std::string& name : names) {
    const Series* const series = index.Of(name);
    if (series != nullptr && series->begin()->second == name) firsts.push_back(name);
  }
  loop(std::ssize(firsts), [&](int64_t i) {
    if (!IsOfRanks(folder / firsts[i])) firsts[i].clear();
  });
  std::erase(firsts, "");
  if (firsts.empty()) return std::nullopt;
  if (firsts.size() > 1) {
    Fail(ErrorKind::kAmbiguous, folder.key(),
         "holds several sets of per-rank files; open one of {}", QuotedList(firsts));
  }
  return MergeSeries(folder, *index.Of(firsts[0]));
}

}  // namespace tensorhaul::formats::torch_per_rank
