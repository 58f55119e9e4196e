#include "tensorhaul/internal/remote.h"

#include "api/checkpoint_state.h"
#include "io/interruption.h"
#include "io/remote_settings.h"

namespace tensorhaul::internal {

void SetPollOfProcess(void (*poll)()) { io::SetPollOfProcess(poll); }

void SetKeyCommand(std::vector<std::string> arguments) {
  io::KeyCommandOfHost() = std::move(arguments);
}

std::optional<std::string> ReadBesideConfig(const Checkpoint& checkpoint, const std::string& name) {
  constexpr int64_t kMostBytes = 100'000'000;
  const Catalog& catalog = checkpoint.state().source->catalog;
  if (catalog.config_path.empty()) return std::nullopt;
  const io::Location file = io::Location(*catalog.store, catalog.config_path).parent() / name;
  return file.IsFile() ? std::optional(file.Open()->ReadAll(kMostBytes)) : std::nullopt;
}

bool PathExists(const std::filesystem::path& path) { return io::Locate(path).Exists(); }

}  // namespace tensorhaul::internal
