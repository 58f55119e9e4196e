#include "model/layouts/table.h"

#include <algorithm>

#include "base/fail.h"
#include "model/architecture.h"

namespace tensorhaul::model {
namespace {

void CheckKeys(const Json& object, std::string_view what, const std::vector<std::string>& known) {
  if (!object.is_object()) Fail(ErrorKind::kInvalidArgument, "", "{} must be an object", what);
  std::vector<std::string_view> seen;
  for (const auto& [key, value] : object.members()) {
    if (std::ranges::count(known, key) == 0) {
      Fail(ErrorKind::kInvalidArgument, "", "{} has the key {}, which is none of {}", what,
           Quoted(key), QuotedList(known));
    }
    if (std::ranges::count(seen, key) > 0) {
      Fail(ErrorKind::kInvalidArgument, "", "{} has the key {} twice", what, Quoted(key));
    }
    seen.emplace_back(key);
  }
}

std::string TextIn(const Json& value, std::string_view key) {
  const std::optional<std::string_view> text = value.AsString();
  if (!text || text->empty()) Fail(ErrorKind::kInvalidArgument, "", "\"{}\" must be a string", key);
  return std::string(*text);
}

// One string stands for a list of it.
std::vector<std::string> TextsAt(const Json& object, std::string_view key) {
  const Json& value = object[key];
  if (value.is_null()) return {};
  if (!value.is_array()) return {TextIn(value, key)};
  std::vector<std::string> texts;
  for (const Json::Member& item : value.members()) texts.push_back(TextIn(item.value, key));
  return texts;
}

std::string SizeAt(const Json& object, std::string_view key) {
  if (const std::optional<int64_t> number = object[key].AsInt()) return std::to_string(*number);
  return object[key].is_null() ? "" : TextIn(object[key], key);
}

std::vector<Rearrangement> ViewsOf(const Json& object) {
  std::vector<Rearrangement> views;
  for (std::string& text : TextsAt(object, "view")) views.emplace_back(std::move(text));
  return views;
}

LayoutRule::Piece ParsePiece(const Json& piece) {
  if (piece.AsString()) return {NamePattern(TextIn(piece, "to"))};
  CheckKeys(piece, "a piece", {"name", "size", "view"});
  return {NamePattern(TextIn(piece["name"], "name")), SizeAt(piece, "size"), ViewsOf(piece)};
}

LayoutRule ParseRule(const Json& json) {
  CheckKeys(json, "it", {"from", "to", "view", "rows"});
  LayoutRule rule{
      NamePattern(TextIn(json["from"], "from")), {}, ViewsOf(json), SizeAt(json, "rows")};
  if (json["to"].is_array() && !json["to"].members().empty()) {
    for (const Json::Member& piece : json["to"].members())
      rule.to.push_back(ParsePiece(piece.value));
  } else {
    rule.to.push_back({NamePattern(TextIn(json["to"], "to"))});
  }
  const std::vector<std::string>& words = rule.to[0].name.words();
  for (const LayoutRule::Piece& piece : rule.to) {
    if (piece.name.words() != words || piece.size.empty() != rule.to[0].size.empty()) {
      Fail(ErrorKind::kInvalidArgument, "",
           "its pieces must have the same words in braces, and all or none a size");
    }
  }
  for (const std::string& word : rule.from.words()) {
    if (std::ranges::count(words, word) > 0) continue;
    Fail(ErrorKind::kInvalidArgument, "", "\"to\" lacks the word {}", Quoted(word));
  }
  return rule;
}

}  // namespace

std::vector<std::string> LayoutRule::StackedWords() const {
  std::vector<std::string> words = to[0].name.words();
  std::erase_if(
      words, [&](const std::string& word) { return std::ranges::count(from.words(), word) > 0; });
  return words;
}

LayoutTable LayoutTable::FromJson(const Json& json, const Json& config, const std::string& path) {
  LayoutTable table{.name = path};
  std::string where;
  try {
    CheckKeys(json, "a layout", {"model_types", "drop", "rules"});
    const std::vector<std::string> types = TextsAt(json, "model_types");
    if (!types.empty() && std::ranges::count(types, ModelType(config)) == 0) {
      Fail(ErrorKind::kUnsupported, "", "it is for {}, but the config's model_type is {}",
           QuotedList(types), Quoted(ModelType(config)));
    }
    table.drop = TextsAt(json, "drop");
    if (!json["rules"].is_array())
      Fail(ErrorKind::kInvalidArgument, "", "\"rules\" must be a list");
    for (const Json::Member& rule : json["rules"].members()) {
      where = fmt::format("rule {}: ", table.rules.size() + 1);
      table.rules.push_back(ParseRule(rule.value));
    }
  } catch (const Error& error) {
    throw Error(error.kind(), path, where + error.what());
  }
  return table;
}

}  // namespace tensorhaul::model
