#pragma once

#include <deque>
#include <vector>

#include "plan/read_plan.h"
#include "tensorhaul/pack.h"

namespace tensorhaul::pack {

// Copies that are collected first, and then made together on a job's threads.
class Copies {
 public:
  void Add(Bytes from, std::byte* to);
  // `to` gets the elements in row-major order.
  void AddStrided(const ConstTensorView& from, std::byte* to);

  // Makes the copies. The object may not be used afterwards.
  void Run(const JobOptions& options);

 private:
  struct Piece {
    Bytes from;
    std::byte* to;
  };

  // Batches hold thousands of small dense tensors, for which a plan would cost more than the copy.
  std::vector<Piece> pieces_;
  int64_t piece_bytes_ = 0;
  std::deque<views::LogicalTensor> strided_;
  plan::Plan plan_;
};

}  // namespace tensorhaul::pack
