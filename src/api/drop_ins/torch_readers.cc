#include "api/checkpoint_state.h"
#include "io/store.h"
#include "tensorhaul/internal/drop_in.h"

namespace tensorhaul::internal {
namespace {

// Numbered files are an index's shards, a series or ranks' pieces, which have rules of their own.
bool HasOnlyLooseFiles(const io::Location& path) {
  if (!path.IsFolder()) return false;
  bool found = false;
  for (const std::string& name : path.List()) {
    if (name.find(".index.") != std::string::npos) return false;
    found = found || (name.ends_with(".safetensors") && name.find("-of-") == std::string::npos);
  }
  return found;
}

}  // namespace

Checkpoint OpenLikeTorchReader(const std::filesystem::path& path, const OpenOptions& options) {
  const io::Location location = io::Locate(path);
  const auto open = [&](const SourceOptions& source) {
    return api::CheckpointOf(
        api::OpenedCheckpoint::Open(location, source, options.job, /*keep_mxfp4_layout=*/true),
        options.dequantize);
  };
  if (!HasOnlyLooseFiles(location)) return open(options.source);
  SourceOptions merged = options.source;
  merged.weights = "*.safetensors";
  try {
    return open(merged);
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kAmbiguous) throw;
    return open(options.source);
  }
}

std::string ConfigPathOf(const Checkpoint& checkpoint) {
  return checkpoint.state().source->catalog.config_path;
}

}  // namespace tensorhaul::internal
