#pragma once

#include <memory>

#include "api/checkpoint_state.h"
#include "tensorhaul/views.h"

struct tensorhaul::View::State {
  // Of the first tensor that it is made from: gives the path for messages, and says whether to
  // verify.
  std::shared_ptr<const api::OpenedCheckpoint> source;
  views::LogicalTensor tensor;
};

namespace tensorhaul::api {

inline View ViewOf(std::shared_ptr<const OpenedCheckpoint> source, views::LogicalTensor tensor) {
  return View(
      std::make_shared<const View::State>(View::State{std::move(source), std::move(tensor)}));
}

}  // namespace tensorhaul::api
