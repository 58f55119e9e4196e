#include "harness.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <unordered_set>

#include "api/checkpoint_state.h"
#include "base/fail.h"
#include "catalog/value_tree.h"
#include "tensorhaul/tree.h"

namespace tensorhaul::fuzz {
namespace {

// These keep a run short, whatever sizes the input declares.
constexpr size_t kMostTensors = 12;
constexpr size_t kMostChunks = 64;
constexpr int64_t kMostElements = 4096;

class RepeatingSource final : public io::Source {
 public:
  RepeatingSource(std::string_view pattern, int64_t size) : pattern_(pattern), size_(size) {
    if (pattern_.empty()) pattern_ = '\0';
  }

  const std::string& name() const override { return name_; }
  int64_t size() const override { return size_; }

  void ReadAt(int64_t offset, std::span<std::byte> out) const override {
    CheckRange(offset, std::ssize(out));
    for (size_t at = offset % pattern_.size(); !out.empty(); at = 0) {
      const size_t count = std::min(out.size(), pattern_.size() - at);
      std::memcpy(out.data(), pattern_.data() + at, count);
      out = out.subspan(count);
    }
  }

 private:
  std::string name_ = "input";
  std::string pattern_;
  int64_t size_;
};

void CheckChunk(const Chunk& chunk, const StoredTensor& tensor) {
  const size_t rank = tensor.shape.size();
  Require(chunk.box.origin.size() == rank && chunk.strides.size() == rank, "a chunk has its rank");
  Require(Intersect(chunk.box, Box::Whole(tensor.shape)) == chunk.box, "a chunk is in its tensor");
  const int64_t end =
      chunk.offset + (StridedExtent(chunk.box.shape, chunk.strides) * ElementSize(tensor.dtype));
  Require(chunk.offset >= 0 && end <= chunk.source->size(), "a chunk is in its source");
  const auto& record = chunk.record;
  Require(!record || (chunk.offset >= record->offset && end <= record->offset + record->size),
          "a chunk is in its record");
}

// Returns false if a chunk that is found late turns out to be damaged, or there are too many.
bool CheckChunks(const StoredTensor& tensor) {
  return tensor.chunks.size() <= kMostChunks && Accepts([&] {
           int64_t covered = 0;
           for (const Chunk& chunk : tensor.chunks) {
             CheckChunk(chunk.Located(), tensor);
             covered += ElementCount(chunk.box.shape);
           }
           Require(covered == (tensor.unreadable.empty() ? ElementCount(tensor.shape) : 0),
                   "chunks cover their tensor");
         });
}

// All of a small tensor. Of a large one the far corner, where a wrong offset leads outside.
Selection Corner(const Dims& shape) {
  Selection corner(shape.size());
  int64_t room = kMostElements;
  for (size_t d = shape.size(); d-- > 0;) {
    const int64_t count = std::min(shape[d], room);
    corner[d] = {{shape[d] - count, shape[d]}};
    room /= std::max<int64_t>(count, 1);
  }
  return corner;
}

void Read(const Checkpoint& checkpoint, const views::LogicalTensor& tensor) {
  if (!std::ranges::all_of(tensor.stored, [](const auto& s) { return CheckChunks(*s); })) return;
  const Selection corner = Corner(tensor.shape);
  const Dims shape = SelectedShape(corner);
  std::vector<std::byte> out(ElementCount(shape) * ElementSize(tensor.dtype));
  const ReadRequest request{tensor.name, {out.data(), tensor.dtype, shape}, corner};
  try {
    checkpoint.Read({&request, 1}, {.threads = 1});
  } catch (const Error& error) {
    Require(error.kind() != ErrorKind::kTruncated, error.what());
  }
}

}  // namespace

std::vector<std::string_view> Split(std::string_view input, std::string_view separator) {
  std::vector<std::string_view> parts;
  for (size_t end = 0; (end = input.find(separator)) != std::string_view::npos;) {
    parts.push_back(input.substr(0, end));
    input.remove_prefix(end + separator.size());
  }
  parts.push_back(input);
  return parts;
}

void Require(bool holds, std::string_view promise) {
  if (holds) return;
  fmt::print(stderr, "broken promise: {}\n", promise);
  std::abort();
}

bool Accepts(const std::function<void()>& step) {
  try {
    step();
    return true;
  } catch (const Error& error) {
    Require(Printable(error.what()) == error.what(), "a message is safe to print");
    return false;
  }
}

io::SourcePtr MakeSource(std::string_view pattern, int64_t size) {
  constexpr int64_t kMostInMemory = 1 << 16;
  auto file = std::make_shared<RepeatingSource>(pattern, size);
  if (pattern.size() % 2 == 0 || size > kMostInMemory) return file;
  const auto bytes = std::make_shared<std::vector<std::byte>>(size);
  file->ReadAt(0, *bytes);
  return io::WrapMemory(*bytes, file->name(), bytes);
}

io::SourcePtr MakeSource(std::string_view bytes) { return MakeSource(bytes, std::ssize(bytes)); }

void Exercise(std::vector<views::LogicalTensor> tensors) {
  tensors.resize(std::min(tensors.size(), kMostTensors));
  const Checkpoint checkpoint =
      api::Composed(std::make_shared<api::OpenedCheckpoint>(), std::move(tensors));
  for (const views::LogicalTensor& tensor : checkpoint.state().tensors) Read(checkpoint, tensor);
}

void Exercise(Catalog catalog) {
  std::unordered_set<std::string_view> names;
  for (const StoredPtr& tensor : catalog.tensors) {
    Require(names.insert(tensor->name).second, "names are unique");
  }
  api::OpenedCheckpoint source{std::move(catalog), {}};
  source.quantization = quant::Recognise(source.catalog, {});
  const bool dequantize = !source.quantization.problem;
  const Checkpoint checkpoint = api::CheckpointOf(std::move(source), dequantize);
  const auto& tensors = checkpoint.state().tensors;
  for (size_t i = 0; i < std::min(tensors.size(), kMostTensors); ++i) Read(checkpoint, tensors[i]);
  if (checkpoint.state().source->catalog.tree == nullptr) return;
  Accepts([&] {
    PathsOfPlainValues(TreeOf(checkpoint));
    AliasesOf(checkpoint);
  });
}

}  // namespace tensorhaul::fuzz
