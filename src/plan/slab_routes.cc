#include "plan/slab_routes.h"

#include <algorithm>

#include "base/box_index.h"
#include "plan/tiling.h"

namespace tensorhaul::plan {
namespace {

constexpr int64_t kSlabsInRound = 4;

Replica SourceFor(const Piece& piece, std::optional<int64_t> writer) {
  const auto own =
      std::ranges::lower_bound(piece.replicas, writer.value_or(-1), {}, &Replica::rank);
  return own != piece.replicas.end() && own->rank == writer ? *own : piece.writer;
}

}  // namespace

SlabRouter::SlabRouter(int64_t ranks, int64_t round_bytes)
    : round_bytes_(round_bytes), ranks_(ranks) {}

std::vector<Route> SlabRouter::Add(int64_t file, int64_t offset, DType dtype, const Dims& shape,
                                   std::span<const Piece> pieces,
                                   std::optional<int64_t> sole_writer) {
  const int64_t width = ElementSize(dtype);
  const Dims strides = RowMajorStrides(shape);
  std::vector<Route> routes;
  const auto add = [&](const Box& slab, std::vector<Fragment> fragments) {
    const auto written = [&](const Fragment& one) { return ranks_[one.from.rank].written; };
    const int64_t writer =
        sole_writer.value_or(std::ranges::min_element(fragments, {}, written)->from.rank);
    ranks_[writer].written += ElementCount(slab.shape) * width;
    routes.push_back({file, offset + (Dot(slab.origin, strides) * width), dtype, slab, writer,
                      Route::kLocal, std::move(fragments)});
    Route& route = routes.back();
    if (route.fragments.size() > 1 || route.fragments[0].from.rank != writer) Schedule(route);
  };
  const auto stays_at_home = [&](const Piece& piece) {
    return IsRowMajor(piece.box.shape, strides) &&
           (!sole_writer || SourceFor(piece, sole_writer).rank == *sole_writer);
  };
  if (std::ranges::all_of(pieces, stays_at_home)) {
    for (const Piece& piece : pieces) add(piece.box, {{SourceFor(piece, sole_writer), piece.box}});
    return routes;
  }
  std::vector<Box> boxes;
  for (const Piece& piece : pieces) boxes.push_back(piece.box);
  const BoxIndex index(boxes);
  const Slabs slabs(shape, round_bytes_ / kSlabsInRound / width);
  for (int64_t s = 0; s < slabs.count(); ++s) {
    const Box slab = slabs.At(s);
    std::vector<Fragment> fragments;
    for (const size_t p : index.Meeting(slab)) {
      if (auto shared = Intersect(slab, boxes[p])) {
        fragments.push_back({SourceFor(pieces[p], sole_writer), std::move(*shared)});
      }
    }
    add(slab, std::move(fragments));
  }
  return routes;
}

// Takes the writer's first round in which it and all the senders have room.
void SlabRouter::Schedule(Route& route) {
  const int64_t width = ElementSize(route.dtype);
  const int64_t bytes = ElementCount(route.slab.shape) * width;
  Traffic& writer = ranks_[route.writer];
  const auto is_busy = [&](const Fragment& fragment) {
    Dims& sent = ranks_[fragment.from.rank].sent;
    sent.resize(std::max<size_t>(sent.size(), writer.round + 1));
    return sent[writer.round] > 0 && sent[writer.round] + bytes > round_bytes_;
  };
  while ((writer.received > 0 && writer.received + bytes > round_bytes_) ||
         std::ranges::any_of(route.fragments, is_busy)) {
    ++writer.round;
    writer.received = 0;
  }
  route.round = writer.round;
  writer.received += bytes;
  for (const auto& [from, box] : route.fragments) {
    ranks_[from.rank].sent[route.round] += ElementCount(box.shape) * width;
  }
}

}  // namespace tensorhaul::plan
