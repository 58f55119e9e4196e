#include "formats/run_settings.h"

#include "catalog/value_tree.h"
#include "formats/hf_folder/index.h"
#include "formats/torch/reader.h"
#include "tensorhaul/error.h"

namespace tensorhaul::formats {
namespace {

template <typename Read>
void NoteSettings(const io::Location& file, Catalog& catalog, const Read& read) {
  if (!file.IsFile()) return;
  catalog.settings_path = file.key();
  try {
    catalog.settings = read(file);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kCancelled) throw;
    catalog.settings_failure = std::current_exception();
  }
}

// Null unless the state has a Namespace or a dict under "args".
Json ArgumentsIn(const Value& state) {
  const Value& arguments = EntryOf(state, "args");
  const Value& dict = arguments.is_object() ? arguments.items[Value::kState] : arguments;
  if (!dict.is_dict()) return {};
  Json plain = Json::Object();
  for (size_t i = 0; i < dict.items.size(); i += 2) {
    const std::string& key = dict.items[i].text;
    const Value& value = dict.items[i + 1];
    if (value.kind == Value::Kind::kBool) plain.Append(Json::Bool(value.integer != 0), key);
    if (value.kind == Value::Kind::kInt) plain.Append(Json::Int(value.integer), key);
    if (value.kind == Value::Kind::kFloat) plain.Append(Json::Double(value.real), key);
  }
  return plain;
}

}  // namespace

void NoteParams(const io::Location& folder, Catalog& catalog) {
  NoteSettings(folder / "params.json", catalog, hf_folder::ReadJsonFile);
}

void NoteMegatronArguments(const io::Location& folder, Catalog& catalog) {
  NoteSettings(folder / "common.pt", catalog, [&](const io::Location& file) {
    catalog.state_folder = folder;
    catalog.trainer_values = torch::OpenFile(file.Open()).tree;
    return ArgumentsIn(*catalog.trainer_values);
  });
  if (!catalog.settings_path.empty() || catalog.tree == nullptr) return;
  const Value& states = EntryOf(*catalog.tree, "common_state/shard_0_1");
  if (states.items.empty()) return;
  catalog.settings = ArgumentsIn(states.is_dict() ? states : states.items[0]);
  catalog.settings_path = folder.key();
}

}  // namespace tensorhaul::formats
