#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "plan/piece_writers.h"
#include "tensorhaul/dtype.h"

// How the pieces that ranks hold become whole, row-major tensors in files.
namespace tensorhaul::plan {

// What one rank gives to a slab. The box is in the whole tensor's coordinates.
struct Fragment {
  Replica from{};
  Box box{};
};

// A box of a tensor that is one run of its file's bytes, and the rank that writes it.
struct Route {
  // The writer holds the one fragment, so nothing is sent.
  static constexpr int64_t kLocal = -1;

  int64_t file = 0;
  int64_t offset = 0;
  DType dtype = DType::kU8;
  Box slab{};
  int64_t writer = 0;
  int64_t round = kLocal;  // When the fragments are sent to the writer.
  std::vector<Fragment> fragments{};
};

class SlabRouter {
 public:
  // In one round a rank sends at most `round_bytes`, and receives at most as much.
  SlabRouter(int64_t ranks, int64_t round_bytes);

  // Routes a tensor, which `pieces` cover, to its place in a file. If the file has a `sole_writer`,
  // that rank writes every slab; otherwise a rank that holds some of it does.
  std::vector<Route> Add(int64_t file, int64_t offset, DType dtype, const Dims& shape,
                         std::span<const Piece> pieces, std::optional<int64_t> sole_writer);

 private:
  struct Traffic {
    int64_t written = 0;
    Dims sent{};           // In each round.
    int64_t round = 0;     // The last in which it receives.
    int64_t received = 0;  // In that round.
  };

  void Schedule(Route& route);

  int64_t round_bytes_;
  std::vector<Traffic> ranks_;
};

}  // namespace tensorhaul::plan
