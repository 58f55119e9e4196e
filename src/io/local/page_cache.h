#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace tensorhaul::io {

// Whether the file is on ext4 or XFS.
bool IsOnLocalDisk(int fd);

// Whether the file is local, and the kernel can cache it in huge pages.
bool HasHugePages(int fd);

// Brings mapped pages in without touching them, so that a failure is false and not SIGBUS.
bool Populate(std::span<std::byte> mapped);

// Reads one byte, and tells whether the thread had to sleep for it. Unlike mincore and RWF_NOWAIT,
// this works on every file system and for files of other users.
bool ReadWaits(int fd, int64_t offset);

// Has the kernel read a range of a file into the page cache, and may return before it is there.
// Failures are left for the read.
void StartReading(int fd, int64_t start, int64_t end);

// The same, in huge pages where that can be done. With `generous`, up to 6 MiB around the range may
// be read too.
void FillPageCache(int fd, int64_t file_size, int64_t offset, int64_t length, bool generous);

}  // namespace tensorhaul::io
