#include "formats/unrecognised.h"

#include <array>

#include "base/fail.h"
#include "base/text.h"

namespace tensorhaul::formats {
namespace {

struct Mistake {
  std::string_view magic;  // In lower case.
  ErrorKind kind;
  std::string_view description;
};

constexpr std::string_view kWebPage =
    "an HTML page, not a checkpoint; the download probably gave a login or error page";

constexpr auto kMistakes = std::to_array<Mistake>({
    {"version https://git-lfs", ErrorKind::kCorrupt,
     "a Git LFS pointer, not the weights themselves; run `git lfs pull`"},
    {"<!doctype", ErrorKind::kCorrupt, kWebPage},
    {"<html", ErrorKind::kCorrupt, kWebPage},
    {"<head", ErrorKind::kCorrupt, kWebPage},
    {"<!--", ErrorKind::kCorrupt, kWebPage},
    {"<?xml", ErrorKind::kCorrupt,
     "an XML document, not a checkpoint; the download probably failed"},
    {"gguf", ErrorKind::kUnsupported, "a GGUF file, which tensorhaul does not read"},
    {"\x89hdf", ErrorKind::kUnsupported, "an HDF5 file, which tensorhaul does not read"},
    {"\x93numpy", ErrorKind::kUnsupported, "a NumPy array, which tensorhaul does not read"},
    {"\x1f\x8b", ErrorKind::kUnsupported, "compressed with gzip; unpack it first"},
    {"{", ErrorKind::kUnsupported, "a JSON file, not a checkpoint; pass the folder that holds it"},
});

// A protocol buffer that starts with a small `ir_version`, followed by another field of a model.
bool LooksLikeOnnx(std::string_view head) {
  return head.size() > 2 && head[0] == 0x08 && head[1] > 0 && head[1] < 32 &&
         std::string_view("\x12\x1a\x22\x28\x32\x3a\x42").find(head[2]) != std::string_view::npos;
}

}  // namespace

void FailUnrecognised(std::string_view path, std::string_view head) {
  if (head.starts_with("\xEF\xBB\xBF")) head.remove_prefix(3);
  const std::string text =
      Lowercase(head.substr(std::min(head.find_first_not_of(" \t\r\n"), head.size())));
  for (const Mistake& mistake : kMistakes) {
    if (text.starts_with(mistake.magic) &&
        (mistake.magic != "{" || head.find('\0') == std::string_view::npos)) {
      Fail(mistake.kind, path, "this is {}", mistake.description);
    }
  }
  if (LooksLikeOnnx(head)) {
    Fail(ErrorKind::kUnsupported, path, "this is an ONNX model, which tensorhaul does not read");
  }
  constexpr size_t kTarMagicAt = 257;
  if (head.size() > kTarMagicAt && head.substr(kTarMagicAt).starts_with("ustar")) {
    Fail(ErrorKind::kUnsupported, path, "this is a tar archive; unpack it first");
  }
  if (head.size() <= 8) {
    Fail(ErrorKind::kTruncated, path, "truncated: the file {}; download or copy it again",
         head.empty() ? "is empty" : "has only " + Counted(std::ssize(head), "byte"));
  }
  Fail(ErrorKind::kCorrupt, path, "not a checkpoint of any known format; it starts with {}",
       Quoted(head.substr(0, 16)));
}

}  // namespace tensorhaul::formats
