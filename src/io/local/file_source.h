#pragma once

#include <filesystem>

#include "io/source.h"

namespace tensorhaul::io {

// Opens a regular file. Any number may be open: past a share of the process's descriptor limit,
// a file is reopened for each read, and it is an error if it has been replaced meanwhile.
SourcePtr OpenFile(const std::filesystem::path& path);

}  // namespace tensorhaul::io
