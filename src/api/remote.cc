#include "tensorhaul/internal/remote.h"

#include "api/checkpoint_state.h"
#include "base/text.h"
#include "io/interruption.h"
#include "io/remote_settings.h"

namespace tensorhaul::internal {
namespace {

// Null if it is missing.
io::SourcePtr OpenIfThere(const io::Location& file) {
  try {
    return file.Open();
  } catch (const Error& error) {
    if (error.kind() != ErrorKind::kNotFound) throw;
    return nullptr;
  }
}

std::optional<std::string> TextOf(const io::SourcePtr& file) {
  constexpr int64_t kMostBytes = 100'000'000;
  return file != nullptr ? std::optional(file->ReadAll(kMostBytes)) : std::nullopt;
}

}  // namespace

void SetPollOfProcess(void (*poll)()) { io::SetPollOfProcess(poll); }

void SetKeyCommand(std::vector<std::string> arguments) {
  io::KeyCommandOfHost() = std::move(arguments);
}

std::optional<std::string> ReadBesideConfig(const Checkpoint& checkpoint, const std::string& name) {
  const Catalog& catalog = checkpoint.state().source->catalog;
  if (catalog.config_path.empty()) return std::nullopt;
  const io::Location file = io::Location(*catalog.store, catalog.config_path).parent() / name;
  return TextOf(file.IsFile() ? file.Open() : nullptr);
}

std::optional<std::string> ReadSmallFile(const std::filesystem::path& path) {
  return TextOf(OpenIfThere(io::Locate(path)));
}

bool PathExists(const std::filesystem::path& path) {
  const io::Location location = io::Locate(path);
  return location.Exists() || (location.store().is_remote() && OpenIfThere(location) != nullptr);
}

std::string ShownPath(const std::filesystem::path& path) {
  return Printable(WithoutSecrets(path.native()));
}

}  // namespace tensorhaul::internal
