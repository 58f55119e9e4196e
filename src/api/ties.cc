#include "api/ties.h"

#include <algorithm>
#include <atomic>
#include <cstring>

#include "base/fail.h"
#include "exec/scan.h"

namespace tensorhaul::api {
namespace {

using views::LogicalTensor;

// The stored tensor that `tensor` shows unchanged, or null.
const StoredTensor* PlainStored(const LogicalTensor& tensor) {
  if (tensor.parts.size() != 1 || !tensor.parts[0].leaf.stored) return nullptr;
  const views::Part& part = tensor.parts[0];
  const bool same = part.leaf.shape() == tensor.shape && part.leaf.stored->dtype == tensor.dtype &&
                    std::ranges::is_sorted(part.leaf_axes);
  return same && !part.leaf.stored->chunks.empty() ? part.leaf.stored.get() : nullptr;
}

// What a chunk's elements lie in, and how they are read; then where they start in that.
std::pair<Dims, int64_t> Address(const Chunk& chunk, DType dtype) {
  const auto memory = reinterpret_cast<intptr_t>(chunk.source->memory());
  const Fixups& fixups = chunk.fixups;
  return {{memory != 0 ? 0 : reinterpret_cast<intptr_t>(chunk.source.get()),
           static_cast<int64_t>(dtype), fixups.swap_bytes, fixups.conjugate, fixups.negate},
          memory + chunk.offset};
}

// A tensor in one piece, as a range of bytes.
struct Span {
  Dims space;
  int64_t start;
  int64_t end;
  bool is_strided;
  const LogicalTensor* tensor;
  const Chunk* chunk;
};

void AddViews(std::vector<Span>& spans, std::map<std::string, Alias>& aliases) {
  std::ranges::sort(spans, [](const Span& a, const Span& b) {
    return std::tie(a.space, a.start, b.end, a.is_strided, a.tensor) <
           std::tie(b.space, b.start, a.end, b.is_strided, b.tensor);
  });
  const Span* base = nullptr;
  for (const Span& span : spans) {
    const int64_t width = ElementSize(span.tensor->dtype);
    if (base != nullptr && base->space == span.space && span.end <= base->end &&
        (span.start - base->start) % width == 0) {
      aliases[span.tensor->name] = {base->tensor->name, (span.start - base->start) / width,
                                    span.chunk->strides};
    } else if (!span.is_strided) {
      base = &span;
    }
  }
}

// A quick test that spares most checkpoints the search for aliases.
bool AreApart(std::span<const LogicalTensor> tensors) {
  std::vector<std::tuple<const io::Source*, int64_t, int64_t>> ranges;
  ranges.reserve(tensors.size());
  for (const LogicalTensor& tensor : tensors) {
    const StoredTensor* stored = PlainStored(tensor);
    if (stored == nullptr) continue;
    const Chunk& chunk = stored->chunks[0].Located();
    if (chunk.source->memory() != nullptr) return false;
    const int64_t size = StridedExtent(chunk.box.shape, chunk.strides) * ElementSize(stored->dtype);
    ranges.emplace_back(chunk.source.get(), chunk.offset,
                        chunk.offset + std::max<int64_t>(size, 1));
  }
  std::ranges::sort(ranges);
  const auto overlap = [](const auto& a, const auto& b) {
    return std::get<0>(a) == std::get<0>(b) && std::get<1>(b) < std::get<2>(a);
  };
  return std::ranges::adjacent_find(ranges, overlap) == ranges.end();
}

}  // namespace

Dims TieKey(const LogicalTensor& tensor) {
  const StoredTensor* stored = PlainStored(tensor);
  Dims key;
  if (stored == nullptr) return key;
  for (const Chunk& listed : stored->chunks) {
    const Chunk& chunk = listed.Located();
    const auto [space, start] = Address(chunk, stored->dtype);
    key.insert(key.end(), {start, std::ssize(chunk.strides)});
    for (const Dims* part : {&space, &chunk.box.origin, &chunk.box.shape, &chunk.strides}) {
      key.insert(key.end(), part->begin(), part->end());
    }
  }
  return key;
}

bool SameValues(const LogicalTensor& a, const LogicalTensor& b, DType dtype, bool verify,
                const JobOptions& job) {
  if (const Dims key = TieKey(a); !key.empty() && key == TieKey(b)) return true;
  exec::IntegrityCheck integrity(verify);
  std::atomic<bool> same = true;
  const exec::Readings pair = {{&a, dtype}, {&b, dtype}};
  exec::Scan({&pair, 1}, integrity, job, [&](size_t, auto runs) {
    if (std::memcmp(runs[0].data(), runs[1].data(), runs[0].size()) != 0) same = false;
  });
  return same;
}

std::map<std::string, Alias> FindAliases(std::span<const LogicalTensor> tensors) {
  if (AreApart(tensors)) return {};
  std::map<Dims, const LogicalTensor*> firsts;
  std::vector<std::pair<const LogicalTensor*, const LogicalTensor*>> twins;
  std::vector<Span> spans;
  for (const LogicalTensor& tensor : tensors) {
    Dims key = TieKey(tensor);
    if (key.empty()) continue;
    const auto [first, is_new] = firsts.emplace(std::move(key), &tensor);
    const auto& chunks = PlainStored(tensor)->chunks;
    if (!is_new) {
      twins.emplace_back(&tensor, first->second);
    } else if (chunks.size() == 1) {
      const Chunk& chunk = chunks[0].Located();
      const auto [space, start] = Address(chunk, tensor.dtype);
      const int64_t size = StridedExtent(tensor.shape, chunk.strides) * ElementSize(tensor.dtype);
      spans.push_back(
          {space, start, start + size, !IsRowMajor(tensor.shape, chunk.strides), &tensor, &chunk});
    }
  }
  std::map<std::string, Alias> aliases;
  AddViews(spans, aliases);
  for (const auto& [twin, first] : twins) {
    const auto view = aliases.find(first->name);
    aliases[twin->name] =
        view != aliases.end() ? view->second : Alias{first->name, 0, RowMajorStrides(first->shape)};
  }
  return aliases;
}

bool IsLmHead(const LogicalTensor& tensor) {
  return model::EndsInComponents(tensor.name, "lm_head.weight");
}

const LogicalTensor* EmbeddingShapedLike(const LogicalTensor& head,
                                         std::span<const LogicalTensor> tensors) {
  for (const std::string_view ending : {"shared.weight", "embed_tokens.weight", "wte.weight",
                                        "word_embeddings.weight", "embeddings.weight"}) {
    for (const LogicalTensor& tensor : tensors) {
      if (tensor.name.ends_with(ending) && tensor.shape == head.shape) return &tensor;
    }
  }
  return nullptr;
}

const LogicalTensor* TiedEmbedding(const Json& config, const LogicalTensor& head,
                                   std::span<const LogicalTensor> tensors) {
  const bool may_tie = config["tie_word_embeddings"].AsBool().value_or(
      config["text_config"]["tie_word_embeddings"].AsBool().value_or(false));
  return may_tie && IsLmHead(head) ? EmbeddingShapedLike(head, tensors) : nullptr;
}

void DropOrUntieHead(std::vector<LogicalTensor>& tensors, Json& config,
                     const model::Listing& reference, const JobOptions& job,
                     std::vector<std::string>& warnings) {
  const bool reference_has_head = std::ranges::any_of(reference, [](const auto& tensor) {
    return model::EndsInComponents(tensor.name, "lm_head.weight");
  });
  // Keeping a head is always safe, so it goes only where the config, or its own weights, vouch.
  const bool surely_tied = model::TiesHead(config) || (!reference.empty() && !reference_has_head);
  for (auto head = tensors.begin(); head != tensors.end(); ++head) {
    const LogicalTensor* embedding = TiedEmbedding(config, *head, tensors);
    if (embedding == nullptr) continue;
    if (head->dtype == embedding->dtype && SameValues(*head, *embedding, head->dtype, true, job)) {
      if (surely_tied) tensors.erase(head);
    } else if (config["is_encoder_decoder"].AsBool() == true) {
      // Here the key also ties the two input embeddings, and decides whether T5 scales its output.
      if (reference_has_head) return;
      warnings.push_back(
          fmt::format("the config ties {} to {}, but their values differ; both are kept, and "
                      "transformers 5 then does not tie them",
                      Quoted(head->name), Quoted(embedding->name)));
    } else if (surely_tied || !reference_has_head) {
      warnings.push_back(
          fmt::format("the config ties {} to {}, but their values differ; both are kept, and "
                      "tie_word_embeddings is now false",
                      Quoted(head->name), Quoted(embedding->name)));
      config.Set("tie_word_embeddings", Json::Bool(false));
      if (Json* text = config.Find("text_config"); text != nullptr && text->is_object()) {
        text->Set("tie_word_embeddings", Json::Bool(false));
      }
    }
    return;
  }
}

}  // namespace tensorhaul::api
