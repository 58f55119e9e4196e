#include "base/json.h"

#include <fmt/core.h>

#include <charconv>
#include <cmath>
#include <utility>

#include "base/text.h"

namespace tensorhaul {
namespace {

// Compact JSON is spelled as safetensors spells its headers. Indented JSON may reach a terminal.
void AppendQuoted(std::string& out, std::string_view text, bool is_compact) {
  constexpr std::string_view kControls = "\b\f\n\r\t";
  constexpr std::string_view kTheirLetters = "bfnrt";
  out += '"';
  while (!text.empty()) {
    const size_t length = Utf8SequenceLength(text);
    const auto first = static_cast<unsigned char>(text[0]);
    if (first == '"' || first == '\\') {
      out += {'\\', text[0]};
    } else if (const size_t at = kControls.find(text[0]); at != std::string_view::npos) {
      out += {'\\', kTheirLetters[at]};
    } else if (first < 0x20 || (first == 0x7F && !is_compact) || length == 0) {
      out += fmt::format("\\u{:04x}", first);
    } else {
      out += text.substr(0, length);
    }
    text.remove_prefix(length == 0 ? 1 : length);
  }
  out += '"';
}

template <typename Number>
std::optional<Number> ParseNumber(std::string_view text) {
  Number value{};
  const auto parsed = std::from_chars(text.data(), text.data() + text.size(), value);
  if (parsed.ec != std::errc() || parsed.ptr != text.data() + text.size()) return std::nullopt;
  return value;
}

}  // namespace

Json::Json(Type type, std::string_view text) : type_(type), text_(text) {}

Json Json::Bool(bool value) { return {Type::kBool, value ? "true" : "false"}; }
Json Json::Int(int64_t value) { return {Type::kNumber, std::to_string(value)}; }
Json Json::String(std::string_view value) { return {Type::kString, value}; }
Json Json::Object() { return {Type::kObject, ""}; }

Json Json::Double(double value) {
  if (std::isnan(value)) return String("nan");
  std::string text = fmt::format("{}", value);
  if (std::isinf(value)) return String(text);
  // Python would read a whole number as an int.
  if (text.find_first_of(".e") == std::string::npos) text += ".0";
  return {Type::kNumber, text};
}

Json Json::Array() { return {Type::kArray, ""}; }

Json Json::Ints(const std::vector<int64_t>& values) {
  Json array = Array();
  for (const int64_t value : values) array.Append(Int(value));
  return array;
}

std::optional<bool> Json::AsBool() const {
  return type_ == Type::kBool ? std::optional(text_ == "true") : std::nullopt;
}

std::optional<int64_t> Json::AsInt() const {
  if (type_ != Type::kNumber) return std::nullopt;
  if (const auto exact = ParseNumber<int64_t>(text_)) return exact;
  const auto real = AsDouble();
  if (!real || std::abs(*real) > 0x1p53 || *real != std::floor(*real)) return std::nullopt;
  return static_cast<int64_t>(*real);
}

std::optional<double> Json::AsDouble() const {
  return type_ == Type::kNumber ? ParseNumber<double>(text_) : std::nullopt;
}

std::optional<std::string_view> Json::AsString() const {
  return type_ == Type::kString ? std::optional<std::string_view>(text_) : std::nullopt;
}

const Json& Json::operator[](std::string_view key) const {
  static const Json null;
  for (size_t i = is_object() ? members_.size() : 0; i-- > 0;) {
    if (members_[i].key == key) return members_[i].value;
  }
  return null;
}

Json* Json::Find(std::string_view key) {
  for (size_t i = is_object() ? members_.size() : 0; i-- > 0;) {
    if (members_[i].key == key) return &members_[i].value;
  }
  return nullptr;
}

Json& Json::Set(std::string_view key, Json value) {
  Json* const existing = Find(key);
  if (existing == nullptr) return Append(std::move(value), key);
  *existing = std::move(value);
  return *this;
}

Json& Json::Append(Json value, std::string_view key) {
  members_.push_back({std::string(key), std::move(value)});
  return *this;
}

void Json::Erase(std::string_view key) {
  std::erase_if(members_, [&](const Member& member) { return member.key == key; });
}

std::string Json::Dump(int indent) const {
  std::string out;
  DumpTo(out, indent, 0);
  return out;
}

void Json::DumpTo(std::string& out, int indent, int depth) const {
  if (type_ == Type::kString) {
    AppendQuoted(out, text_, indent == 0);
    return;
  }
  if (!is_object() && !is_array()) {
    out += is_null() ? "null" : text_;
    return;
  }
  const auto new_line = [&](int level) {
    if (indent > 0) out.append("\n").append(static_cast<size_t>(indent) * level, ' ');
  };
  out += is_object() ? '{' : '[';
  for (const Member& member : members_) {
    if (&member != members_.data()) out += ',';
    new_line(depth + 1);
    if (is_object()) {
      AppendQuoted(out, member.key, indent == 0);
      out += indent > 0 ? ": " : ":";
    }
    member.value.DumpTo(out, indent, depth + 1);
  }
  if (!members_.empty()) new_line(depth);
  out += is_object() ? '}' : ']';
}

}  // namespace tensorhaul
