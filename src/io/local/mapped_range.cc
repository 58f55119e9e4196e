#include "io/local/mapped_range.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <csignal>

#include "base/dims.h"
#include "base/memory.h"
#include "base/thresholds.h"
#include "io/local/page_cache.h"
#include "io/local/syscalls.h"

namespace tensorhaul::io {
namespace {

int64_t PageFaults() {
  rusage usage{};
  getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_minflt + usage.ru_majflt;
}

// Small pages take a fault for every 64 KiB, and cost more to map than pread costs to copy.
bool IsInHugePage(std::span<std::byte> sample) {
  const int64_t before = PageFaults();
  return Populate(sample) && PageFaults() - before <= 1;
}

class LeasedRange final : public MappedRange {
 public:
  LeasedRange() = default;
  LeasedRange(const LeasedRange&) = delete;
  LeasedRange& operator=(const LeasedRange&) = delete;
  ~LeasedRange() override {
    if (!mapping_.empty()) munmap(mapping_.data(), mapping_.size());
    // Closing is not enough if the process has forked meanwhile.
    if (leased_.valid()) fcntl(leased_.get(), F_SETLEASE, F_UNLCK);
  }

  const std::byte* data() const override { return data_; }
  bool IsWantedBack() const override { return fcntl(leased_.get(), F_GETLEASE) != F_RDLCK; }

  bool Lease(int fd);
  bool Map(int64_t offset, int64_t length);

 private:
  Descriptor leased_;
  std::span<std::byte> mapping_;
  const std::byte* data_ = nullptr;
};

bool LeasedRange::Lease(int fd) {
  // A lease belongs to an open file, which other threads and forked children share with `fd`.
  leased_ = Descriptor::Open(fmt::format("/proc/self/fd/{}", fd).c_str(), O_RDONLY | O_NONBLOCK);
  // Until it has no owner, a lease that is wanted back signals us; SIGURG is ignored by default.
  return leased_.valid() && fcntl(leased_.get(), F_SETSIG, SIGURG) == 0 &&
         fcntl(leased_.get(), F_SETLEASE, F_RDLCK) == 0 && fcntl(leased_.get(), F_SETOWN, 0) == 0;
}

bool LeasedRange::Map(int64_t offset, int64_t length) {
  struct stat status{};
  if (fstat(leased_.get(), &status) != 0 || status.st_size < offset + length) return false;
  const int64_t lead = offset % kHugePage;
  const int64_t size = CeilDiv(lead + length, kHugePage) * kHugePage;
  void* const start = mmap(nullptr, size, PROT_READ, MAP_SHARED, leased_.get(), offset - lead);
  if (start == MAP_FAILED) return false;
  mapping_ = {static_cast<std::byte*>(start), static_cast<size_t>(size)};
  data_ = &mapping_[lead];

  constexpr int64_t kSample = int64_t{256} << 10;
  const auto pages = [&](int64_t from, int64_t to) {
    from -= from % kSample;
    return mapping_.subspan(from, std::min(to, lead + length) - from);
  };
  const int64_t middle = (lead + (length / 2)) / kSample * kSample;
  return (CurrentThresholds().maps_small_pages || IsInHugePage(pages(middle, middle + kSample))) &&
         Populate(pages(lead, lead + length));
}

}  // namespace

std::unique_ptr<MappedRange> MapUnderLease(int fd, int64_t offset, int64_t length) {
  if (!CurrentThresholds().maps_small_pages && !HasHugePages(fd)) return nullptr;
  auto range = std::make_unique<LeasedRange>();
  return range->Lease(fd) && range->Map(offset, length) ? std::move(range) : nullptr;
}

}  // namespace tensorhaul::io
