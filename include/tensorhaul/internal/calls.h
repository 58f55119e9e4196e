#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tensorhaul/job.h"
#include "tensorhaul/tensor.h"
#include "tensorhaul/value.h"

// The recorded calls of a model's modules. Only for the Python extension: neither installed nor
// stable.
namespace tensorhaul::internal {

// The names that a glob records: those that match, and lie inside no other that does.
std::vector<std::string> OutermostMatches(const std::string& pattern,
                                          const std::vector<std::string>& module_names);

// Writes calls as they come. It is for one thread at a time, in the process that made it.
class CallWriter {
 public:
  // The folder is untouched until Commit.
  CallWriter(const std::filesystem::path& folder, const JobOptions& job);
  CallWriter(const CallWriter&) = delete;
  CallWriter& operator=(const CallWriter&) = delete;
  // Discards what was not committed.
  ~CallWriter();

  // Makes the module a part of this recording, even if it is never called.
  void AddModule(const std::string& module);
  // `arguments` holds no tensor, and refers to `tensors` in any way that it likes. Bytes that the
  // recording has already are not written again. A failure to write discards the recording.
  void Append(const std::string& module, Value arguments, std::span<const ConstTensorView> tensors);
  // Replaces the calls of these modules atomically. The folder's other modules stay.
  void Commit();
  void Discard();

 private:
  struct Draft;
  Draft& OpenDraft();

  std::string folder_;
  JobOptions job_;
  std::unique_ptr<Draft> draft_;
};

struct Call {
  // Its dimensions lie in memory in their recorded order, and those that repeated still do.
  struct Argument {
    Tensor elements;  // Of one dimension.
    Dims shape;
    Dims strides;
  };

  Value arguments;
  std::vector<Argument> tensors;
};

// One module's calls. Copies share the file, and any number of threads may use it.
class CallReader {
 public:
  CallReader(const std::filesystem::path& folder, const std::string& module);

  int64_t size() const;
  // The file that holds the calls. No other recording has its name.
  const std::string& data_path() const;
  // Checks the checksums of all that it reads.
  Call Read(int64_t position, const JobOptions& job) const;

 private:
  struct State;
  std::shared_ptr<const State> state_;
};

}  // namespace tensorhaul::internal
