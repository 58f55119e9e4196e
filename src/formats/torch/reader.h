#pragma once

#include <string_view>
#include <vector>

#include "catalog/catalog.h"
#include "catalog/value_tree.h"
#include "formats/torch/tensors.h"

namespace tensorhaul::formats::torch {

// Why a distributed tensor cannot be read from one file.
inline constexpr std::string_view kOneRanksPart =
    "the file holds only one rank's part of it; put all ranks' files in one folder, with names "
    "that differ only in the rank's number";

// Unfolded, a pickle may take 256 times its size in memory, and this much more.
inline constexpr int64_t kTreeSlack = int64_t{128} << 20;

// All that one torch.save wrote.
struct Saved {
  Value tree{};
  // Named by their paths, one for each tensor of the tree.
  std::vector<SavedTensor> tensors{};
  std::vector<std::string> warnings{};
  int64_t slack_used = 0;
};

// Reads the pickle and the headers of its storages, but none of their contents. The tensors'
// names begin with `prefix`, and are claimed from `names`. Pickles whose trees are kept together
// share one slack.
Saved ReadSaved(Container& container, const std::string& prefix, UniqueNames& names,
                int64_t slack = kTreeSlack);

// Moves the tensors and warnings into `catalog`.
void AddWholeTensors(Saved& saved, Catalog& catalog);

// Whether a file that starts with these bytes is a zip archive or a pickle.
bool Sniff(std::string_view start);

// A torch.save file by itself. Tensors of which it holds only one rank's part are unreadable.
Catalog OpenFile(const io::SourcePtr& file);

// The tree of a bare pickle. Throws if it holds a tensor. Errors name `path`.
Value ReadPickle(std::string_view bytes, const std::string& path);

}  // namespace tensorhaul::formats::torch
