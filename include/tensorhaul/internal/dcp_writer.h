#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <variant>
#include <vector>

#include "tensorhaul/job.h"
#include "tensorhaul/views.h"

// What stands behind the drop-in for torch's DCP writer, whose planner has divided the work.
// Only for the Python extension: neither installed nor stable.
namespace tensorhaul::internal {

// The coordinator's output. Destroying it discards what was not published.
class DcpDraft {
 public:
  DcpDraft(const std::filesystem::path& folder, int64_t bytes);
  DcpDraft(const DcpDraft&) = delete;
  DcpDraft& operator=(const DcpDraft&) = delete;
  ~DcpDraft();

  std::string token() const;
  // Call it once all ranks have written. Of the folder's entries it replaces only DCP's own.
  void Publish(std::string pickled_metadata, const JobOptions& job);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

struct DcpPlace {
  std::string file;
  int64_t offset;
  int64_t length;
};

// Writes one rank's chunks and bytes items into the draft, and says where each is.
std::vector<DcpPlace> WriteDcpItems(const std::filesystem::path& folder, const std::string& token,
                                    int64_t rank,
                                    std::span<const std::variant<View, std::string>> items,
                                    const JobOptions& job);

}  // namespace tensorhaul::internal
