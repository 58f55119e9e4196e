#include "api/collective/holdings.h"

#include <algorithm>
#include <bit>
#include <set>

#include "api/ties.h"
#include "base/fail.h"
#include "catalog/value_tree.h"
#include "exec/scatter.h"
#include "plan/read_plan.h"
#include "views/held_boxes.h"

namespace tensorhaul::api {
namespace {

using Placed = GivenTensors::Placed;

class Nowhere final : public io::OutputFile {
 public:
  void Reserve(int64_t /*size*/) override {}
  void WriteAt(int64_t /*offset*/, std::span<const std::byte> /*bytes*/) override {}
  void Finish() override {}
};

uint32_t ChecksumOf(const Dims& numbers, uint32_t so_far) {
  return Crc32(std::as_bytes(std::span(numbers)), so_far);
}

uint32_t ChecksumOf(const Value& value) {
  Dims parts;
  for (const Value& item : value.items) parts.push_back(ChecksumOf(item));
  // The order of a set of strings differs from one Python process to the next.
  if (value.kind == Value::Kind::kSet) std::ranges::sort(parts);
  for (const Value& item : value.attributes) parts.push_back(ChecksumOf(item));
  parts.insert(parts.end(), {static_cast<int64_t>(value.kind), value.integer,
                             std::bit_cast<int64_t>(value.real)});
  return ChecksumOf(parts, Crc32(io::AsBytes(value.text)));
}

std::string PathMessage(const std::vector<Value>& path) {
  MessageWriter message;
  for (const Value& key : path) {
    key.kind == Value::Kind::kInt ? message.Int(1 + key.integer) : message.Int(0).String(key.text);
  }
  return message.Finish();
}

int64_t BytesOf(const Placed& placed, const Dims& shape) {
  return ElementCount(shape) * ElementSize(placed.dtype);
}

}  // namespace

Holdings::Holdings(const internal::RankSave::Input& input, Format format) : input_(input) {
  const std::string path = input.destination.string();
  for (size_t i = 0; i < input.held.size(); ++i) held_[input.held[i].stored()] = i;
  GivenTensors given(path);
  given.Add(input.views, input.options.job);
  verifies_ = given.verifies();
  Value tree = input.tree;
  tensors_ = given.Place(tree, format, input.options);
  std::vector<std::string> names;
  for (const Placed& placed : tensors_) {
    plan::FailIfUnreadable(placed.tensor);
    names.push_back(placed.tensor.name);
    if (!by_name_.emplace(placed.tensor.name, &placed).second) {
      Fail(ErrorKind::kInvalidArgument, path, "two tensors would be named {}",
           Quoted(names.back()));
    }
  }
  flat_ = formats::dcp::Flatten(format == Format::kDcp ? tree : Value::Dict(), names);
  for (formats::dcp::FlatItem& item : flat_.items) {
    const bool is_tensor = item.value.kind == Value::Kind::kTensor;
    numbers_.push_back(is_tensor ? AddTensor(*by_name_.at(item.value.text)) : AddValue(item));
  }
}

Holdings::Numbers Holdings::AddTensor(const Placed& placed) {
  Dims key = TieKey(placed.tensor);
  const bool can_be_tied = !key.empty();
  key.insert(key.end(), placed.tensor.shape.begin(), placed.tensor.shape.end());
  if (const auto tied = tied_.find(key); tied != tied_.end()) return tied->second;
  Numbers numbers{.first = std::ssize(pieces_)};
  for (Box& box : views::HeldBoxes(placed.tensor)) pieces_.push_back({&placed, std::move(box)});
  numbers.end = std::ssize(pieces_);
  if (can_be_tied) tied_[std::move(key)] = numbers;
  return numbers;
}

Holdings::Numbers Holdings::AddValue(formats::dcp::FlatItem& item) {
  Piece piece{.value = &item.value};
  VisitTensors(item.value, "", [&](const Value& leaf, const std::string&) {
    const Placed& placed = *piece.inside.emplace_back(by_name_.at(leaf.text));
    const Dims& shape = placed.tensor.shape;
    if (ElementCount(shape) > 0 &&
        views::HeldBoxes(placed.tensor) != std::vector{Box::Whole(shape)}) {
      Fail(ErrorKind::kUnsupported, input_.destination.string(),
           "tensor {} is sharded, but lies in a tuple or an object, which DCP stores whole; put it "
           "in a dict or a list",
           Quoted(leaf.text));
    }
  });
  pieces_.push_back(std::move(piece));
  return {std::ssize(pieces_) - 1, std::ssize(pieces_)};
}

internal::Copies Holdings::CopiesOf(const views::LogicalTensor& tensor) const {
  std::optional<internal::Copies> common;
  for (const StoredPtr& stored : tensor.stored) {
    const auto held = held_.find(stored.get());
    if (held == held_.end()) return {};
    const internal::Copies& own = input_.held[held->second].copies();
    if (common.value_or(own) != own) return {};
    common = own;
  }
  return common.value_or(internal::Copies());
}

void Holdings::List(MessageWriter& manifest) const {
  for (const auto* types : {&flat_.lost_types.keys, &flat_.lost_types.tensors}) {
    manifest.Int(std::ssize(*types));
    for (const auto& [path, type] : *types) manifest.String(path).String(type);
  }
  for (size_t i = 0; i < flat_.items.size(); ++i) {
    const auto& [name, path, value] = flat_.items[i];
    const auto [first, end] = numbers_[i];
    manifest.String(name).String(PathMessage(path));
    if (value.kind != Value::Kind::kTensor) {
      int64_t bytes = 0;
      for (const Placed* one : pieces_[first].inside) bytes += BytesOf(*one, one->tensor.shape);
      const EntryKind kind = value.is_dict() ? EntryKind::kEmptyDict : EntryKind::kValue;
      manifest.Int(static_cast<int64_t>(kind)).Int(first).Int(bytes);
      continue;
    }
    const Placed& placed = *by_name_.at(value.text);
    const internal::Copies copies = CopiesOf(placed.tensor);
    manifest.Int(static_cast<int64_t>(EntryKind::kTensor)).Int(static_cast<int64_t>(placed.dtype));
    manifest.Ints(placed.tensor.shape).Int(copies.replica_set).Int(copies.is_buffer ? 1 : 0);
    manifest.Int(first).Int(end);
    for (int64_t number = first; number < end; ++number) manifest.Region(pieces_[number].box);
  }
}

Dims Holdings::Checksums(const Dims& numbers, const JobOptions& job) const {
  exec::Producers producers;
  int64_t bytes = 0;
  const auto add = [&](views::LogicalTensor tensor) {
    const DType dtype = tensor.dtype;
    bytes += tensor.size_bytes();
    producers.push_back(exec::ProduceTensor(std::move(tensor), dtype));
  };
  std::vector<size_t> ends;
  for (const int64_t number : numbers) {
    const Piece& one = piece(number);
    if (one.tensor != nullptr) add(views::Cropped(one.tensor->tensor, one.box));
    for (const Placed* placed : one.inside) add(placed->tensor);
    ends.push_back(producers.size());
  }
  std::vector<CrcAccumulator> crcs(producers.size());
  Nowhere nowhere;
  exec::IntegrityCheck integrity(false);
  exec::Scatter scatter(producers, integrity);
  for (size_t i = 0; i < crcs.size(); ++i) scatter.Add(i, {}, {&nowhere, 0, &crcs[i]});
  exec::Job reading(job, bytes);
  scatter.Run(reading);

  Dims checksums;
  for (size_t i = 0, next = 0; i < numbers.size(); ++i) {
    const Value* const value = piece(numbers[i]).value;
    uint32_t checksum = value != nullptr ? ChecksumOf(*value) : 0;
    for (; next < ends[i]; ++next) {
      checksum =
          ChecksumOf(producers[next]->input().shape, ChecksumOf({crcs[next].value()}, checksum));
    }
    checksums.push_back(checksum);
  }
  return checksums;
}

std::vector<size_t> Holdings::HeldIn(const Dims& numbers) const {
  std::set<size_t> positions;
  const auto add = [&](const Placed& placed) {
    for (const StoredPtr& stored : placed.tensor.stored) {
      if (const auto held = held_.find(stored.get()); held != held_.end())
        positions.insert(held->second);
    }
  };
  for (const int64_t number : numbers) {
    const Piece& one = piece(number);
    if (one.tensor != nullptr) add(*one.tensor);
    for (const Placed* placed : one.inside) add(*placed);
  }
  return {positions.begin(), positions.end()};
}

}  // namespace tensorhaul::api
