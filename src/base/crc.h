#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>

namespace tensorhaul {

// The CRC-32 of zip. Pass an earlier result as `so_far` to continue it.
uint32_t Crc32(std::span<const std::byte> bytes, uint32_t so_far = 0);

// The CRC-32 of a record whose pieces arrive in any order, from any threads.
class CrcAccumulator {
 public:
  // Pieces that one thread adds in turn. Those that ascend are moved to their place together,
  // which costs far less than moving each. They count once this is destroyed.
  class Series {
   public:
    explicit Series(CrcAccumulator& whole) : whole_(whole) {}
    Series(const Series&) = delete;
    Series& operator=(const Series&) = delete;
    ~Series() { Flush(); }

    // `bytes_after` is how many bytes of the record follow `piece`.
    void Add(std::span<const std::byte> piece, int64_t bytes_after);

   private:
    void Flush();

    CrcAccumulator& whole_;
    uint32_t value_ = 0;
    int64_t bytes_added_ = 0;
    int64_t bytes_after_ = 0;
  };

  void Add(std::span<const std::byte> piece, int64_t bytes_after) {
    Series(*this).Add(piece, bytes_after);
  }

  // The record's CRC, once every byte has been added exactly once.
  uint32_t value() const { return value_; }
  int64_t bytes_added() const { return bytes_added_; }

 private:
  std::atomic<uint32_t> value_ = 0;
  std::atomic<int64_t> bytes_added_ = 0;
};

}  // namespace tensorhaul
