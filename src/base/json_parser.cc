#include <simdjson.h>

#include "base/fail.h"
#include "base/json.h"

namespace tensorhaul {
namespace {

namespace ondemand = simdjson::ondemand;

constexpr int kMaxJsonDepth = 200;

// What PowerShell's `>` writes. Characters beyond ASCII can only lie in strings, so they become
// JSON escapes.
std::string FromUtf16(std::string_view text, bool big_endian) {
  std::string out;
  for (size_t i = 0; i + 1 < text.size(); i += 2) {
    const auto low = static_cast<unsigned char>(text[i + (big_endian ? 1 : 0)]);
    const auto high = static_cast<unsigned char>(text[i + (big_endian ? 0 : 1)]);
    if (high == 0 && low < 0x80) {
      out += static_cast<char>(low);
    } else {
      out += fmt::format("\\u{:02x}{:02x}", high, low);
    }
  }
  return out;
}

simdjson::padded_string AsUtf8(std::string_view text) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    return {FromUtf16(text.substr(2), text[0] == '\xFE')};
  }
  return {text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0)};
}

}  // namespace

class JsonParser {
 public:
  static Json Value(ondemand::value value, int depth) {
    if (depth > kMaxJsonDepth) throw simdjson::simdjson_error(simdjson::DEPTH_ERROR);
    std::string_view token = value.raw_json_token();
    if (token.starts_with('{')) {
      Json object = Json::Object();
      for (ondemand::field field : value.get_object()) {
        const std::string_view key = field.unescaped_key();
        object.Append(Value(field.value(), depth + 1), key);
      }
      return object;
    }
    if (token.starts_with('[')) {
      Json array = Json::Array();
      for (const ondemand::value item : value.get_array()) array.Append(Value(item, depth + 1));
      return array;
    }
    if (token.starts_with('"')) return Json::String(value.get_string());
    // Scalars are read from their spelling, since simdjson refuses Infinity, NaN and long integers.
    token = token.substr(0, token.find_last_not_of(" \t\r\n") + 1);
    if (token == "null") return {};
    if (token == "true" || token == "false") return Json::Bool(token == "true");
    Json number(Json::Type::kNumber, token);
    if (!number.AsDouble()) throw simdjson::simdjson_error(simdjson::TAPE_ERROR);
    return number;
  }
};

Json Json::Parse(std::string_view text, std::string_view path) {
  const simdjson::padded_string padded = AsUtf8(text);
  ondemand::parser parser;
  ondemand::document document;
  simdjson::error_code error = parser.iterate(padded).get(document);
  if (error == simdjson::MEMALLOC) throw std::bad_alloc();
  if (error != simdjson::SUCCESS) {
    Fail(ErrorKind::kCorrupt, path, "not valid JSON: {}", simdjson::error_message(error));
  }
  Json root;
  try {
    root = JsonParser::Value(document.get_value(), 0);
  } catch (const simdjson::simdjson_error& failure) {
    error = failure.error();
  }
  if (error == simdjson::DEPTH_ERROR) {
    Fail(ErrorKind::kUnsupported, path, "the JSON nests deeper than the limit of {}",
         kMaxJsonDepth);
  }
  if (error == simdjson::SCALAR_DOCUMENT_AS_VALUE) {
    constexpr size_t kShown = 16;
    Fail(ErrorKind::kCorrupt, path, "not valid JSON: it starts with {}, not with '{{' or '['",
         Quoted(std::string_view(padded).substr(0, kShown)));
  }
  const char* rest = nullptr;
  const bool more = document.current_location().get(rest) == simdjson::SUCCESS;
  if (error == simdjson::SUCCESS && !more) return root;
  const std::string where =
      more ? fmt::format(" near line {}", 1 + std::count(padded.data(), rest, '\n')) : "";
  Fail(ErrorKind::kCorrupt, path, "not valid JSON{}: {}", where,
       error == simdjson::SUCCESS ? "text follows the end" : simdjson::error_message(error));
}

}  // namespace tensorhaul
