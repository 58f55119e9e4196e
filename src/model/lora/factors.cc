#include "model/lora/factors.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/text.h"
#include "model/architecture.h"
#include "model/experts.h"
#include "plan/request.h"
#include "views/arrange.h"
#include "views/low_rank.h"

namespace tensorhaul::model {
namespace {

using views::LogicalTensor;

// A pair of factors, and the matrices of the base that it adapts.
struct Target {
  const AdaptedParts* parts;
  const LogicalTensor* a;
  const LogicalTensor* b;
  std::string parameter{};  // Its name within the module.
  // One matrix or stack; or for each expert its matrix, or its gate and then its up projection.
  std::vector<LogicalTensor*> weights{};
  int64_t experts = 0;  // 0 for a plain matrix.
  Dims shape{};         // Of one whole matrix.

  bool Fits(bool transposed) const {
    return shape == (transposed ? Dims{a->shape[1], b->shape[0]} : Dims{b->shape[0], a->shape[1]});
  }
  // Nothing if the matrix is square.
  std::optional<bool> IsTransposed() const {
    return Fits(true) != Fits(false) ? std::optional(Fits(true)) : std::nullopt;
  }
};

void CheckCanBeSummed(const LogicalTensor& tensor) {
  plan::FailIfRefused(tensor);
  const bool is_float =
      tensor.dtype == DType::kBF16 || tensor.dtype == DType::kF16 || tensor.dtype == DType::kF32;
  if (!is_float || tensor.is_stored_form() || ElementCount(tensor.shape) == 0) {
    Fail(ErrorKind::kUnsupported, "",
         "tensor {} is {} {}, but only bfloat16, float16 and float32 values can be merged",
         Quoted(tensor.name), DTypeName(tensor.dtype), FormatDims(tensor.shape));
  }
  if (views::IsComputed(tensor)) {
    Fail(ErrorKind::kUnsupported, "", "tensor {} has an adapter merged already; convert it first",
         Quoted(tensor.name));
  }
}

LogicalTensor Summed(views::LowRankSum sum) {
  for (const LogicalTensor* input : sum.adapter()) CheckCanBeSummed(*input);
  CheckCanBeSummed(sum.base);
  return views::Computed(std::move(sum));
}

views::LowRankSum SumOf(LogicalTensor base, LogicalTensor a, LogicalTensor b, float scale,
                        bool transposed) {
  if (!transposed) return {std::move(base), std::move(b), std::move(a), scale};
  return {std::move(base), views::Transposed(std::move(a), 0, 1),
          views::Transposed(std::move(b), 0, 1), scale};
}

Target InOneTensor(Target target, const std::string& parameter, BaseWeights& base) {
  target.parameter = parameter;
  LogicalTensor* const weight = base.Find(target.parts->module + '.' + parameter);
  if (weight == nullptr) return target;
  target.weights = {weight};
  target.shape = weight->shape;
  if (target.shape.size() == 3) {
    target.experts = target.shape[0];
    target.shape.erase(target.shape.begin());
  }
  return target;
}

Target InSplitExperts(Target target, std::span<const ExpertName::Projection> projections,
                      BaseWeights& base) {
  const std::string layer = target.parts->module + '.';
  for (;; ++target.experts) {
    Dims shape = {0, 0};
    for (const ExpertName::Projection projection : projections) {
      const ExpertName name{layer, target.experts, projection};
      LogicalTensor* weight = base.Find(name.Spell());
      if (weight == nullptr) weight = base.Find(name.Spell(/*numbered=*/true));
      if (weight == nullptr && projection == projections[0]) return target;
      if (weight == nullptr || weight->shape.size() != 2 ||
          (!target.weights.empty() && weight->shape != target.weights[0]->shape)) {
        Fail(ErrorKind::kCorrupt, "",
             "the base lacks {}, or has it in another shape than the other experts'",
             Quoted(name.Spell()));
      }
      target.weights.push_back(weight);
      shape = {shape[0] + weight->shape[0], weight->shape[1]};
    }
    target.shape = shape;
  }
}

// A key does not say which parameter of the experts it is for, but only one has its shape.
Target FindTarget(const AdaptedParts& parts, BaseWeights& base) {
  using enum ExpertName::Projection;
  if (!parts.a || !parts.b)
    Fail(ErrorKind::kCorrupt, "", "it lacks lora_{} of {}", parts.a ? 'B' : 'A',
         Quoted(parts.module));
  const Target pair{&parts, &*parts.a, &*parts.b};
  if (pair.a->shape.size() != 2 || pair.b->shape.size() != 2 ||
      pair.a->shape[0] != pair.b->shape[1]) {
    Fail(ErrorKind::kUnsupported, "",
         "the factors of {} have shapes {} and {}, and only matrices can be merged",
         Quoted(parts.module), FormatDims(pair.a->shape), FormatDims(pair.b->shape));
  }
  std::vector<Target> targets = {InOneTensor(pair, "weight", base)};
  if (targets[0].weights.empty()) {
    targets = {InOneTensor(pair, "gate_up_proj", base), InOneTensor(pair, "down_proj", base)};
    if (targets[0].weights.empty())
      targets[0] = InSplitExperts(targets[0], std::array{kGate, kUp}, base);
    if (targets[1].weights.empty())
      targets[1] = InSplitExperts(targets[1], std::array{kDown}, base);
  }
  std::erase_if(targets, [](const Target& target) { return target.weights.empty(); });
  if (targets.empty())
    Fail(ErrorKind::kNoSuchTensor, "",
         "the base has no weight for {}; if it is the right model, its files use other names than "
         "transformers does, so save the live model's state dict as the base",
         Quoted(pair.a->name));
  for (Target& target : targets) {
    if ((target.Fits(false) && !parts.is_embedding) || target.Fits(true)) return std::move(target);
  }
  Fail(ErrorKind::kInvalidArgument, "",
       "the factors of {} have shapes {} and {}, but the base's {} has {}", Quoted(parts.module),
       FormatDims(pair.a->shape), FormatDims(pair.b->shape), Quoted(targets[0].weights[0]->name),
       FormatDims(targets[0].weights[0]->shape));
}

class Merger {
 public:
  Merger(const AdapterTensors& adapter, const LoraConfig& lora, const Json& config,
         BaseWeights& base)
      : lora_(lora), config_(config), base_(base) {
    for (const auto& [key, parts] : adapter.modules) {
      if (parts.a || parts.b || parts.bias || parts.magnitudes)
        targets_.push_back(FindTarget(parts, base));
    }
  }

  std::vector<const LogicalTensor*> MergeAll() {
    std::vector<const LogicalTensor*> changed;
    for (const Target& target : targets_) {
      const AdaptedParts& parts = *target.parts;
      if (target.experts > 0 && (parts.magnitudes || parts.bias)) {
        Fail(ErrorKind::kUnsupported, "", "the experts of {} have {}, which cannot be merged",
             Quoted(parts.module), parts.magnitudes ? "DoRA's magnitudes" : "a lora_B.bias");
      }
      if (parts.magnitudes.has_value() != lora_.uses_dora()) {
        Fail(ErrorKind::kCorrupt, "", "{} has {} magnitudes, but use_dora is {} in {}",
             Quoted(parts.module), parts.magnitudes ? "its" : "no", lora_.uses_dora(),
             Quoted(lora_.path()));
      }
      target.experts > 0 ? MergeExperts(target) : MergeMatrix(target);
      changed.insert(changed.end(), target.weights.begin(), target.weights.end());
    }
    return changed;
  }

 private:
  // PEFT saves one fan_in_fan_out for all layers, so those whose shapes tell are believed first.
  bool IsTransposed(const Target& target) const {
    if (target.parts->is_embedding) return true;
    if (const std::optional<bool> own = target.IsTransposed()) return *own;
    if (IsOutputHead(target.weights[0]->name)) return false;
    for (const Target& other : targets_) {
      const bool is_alike = (other.experts > 0) == (target.experts > 0) &&
                            !other.parts->is_embedding && Contains(other.parts->module, ".");
      if (const auto shown = is_alike && !IsOutputHead(other.weights[0]->name)
                                 ? other.IsTransposed()
                                 : std::nullopt)
        return *shown;
    }
    if (target.experts == 0) return lora_.says_transposed() || HasConv1dLayers(ModelType(config_));
    if (ModelType(config_) == "gpt_oss") return true;
    if (lora_.knows_order_of_experts()) return false;
    Fail(ErrorKind::kAmbiguous, "",
         "the experts of {} are square, and this version of peft may have transposed their factors",
         Quoted(target.parts->module));
  }

  float ScaleOf(const Target& target, int64_t rank) const {
    const std::string name = target.parts->inner + '.' + target.parameter;
    return lora_.ScaleOf(lora_.TargetsParameter(name) ? name : target.parts->inner, rank);
  }

  void MergeMatrix(const Target& target) {
    const AdaptedParts& parts = *target.parts;
    const bool transposed = IsTransposed(target);
    const float scale = ScaleOf(target, target.a->shape[0]);
    const Dims outputs = {target.b->shape[0]};
    const auto check = [&](const LogicalTensor& vector) {
      if (vector.shape == outputs) return;
      Fail(ErrorKind::kCorrupt, "", "tensor {} has shape {}, and not {}", Quoted(vector.name),
           FormatDims(vector.shape), FormatDims(outputs));
    };
    views::LowRankSum sum = SumOf(*target.weights[0], *target.a, *target.b, scale, transposed);
    if (parts.magnitudes) {
      check(*parts.magnitudes);
      sum.lengths = {*parts.magnitudes, transposed ? size_t{1} : 0};
    }
    *target.weights[0] = Summed(std::move(sum));
    if (!parts.bias) return;
    LogicalTensor* const bias = base_.Find(parts.module + ".bias");
    if (bias == nullptr)
      Fail(ErrorKind::kUnsupported, "", "the base has no bias to add {} to",
           Quoted(parts.bias->name));
    check(*bias);
    check(*parts.bias);
    static constexpr float kOne = 1;
    const auto one = std::make_shared<const StoredTensor>(
        StoredTensor::InMemory("1", {&kOne, DType::kF32, {1, 1}}));
    *bias = views::Indexed(Summed({views::Unsqueezed(*bias, 0), LogicalTensor::Of(one),
                                   views::Unsqueezed(*parts.bias, 0), scale}),
                           0, 0);
  }

  // Each expert has a run of A's rows, but every so many of B's columns.
  void MergeExperts(const Target& target) const {
    const int64_t count = target.experts;
    const int64_t rank = target.a->shape[0] / count;
    if (rank * count != target.a->shape[0]) {
      Fail(ErrorKind::kInvalidArgument, "",
           "tensor {} has {}, which the base's {} experts cannot share equally",
           Quoted(target.a->name), Counted(target.a->shape[0], "row"), count);
    }
    const bool transposed = IsTransposed(target);
    const float scale = ScaleOf(target, rank);
    const bool is_fused = target.weights[0]->shape.size() == 3;
    const int64_t halves = is_fused ? 1 : std::ssize(target.weights) / count;
    const int64_t rows = target.shape[0] / halves;
    std::vector<LogicalTensor> sums;
    for (int64_t i = 0; i < count * halves; ++i) {
      const int64_t expert = i / halves;
      views::LowRankSum sum = SumOf(
          is_fused ? views::Indexed(*target.weights[0], 0, i) : *target.weights[i],
          views::Narrowed(*target.a, 0, expert * rank, (expert + 1) * rank),
          views::Selected(*target.b, {{{0, target.b->shape[0]}}, {{expert, rank * count, count}}}),
          scale, transposed);
      sum.left =
          views::Narrowed(std::move(sum.left), 0, i % halves * rows, ((i % halves) + 1) * rows);
      (is_fused ? sums.emplace_back() : *target.weights[i]) = Summed(std::move(sum));
    }
    if (!is_fused) return;
    std::vector<const LogicalTensor*> pointers;
    pointers.reserve(sums.size());
    for (const LogicalTensor& sum : sums) pointers.push_back(&sum);
    *target.weights[0] = views::Stacked(sums[0].name, pointers, 0);
  }

  const LoraConfig& lora_;
  const Json& config_;
  BaseWeights& base_;
  std::vector<Target> targets_;
};

}  // namespace

std::vector<const LogicalTensor*> AddFactors(const AdapterTensors& adapter, const LoraConfig& lora,
                                             const Json& config, BaseWeights& base) {
  return Merger(adapter, lora, config, base).MergeAll();
}

}  // namespace tensorhaul::model
