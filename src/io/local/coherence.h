#pragma once

#include <filesystem>

namespace tensorhaul::io {

// Whether the file system on which `path` lies, or would lie, is known to keep the writes of all
// processes to one file. TENSORHAUL_SHARED_FILES=0 makes the answer no.
bool IsCoherent(const std::filesystem::path& path);

}  // namespace tensorhaul::io
