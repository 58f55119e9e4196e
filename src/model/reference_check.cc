#include "model/reference_check.h"

#include <algorithm>
#include <array>
#include <map>
#include <unordered_map>
#include <unordered_set>

#include "base/fail.h"
#include "base/text.h"
#include "model/config_check.h"

namespace tensorhaul::model {
namespace {

constexpr size_t kMostShown = 4;

// Published files hold these, though the model computes them or has no use for them.
constexpr auto kOptional = std::to_array<std::string_view>(
    {"attention.bias", "attn.bias", "causal_mask", "inv_freq", "masked_bias", "masked_spec_embed",
     "num_batches_tracked", "pooler.dense.bias", "pooler.dense.weight", "position_ids",
     "relative_position_index", "seq_relationship.bias", "seq_relationship.weight",
     "EncDecAttention.relative_attention_bias.weight"});

constexpr auto kOldEndings = std::to_array<std::pair<std::string_view, std::string_view>>(
    {{"LayerNorm.gamma", "LayerNorm.weight"}, {"LayerNorm.beta", "LayerNorm.bias"}});

struct Item {
  const ListedTensor* tensor;
  bool is_dropped = false;

  const std::string& name() const { return tensor->name; }
};
using Items = std::vector<Item>;

int64_t LayerOf(std::string_view name) {
  const auto layer = FirstNumber(name);
  return layer ? layer->number : -1;
}

// The last two components: "q_proj.weight".
std::string_view TailOf(std::string_view name) {
  const size_t last = name.rfind('.');
  return last == 0 || last == std::string_view::npos ? name
                                                     : name.substr(name.rfind('.', last - 1) + 1);
}

bool IsAmongExperts(std::string_view name) {
  return name.find("experts.") != std::string_view::npos ||
         name.find("block_sparse_moe.") != std::string_view::npos ||
         name.ends_with("mlp.gate.weight");
}

std::string ListOf(const Items& items) {
  std::vector<std::string> names;
  for (const Item& item : items) names.push_back(item.name());
  std::ranges::sort(names, NaturalLess);
  return QuotedList(names, kMostShown);
}

// Pairs the tensors off, by ever looser rules. What is left is reported.
class Comparison {
 public:
  Comparison(const Export& tensors, const Json& config, const Listing& reference)
      : tensors_(tensors), config_(config), reference_(reference), fixed_(FixedNamesOf(config)) {
    const PredictionLayers prediction(config);
    const auto add = [&](const Listing& listing, bool is_dropped, Items& items) {
      for (const ListedTensor& tensor : listing) {
        const auto ends_in = [&](std::string_view e) { return EndsInComponents(tensor.name, e); };
        if (prediction.Hold(tensor.name) || std::ranges::any_of(kOptional, ends_in)) continue;
        items.push_back({&tensor, is_dropped});
      }
    };
    add(tensors.written, false, surplus_);
    add(tensors.dropped, true, surplus_);
    add(reference, false, missing_);
  }

  Findings Run() {
    PairOff([&](const Item& item) { return Canonical(item.name()); });
    if (const std::string prefix = SurplusPrefix(); !prefix.empty()) {
      return {fmt::format(
          "its names have the prefix {}, which those of the config's own weights lack; --select {} "
          "takes it off",
          Quoted(prefix + "."), Quoted(prefix))};
    }
    for (const bool by_tail : {true, false}) {
      PairOff([&](const Item& item) {
        if (!MayBeRenamed(item)) return std::string();
        return fmt::format("{} {} {}", LayerOf(item.name()), FormatDims(item.tensor->shape),
                           by_tail ? TailOf(item.name()) : "");
      });
    }
    ForgiveTies();
    PairOffBySize();
    return Report();
  }

 private:
  bool MayBeRenamed(const Item& item) const { return !fixed_ || IsAmongExperts(item.name()); }

  std::string Canonical(std::string_view name) const {
    if (fixed_ && name.starts_with(fixed_->base_prefix)) {
      name.remove_prefix(fixed_->base_prefix.size());
    }
    for (const auto& [old, now] : kOldEndings) {
      if (const auto start = WithoutSuffix(name, old)) return fmt::format("{}{}", *start, now);
    }
    return std::string(name);
  }

  // Pairs tensors of equal keys, which must not be empty, and notes where their shapes differ.
  template <typename Key>
  void PairOff(const Key& key_of) {
    std::unordered_map<std::string, std::vector<size_t>> offers;
    for (size_t i = surplus_.size(); i-- > 0;) offers[key_of(surplus_[i])].push_back(i);
    offers.erase("");
    std::erase_if(missing_, [&](const Item& wanted) {
      const auto offer = offers.find(key_of(wanted));
      if (offer == offers.end() || offer->second.empty()) return false;
      Item& found = surplus_[offer->second.back()];
      offer->second.pop_back();
      const Dims& shape = found.tensor->shape;
      // transformers turns some stacks of experts as it loads them.
      const bool is_turned = !fixed_ && shape.size() == 3 && IsAmongExperts(found.name()) &&
                             wanted.tensor->shape == Dims{shape[0], shape[2], shape[1]};
      if (!found.is_dropped && shape != wanted.tensor->shape && !is_turned) {
        misshapen_.emplace_back(found.tensor, wanted.tensor);
      }
      found.tensor = nullptr;
      return true;
    });
    std::erase_if(surplus_, [](const Item& item) { return item.tensor == nullptr; });
  }

  // Whether transformers could take `prefix` for the name of the model under its head.
  bool MayNameBaseModel(const std::string& prefix) const {
    const std::string twice = fmt::format("{0}.{0}.", prefix);
    const auto repeats = [&](const ListedTensor& tensor) { return tensor.name.starts_with(twice); };
    if (fixed_ || prefix.find('.') != std::string::npos ||
        std::ranges::any_of(tensors_.written, repeats)) {
      return false;
    }
    std::string word = prefix;
    std::erase(word, '_');
    return prefix == "model" || prefix == "transformer" || prefix == "backbone" ||
           prefix == "roberta" || prefix == ModelType(config_) ||
           Lowercase(Architecture(config_)).find(word) != std::string::npos;
  }

  // What stands before the names of most of the reference's tensors; empty if nothing does.
  std::string SurplusPrefix() const {
    constexpr int kMostComponents = 4;
    std::unordered_set<std::string_view> wanted;
    for (const Item& item : missing_) wanted.insert(item.name());
    std::map<std::string_view, size_t> counts;
    for (const Item& item : surplus_) {
      const std::string_view name = item.name();
      size_t dot = name.find('.');
      for (int n = 0; !item.is_dropped && n < kMostComponents && dot != std::string_view::npos;
           ++n, dot = name.find('.', dot + 1)) {
        if (wanted.contains(name.substr(dot + 1))) ++counts[name.substr(0, dot)];
      }
    }
    for (const auto& [prefix, count] : counts) {
      if (2 * count > reference_.size() && !MayNameBaseModel(std::string(prefix))) {
        return std::string(prefix);
      }
    }
    return "";
  }

  // Either side may hold a tied tensor under several of its names, or under one.
  void ForgiveTies() {
    const auto is_tieable = [](const ListedTensor& tensor) {
      return IsTokenEmbedding(tensor.name) || IsOutputHead(tensor.name);
    };
    Listing held;
    for (const Listing* listing : {&tensors_.written, &tensors_.dropped}) {
      std::ranges::copy_if(*listing, std::back_inserter(held), is_tieable);
    }
    const bool untied = config_["tie_word_embeddings"].AsBool() == false;
    const auto has_twin = [&](const Item& item, bool must_be_input) {
      return is_tieable(*item.tensor) && std::ranges::any_of(held, [&](const ListedTensor& other) {
               return other.name != item.name() && other.shape == item.tensor->shape &&
                      (!must_be_input ||
                       (IsTokenEmbedding(other.name) && IsTokenEmbedding(item.name())));
             });
    };
    std::erase_if(missing_, [&](const Item& item) { return has_twin(item, untied); });
    std::erase_if(surplus_, [&](const Item& item) { return has_twin(item, false); });
  }

  // Fusing and splitting keep the number of elements.
  void PairOffBySize() {
    struct Sizes {
      double wanted = 0;
      double written = 0;
      double dropped = 0;

      bool agree() const { return written <= wanted && wanted <= written + dropped; }
    };
    std::map<int64_t, Sizes> layers;
    Sizes total;
    const auto add = [&](const Item& item, double Sizes::* part) {
      if (!MayBeRenamed(item)) return;
      const auto count = static_cast<double>(ElementCount(item.tensor->shape));
      layers[LayerOf(item.name())].*part += count;
      total.*part += count;
    };
    for (const Item& item : missing_) add(item, &Sizes::wanted);
    for (const Item& item : surplus_)
      add(item, item.is_dropped ? &Sizes::dropped : &Sizes::written);
    const auto is_settled = [&](const Item& item) {
      if (!MayBeRenamed(item)) return false;
      const Sizes& own = layers[LayerOf(item.name())];
      // Where names are not fixed, nothing says which further tensors are tied copies.
      return total.agree() || own.agree() || (!fixed_ && own.wanted == 0);
    };
    std::erase_if(missing_, is_settled);
    std::erase_if(surplus_, is_settled);
  }

  Findings Report() {
    Findings findings;
    if (!missing_.empty()) {
      findings.push_back(fmt::format("it lacks {} of the {} that the config's own weights have: {}",
                                     WithCommas(std::ssize(missing_)),
                                     Counted(std::ssize(reference_), "tensor"), ListOf(missing_)));
    }
    std::erase_if(surplus_, [](const Item& item) { return item.is_dropped; });
    if (!surplus_.empty()) {
      findings.push_back("it has tensors that the config's own weights do not: " +
                         ListOf(surplus_));
    }
    if (!misshapen_.empty()) {
      const auto [found, wanted] = misshapen_[0];
      const size_t more = misshapen_.size() - 1;
      findings.push_back(fmt::format(
          "tensor {} has shape {}, but {} among the config's own weights{}", Quoted(found->name),
          FormatDims(found->shape), FormatDims(wanted->shape),
          more > 0 ? fmt::format("; {} more {} too", more, more == 1 ? "differs" : "differ") : ""));
    }
    return findings;
  }

  const Export& tensors_;
  const Json& config_;
  const Listing& reference_;
  std::optional<FixedNames> fixed_;
  Items missing_;  // Of the reference.
  Items surplus_;  // Of the export.
  std::vector<std::pair<const ListedTensor*, const ListedTensor*>> misshapen_;
};

}  // namespace

Findings CompareWithReference(const Export& tensors, const Json& config, const Listing& reference) {
  return Comparison(tensors, config, reference).Run();
}

}  // namespace tensorhaul::model
