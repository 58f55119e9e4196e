// Edits of single bytes rarely turn a small number into a huge one, which is where arithmetic
// overflows. So some mutations do just that, to numbers in JSON's or in pickle's spelling.

#include <algorithm>
#include <array>
#include <cstdint>
#include <random>
#include <string>

#include "harness.h"

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

namespace tensorhaul::fuzz {
namespace {

int64_t ExtremeNumber(std::minstd_rand& random) {
  constexpr auto kPowers = std::to_array({0, 16, 31, 32, 40, 52, 55, 57, 59, 60, 62, 63});
  const uint64_t near = (uint64_t{1} << kPowers[random() % kPowers.size()]) - (random() % 3);
  return static_cast<int64_t>(near);
}

// Replaces the next number after a random place, and maybe its like too, so that shapes still
// agree.
std::string WithExtremeNumber(std::string_view input, std::minstd_rand& random) {
  constexpr std::string_view kDigits = "0123456789";
  const bool pickled = input.find('\x80') != std::string_view::npos && random() % 2 == 0;
  // K is pickle's opcode for an integer of one byte, and 0x8A that for one of a stated length.
  const size_t start = input.find_first_of(pickled ? "K" : kDigits, random() % (input.size() + 1));
  if (start == std::string_view::npos) return std::string(input);
  const std::string_view old =
      input.substr(start, pickled ? 2 : input.find_first_not_of(kDigits, start) - start);
  const int64_t number = ExtremeNumber(random);
  const std::string spelling =
      pickled ? "\x8A\x08" + std::string(reinterpret_cast<const char*>(&number), sizeof number)
              : std::to_string(number);
  if (random() % 2 == 0) return std::string(input).replace(start, old.size(), spelling);
  std::string output;
  for (const std::string_view part : Split(input, old)) output.append(part).append(spelling);
  output.resize(output.size() - spelling.size());
  return output;
}

}  // namespace
}  // namespace tensorhaul::fuzz

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::minstd_rand random(seed);
  if (random() % 5 != 0) return LLVMFuzzerMutate(data, size, max_size);
  const std::string output =
      tensorhaul::fuzz::WithExtremeNumber({reinterpret_cast<const char*>(data), size}, random);
  if (output.size() > max_size) return LLVMFuzzerMutate(data, size, max_size);
  std::ranges::copy(output, data);
  return output.size();
}
