#include "io/local/page_cache.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/utsname.h>
#include <sys/vfs.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "base/memory.h"
#include "io/local/syscalls.h"

namespace tensorhaul::io {
namespace {

int64_t RoundDown(int64_t offset) { return offset - (offset % kHugePage); }
int64_t RoundUp(int64_t offset) { return RoundDown(offset + kHugePage - 1); }

int64_t Sleeps() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw;
}

// Earlier kernels would fault a mapping in page by page.
bool KernelReadsHugePages() {
  utsname system{};
  if (uname(&system) != 0) return false;
  char* dot = nullptr;
  const int64_t major = std::strtol(system.release, &dot, 10);
  const int64_t minor = *dot == '.' ? std::strtol(dot + 1, nullptr, 10) : 0;
  return std::pair(major, minor) >= std::pair<int64_t, int64_t>(5, 18);
}

// One request to the disk and one entry in the page cache, in place of 512: as fast as O_DIRECT,
// and the other ranks and the next run find the bytes in memory. The mapping is never touched, so
// a truncated file cannot raise SIGBUS.
bool ReadHugePage(int fd, int64_t offset, bool and_the_next) {
  void* const mapping = mmap(nullptr, kHugePage, PROT_READ, MAP_SHARED, fd, offset);
  if (mapping == MAP_FAILED) return false;
  const bool done = madvise(mapping, kHugePage, MADV_HUGEPAGE) == 0 &&
                    (and_the_next || madvise(mapping, kHugePage, MADV_RANDOM) == 0) &&
                    Populate({static_cast<std::byte*>(mapping), kHugePage});
  munmap(mapping, kHugePage);
  return done;
}

}  // namespace

void StartReading(int fd, int64_t start, int64_t end) {
  // The kernel cuts a longer request down to the device's read-ahead, which may be this small.
  constexpr int64_t kStep = int64_t{128} << 10;
  for (; start < end; start += kStep) {
    posix_fadvise(fd, start, std::min(kStep, end - start), POSIX_FADV_WILLNEED);
  }
}

bool IsOnLocalDisk(int fd) {
  struct statfs status{};
  return fstatfs(fd, &status) == 0 &&
         (status.f_type == EXT4_SUPER_MAGIC || status.f_type == XFS_SUPER_MAGIC);
}

bool HasHugePages(int fd) {
  static const bool kernel_can = KernelReadsHugePages();
  return kernel_can && IsOnLocalDisk(fd);
}

bool Populate(std::span<std::byte> mapped) {
  constexpr int kPopulateRead = 22;  // MADV_POPULATE_READ, which older C libraries do not name.
  return madvise(mapped.data(), mapped.size(), kPopulateRead) == 0;
}

bool ReadWaits(int fd, int64_t offset) {
  const int64_t before = Sleeps();
  char byte = 0;
  return CurrentSystem().Pread(fd, &byte, 1, offset) == 1 && Sleeps() != before;
}

void FillPageCache(int fd, int64_t file_size, int64_t offset, int64_t length, bool generous) {
  const int64_t end = offset + length;
  int64_t page = generous ? RoundDown(offset) : RoundUp(offset);
  const int64_t last = std::min(generous ? RoundUp(end) : RoundDown(end), RoundDown(file_size));
  if (page < last && HasHugePages(fd)) {
    StartReading(fd, offset, page);
    while (page < last && ReadHugePage(fd, page, generous)) page += kHugePage;
    offset = std::max(offset, page);
  }
  StartReading(fd, offset, end);
}

}  // namespace tensorhaul::io
