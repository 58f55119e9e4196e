#pragma once

#include <optional>
#include <string>
#include <vector>

namespace tensorhaul::io {

struct CommandResult {
  bool succeeded = false;
  std::string output{};
  std::string errors{};
};

// Runs a program from PATH, without a shell and without input. Nothing if there is no such program.
// Throws if it has not ended after two minutes.
std::optional<CommandResult> RunCommand(std::vector<std::string> arguments);

}  // namespace tensorhaul::io
