#include "quant/scheme.h"

#include <algorithm>
#include <cstring>

#include "base/dtypes.h"
#include "base/fail.h"
#include "kernels/cast.h"

namespace tensorhaul::quant {

namespace {

// A short hash of a name's last bytes.
uint16_t EndingOf(std::string_view name) {
  std::array<uint64_t, 2> words{};
  if (name.size() < sizeof(words)) return 0;
  std::memcpy(words.data(), &name[name.size() - sizeof(words)], sizeof(words));
  return ((std::rotl(words[0], 29) ^ words[1]) * 0x9E3779B97F4A7C15) >> 48;
}

}  // namespace

RecogniserInput::RecogniserInput(const Catalog& catalog, const Config& config,
                                 const RecogniseOptions& options)
    : catalog_(catalog), config_(config), options_(options), by_name_(catalog.tensors.size()) {
  for (const StoredPtr& tensor : catalog.tensors) {
    by_name_.Insert(tensor->name, &tensor);
    endings_.set(EndingOf(tensor->name));
  }
  const auto comfy = catalog.metadata.find(kComfyMetadataKey);
  if (comfy == catalog.metadata.end()) return;
  comfy_ = Json::Parse(comfy->second, catalog.path + " (its _quantization_metadata)");
  for (const Json::Member& layer : comfy_["layers"].members()) {
    comfy_layers_[layer.key] = &layer.value;
  }
}

StoredPtr RecogniserInput::Find(std::string_view base, std::string_view suffix) const {
  if (!endings_[EndingOf(probe_.assign(base).append(suffix))]) return nullptr;
  const auto* const found = by_name_.Find(probe_);
  return found == nullptr ? nullptr : **found;
}

const std::string& RecogniserInput::FileOf(const StoredTensor& tensor) const {
  return tensor.file(catalog_.path);
}

StoredPtr RecogniserInput::Require(const StoredTensor& codes, std::string_view base,
                                   std::string_view suffix) const {
  if (StoredPtr found = Find(base, suffix)) return found;
  Fail(ErrorKind::kCorrupt, FileOf(codes), "tensor {} holds {} codes, but {} is missing; {}",
       Quoted(codes.name), DTypeName(codes.dtype), Quoted(std::string(base).append(suffix)),
       kAsStored);
}

void RecogniserInput::Expect(const StoredTensor& tensor, const Dims& shape,
                             std::optional<DType> dtype) const {
  if (tensor.shape == shape && (dtype ? tensor.dtype == dtype : IsScaleType(tensor.dtype))) return;
  FailMisfit(tensor, fmt::format("{} of shape {}", dtype ? DTypeName(*dtype) : "a float tensor",
                                 FormatDims(shape)));
}

void RecogniserInput::FailMisfit(const StoredTensor& tensor, std::string_view needed) const {
  Fail(ErrorKind::kCorrupt, FileOf(tensor),
       "tensor {} is {} of shape {}, but its weight needs {}; {}", Quoted(tensor.name),
       DTypeName(tensor.dtype), FormatDims(tensor.shape), needed, kAsStored);
}

std::string RecogniserInput::ReadVector(const StoredTensor& tensor) const {
  constexpr int64_t kMostBytes = 1 << 16;
  if (tensor.shape.size() > 1 || tensor.size_bytes() > kMostBytes || !tensor.unreadable.empty()) {
    FailMisfit(tensor, "a readable vector of at most 64 KiB");
  }
  const int64_t width = ElementSize(tensor.dtype);
  std::string bytes(tensor.size_bytes(), '\0');
  for (const Chunk& listed : tensor.chunks) {
    const Chunk& chunk = listed.Located();
    const int64_t count = ElementCount(chunk.box.shape);
    const int64_t stride = tensor.shape.empty() ? 1 : chunk.strides[0];
    const int64_t run = stride == 1 ? count : 1;
    auto* const out = reinterpret_cast<std::byte*>(bytes.data()) +
                      (tensor.shape.empty() ? 0 : chunk.box.origin[0] * width);
    for (int64_t i = 0; i < count; i += run) {
      chunk.source->ReadAt(chunk.offset + (i * stride * width),
                           std::span(out + (i * width), run * width));
    }
    if (chunk.fixups.swap_bytes) kernels::SwapBytes(tensor.dtype, out, count);
    if (chunk.fixups.negate) kernels::Negate(tensor.dtype, out, count);
  }
  return bytes;
}

Dims RecogniserInput::ReadIntegers(const StoredTensor& tensor) const {
  if (tensor.dtype < DType::kU8 || tensor.dtype > DType::kI64) FailMisfit(tensor, "integers");
  const std::string bytes = ReadVector(tensor);
  Dims values(ElementCount(tensor.shape));
  if (!values.empty() &&
      !kernels::Cast(tensor.dtype, reinterpret_cast<const std::byte*>(bytes.data()), DType::kI64,
                     reinterpret_cast<std::byte*>(values.data()), std::ssize(values))) {
    FailMisfit(tensor, "smaller integers");
  }
  return values;
}

Json RecogniserInput::ReadJson(const StoredTensor& tensor) const {
  if (tensor.dtype != DType::kU8) FailMisfit(tensor, "JSON text as uint8");
  return Json::Parse(ReadVector(tensor),
                     fmt::format("{} (tensor {})", FileOf(tensor), Quoted(tensor.name)));
}

void RecogniserInput::Forbid(std::string_view base, std::string_view suffix) const {
  if (const StoredPtr found = Find(base, suffix)) {
    FailUnsupported(FileOf(*found), "a quantized weight has the tensor " + Quoted(found->name));
  }
}

Dims RecogniserInput::Unpacked(const StoredTensor& codes, size_t axis, int64_t per_element) const {
  if (!CheckedByteCount(codes.shape, 8 * per_element)) FailMisfit(codes, "a smaller shape");
  Dims shape = codes.shape;
  shape[axis] *= per_element;
  return shape;
}

void FailUnsupported(const std::string& path, const std::string& what) {
  Fail(ErrorKind::kUnsupported, path, "{}, which tensorhaul cannot dequantize; {}", what,
       kAsStored);
}

bool IsScaleType(DType dtype) { return IsWideFloat(dtype) && dtype != DType::kF64; }

std::optional<ScaleBlock> ParseBlock(const Json& sizes) {
  const auto& items = sizes.members();
  if (!sizes.is_array() || items.size() != 2) return std::nullopt;
  const ScaleBlock block = {items[0].value.AsInt().value_or(0), items[1].value.AsInt().value_or(0)};
  return std::ranges::min(block) > 0 ? std::optional(block) : std::nullopt;
}

Dims BlockFor(const Dims& shape, const ScaleBlock& block) {
  Dims sizes(shape.size(), 1);
  const int64_t matrix = std::min<int64_t>(std::ssize(shape), 2);
  for (int64_t back = 1; back <= matrix; ++back) {
    const int64_t size = block.end()[-back];
    sizes.end()[-back] = size == kWhole ? std::max<int64_t>(shape.end()[-back], 1) : size;
  }
  return sizes;
}

Dims GridFor(const Dims& shape, const ScaleBlock& block) {
  Dims grid = BlockFor(shape, block);
  for (size_t d = 0; d < grid.size(); ++d) grid[d] = CeilDiv(shape[d], grid[d]);
  return grid;
}

Dims WholeBlock(const Dims& shape) {
  Dims block = shape;
  for (int64_t& size : block) size = std::max<int64_t>(size, 1);
  return block;
}

std::string BlockName(const ScaleBlock& block) {
  if (block == kPerTensor) return "per tensor";
  if (block == kPerChannel) return "per channel";
  if (block[0] == 1) return fmt::format("group {}", block[1]);
  return fmt::format("block {}x{}", block[0], block[1]);
}

std::optional<std::string> FitTensorOrRows(Encoding& weight) {
  const Dims& scales = weight.scales->shape;
  const int64_t count = ElementCount(scales);
  if (count != 1 && (scales.empty() || scales[0] != count || count != weight.shape[0])) return {};
  weight.block = WholeBlock(weight.shape);
  if (count != 1) weight.block[0] = 1;
  return BlockName(count == 1 ? kPerTensor : kPerChannel);
}

StoredPtr Transposed(const StoredPtr& tensor) {
  const auto swap = [](Dims& dims) { std::swap(dims.end()[-1], dims.end()[-2]); };
  const auto turn = [swap](Chunk chunk) {
    for (Dims* dims : {&chunk.box.origin, &chunk.box.shape, &chunk.strides}) {
      if (dims->size() > 1) swap(*dims);
    }
    return chunk;
  };
  auto turned = std::make_shared<StoredTensor>(*tensor);
  swap(turned->shape);
  for (Chunk& chunk : turned->chunks) {
    const auto turn_located = [turn](const std::vector<Chunk>& inputs) {
      return turn(inputs[0].Located());
    };
    chunk = chunk.locator ? Chunk::Derived(turn(chunk).box, {chunk}, turn_located) : turn(chunk);
  }
  return turned;
}

void RestoreConv1d(Weight& weight, const Config& config) {
  if (!config.has_conv1d || weight.encoding->shape.size() != 2) return;
  for (const char* name : {"c_attn.weight", "q_attn.weight", "c_proj.weight", "c_fc.weight"}) {
    if (weight.name.ends_with(name)) weight.transposed = !weight.transposed;
  }
}

PackedInts Nibbles(StoredPtr tensor, const CodeTable& table) {
  PackedInts codes(std::move(tensor), PackedInts::Packing::kAlongRows, {.bits = 4});
  codes.table = &table;
  return codes;
}

void SetGroupIndex(Encoding& weight, StoredPtr index, size_t axis, const RecogniserInput& input) {
  if (weight.shape.size() != 2) input.FailMisfit(*index, "to be a matrix to have one");
  input.Expect(*index, {weight.shape[axis]},
               index->dtype == DType::kI64 ? DType::kI64 : DType::kI32);
  if (weight.grid()[axis] > kMaxIndexedGroups) {
    FailUnsupported(input.FileOf(*index), fmt::format("tensor {} indexes more than {} groups",
                                                      Quoted(index->name), kMaxIndexedGroups));
  }
  weight.group_index = std::move(index);
  weight.group_axis = axis;
}

Weight MakeWeight(std::string name, std::string scheme, Encoding encoding,
                  std::initializer_list<StoredPtr> others) {
  encoding.others = others;
  std::vector<StoredPtr> stored = encoding.stored();
  return {std::move(name), std::move(scheme), std::make_shared<const Encoding>(std::move(encoding)),
          false, std::move(stored)};
}

}  // namespace tensorhaul::quant
