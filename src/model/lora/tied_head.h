#pragma once

#include "model/lora/base_weights.h"
#include "model/lora/config.h"
#include "model/lora/keys.h"

namespace tensorhaul::model {

// What shared a model's embedding while an adapter was trained. PEFT changes one side of a tie
// without the other, so a merge must be able to take them apart.
struct TiedHead {
  // Both are set for a language model with a plain lm_head, which can be untied.
  views::LogicalTensor* embedding = nullptr;
  views::LogicalTensor* head = nullptr;
  bool head_is_added = false;
  // Other weights may share it, in a way that only the model's class knows.
  bool has_other_ties = false;

  // Adds the head to the base if its files leave that out.
  static TiedHead Find(BaseWeights& base, const AdapterTensors& adapter, const LoraConfig& lora,
                       const Json& config);

  // Null for a tensor that is neither.
  views::LogicalTensor* PartnerOf(const views::LogicalTensor* tensor) const;
};

// Whether it is an embedding or a head, with a row for each token.
bool HasRowPerToken(const views::LogicalTensor& tensor);

}  // namespace tensorhaul::model
