#pragma once

#include <fcntl.h>

#include <atomic>
#include <functional>
#include <string_view>

#include "io/system.h"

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
  int Fsync(int fd) override { return Fails("fsync") ? -1 : System::Fsync(fd); }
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

}  // namespace tensorhaul::testing
