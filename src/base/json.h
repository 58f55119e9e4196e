#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tensorhaul {

// A JSON document that survives editing: keys keep their order and numbers their spelling.
class Json {
 public:
  enum class Type { kNull, kBool, kNumber, kString, kArray, kObject };
  struct Member;

  Json();
  static Json Bool(bool value);
  static Json Int(int64_t value);
  // Infinities and NaN become the strings "inf", "-inf" and "nan", which every reader accepts.
  static Json Double(double value);
  static Json String(std::string_view value);
  static Json Array();
  static Json Ints(const std::vector<int64_t>& values);
  static Json Object();

  // Parses an object or an array, as Python and editors write them: with Infinity and NaN, a byte
  // order mark, or in UTF-16. Errors name `path`.
  static Json Parse(std::string_view text, std::string_view path);

  // Compact if `indent` is 0.
  std::string Dump(int indent = 0) const;

  Type type() const { return type_; }
  bool is_object() const { return type_ == Type::kObject; }
  bool is_array() const { return type_ == Type::kArray; }
  bool is_null() const { return type_ == Type::kNull; }

  // Each gives nothing for a value of another type. AsInt takes 128.0 too.
  std::optional<bool> AsBool() const;
  std::optional<int64_t> AsInt() const;
  std::optional<double> AsDouble() const;
  std::optional<std::string_view> AsString() const;

  // An object's members, or an array's items with empty keys.
  const std::vector<Member>& members() const { return members_; }
  std::vector<Member>& members() { return members_; }

  // Null if the key is absent or this is no object. Of repeated keys the last counts.
  const Json& operator[](std::string_view key) const;
  Json* Find(std::string_view key);

  // Replaces the key's value in place, or appends it.
  Json& Set(std::string_view key, Json value);
  // Appends without looking for the key; for an array, leave it out.
  Json& Append(Json value, std::string_view key = {});
  void Erase(std::string_view key);

 private:
  friend class JsonParser;
  Json(Type type, std::string_view text);
  void DumpTo(std::string& out, int indent, int depth) const;

  Type type_ = Type::kNull;
  std::string text_;  // A string's value, or the spelling of a number or Boolean.
  std::vector<Member> members_;
};

struct Json::Member {
  std::string key;
  Json value;
};

inline Json::Json() = default;

}  // namespace tensorhaul
