#pragma once

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "quant/recognise.h"
#include "views/logical.h"

// The two ways in which a mixture of experts is stored:
//   split  experts.N.gate_proj.weight, up_proj and down_proj; or w1, w3 and w2
//   fused  experts.gate_up_proj [E, 2I, H], gate first, and experts.down_proj [E, H, I]
namespace tensorhaul::model {

// A name, cut around the number after its last "experts.".
struct NumberedExpert {
  std::string_view before;
  int64_t number = 0;
  std::string_view after;  // It begins with a dot.

  static std::optional<NumberedExpert> Parse(std::string_view name);
};

// Throws an Error without a path: there is no tensor `name`, though experts go up to `last`.
[[noreturn]] void FailMissingExpert(int64_t number, int64_t last, std::string_view name);

// What a name says of a tensor of experts.
struct ExpertName {
  enum Projection : uint8_t { kGate, kUp, kDown, kGateUp };
  enum Kind : uint8_t { kWeight, kBias, kScale };

  std::string_view layer;         // Up to and including "experts.".
  std::optional<int64_t> number;  // Nothing if it is fused.
  Projection projection = kGate;
  Kind kind = kWeight;

  static std::optional<ExpertName> Parse(std::string_view name);
  // `numbered` asks for w1, w3 and w2.
  std::string Spell(bool numbered = false) const;
};

// Whether a fused tensor, known by its first stored tensor, has the layout that can be split.
using Splittable = std::unordered_map<const StoredTensor*, bool>;

// Makes the experts of some tensors in either form. Errors have no path.
class Experts {
 public:
  struct Made {
    views::LogicalTensor tensor;
    std::vector<const views::LogicalTensor*> from;
  };

  // `weights` explain those of the tensors that are codes or scales. `names`, if any, stand for
  // the tensors' own. All must outlive this.
  Experts(std::span<const views::LogicalTensor> tensors, std::span<const quant::Weight> weights,
          std::span<const std::string> names = {});

  // The tensor of that name, made from others. Nothing if there are none to make it from; throws
  // if there are, but they have a gap or do not fit.
  std::optional<Made> Make(const ExpertName& name);

  // Whether the layer's fused weights are [E, H, 2I] and [E, I, H], gate first.
  bool IsTransposed(std::string_view layer) const;

  // Only the shapes of a layer's two weights together tell, so lone ones are left out.
  Splittable JudgePairs() const;

  // All tensors in that form which can be made from those in the other.
  std::vector<ExpertName> FusedNames() const;
  std::vector<ExpertName> SplitNames() const;

 private:
  template <typename T>
  using Table = std::array<std::array<T, 3>, 4>;  // By projection, then kind.
  using Numbered = std::vector<std::pair<int64_t, const views::LogicalTensor*>>;

  struct Layer {
    int64_t count = 0;  // One more than the highest number.
    Table<Numbered> split{};
    Table<const views::LogicalTensor*> fused{};
  };

  views::LogicalTensor Stack(Layer& layer, const ExpertName& name, Made& made);
  std::optional<Made> Fuse(Layer& layer, const ExpertName& name);
  std::optional<Made> Split(const Layer& layer, const ExpertName& name);
  // Throws for codes or scales that would not be those of the rearranged weight. The gate ends
  // after 1 / `halves` of the tensor's rows; 0 says that there is no gate.
  void CheckStoredForm(const views::LogicalTensor& tensor, int64_t halves);

  std::span<const quant::Weight> weights_;
  std::unordered_map<const StoredTensor*, const quant::Weight*> owners_;
  std::map<std::string_view, Layer> layers_;
};

// Replaces the experts among `tensors` by their other form. `earlier` was judged when there may
// have been more of them. The catalog's config decides what split projections are called.
void RegroupExperts(std::vector<views::LogicalTensor>& tensors, bool fuse,
                    const Splittable& earlier, const Catalog& catalog,
                    std::vector<std::string>& warnings);

}  // namespace tensorhaul::model
