#pragma once

#include <functional>
#include <span>

#include "catalog/file_layout.h"
#include "exec/producer.h"
#include "io/output.h"

namespace tensorhaul::exec {

// The files of an output.
struct FilePlan {
  Dims sizes{};
  // Lays out one of them, and is called once for it. All the headers of a thousand ranks' files
  // need not then be in memory together.
  std::function<FileLayout(size_t file)> lay_out{};
  // Files that hold parts of the same tensors are filled together, so that those are read once.
  int64_t files_at_once = 1;

  static FilePlan Of(Layout layout);
};

// Creates, fills and syncs the `chosen` files, and checks what it read. All that is left is to
// publish them.
void WriteFiles(const FilePlan& plan, std::span<const size_t> chosen, const Producers& producers,
                io::Output& output, bool check_records, const JobOptions& options);

// The same for all files of a layout.
void WriteLayout(Layout layout, const Producers& producers, io::Output& output, bool check_records,
                 const JobOptions& options);

// Writes a format's own bytes.
void WriteFraming(const FileLayout& layout, std::span<const uint32_t> crcs, io::OutputFile& file);

}  // namespace tensorhaul::exec
