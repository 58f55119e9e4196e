#pragma once

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <functional>
#include <iostream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "io/local/syscalls.h"

namespace tensorhaul::testing {

// While it lives, every system call of the library first asks `fault`, with the call's name. That
// returns 0 to let it pass, kShort to halve a read or write, or the errno to fail with.
class FaultySystem final : public io::System {
 public:
  static constexpr int kShort = -1;

  explicit FaultySystem(std::function<int(std::string_view)> fault) : fault_(std::move(fault)) {}

  int Open(const char* path, int flags, mode_t mode) override {
    return Fails((flags & O_DIRECT) != 0 ? "open direct" : "open")
               ? -1
               : System::Open(path, flags, mode);
  }
  int Close(int fd) override {
    const int result = System::Close(fd);
    return Fails("close") ? -1 : result;
  }
  int Fstat(int fd, struct stat* status) override {
    return Fails("fstat") ? -1 : System::Fstat(fd, status);
  }
  ssize_t Pread(int fd, void* data, size_t size, off_t offset) override {
    return Fails("pread", &size) ? -1 : System::Pread(fd, data, size, offset);
  }
  ssize_t Pwrite(int fd, const void* data, size_t size, off_t offset) override {
    return Fails("pwrite", &size) ? -1 : System::Pwrite(fd, data, size, offset);
  }
  int Fallocate(int fd, off_t size) override {
    return Fails("fallocate") ? -1 : System::Fallocate(fd, size);
  }
  // A test cuts no power, so it need not wait for the disk.
  int Fsync(int /*fd*/) override { return Fails("fsync") ? -1 : 0; }
  int Mkdir(const char* path) override { return Fails("mkdir") ? -1 : System::Mkdir(path); }
  int Rename(const char* from, const char* to, unsigned flags) override {
    return Fails(flags != 0 ? "renameat2" : "rename") ? -1 : System::Rename(from, to, flags);
  }

 private:
  bool Fails(std::string_view call, size_t* size = nullptr) {
    const int error = fault_(call);
    if (error == kShort && size != nullptr) *size = (*size + 1) / 2;
    if (error > 0) errno = error;
    return error > 0;
  }

  std::function<int(std::string_view)> fault_;
  io::ScopedSystem installed_{*this};
};

// Makes call number `n` of those that follow fail with `error`.
class OneFault {
 public:
  OneFault(int n, int error)
      : system_([this, n, error](std::string_view call) {
          if (calls_++ != n) return 0;
          call_ = call;
          return error;
        }) {}

  // The call that failed; empty if there were too few.
  std::string_view call() const { return call_; }

 private:
  std::atomic<int> calls_ = 0;
  std::string_view call_;
  FaultySystem system_;
};

// Interrupts every call once. Each read and write then does half of its work.
class InterruptingSystem {
 public:
  int interruptions() const { return interruptions_; }

 private:
  std::atomic<int> interruptions_ = 0;
  FaultySystem system_{[this](std::string_view call) {
    thread_local bool interrupted = false;
    // Nobody may repeat a close.
    if (call != "close" && std::exchange(interrupted, !interrupted)) return FaultySystem::kShort;
    ++interruptions_;
    return EINTR;
  }};
};

// Runs `work` in a child process that dies at call number `n`, of those that may change the disk.
// Other calls go as `fault` says. False if the child finished first.
inline bool KilledAtCall(int n, const std::function<int(std::string_view)>& fault,
                         const std::function<void()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    std::atomic<int> calls = 0;
    const FaultySystem system([&](std::string_view call) {
      if (call != "pread" && call != "fstat" && call != "close" && calls++ == n) raise(SIGKILL);
      return fault(call);
    });
    try {
      work();
    } catch (const std::exception& error) {
      std::cerr << error.what() << '\n';
      _exit(1);
    }
    _exit(0);
  }
  int status = 0;
  if (waitpid(child, &status, 0) != child || (status != 0 && WTERMSIG(status) != SIGKILL)) {
    throw std::runtime_error("the child failed with status " + std::to_string(status));
  }
  return status != 0;
}

inline int NoFault(std::string_view /*call*/) { return 0; }
inline int NoExchange(std::string_view call) { return call == "renameat2" ? EINVAL : 0; }
// As overlayfs answers for a folder of a container's image.
inline int NoFolderMoves(std::string_view call) { return call == "renameat2" ? EXDEV : 0; }

}  // namespace tensorhaul::testing
