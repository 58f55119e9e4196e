#include "base/fail.h"

#include <cerrno>
#include <system_error>

#include "base/text.h"

namespace tensorhaul {

Error::Error(ErrorKind kind, std::string_view path, std::string_view message, int system_error)
    : std::runtime_error(path.empty()
                             ? std::string(message)
                             : Printable(WithoutSecrets(path)) + ": " + std::string(message)),
      kind_(kind),
      system_error_(system_error) {}

void FailSystem(std::string_view path, std::string_view action, int error) {
  throw Error(error == ENOENT ? ErrorKind::kNotFound : ErrorKind::kIo, path,
              fmt::format("cannot {}: {}", action, std::generic_category().message(error)), error);
}

std::string Printable(std::string_view text) {
  std::string out;
  while (!text.empty()) {
    const size_t length = Utf8SequenceLength(text);
    const auto first = static_cast<unsigned char>(text[0]);
    // U+0080 to U+009F are control characters too, and some terminals obey them.
    const bool c1 = length == 2 && first == 0xC2 && static_cast<unsigned char>(text[1]) < 0xA0;
    if (length == 0 || first < 0x20 || first == 0x7F || c1) {
      out += fmt::format("\\x{:02x}", first);
      text.remove_prefix(1);
    } else {
      out += text.substr(0, length);
      text.remove_prefix(length);
    }
  }
  return out;
}

std::string Quoted(std::string_view name) {
  constexpr size_t kLongest = 300;
  return "'" + Printable(name.substr(0, kLongest)) + (name.size() > kLongest ? "...'" : "'");
}

std::string QuotedList(std::span<const std::string> names, size_t most) {
  std::string out;
  for (size_t i = 0; i < names.size() && i < most; ++i) {
    out += (i > 0 ? ", " : "") + Quoted(names[i]);
  }
  if (names.size() > most) out += fmt::format(" and {} more", names.size() - most);
  return out;
}

}  // namespace tensorhaul
