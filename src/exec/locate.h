#pragma once

#include <functional>
#include <vector>

#include "tensorhaul/job.h"
#include "tensorhaul/sharding.h"
#include "views/logical.h"

namespace tensorhaul::exec {

// Collects the chunks whose headers must be read before a job can be planned, as those of a DCP
// folder must, and then reads them all in one pass. The tensors must outlive it.
class ChunkFinder {
 public:
  void Add(const StoredTensor& tensor);
  void Add(const views::LogicalTensor& tensor) { Add(tensor, SelectAll(tensor.shape)); }
  void Add(const views::LogicalTensor& tensor, const Selection& selection);
  // The same for plan::AddRead, which leaves some chunks to be located as they are read.
  void AddForRead(const views::LogicalTensor& tensor, const Selection& selection);

  // Reads the headers in file order, on the job's threads. It throws only to cancel: what is wrong
  // with a chunk is thrown by its next use, where the tensor is known.
  void Locate(const JobOptions& options);

 private:
  std::vector<const Chunk*> chunks_;
};

// Calls read(0) ... read(count - 1), each of which reads one file's header, on the job's threads.
// If some fail, it throws the error of the first of those, whatever the number of threads.
void ReadHeaders(int64_t count, const std::function<void(int64_t)>& read, const JobOptions& options,
                 bool are_remote = false);

}  // namespace tensorhaul::exec
