#include "api/examining/doubts.h"

#include <algorithm>

#include "api/conversion/exported_model.h"
#include "base/text.h"
#include "catalog/files_read.h"
#include "formats/dcp/reader.h"
#include "formats/hf_folder/names.h"
#include "formats/hf_folder/reader.h"
#include "formats/hf_folder/select_weights.h"
#include "model/run_parts.h"

namespace tensorhaul::api {
namespace {

namespace hf_folder = formats::hf_folder;

void FindUnread(const io::Location& root, const std::string& within, int levels,
                const FilesRead& read, std::vector<std::string>& found) {
  const std::vector<std::string> entries =
      hf_folder::ListIfAllowed(within.empty() ? root : root / within);
  // Some of a DCP folder's files hold only values, which were read when it was opened.
  const bool read_dcp = std::ranges::any_of(entries, [&](const std::string& entry) {
    return formats::dcp::IsFileName(entry) && read.Include(root, within + entry);
  });
  for (const std::string& entry : entries) {
    const std::string relative = within + entry;
    if (entry.starts_with('.') || entry.ends_with(".json")) continue;
    if (!hf_folder::IsAnyWeightsName(entry)) {
      if (levels > 0 && (root / relative).IsFolder())
        FindUnread(root, relative + '/', levels - 1, read, found);
    } else if (!(read_dcp && formats::dcp::IsFileName(entry)) && !read.Include(root, relative)) {
      found.push_back(relative);
    }
  }
}

}  // namespace

std::vector<std::string> MisfitsWithConfig(const OpenedCheckpoint& source,
                                           std::span<const views::LogicalTensor> tensors,
                                           const io::Location& path) {
  const Catalog& catalog = source.catalog;
  const auto file = hf_folder::ParseWeightsName(path.name());
  const auto is_of_run = [](const views::LogicalTensor& tensor) {
    return model::PartOfRun(tensor.name) != model::RunPart::kModel;
  };
  const bool claims_model = !catalog.folder.empty() && model::IsModelConfig(catalog.config) &&
                            catalog.stem != "adapter_model" && catalog.settings_path.empty() &&
                            catalog.stem != "consolidated" && source.options.weights.empty() &&
                            (!file || file->kind != hf_folder::WeightsName::Kind::kShard) &&
                            std::ranges::none_of(tensors, is_of_run);
  const Json none;
  std::vector<std::string> misfits =
      FindMisfits(tensors, {}, claims_model ? catalog.config : none, {});
  for (std::string& misfit : misfits) misfit.insert(0, "this may not be the whole model: ");
  return misfits;
}

std::vector<std::string> StateFiles(const Catalog& catalog) {
  std::vector<std::string> found;
  if (catalog.state_folder.empty()) return found;
  FindUnread(catalog.state_folder, {}, 2, FilesRead(Catalog()), found);
  std::erase_if(found, [](const std::string& file) { return !file.ends_with(".pt"); });
  std::ranges::sort(found, NaturalLess);
  return found;
}

std::vector<std::string> UnreadWeightFiles(const Catalog& catalog, const io::Location& path) {
  std::vector<std::string> found;
  if (!path.IsFolder()) return found;
  const io::Location root = hf_folder::ResolveHubCache(path);
  FindUnread(root, {}, 2, FilesRead(catalog), found);
  std::erase_if(found, [&](const std::string& file) {
    return !catalog.state_folder.empty() && file.ends_with(".pt") &&
           (root / file).key().starts_with((catalog.state_folder / "").key());
  });
  // A file of values only, such as a scheduler's, has no tensor to show that it was read.
  if (catalog.tensors.empty() && found.size() == 1) found.clear();
  std::ranges::sort(found, NaturalLess);
  return found;
}

}  // namespace tensorhaul::api
