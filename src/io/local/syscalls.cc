#include "io/local/syscalls.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <utility>

namespace tensorhaul::io {
namespace {

std::atomic<System*> replacement = nullptr;

}  // namespace

int System::Open(const char* path, int flags, mode_t mode) { return open(path, flags, mode); }
int System::Close(int fd) { return close(fd); }
int System::Fstat(int fd, struct stat* status) { return fstat(fd, status); }
int System::Fallocate(int fd, off_t size) { return fallocate(fd, 0, 0, size); }
int System::Fsync(int fd) { return fsync(fd); }
int System::Mkdir(const char* path) { return mkdir(path, 0777); }

ssize_t System::Pread(int fd, void* data, size_t size, off_t offset) {
  return pread(fd, data, size, offset);
}

ssize_t System::Pwrite(int fd, const void* data, size_t size, off_t offset) {
  return pwrite(fd, data, size, offset);
}

int System::Rename(const char* from, const char* to, unsigned flags) {
  if (flags == 0) return rename(from, to);
  return static_cast<int>(syscall(SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, flags));
}

System& CurrentSystem() {
  // Never destroyed: files may still be closed while the process exits.
  static auto* const real = new System;
  System* const system = replacement;
  return system != nullptr ? *system : *real;
}

ScopedSystem::ScopedSystem(System& system) : previous_(replacement.exchange(&system)) {}
ScopedSystem::~ScopedSystem() { replacement = previous_; }

int ReadFully(int fd, int64_t offset, std::span<std::byte> out) {
  while (!out.empty()) {
    const ssize_t got =
        Uninterrupted([&] { return CurrentSystem().Pread(fd, out.data(), out.size(), offset); });
    if (got <= 0) return got < 0 ? errno : kEndOfFile;
    out = out.subspan(got);
    offset += got;
  }
  return 0;
}

int WriteFully(int fd, int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t put = Uninterrupted(
        [&] { return CurrentSystem().Pwrite(fd, bytes.data(), bytes.size(), offset); });
    if (put <= 0) return put < 0 ? errno : EIO;
    bytes = bytes.subspan(put);
    offset += put;
  }
  return 0;
}

Descriptor Descriptor::Open(const char* path, int flags, mode_t mode) {
  return Descriptor(
      Uninterrupted([&] { return CurrentSystem().Open(path, flags | O_CLOEXEC, mode); }));
}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(fd_, other.fd_);
  return *this;
}

Descriptor::~Descriptor() {
  if (valid()) CurrentSystem().Close(fd_);
}

int Descriptor::Release() { return std::exchange(fd_, -1); }

}  // namespace tensorhaul::io
