#include "quant/config.h"

#include <algorithm>

#include "base/dtypes.h"
#include "base/fail.h"
#include "base/text.h"
#include "io/store.h"

namespace tensorhaul::quant {
namespace {

constexpr const char* kConfigKey = "quantization_config";
constexpr const char* kEmbeddedDTypeKey = "dequantized_dtype";
constexpr const char* kEmbeddedConv1dKey = "quantized_conv1d";
// Where MLX and Mistral keep the config, and where early compressed-tensors did.
constexpr auto kOtherConfigKeys =
    std::to_array<const char*>({"quantization", "compression_config"});
constexpr auto kConv1dModels = std::to_array<std::string_view>(
    {"gpt2", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "clvp_decoder"});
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

DType DefaultDType(const Catalog& catalog) {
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
  if (has("config_groups") || has("sparsity_config")) return "compressed-tensors";
  if (has("qformat_weight")) return "fp8";
  return std::nullopt;
}

bool LooksLikeMlx(const Json& json) { return json["bits"].AsInt() && json["group_size"].AsInt(); }

// A model may use the other keys for something else.
bool IsQuantizationConfig(const Json& json) {
  return json["quant_method"].AsString() || MethodByKeys(json) || LooksLikeMlx(json) ||
         json[kConfigKey].is_object();
}

Json UnderOtherKeys(const Json& model) {
  for (const char* key : kOtherConfigKeys) {
    const Json& json = ModelSetting(model, key);
    if (!IsQuantizationConfig(json)) continue;
    if (!json[kConfigKey].is_object()) return json;
    Json inner = json[kConfigKey];
    return inner.Set("sparsity_config", json["sparsity_config"]);
  }
  return {};
}

bool HoldsCodes(const Catalog& catalog) {
  return std::ranges::any_of(catalog.tensors,
                             [](const auto& tensor) { return CanHoldCodes(tensor->dtype); });
}

// params.json describes the files named "consolidated", and others only if there is no config.json.
void FindInParams(const Catalog& catalog, Config& config) {
  if (catalog.tensors.empty() || catalog.store == nullptr) return;
  const io::Location file(*catalog.store, catalog.tensors.front()->file(catalog.path));
  const bool own = file.name().starts_with("consolidated");
  if (!own && (catalog.folder.empty() || !catalog.config.is_null())) return;
  const auto path = (own ? file.parent() : catalog.folder) / "params.json";
  if (!path.IsFile()) return;
  Json params;
  try {
    params = Json::Parse(path.Open()->ReadAll(kMaxConfigBytes), path.key());
  } catch (const Error&) {
    // Any program may have a file of this name.
    if (own && HoldsCodes(catalog)) throw;
  }
  config.json = params[kConfigKey].is_object() ? params[kConfigKey] : UnderOtherKeys(params);
  if (!config.json.is_null()) config.path = path.key();
}

std::string FamilyOf(const Config& config) {
  const std::string& method = config.method;
  if (method.starts_with("modelopt")) return "modelopt";
  if (method == "sparseml" || method == "compressed_tensors") return "compressed-tensors";
  if (!IsAutoRound(config)) return method;
  return AutoRoundPacking(config).find("awq") != std::string::npos ? "awq" : "gptq";
}

bool FindConv1d(const Catalog& catalog) {
  const auto is_kin = [](const Json& model) {
    return std::ranges::count(kConv1dModels, Word(model["model_type"])) > 0;
  };
  return catalog.metadata.contains(kEmbeddedConv1dKey) || is_kin(catalog.config) ||
         std::ranges::any_of(catalog.config.members(), is_kin, &Json::Member::value);
}

}  // namespace

Config Config::Find(const Catalog& catalog) {
  Config config{.json = ModelSetting(catalog.config, kConfigKey),
                .path = catalog.config_path,
                .method = "",
                .dtype = DefaultDType(catalog),
                .has_conv1d = FindConv1d(catalog)};
  if (const auto embedded = catalog.metadata.find(kConfigKey); embedded != catalog.metadata.end()) {
    config.json = Json::Parse(embedded->second, catalog.path + " (its quantization_config)");
    config.path = catalog.path;
  }
  if (config.json.is_object() && config.json.members().empty()) config.json = {};
  if (config.json.is_null() && HoldsCodes(catalog)) config.json = UnderOtherKeys(catalog.config);
  // GPTQ's configs have these keys too, but not under this name.
  const bool mlx = LooksLikeMlx(ModelSetting(catalog.config, "quantization")) ||
                   (LooksLikeMlx(config.json) && config.json["mode"].AsString());
  std::string_view default_method = mlx ? "mlx" : "unnamed";
  for (const ConfigFile& file : kConfigFiles) {
    if (!config.json.is_null() || catalog.folder.empty()) break;
    const auto path = catalog.folder / file.name;
    if (!path.Exists()) continue;
    config.path = path.key();
    config.json = Json::Parse(path.Open()->ReadAll(kMaxConfigBytes), config.path);
    default_method = file.method;
  }
  if (config.json.is_null()) FindInParams(catalog, config);
  if (config.json.is_null()) return config;
  if (!config.json.is_object())
    Fail(ErrorKind::kCorrupt, config.path, "{} is not an object", kConfigKey);

  config.method = config.Word("quant_method");
  if (config.method.empty()) config.method = MethodByKeys(config.json).value_or(default_method);
  config.family = FamilyOf(config);
  if (const Json& experts = ModelSetting(catalog.config, "expert_dtype");
      !experts.is_null() && config.json["expert_dtype"].is_null()) {
    config.json.Set("expert_dtype", experts);
  }
  return config;
}

std::string Config::Word(std::string_view key) const { return quant::Word(json[key]); }

std::string Word(const Json& value) { return Lowercase(value.AsString().value_or("")); }

bool IsAutoRound(const Config& config) {
  return config.method.ends_with("auto-round") || config.method == "auto_round";
}

// Early releases have only `backend`, which may also name a kernel.
std::string AutoRoundPacking(const Config& config) {
  const std::string format = config.Word("packing_format");
  return format.empty() ? config.Word("backend") : format;
}

bool IsConfigFileName(std::string_view name) {
  // AutoRound repeats the config of config.json in the first.
  return name == "quantization_config.json" ||
         std::ranges::count(kConfigFiles, name, &ConfigFile::name) > 0;
}

void EraseFromModelConfig(Json& model_config) {
  model_config.Erase(kConfigKey);
  for (const char* key : kOtherConfigKeys) {
    if (IsQuantizationConfig(model_config[key])) model_config.Erase(key);
  }
  model_config.Erase("expert_dtype");
  if (Json* text = model_config.Find("text_config")) EraseFromModelConfig(*text);
}

void EraseFromMetadata(std::map<std::string, std::string>& metadata) {
  metadata.erase(kConfigKey);
  metadata.erase(kEmbeddedDTypeKey);
  metadata.erase(kEmbeddedConv1dKey);
}

void Embed(const Config& config, std::map<std::string, std::string>& metadata) {
  if (config.json.is_null()) return;
  if (config.has_conv1d) metadata[kEmbeddedConv1dKey] = "true";
  Json json = config.json;
  if (config.method != "unnamed") json.Set("quant_method", Json::String(config.method));
  metadata[kConfigKey] = json.Dump();
  metadata[kEmbeddedDTypeKey] = DTypeName(config.dtype);
}

Json* FindInModelConfig(Json& model_config) {
  if (Json* own = model_config.Find(kConfigKey); own != nullptr && own->is_object()) return own;
  Json* const text = model_config.Find("text_config");
  if (Json* inner = text != nullptr ? FindInModelConfig(*text) : nullptr) return inner;
  for (const char* key : kOtherConfigKeys) {
    if (IsQuantizationConfig(model_config[key])) return model_config.Find(key);
  }
  return nullptr;
}

void UpdateSecondCopy(Json& model_config) {
  if (LooksLikeMlx(model_config["quantization"]) && LooksLikeMlx(model_config[kConfigKey])) {
    model_config.Set("quantization", model_config[kConfigKey]);
  }
}

}  // namespace tensorhaul::quant
