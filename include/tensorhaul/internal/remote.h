#pragma once

#include <optional>
#include <string>
#include <vector>

#include "tensorhaul/checkpoint.h"

// Only for the Python extension: neither installed nor stable.
namespace tensorhaul::internal {

// Any thread that waits for a network outside a job calls `poll`, which may throw to end the wait.
void SetPollOfProcess(void (*poll)());

// The program that gives AWS keys in place of the AWS CLI. Call it before any URL is used.
void SetKeyCommand(std::vector<std::string> arguments);

// A small file that lies beside the checkpoint's config, in the version that was opened.
std::optional<std::string> ReadBesideConfig(const Checkpoint& checkpoint, const std::string& name);

// The same for any file. Nothing if it is missing; an error if it is denied.
std::optional<std::string> ReadSmallFile(const std::filesystem::path& path);

// A file that is denied is an error here too.
bool PathExists(const std::filesystem::path& path);

// As messages show it.
std::string ShownPath(const std::filesystem::path& path);

}  // namespace tensorhaul::internal
