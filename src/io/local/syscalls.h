#pragma once

#include <sys/stat.h>
#include <sys/types.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <span>

namespace tensorhaul::io {

// The system calls that carry or publish data, with their own conventions (-1 and errno), so that
// a test can break any one of them. Only this layer calls them.
class System {
 public:
  virtual ~System() = default;

  virtual int Open(const char* path, int flags, mode_t mode);
  virtual int Close(int fd);
  virtual int Fstat(int fd, struct stat* status);
  virtual ssize_t Pread(int fd, void* data, size_t size, off_t offset);
  virtual ssize_t Pwrite(int fd, const void* data, size_t size, off_t offset);
  virtual int Fallocate(int fd, off_t size);
  virtual int Fsync(int fd);
  virtual int Mkdir(const char* path);
  // `flags` are those of renameat2.
  virtual int Rename(const char* from, const char* to, unsigned flags);
};

System& CurrentSystem();

// For tests: routes the whole process's calls through `system` while it lives.
class ScopedSystem {
 public:
  explicit ScopedSystem(System& system);
  ScopedSystem(const ScopedSystem&) = delete;
  ScopedSystem& operator=(const ScopedSystem&) = delete;
  ~ScopedSystem();

 private:
  System* previous_;
};

// Repeats `call` while a signal interrupts it.
template <typename Call>
auto Uninterrupted(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

// These repeat short and interrupted calls. They return 0 or the errno, and a read also kEndOfFile.
inline constexpr int kEndOfFile = -1;
int ReadFully(int fd, int64_t offset, std::span<std::byte> out);
int WriteFully(int fd, int64_t offset, std::span<const std::byte> bytes);

// Owns a file descriptor.
class Descriptor {
 public:
  explicit Descriptor(int fd = -1) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(other.Release()) {}
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  // Invalid, with errno set, if the call fails.
  static Descriptor Open(const char* path, int flags, mode_t mode = 0666);

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }
  int Release();

 private:
  int fd_;
};

}  // namespace tensorhaul::io
