#pragma once

#include "base/memory.h"

namespace tensorhaul::decode {

// One thread's memory for decoding. No result depends on what it held before.
struct Workspace {
  Scratch gathered;  // Stored elements or codes, after a change of order or form.
  Scratch scales;
  Scratch values;  // On their way to a strided destination.
};

}  // namespace tensorhaul::decode
