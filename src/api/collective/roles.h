#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "api/collective/holdings.h"
#include "api/collective/roster.h"

// A format's two parts in a save from many ranks.
namespace tensorhaul::api {

// Rank 0's: it hands out the work, and writes what lists the result.
class Coordinator {
 public:
  virtual ~Coordinator() = default;

  // The counts of tensors and bytes, and the warnings so far.
  virtual WriteResult planned() const = 0;
  // Appends to each rank's order what its RankWriter will read.
  virtual void Assign(std::span<MessageWriter> orders) = 0;
  // `receipts` hold what each rank's RankWriter returned.
  virtual void Complete(std::span<const std::string> receipts, io::Output& output,
                        const JobOptions& job) = 0;
  // As in a WritePlan.
  virtual void CheckTarget() const {}
};

// Each rank's.
class RankWriter {
 public:
  virtual ~RankWriter() = default;

  // The numbers of the pieces that it will read.
  virtual Dims pieces() const = 0;
  // Fills and syncs its files.
  virtual std::string Write(io::Output& output, const internal::Exchange& exchange,
                            const JobOptions& job) = 0;
};

// The arguments must outlive the results.

// In a DCP folder each rank has files of its own, and each piece is a chunk.
std::unique_ptr<Coordinator> MakeDcpCoordinator(const Roster& roster,
                                                const internal::RankSave::Input& input,
                                                const Destination& target);
std::unique_ptr<RankWriter> MakeDcpRankWriter(const Holdings& holdings,
                                              const internal::RankSave::Input& input,
                                              MessageReader& order);

// safetensors holds whole tensors, so pieces go into files that all ranks write if `shares_files`,
// and are otherwise sent to each file's owner.
std::unique_ptr<Coordinator> MakeSafetensorsCoordinator(const Roster& roster,
                                                        const internal::RankSave::Input& input,
                                                        const Destination& target,
                                                        bool shares_files);
std::unique_ptr<RankWriter> MakeSafetensorsRankWriter(const Holdings& holdings,
                                                      const internal::RankSave::Input& input,
                                                      MessageReader& order);

}  // namespace tensorhaul::api
