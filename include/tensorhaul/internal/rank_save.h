#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorhaul/internal/held_tensor.h"
#include "tensorhaul/internal/model_files.h"

// Only for the Python extension: neither installed nor stable.
namespace tensorhaul::internal {

// Bytes for another rank, or room for that rank's.
struct Parcel {
  int64_t rank;
  std::span<std::byte> bytes;
};

// Sends and receives all of these at once. If one fails, it still waits for the rest, then throws.
using Exchange =
    std::function<void(std::span<const Parcel> sent, std::span<const Parcel> received)>;

// One rank's part in saving a tree whose tensors lie on many ranks, as DCP or safetensors. The
// caller carries the messages between rank 0 and the others, and calls the steps in their order.
// Destroying rank 0's discards what was not published.
class RankSave {
 public:
  struct Input {
    Value tree;
    std::vector<std::pair<std::string, View>> views{};  // What the tree names.
    std::vector<HeldTensor> held{};                     // What those are made of, besides files.
    std::filesystem::path destination{};
    SaveOptions options{};  // Rank 0's metadata counts.
    ModelFiles model{};     // Rank 0's count.
    int64_t rank = 0;
    int64_t ranks = 1;
  };

  explicit RankSave(Input input);
  RankSave(const RankSave&) = delete;
  RankSave& operator=(const RankSave&) = delete;
  ~RankSave();

  // Each rank lists what it holds, and rank 0 takes the lists in the order of the ranks.
  std::string Manifest() const;
  void AddManifest(std::string_view manifest);

  // Rank 0 asks each rank for the checksums of the copies that are not known to be equal.
  std::vector<std::string> Questions();
  std::string Answer(std::string_view question) const;

  // Rank 0 begins the output, and tells each rank what to write.
  std::vector<std::string> Orders(std::span<const std::string> answers);
  void Accept(std::string_view order);

  // The positions in `held` of the tensors that Run will read.
  std::vector<size_t> HeldInUse() const;

  // Writes this rank's part, and leaves a receipt beside it. Rank 0 waits for all receipts, so it
  // must be cancelled if a rank fails; it then publishes, and only its result is filled in.
  // `exchange` is used only for safetensors, and also after a failure, so that no rank waits.
  // It and the job's callbacks may be called on another thread.
  WriteResult Run(const Exchange& exchange, const JobOptions& job);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace tensorhaul::internal
