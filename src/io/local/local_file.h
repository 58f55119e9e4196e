#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "io/local/direct_writer.h"
#include "io/local/syscalls.h"
#include "io/output.h"

namespace tensorhaul::io {

class LocalFile final : public OutputFile {
 public:
  // Creates `path`, which must not exist unless it `is_shared`. Messages call it `shown_name`.
  LocalFile(const std::filesystem::path& path, std::string shown_name, bool is_shared = false);

  void Reserve(int64_t size) override;
  void BypassCache() override;
  // Large writes start their way to the disk at once.
  void WriteAt(int64_t offset, std::span<const std::byte> bytes) override;
  void ReadBack(int64_t offset, std::span<std::byte> out) override;
  void Finish() override;

 private:
  void WriteCached(int64_t offset, std::span<const std::byte> bytes);

  std::filesystem::path path_;
  std::string name_;
  Descriptor file_;
  Descriptor reader_;  // Opened on first use, since some mounts refuse files that are both.
  std::unique_ptr<DirectWriter> direct_;
};

}  // namespace tensorhaul::io
