#include "api/collective/route_messages.h"

#include <utility>

namespace tensorhaul::api {
namespace {

void Put(MessageWriter& order, const plan::Route& route,
         std::span<const plan::Fragment> fragments) {
  order.Int(route.file).Int(route.offset).Int(static_cast<int64_t>(route.dtype)).Region(route.slab);
  order.Int(route.writer).Int(route.round - plan::Route::kLocal).Int(std::ssize(fragments));
  for (const auto& [from, box] : fragments) order.Int(from.rank).Int(from.number).Region(box);
}

}  // namespace

void WriteFileList(std::span<MessageWriter> orders, bool shares_files,
                   std::span<const WeightFile> files, const Dims& owners) {
  for (int64_t rank = 0; rank < std::ssize(orders); ++rank) {
    MessageWriter& order = orders[rank].Int(shares_files ? 1 : 0).Int(std::ssize(files));
    for (size_t f = 0; f < files.size(); ++f) {
      const auto framing =
          std::span(files[f].framing).first(owners[f] == rank ? files[f].framing.size() : 0);
      order.String(files[f].name).Int(files[f].size).Int(std::ssize(framing));
      for (const auto& [offset, bytes] : framing) order.Int(offset).String(bytes);
    }
  }
}

void WriteRoute(std::span<MessageWriter> orders, const plan::Route& route) {
  Put(orders[route.writer], route, route.fragments);
  for (const plan::Fragment& fragment : route.fragments) {
    if (fragment.from.rank != route.writer) Put(orders[fragment.from.rank], route, {&fragment, 1});
  }
}

SlabOrder SlabOrder::Read(MessageReader& order) {
  SlabOrder read{.shares_files = order.Int() != 0};
  read.files.resize(order.Int());
  for (WeightFile& file : read.files) {
    file = {std::string(order.String()), order.Int()};
    file.framing.resize(order.Int());
    for (Framing& framing : file.framing) framing = {order.Int(), std::string(order.String())};
  }
  while (!order.at_end()) {
    plan::Route route{order.Int(),    order.Int(), static_cast<DType>(order.Int()),
                      order.Region(), order.Int(), order.Int() + plan::Route::kLocal};
    route.fragments.resize(order.Int());
    for (auto& [from, box] : route.fragments) {
      from = {static_cast<int32_t>(order.Int()), static_cast<int32_t>(order.Int())};
      box = order.Region();
    }
    read.routes.push_back(std::move(route));
  }
  return read;
}

}  // namespace tensorhaul::api
