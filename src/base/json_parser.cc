#include <iconv.h>
#include <simdjson.h>

#include <cerrno>

#include "base/fail.h"
#include "base/json.h"

namespace tensorhaul {
namespace {

namespace ondemand = simdjson::ondemand;

constexpr int kMaxJsonDepth = 200;

// PowerShell's `>` writes UTF-16. Its first character gives the byte order.
std::string FromUtf16(std::string text, std::string_view path) {
  std::string out(2 * text.size(), '\0');
  char* from = text.data();
  char* to = out.data();
  size_t unread = text.size();
  size_t room = out.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<intptr_t>(converter) == -1) FailSystem(path, "decode UTF-16", errno);
  iconv(converter, &from, &unread, &to, &room);
  iconv_close(converter);
  if (unread > 0) {
    Fail(ErrorKind::kCorrupt, path, "not valid UTF-16 at byte {}", text.size() - unread);
  }
  out.resize(out.size() - room);
  return out;
}

simdjson::padded_string AsUtf8(std::string_view text, std::string_view path) {
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    return {FromUtf16(std::string(text), path)};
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
      for (auto item : value.get_array()) array.Append(Value(item.value(), depth + 1));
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
  const simdjson::padded_string padded = AsUtf8(text, path);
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
