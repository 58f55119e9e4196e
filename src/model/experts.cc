#include "model/experts.h"

#include <algorithm>
#include <charconv>
#include <unordered_set>

#include "base/fail.h"
#include "views/arrange.h"
#include "views/block_cuts.h"

namespace tensorhaul::model {
namespace {

using enum ExpertName::Projection;
using enum ExpertName::Kind;
using views::LogicalTensor;
using Role = LogicalTensor::Role;

constexpr std::string_view kMarker = "experts.";
constexpr std::array<std::string_view, 4> kProjections = {"gate_proj", "up_proj", "down_proj",
                                                          "gate_up_proj"};
constexpr std::array<std::string_view, 3> kNumberedProjections = {"w1", "w3", "w2"};
constexpr std::array<std::string_view, 3> kSplitEndings = {".weight", ".bias", ".weight_scale_inv"};
constexpr std::array<std::string_view, 3> kFusedEndings = {"", "_bias", "_scale_inv"};
// The models whose split experts transformers looks for under w1, w3 and w2.
constexpr auto kNumberedModels = std::to_array<std::string_view>(
    {"mixtral", "minimax", "minimax_m2", "phimoe", "lfm2_moe", "deepseek_v4", "minimax_m3_vl"});

bool ParseEnd(std::string_view text, std::span<const std::string_view> projections,
              std::span<const std::string_view> endings, ExpertName& name) {
  for (size_t p = 0; p < projections.size(); ++p) {
    if (!text.starts_with(projections[p])) continue;
    const auto ending = std::ranges::find(endings, text.substr(projections[p].size()));
    if (ending == endings.end()) continue;
    name.projection = static_cast<ExpertName::Projection>(p);
    name.kind = static_cast<ExpertName::Kind>(ending - endings.begin());
    return true;
  }
  return false;
}

// Whether gate_up_proj is [E, 2I, H] and down_proj [E, H, I], with those dimensions at `out` and
// `in`. At most one of the two orders fits.
bool FitsLayout(const LogicalTensor& gate_up, const LogicalTensor& down, size_t out, size_t in) {
  const Dims& a = gate_up.shape;
  const Dims& b = down.shape;
  return a.size() == 3 && b.size() == 3 && a[0] == b[0] && a[out] == 2 * b[in] && a[in] == b[out];
}

// Whether a layer's fused weights can be split; nothing if their shapes cannot tell.
std::optional<bool> JudgePair(const LogicalTensor* gate_up, const LogicalTensor* down) {
  if (gate_up == nullptr || down == nullptr || gate_up->role == Role::kCodes) return std::nullopt;
  return FitsLayout(*gate_up, *down, 1, 2);
}

[[noreturn]] void FailToSplit(const LogicalTensor& whole) {
  Fail(ErrorKind::kUnsupported, "",
       "tensor {} has shape {}, and its layer is not laid out as gate_up_proj [E, 2I, H] and "
       "down_proj [E, H, I], so it cannot be split; describe it with tensorhaul.views",
       Quoted(whole.name), FormatDims(whole.shape));
}

// Nothing if the pairs do not tell.
std::optional<bool> Verdict(const LogicalTensor& whole, const Splittable& verdicts) {
  const auto found = verdicts.find(whole.stored[0].get());
  return found == verdicts.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

std::optional<NumberedExpert> NumberedExpert::Parse(std::string_view name) {
  const size_t marker = name.rfind(kMarker);
  if (marker == std::string_view::npos) return std::nullopt;
  const std::string_view before = name.substr(0, marker + kMarker.size());
  const char* const end = name.data() + name.size();
  uint32_t number = 0;
  const auto [after, error] = std::from_chars(name.data() + before.size(), end, number);
  if (error != std::errc() || after == end || *after != '.') return std::nullopt;
  return NumberedExpert{before, number, {after, end}};
}

void FailMissingExpert(int64_t number, int64_t last, std::string_view name) {
  Fail(ErrorKind::kNoSuchTensor, "",
       "expert {} is missing, though they go up to {}: there is no tensor {}", number, last,
       Quoted(name));
}

std::optional<ExpertName> ExpertName::Parse(std::string_view name) {
  const std::optional<NumberedExpert> expert = NumberedExpert::Parse(name);
  if (!expert) {
    const size_t marker = name.rfind(kMarker);
    if (marker == std::string_view::npos) return std::nullopt;
    ExpertName fused{name.substr(0, marker + kMarker.size()), std::nullopt};
    return ParseEnd(name.substr(fused.layer.size()), kProjections, kFusedEndings, fused)
               ? std::optional(fused)
               : std::nullopt;
  }
  ExpertName parsed{expert->before, expert->number};
  const std::string_view rest = expert->after.substr(1);
  return ParseEnd(rest, kProjections, kSplitEndings, parsed) ||
                 ParseEnd(rest, kNumberedProjections, kSplitEndings, parsed)
             ? std::optional(parsed)
             : std::nullopt;
}

std::string ExpertName::Spell(bool numbered) const {
  if (!number) return fmt::format("{}{}{}", layer, kProjections[projection], kFusedEndings[kind]);
  return fmt::format("{}{}.{}{}", layer, *number,
                     numbered && projection != kGateUp ? kNumberedProjections[projection]
                                                       : kProjections[projection],
                     kSplitEndings[kind]);
}

Experts::Experts(std::span<const LogicalTensor> tensors, std::span<const quant::Weight> weights,
                 std::span<const std::string> names)
    : weights_(weights) {
  auto last = layers_.end();
  for (size_t i = 0; i < tensors.size(); ++i) {
    const LogicalTensor& tensor = tensors[i];
    const std::optional<ExpertName> name =
        ExpertName::Parse(names.empty() ? tensor.name : names[i]);
    if (!name) continue;
    if (last == layers_.end() || last->first != name->layer) {
      last = layers_.try_emplace(name->layer).first;
    }
    Layer& layer = last->second;
    if (name->number) {
      layer.count = std::max(layer.count, *name->number + 1);
      layer.split[name->projection][name->kind].emplace_back(*name->number, &tensor);
    } else {
      layer.fused[name->projection][name->kind] = &tensor;
    }
  }
}

void Experts::CheckStoredForm(const LogicalTensor& tensor, int64_t halves) {
  if (!tensor.is_stored_form()) return;
  if (owners_.empty()) {
    for (const quant::Weight& weight : weights_) {
      for (const StoredPtr& stored : weight.stored) owners_[stored.get()] = &weight;
    }
  }
  const auto owner = owners_.find(tensor.stored[0].get());
  const auto layout = owner == owners_.end() ? std::nullopt : views::LayoutOf(*owner->second);
  if (!layout || layout->transposed || layout->scales_repeat || layout->block.size() < 2) {
    views::FailToCut(tensor.name, views::kUnknownLayout);
  }
  if (halves == 0) return;
  const size_t row_axis = layout->block.size() - 2;
  const int64_t rows = owner->second->encoding->shape[row_axis] / halves;
  if (rows % layout->block[row_axis] != 0) {
    views::FailToCut(tensor.name, fmt::format("its gate ends at row {}, inside a block of {}", rows,
                                              layout->block[row_axis]));
  }
}

LogicalTensor Experts::Stack(Layer& layer, const ExpertName& name, Made& made) {
  Numbered& experts = layer.split[name.projection][name.kind];
  std::ranges::sort(experts);
  std::vector<const LogicalTensor*> tensors;
  tensors.reserve(experts.size());
  for (const auto& [number, tensor] : experts) {
    if (number < std::ssize(tensors)) {
      Fail(ErrorKind::kAmbiguous, "", "tensors {} and {} are the same weight of expert {}",
           Quoted(tensors.back()->name), Quoted(tensor->name), number);
    }
    if (number > std::ssize(tensors)) break;
    CheckStoredForm(*tensor, 0);
    tensors.push_back(tensor);
    made.from.push_back(tensor);
  }
  if (std::ssize(tensors) < layer.count) {
    const std::string_view known = made.from.empty() ? "" : std::string_view(made.from[0]->name);
    const bool numbered = std::ranges::any_of(kNumberedProjections, [&](std::string_view word) {
      return known.find(fmt::format(".{}.", word)) != std::string_view::npos;
    });
    const ExpertName lacking{name.layer, std::ssize(tensors), name.projection, name.kind};
    FailMissingExpert(std::ssize(tensors), layer.count - 1, lacking.Spell(numbered));
  }
  return views::Stacked(name.Spell(), tensors, 0);
}

std::optional<Experts::Made> Experts::Fuse(Layer& layer, const ExpertName& name) {
  Made made;
  if (!layer.split[name.projection][name.kind].empty()) {
    made.tensor = Stack(layer, name, made);
    return made;
  }
  if (name.projection != kGateUp ||
      (layer.split[kGate][name.kind].empty() && layer.split[kUp][name.kind].empty())) {
    return std::nullopt;
  }
  std::vector<LogicalTensor> halves;
  for (const ExpertName::Projection half : {kGate, kUp}) {
    halves.push_back(Stack(layer, {name.layer, std::nullopt, half, name.kind}, made));
  }
  CheckStoredForm(*made.from.front(), 1);
  if (halves[0].shape != halves[1].shape || halves[0].shape.size() < 2) {
    Fail(ErrorKind::kInvalidArgument, "", "tensors {} {} and {} {} are not a gate and its match",
         Quoted(made.from.front()->name), FormatDims(made.from.front()->shape),
         Quoted(made.from.back()->name), FormatDims(made.from.back()->shape));
  }
  made.tensor = views::Concatenated(name.Spell(), std::move(halves), 1);
  return made;
}

std::optional<Experts::Made> Experts::Split(const Layer& layer, const ExpertName& name) {
  const LogicalTensor* whole = layer.fused[name.projection][name.kind];
  const bool halved = whole == nullptr && (name.projection == kGate || name.projection == kUp);
  if (halved) whole = layer.fused[kGateUp][name.kind];
  if (whole == nullptr) return std::nullopt;
  const bool pair_differs =
      !JudgePair(layer.fused[kGateUp][kWeight], layer.fused[kDown][kWeight]).value_or(true);
  CheckStoredForm(*whole, halved ? 2 : 0);
  if (pair_differs || whole->scheme == "mxfp4" ||
      whole->shape.size() != (name.kind == kBias ? 2U : 3U) ||
      (halved && whole->shape[1] % 2 != 0)) {
    FailToSplit(*whole);
  }
  if (*name.number >= whole->shape[0]) return std::nullopt;
  LogicalTensor tensor = views::Indexed(*whole, 0, *name.number);
  if (halved) {
    const int64_t rows = tensor.shape[0] / 2;
    const int64_t start = name.projection == kGate ? 0 : rows;
    tensor = views::Narrowed(std::move(tensor), 0, start, start + rows);
  }
  tensor.name = name.Spell();
  return Made{std::move(tensor), {whole}};
}

std::optional<Experts::Made> Experts::Make(const ExpertName& name) {
  const auto found = layers_.find(name.layer);
  if (found == layers_.end()) return std::nullopt;
  return name.number ? Split(found->second, name) : Fuse(found->second, name);
}

bool Experts::IsTransposed(std::string_view layer) const {
  const auto found = layers_.find(layer);
  if (found == layers_.end()) return false;
  const auto& fused = found->second.fused;
  const LogicalTensor* gate_up = fused[kGateUp][kWeight];
  // gpt-oss, which has biases, interleaves its gate.
  return gate_up != nullptr && fused[kDown][kWeight] != nullptr && gate_up->role != Role::kCodes &&
         fused[kGateUp][kBias] == nullptr && gate_up->scheme != "mxfp4" &&
         FitsLayout(*gate_up, *fused[kDown][kWeight], 2, 1);
}

Splittable Experts::JudgePairs() const {
  Splittable verdicts;
  for (const auto& [prefix, layer] : layers_) {
    const auto fits = JudgePair(layer.fused[kGateUp][kWeight], layer.fused[kDown][kWeight]);
    if (!fits) continue;
    for (const auto& kinds : layer.fused) {
      for (const LogicalTensor* tensor : kinds) {
        if (tensor != nullptr) verdicts[tensor->stored[0].get()] = *fits;
      }
    }
  }
  return verdicts;
}

std::vector<ExpertName> Experts::FusedNames() const {
  std::vector<ExpertName> names;
  for (const auto& [prefix, layer] : layers_) {
    for (const ExpertName::Kind kind : {kWeight, kBias, kScale}) {
      const auto has = [&, &split = layer.split](auto p) { return !split[p][kind].empty(); };
      if (has(kGate) || has(kGateUp)) names.push_back({prefix, std::nullopt, kGateUp, kind});
      if (has(kUp) && !has(kGate)) names.push_back({prefix, std::nullopt, kUp, kind});
      if (has(kDown)) names.push_back({prefix, std::nullopt, kDown, kind});
    }
  }
  return names;
}

std::vector<ExpertName> Experts::SplitNames() const {
  std::vector<ExpertName> names;
  for (const auto& [prefix, layer] : layers_) {
    for (const ExpertName::Kind kind : {kWeight, kBias, kScale}) {
      for (const ExpertName::Projection projection : {kGate, kUp, kDown}) {
        const LogicalTensor* whole = layer.fused[projection][kind];
        if (whole == nullptr && projection != kDown) whole = layer.fused[kGateUp][kind];
        if (whole == nullptr || whole->shape.empty()) continue;
        if (whole->shape[0] > kMaxTensors - std::ssize(names)) {
          Fail(ErrorKind::kUnsupported, "", "splitting {} would give more than {} tensors",
               Quoted(whole->name), kMaxTensors);
        }
        for (int64_t n = 0; n < whole->shape[0]; ++n)
          names.push_back({prefix, n, projection, kind});
      }
    }
  }
  return names;
}

void RegroupExperts(std::vector<LogicalTensor>& tensors, bool fuse, const Splittable& earlier,
                    const Catalog& catalog, std::vector<std::string>& warnings) {
  const std::string_view model_type = catalog.config["model_type"].AsString().value_or("");
  std::vector<LogicalTensor> result;
  std::unordered_set<const LogicalTensor*> used;
  std::vector<std::string> assumed;
  try {
    Experts experts(tensors, {});
    Splittable verdicts = experts.JudgePairs();
    verdicts.insert(earlier.begin(), earlier.end());
    for (const ExpertName& name : fuse ? experts.FusedNames() : experts.SplitNames()) {
      std::optional<Experts::Made> made = experts.Make(name);
      if (!made) continue;
      if (const LogicalTensor& whole = *made->from[0]; !fuse && !used.contains(&whole)) {
        const std::optional<bool> fits = Verdict(whole, verdicts);
        if (!fits.value_or(true)) FailToSplit(whole);
        if (!fits && name.kind == kWeight) assumed.push_back(whole.name);
      }
      used.insert(made->from.begin(), made->from.end());
      result.emplace_back(std::move(made->tensor)).name =
          name.Spell(std::ranges::count(kNumberedModels, model_type) > 0 ||
                     name.layer.ends_with("block_sparse_moe.experts."));
    }
  } catch (const Error& error) {
    throw Error(error.kind(), catalog.path, error.what());
  }
  for (LogicalTensor& tensor : tensors) {
    if (!used.contains(&tensor)) result.push_back(std::move(tensor));
  }
  tensors = std::move(result);
  if (!assumed.empty()) {
    warnings.push_back(fmt::format(
        "{}: no pair of gate_up_proj and down_proj shows how these are laid out, so they are "
        "taken to be [experts, outputs, inputs]: {}",
        Printable(catalog.path), QuotedList(assumed)));
  }
  const auto is_expert = [](const auto& t) { return ExpertName::Parse(t.name).has_value(); };
  if (std::ranges::none_of(tensors, is_expert)) {
    warnings.push_back(Printable(catalog.path) + ": no tensor is named as an expert's weight is");
  }
}

}  // namespace tensorhaul::model
