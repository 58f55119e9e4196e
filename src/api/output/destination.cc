#include "api/output/destination.h"

#include <algorithm>
#include <unordered_set>

#include "api/output/replace_rules.h"
#include "api/ties.h"
#include "base/fail.h"
#include "base/text.h"
#include "catalog/value_tree.h"
#include "formats/dcp/writer.h"
#include "formats/hf_folder/writer.h"
#include "formats/safetensors/writer.h"
#include "formats/torch/writer.h"
#include "io/store.h"

namespace tensorhaul::api {
namespace {

void CheckNamesDiffer(std::span<const TensorSpec> specs, const std::string& path) {
  std::unordered_set<std::string_view> names;
  for (const TensorSpec& spec : specs) {
    if (!names.insert(spec.name).second) {
      Fail(ErrorKind::kInvalidArgument, path, "two tensors would be named {}", Quoted(spec.name));
    }
  }
}

bool IsFolderFormat(Format format, const io::Location& path) {
  return format == Format::kDcp || (format == Format::kSafetensors && !IsSafetensorsFileName(path));
}

// Whoever writes "model.gguf" does not expect a folder.
bool LooksLikeOtherFormat(const io::Location& path) {
  constexpr auto kEndings = std::to_array<std::string_view>(
      {".ckpt", ".gguf", ".h5", ".npy", ".npz", ".onnx", ".safetensor", ".sft", ".tar", ".zip"});
  return std::ranges::count(kEndings, path.extension()) > 0;
}

formats::torch::SpecIndex IndexSpecs(std::span<const TensorSpec> specs,
                                     const std::map<std::string, Dims>& tie_keys) {
  formats::torch::SpecIndex index;
  std::map<Dims, size_t> firsts;
  for (size_t i = 0; i < specs.size(); ++i) {
    const auto key = tie_keys.find(specs[i].name);
    index[specs[i].name] = key != tie_keys.end() ? firsts.emplace(key->second, i).first->second : i;
  }
  return index;
}

}  // namespace

void WarnOfLostIndexMetadata(const OutputSpec& output, std::vector<std::string>& warnings) {
  std::vector<std::string> keys;
  for (const Json::Member& member : output.index_metadata.members()) keys.push_back(member.key);
  if (keys.empty()) return;
  warnings.push_back("the output has no index, so this metadata of the source's is left out: " +
                     QuotedList(keys));
}

JobOptions CollectingWarnings(JobOptions job, std::vector<std::string>& warnings) {
  job.warn = [&warnings](const std::string& warning) { warnings.push_back(warning); };
  return job;
}

Format FormatByName(const io::Location& path) {
  const std::string extension = path.extension();
  const bool pickled =
      extension == ".pt" || extension == ".pth" || extension == ".bin" || extension == ".pkl";
  return pickled ? Format::kTorch : Format::kSafetensors;
}

bool IsSafetensorsFileName(const io::Location& path) { return path.extension() == ".safetensors"; }

void AddFolderFiles(OutputSpec& output, Layout& layout) {
  if (!output.config.is_null()) {
    layout.push_back(FileLayout::OfText("config.json", output.config.Dump(2) + "\n"));
  }
  for (const auto& [name, json] : output.edited_side_files) {
    layout.push_back(FileLayout::OfText(name, json.Dump(2) + "\n"));
  }
  // Side files are copied through the engine, each as a tensor of bytes.
  size_t first_output = exec::SpecsOf(output.tensors).size();
  for (const std::string& name : output.side_files) {
    const io::SourcePtr file = (output.side_folder / name).Open();
    const auto bytes = std::make_shared<const StoredTensor>(
        StoredTensor::Dense(name, DType::kU8, {file->size()}, file, 0));
    output.tensors.push_back(exec::ProduceTensor(views::LogicalTensor::Of(bytes), DType::kU8));
    layout.push_back({.name = name, .size = file->size(), .slots = {{first_output++, 0}}});
  }
}

void OutputSpec::Add(views::LogicalTensor tensor, DType dtype, int64_t group) {
  if (Dims key = TieKey(tensor); !key.empty()) {
    key.push_back(static_cast<int64_t>(dtype));
    tie_keys[tensor.name] = std::move(key);
  }
  tensors.push_back(exec::ProduceTensor(std::move(tensor), dtype, group));
}

Destination::Destination(io::Location path, std::optional<Format> format, Replace replace,
                         const Catalog* source)
    : path_(std::move(path)),
      format_(format.value_or(FormatByName(path_))),
      is_folder_(IsFolderFormat(format_, path_)),
      replace_(replace),
      brings_config_(source != nullptr && !source->config.is_null()) {
  path_.store().Recover(path_.key(), kind());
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
  if (is_folder_ ? found != io::EntryKind::kFolder
                 : found == io::EntryKind::kFolder || found == io::EntryKind::kSpecial) {
    Fail(ErrorKind::kExists, path_.key(), "already exists, and is not a {} as the output would be",
         is_folder_ ? "folder" : "regular file");
  }
  if (is_folder_) {
    std::vector<std::string> entries = path_.List();
    std::erase(entries, "lost+found");
    if (entries.empty()) return;
    if (!HoldsCheckpoint(path_) &&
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

Layout Destination::LayOutTree(OutputSpec& output, std::span<const TensorSpec> specs,
                               std::vector<std::string>& warnings) const {
  std::vector<std::string> names;
  for (const TensorSpec& spec : specs) names.push_back(spec.name);
  WarnOfStrandedValues(output.tree, names, warnings);
  KeepTensors(output.tree, names);
  const formats::torch::SpecIndex index = IndexSpecs(specs, output.tie_keys);
  // It says that a safetensors file is for torch, which here goes without saying.
  output.metadata.erase("format");
  if (format_ == Format::kDcp) {
    return formats::dcp::LayOutFolder(output.tree, specs, index, output.metadata,
                                      output.max_shard_size, warnings);
  }
  if (const auto globals = formats::torch::GlobalsBeyondWeightsOnly(output.tree);
      !globals.empty()) {
    warnings.push_back(
        fmt::format("{}: its pickle names {}, so torch.load refuses it with weights_only=True, and "
                    "otherwise runs these",
                    Printable(path_.key()), QuotedList(globals)));
  }
  return formats::torch::LayOutFile(output.tree, specs, index, output.metadata);
}

Layout Destination::LayOut(OutputSpec& output, std::vector<std::string>& warnings) const {
  const std::vector<TensorSpec> specs = exec::SpecsOf(output.tensors);
  const std::string path = path_.key();
  CheckNamesDiffer(specs, path);
  if (is_folder_ && output.max_shard_size < 1) {
    Fail(ErrorKind::kInvalidArgument, "", "the shard size must be positive");
  }
  if (is_folder_ && output.config.is_null()) {
    inherited_config_ = ConfigInFolder(path_).Dump();
    InheritFromFolder(path_, specs, output);
  }
  if (!is_folder_ || format_ != Format::kSafetensors) WarnOfLostIndexMetadata(output, warnings);
  Layout layout;
  if (format_ == Format::kSafetensors) {
    if (const auto plain = PathsOfPlainValues(output.tree); !plain.empty()) {
      warnings.push_back("safetensors holds only tensors, so these values are left out: " +
                         QuotedList(plain));
    }
    if (LooksLikeOtherFormat(path_) && !path_.Exists()) {
      warnings.push_back(Printable(path) +
                         ": this is a Hugging Face folder, despite its name; for one file, end the "
                         "name in .safetensors or .pt");
    }
    // transformers 4 refuses a file without it.
    output.metadata.try_emplace("format", "pt");
    layout =
        is_folder_
            ? formats::hf_folder::LayOut(specs,
                                         {output.stem, output.max_shard_size, output.metadata,
                                          output.parameters, output.index_metadata},
                                         path)
            : Layout{formats::safetensors::LayOut(specs, 0, specs.size(), output.metadata, path)};
  } else {
    layout = LayOutTree(output, specs, warnings);
  }
  if (is_folder_) AddFolderFiles(output, layout);
  return layout;
}

WriteResult Destination::Write(OutputSpec output, bool check_records, const JobOptions& job) const {
  WriteResult result{.tensors = std::ssize(exec::SpecsOf(output.tensors))};
  const Layout layout = LayOut(output, result.warnings);
  for (const FileLayout& file : layout) result.bytes += file.size;

  const std::unique_ptr<io::Output> written = path_.store().Begin(path_.key(), kind());
  exec::WriteLayout(layout, output.tensors, *written, check_records,
                    CollectingWarnings(job, result.warnings));
  Publish(*written, result.warnings);
  return result;
}

void Destination::Publish(io::Output& written, std::vector<std::string>& warnings) const {
  // Another run may have published there while this one worked.
  const auto check = [&]() -> io::EntryNames {
    if (replace_ == Replace::kNothing && path_.Exists() &&
        (!path_.IsFolder() || HoldsCheckpoint(path_))) {
      CheckReplaceable();
    }
    if (!is_folder_ || !path_.IsFolder()) return {};
    // A config that came without weights is meant for this output, as when a trainer saves both.
    if (inherited_config_ && *inherited_config_ != ConfigInFolder(path_).Dump() &&
        HoldsCheckpoint(path_)) {
      warnings.push_back(Printable(path_.key()) +
                         ": its config.json changed while this output was written, so it may "
                         "belong to another model");
    }
    return OutdatedEntries(path_, written.Entries(), brings_config_, warnings);
  };
  written.Publish({replace_ != Replace::kNothing, check});
}

}  // namespace tensorhaul::api
