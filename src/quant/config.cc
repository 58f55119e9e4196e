#include "quant/config.h"

#include <algorithm>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "io/folder.h"

namespace tensorhaul::quant {
namespace {

constexpr const char* kConfigKey = "quantization_config";
constexpr const char* kEmbeddedDTypeKey = "dequantized_dtype";
constexpr int64_t kMaxConfigBytes = 64'000'000;

struct ConfigFile {
  std::string_view name;
  std::string_view method;  // Unless the file names one.
};

constexpr auto kConfigFiles = std::to_array<ConfigFile>({
    {"hf_quant_config.json", "modelopt"},
    {"quantize_config.json", "gptq"},
    {"quant_config.json", "gptq"},
});

// Multimodal models keep the language model's settings one level down.
const Json& ModelSetting(const Json& model, std::string_view key) {
  return model[key].is_null() ? model["text_config"][key] : model[key];
}

DType DefaultDType(const formats::Catalog& catalog) {
  const auto embedded = catalog.metadata.find(kEmbeddedDTypeKey);
  auto name = ModelSetting(catalog.config, "dtype").AsString();
  if (embedded != catalog.metadata.end()) name = embedded->second;
  if (!name) name = ModelSetting(catalog.config, "torch_dtype").AsString();
  try {
    const DType dtype = name ? ParseDType(*name) : DType::kBF16;
    return IsWideFloat(dtype) ? dtype : DType::kBF16;
  } catch (const Error&) {
    return DType::kBF16;  // Such as "auto".
  }
}

// Older writers do not name their method.
std::optional<std::string_view> MethodByKeys(const Json& json) {
  const auto has = [&](std::string_view key) { return !json[key].is_null(); };
  if (has("load_in_4bit") || has("load_in_8bit")) return "bitsandbytes";
  if (has("quant_algo") || Word(json["producer"]["name"]) == "modelopt") return "modelopt";
  if (has("w_bit") || has("q_group_size")) return "awq";
  return std::nullopt;
}

}  // namespace

Config Config::Find(const formats::Catalog& catalog) {
  Config config{ModelSetting(catalog.config, kConfigKey), catalog.config_path, "",
                DefaultDType(catalog)};
  if (const auto embedded = catalog.metadata.find(kConfigKey); embedded != catalog.metadata.end()) {
    config.json = Json::Parse(embedded->second, catalog.path + " (its quantization_config)");
    config.path = catalog.path;
  }
  if (config.json.is_object() && config.json.members().empty()) config.json = {};
  std::string_view default_method = "unnamed";
  for (const ConfigFile& file : kConfigFiles) {
    const auto path = catalog.folder / file.name;
    if (!config.json.is_null() || catalog.folder.empty() || !io::Exists(path)) continue;
    config.path = path.string();
    config.json = Json::Parse(io::ReadSmallFile(path, kMaxConfigBytes), config.path);
    default_method = file.method;
  }
  if (config.json.is_null()) return config;
  if (!config.json.is_object())
    Fail(ErrorKind::kCorrupt, config.path, "{} is not an object", kConfigKey);

  config.method = config.Word("quant_method");
  if (config.method.empty()) config.method = MethodByKeys(config.json).value_or(default_method);
  if (const Json& experts = ModelSetting(catalog.config, "expert_dtype");
      !experts.is_null() && config.json["expert_dtype"].is_null()) {
    config.json.Set("expert_dtype", experts);
  }
  return config;
}

std::string Config::Word(std::string_view key) const { return quant::Word(json[key]); }

std::string Word(const Json& value) { return Lowercase(value.AsString().value_or("")); }

bool IsConfigFileName(std::string_view name) {
  return std::ranges::count(kConfigFiles, name, &ConfigFile::name) > 0;
}

void EraseFromModelConfig(Json& model_config) {
  model_config.Erase(kConfigKey);
  model_config.Erase("expert_dtype");
  if (Json* text = model_config.Find("text_config")) EraseFromModelConfig(*text);
}

void EraseFromMetadata(std::map<std::string, std::string>& metadata) {
  metadata.erase(kConfigKey);
  metadata.erase(kEmbeddedDTypeKey);
}

void Embed(const Config& config, std::map<std::string, std::string>& metadata) {
  if (config.json.is_null()) return;
  Json json = config.json;
  if (config.method != "unnamed") json.Set("quant_method", Json::String(config.method));
  metadata[kConfigKey] = json.Dump();
  metadata[kEmbeddedDTypeKey] = DTypeName(config.dtype);
}

Json* FindInModelConfig(Json& model_config) {
  if (Json* own = model_config.Find(kConfigKey); own != nullptr && own->is_object()) return own;
  Json* const text = model_config.Find("text_config");
  return text != nullptr ? FindInModelConfig(*text) : nullptr;
}

}  // namespace tensorhaul::quant
