#include "tensorhaul/internal/remote.h"

#include <sys/syscall.h>
#include <unistd.h>

#include "common.h"

namespace tensorhaul::binding {
namespace {

// Only the main thread hears of signals, and others must not take the GIL for nothing.
void CheckSignalsOnMainThread() {
  if (syscall(SYS_gettid) != getpid()) return;
  const nb::gil_scoped_acquire gil;
  // A destructor may wait while an exception is on its way.
  if (PyErr_Occurred() == nullptr && PyErr_CheckSignals() != 0) throw nb::python_error();
}

template <auto kRead, typename... Arguments>
std::optional<nb::bytes> ReadBytes(const Arguments&... arguments) {
  const std::optional<std::string> text = WithoutGil([&] { return kRead(arguments...); });
  return text ? std::optional(AsBytes(*text)) : std::nullopt;
}

}  // namespace

void BindRemote(nb::module_& module) {
  internal::SetPollOfProcess(CheckSignalsOnMainThread);
  module.def(
      "set_key_command",
      [](const std::vector<Path>& words) { internal::SetKeyCommand({words.begin(), words.end()}); },
      "arguments"_a);
  module.def("read_beside_config", ReadBytes<internal::ReadBesideConfig, Checkpoint, std::string>,
             "checkpoint"_a, "name"_a);
  module.def("read_small_file", ReadBytes<internal::ReadSmallFile, Path>, "path"_a);
  module.def("shown_path", internal::ShownPath, "path"_a);
  module.def("path_exists", internal::PathExists, "path"_a, Released());
}

}  // namespace tensorhaul::binding
