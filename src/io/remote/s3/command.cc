#include "io/remote/s3/command.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <thread>

#include "base/fail.h"
#include "io/interruption.h"
#include "io/local/syscalls.h"

namespace tensorhaul::io {
namespace {

// Files in memory take the output, so that no pipe can fill up.
Descriptor MakeOutputFile(const std::string& program) {
  Descriptor file(memfd_create("tensorhaul", MFD_CLOEXEC));
  if (!file.valid()) FailSystem(program, "run", errno);
  return file;
}

std::string TextIn(const Descriptor& file) {
  std::string text(size_t{64} << 10, '\0');
  text.resize(std::max<ssize_t>(pread(file.get(), text.data(), text.size(), 0), 0));
  return text;
}

bool EndsWell(pid_t child, const std::string& program) {
  using namespace std::chrono_literals;
  const auto deadline = std::chrono::steady_clock::now() + 2min;
  int status = 0;
  try {
    // If the host reaps all children, the status is lost, and the output must speak for itself.
    while (waitpid(child, &status, WNOHANG) == 0) {
      if (std::chrono::steady_clock::now() > deadline) FailSystem(program, "run", ETIMEDOUT);
      PollWhileWaiting();
      std::this_thread::sleep_for(5ms);
    }
  } catch (...) {
    kill(child, SIGKILL);
    waitpid(child, &status, 0);
    throw;
  }
  return status == 0;
}

}  // namespace

std::optional<CommandResult> RunCommand(std::vector<std::string> arguments) {
  const std::string& program = arguments.at(0);
  const Descriptor output = MakeOutputFile(program);
  const Descriptor errors = MakeOutputFile(program);
  std::vector<char*> words;
  words.reserve(arguments.size() + 1);
  for (std::string& argument : arguments) words.push_back(argument.data());
  words.push_back(nullptr);

  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_adddup2(&actions, output.get(), STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, errors.get(), STDERR_FILENO);
  // Our own threads block most signals, and a child would inherit that.
  posix_spawnattr_t attributes;
  sigset_t none;
  sigemptyset(&none);
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigmask(&attributes, &none);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
  pid_t child = 0;
  const int error = posix_spawnp(&child, words[0], &actions, &attributes, words.data(), environ);
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&actions);
  if (error == ENOENT) return std::nullopt;
  if (error != 0) FailSystem(program, "run", error);
  const bool succeeded = EndsWell(child, program);
  return CommandResult{succeeded, TextIn(output), TextIn(errors)};
}

}  // namespace tensorhaul::io
