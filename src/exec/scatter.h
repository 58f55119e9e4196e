#pragma once

#include <map>
#include <unordered_map>
#include <vector>

#include "base/crc.h"
#include "exec/producer.h"
#include "io/output.h"

namespace tensorhaul::exec {

// Sends what producers make to places in files. A producer runs once for all the places that want
// its tensors, whole or in part.
class Scatter {
 public:
  struct Place {
    io::OutputFile* file;
    int64_t offset;
    CrcAccumulator* crc = nullptr;  // If set, it gets the bytes too.
  };

  // What is read is reported to `integrity`. Both must outlive this. Throws if an input is
  // unreadable.
  Scatter(const Producers& producers, IntegrityCheck& integrity);

  // `tensor` indexes SpecsOf(producers), and `part` is as in a layout's slot. Returns the bytes
  // that will go there.
  int64_t Add(size_t tensor, Selection part, const Place& place);

  // Fills the places that were added since the last run, and counts those bytes as progress.
  void Run(Job& job);

 private:
  // A part of a tensor, and all the places that want it.
  struct Share {
    Selection part;
    int64_t bytes;
    std::vector<Place> places{};
  };

  // Returns the bytes that it wrote.
  int64_t Deliver(size_t tensor, int64_t offset, std::span<const std::byte> bytes) const;

  const Producers& producers_;
  IntegrityCheck& integrity_;
  std::vector<TensorSpec> specs_;
  std::vector<size_t> first_tensor_;  // Of each producer.
  std::vector<size_t> producer_of_;   // Each tensor.
  std::vector<bool> has_run_;         // Of each producer.

  bool has_streamed_file_ = false;
  std::vector<size_t> wanted_tensors_;  // In the order of their first places.
  // For each of those, by the ends of the part's intervals.
  std::unordered_map<size_t, std::map<Dims, Share>> shares_;
};

}  // namespace tensorhaul::exec
