#pragma once

#include <mutex>
#include <optional>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/crc.h"
#include "exec/job.h"
#include "exec/overflows.h"
#include "plan/read_plan.h"

namespace tensorhaul::exec {

// Shows that what a job read is what was written: checksums hold, and no file changed meanwhile.
// A record is checked if the job covers it, or reads whole tensors that make up half of those in
// it.
class IntegrityCheck {
 public:
  // With `checks_begun`, a chunk's record is also checked if the job reads the chunk's first
  // element. Ranks that together read all of a tensor then check all of it, however they cut it.
  explicit IntegrityCheck(bool check_records, bool checks_begun = false)
      : check_records_(check_records), checks_begun_(checks_begun) {}

  // These announce what will be read, before any of it is, and from one thread.
  void Expect(const plan::Plan& plan);
  // Polls `job`, if there is one.
  void Expect(const views::LogicalTensor& whole, Job* job = nullptr);
  // Checks this tensor's records however little of them is read.
  void Require(const StoredTensor& tensor);
  // Any thread announces a late copy once it has been placed, just before it reads it.
  void ExpectLate(const plan::Plan& placed);

  // The size of the files that were announced.
  int64_t file_bytes() const;

  // Notes bytes that were just read from a chunk's source. Each thread makes its own.
  class Reads {
   public:
    Reads(IntegrityCheck& check, const Chunk& chunk);
    void Add(int64_t offset, std::span<const std::byte> bytes);

   private:
    std::optional<CrcAccumulator::Series> crc_;
    int64_t record_end_ = 0;
  };

  Overflows& overflows() { return overflows_; }

  // Throws if anything is amiss, and warns of overflows. A record that was not seen exactly once is
  // read again here.
  void Finish(Job& job);

 private:
  struct RecordState {
    const io::Source* source = nullptr;
    const std::string* tensor = nullptr;
    int64_t wanted_bytes = 0;
    int64_t whole_chunk_bytes = 0;
    CrcAccumulator crc;
  };

  RecordState* Open(const Chunk& chunk, const std::string& tensor);
  void RequireChunk(const Chunk& chunk, const std::string& tensor);
  void ExpectChunk(const Chunk& chunk, const std::string& tensor, int64_t bytes, int64_t width);
  void ExpectSum(const plan::Copy& copy);

  bool check_records_;
  bool checks_begun_;
  Overflows overflows_;
  bool has_late_copies_ = false;
  std::mutex mutex_;  // With late copies, it guards the maps while the job runs.
  std::unordered_set<const io::Source*> sources_;
  std::unordered_map<const ChecksummedRange*, RecordState> states_;
  std::unordered_map<const quant::Encoding*, int64_t> decoded_elements_;
  std::unordered_set<const views::LowRankSum*> sums_;
};

}  // namespace tensorhaul::exec
