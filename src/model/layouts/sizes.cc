#include "model/layouts/sizes.h"

#include "base/fail.h"
#include "base/text.h"
#include "model/architecture.h"

namespace tensorhaul::model {
namespace {

std::optional<int64_t> Stated(const Json& config, std::string_view key) {
  const std::optional<int64_t> size = TextConfig(config)[key].AsInt();
  return size > 0 ? size : std::nullopt;
}

int64_t Required(const Json& config, std::string_view key) {
  if (const std::optional<int64_t> size = Stated(config, key)) return *size;
  Fail(ErrorKind::kInvalidArgument, "", "the config gives no {}", key);
}

int64_t Quotient(int64_t whole, int64_t parts, std::string_view what) {
  if (whole % parts == 0) return whole / parts;
  Fail(ErrorKind::kInvalidArgument, "", "the config's {} do not divide: {} by {}", what, whole,
       parts);
}

}  // namespace

std::optional<int64_t> SizeNamed(std::string_view word, const Json& config) {
  const auto heads = [&] { return Required(config, "num_attention_heads"); };
  const auto kv_heads = [&] { return Stated(config, "num_key_value_heads").value_or(heads()); };
  const auto head_dim = [&] {
    const std::optional<int64_t> stated = Stated(config, "head_dim");
    return stated ? *stated : Quotient(Required(config, "hidden_size"), heads(), "width and heads");
  };
  if (word == "heads") return heads();
  if (word == "kv_heads") return kv_heads();
  if (word == "group") return Quotient(heads(), kv_heads(), "heads");
  if (word == "head_dim") return head_dim();
  if (word == "half_head_dim") return Quotient(head_dim(), 2, "heads' rows");
  if (const std::optional<int64_t> number = ParseCount(word); number > 0) return number;
  return Stated(config, word);
}

}  // namespace tensorhaul::model
