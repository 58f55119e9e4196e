#pragma once

#include <memory>

#include "io/store.h"

namespace tensorhaul::io {

// An empty store that keeps its files in memory. As in an object store, a folder exists only while
// it holds a file. Threads can join its outputs.
std::shared_ptr<const Store> MakeMemoryStore();

}  // namespace tensorhaul::io
