// One libFuzzer target for each parser, chosen by TENSORHAUL_FUZZ_TARGET. make_seeds.py writes
// inputs in the layouts that are described here.

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <set>

#include "base/crc.h"
#include "base/dtypes.h"
#include "base/fail.h"
#include "base/little_endian.h"
#include "base/text.h"
#include "extras/calls/layout.h"
#include "formats/containers/zip/reader.h"
#include "formats/dcp/reader.h"
#include "formats/registry.h"
#include "formats/safetensors_per_rank/shard_metadata.h"
#include "formats/torch_per_rank/reader.h"
#include "harness.h"
#include "io/memory_store.h"
#include "model/layouts/apply.h"
#include "model/lora/merge.h"
#include "remote.h"
#include "tensorhaul/inspect.h"
#include "tensorhaul/internal/pack.h"

namespace tensorhaul::fuzz {
namespace {

std::vector<io::SourcePtr> MakeSources(std::span<const std::string_view> parts) {
  std::vector<io::SourcePtr> sources;
  for (const std::string_view part : parts) sources.push_back(MakeSource(part));
  return sources;
}

// A whole file; or a header without its length and then the data, for one file or for each rank.
void Safetensors(std::string_view input) {
  const auto parts = Split(input);
  std::vector<io::SourcePtr> files;
  for (size_t i = 0; i + 1 < parts.size(); i += 2) {
    const uint64_t length = parts[i].size();
    const std::string file(reinterpret_cast<const char*>(&length), sizeof length);
    files.push_back(MakeSource(file + std::string(parts[i]) + std::string(parts[i + 1])));
  }
  Exercise(files.size() > 1 ? formats::safetensors_per_rank::Join(files, "input")
                            : formats::ReadFile(files.empty() ? MakeSource(input) : files[0]));
}

// An archive. A checksum of zero counts as none, which lets edits through to what lies behind.
void Zip(std::string_view input) {
  namespace zip = formats::zip;
  const io::SourcePtr file = MakeSource(input);
  const zip::Archive archive(io::Extent::Whole(file), std::make_shared<zip::Inflater>());
  for (const std::string_view entry : Split(input, zip::kCentralMagic)) {
    constexpr size_t kNameSizeAt = 24;
    constexpr size_t kNameAt = 42;
    if (entry.size() < kNameAt) continue;
    const std::string name(entry.substr(kNameAt, ReadLittle(entry.substr(kNameSizeAt, 2))));
    if (archive.Has(name)) Accepts([&] { archive.Read(name, 1 << 20); });
  }
  Exercise(formats::ReadFile(file));
}

// One torch.save file, or each rank's. The legacy layout has neither checksums nor offsets.
void Pickle(std::string_view input) {
  const auto files = MakeSources(Split(input));
  Exercise(files.size() > 1 ? formats::torch_per_rank::Merge(files, "input")
                            : formats::ReadFile(files[0]));
}

// For each rank, its metadata and then its data file.
void Dcp(std::string_view input) {
  const auto files = MakeSources(Split(input));
  std::vector<io::SourcePtr> metadata;
  for (size_t i = 0; i < files.size(); i += 2) metadata.push_back(files[i]);
  Exercise(formats::dcp::Open(metadata, "input", [&](const std::string& name) {
    const size_t rank = name.starts_with("__1") ? 1 : 0;
    return files[std::min((2 * rank) + 1, files.size() - 1)];
  }));
}

// A folder: each file's name, and then its bytes.
void Folder(std::string_view input) {
  const auto parts = Split(input);
  const auto store = io::MakeMemoryStore();
  const auto output = store->Begin("run", io::Output::Kind::kFolder);
  std::set<std::string_view> names;
  for (size_t i = 0; i + 1 < parts.size(); i += 2) {
    // No real store lists an empty name.
    if (!names.insert(parts[i]).second || Contains(fmt::format("/{}/", parts[i]), "//")) return;
    const auto file = output->Create(parts[i]);
    file->WriteAt(0, io::AsBytes(parts[i + 1]));
    file->Finish();
  }
  output->Publish({});
  const auto in_turn = [](int64_t count, const auto& read) {
    for (int64_t i = 0; i < count; ++i) read(i);
  };
  formats::ReadCheckpoint({*store, "run"}, {}, in_turn,
                          [](Catalog catalog) { Exercise(std::move(catalog)); });
  const io::ScopedMount mount("run", store);
  const InspectResult result = Examine("run", {.job = {.threads = 1}});
  Require(Accepts([&] { Json::Parse(result.Report(ReportStyle::kJson), "report"); }),
          "a report is JSON");
  const std::string text =
      result.Report(ReportStyle::kText, {.width = static_cast<int>(input.size() % 100)});
  for (const std::string_view line : Split(text, "\n"))
    Require(Printable(line) == line, "a report is safe to print");
}

// From "NAME DTYPE SIZE...", with bytes that repeat `pattern`. Null if that is no tensor.
StoredPtr MakeTensor(std::span<const std::string_view> words, std::string_view pattern) {
  const auto dtype = words.size() > 1 ? DTypeFromName(words[1]) : std::nullopt;
  if (!dtype || IsBitPacked(*dtype)) return nullptr;
  Dims shape;
  for (const std::string_view word : words.subspan(2)) {
    std::from_chars(word.data(), word.data() + word.size(), shape.emplace_back());
  }
  const auto size = CheckedByteCount(shape, ElementSize(*dtype));
  if (!size) return nullptr;
  return std::make_shared<StoredTensor>(
      StoredTensor::Dense(std::string(words[0]), *dtype, shape, MakeSource(pattern, *size), 0));
}

// config.json, then the tensors: each is a line that declares it, and its first bytes. A line of
// one word is a key of the file's metadata.
void Quantization(std::string_view input) {
  const auto parts = Split(input);
  Catalog catalog;
  catalog.config = Json::Parse(parts[0], "config.json");
  const std::string dumped = catalog.config.Dump(2);
  Require(Accepts([&] { Require(Json::Parse(dumped, "").Dump(2) == dumped, "JSON is kept"); }),
          "JSON that we write can be read");
  std::set<std::string_view> names;
  for (const std::string_view part : std::span(parts).subspan(1)) {
    const std::string_view line = part.substr(0, part.find('\n'));
    const std::string_view rest = part.substr(std::min(part.size(), line.size() + 1));
    const auto words = Split(line, " ");
    if (words.size() == 1) catalog.metadata.emplace(line, rest);
    const auto tensor = MakeTensor(words, rest);
    if (tensor != nullptr && names.insert(words[0]).second) catalog.tensors.push_back(tensor);
  }
  Exercise(std::move(catalog));
}

// config.json, a layout's table or an adapter's config, and then a line for each tensor.
void Model(std::string_view input) {
  constexpr int64_t kMostElements = 1 << 12;
  const auto parts = Split(input);
  if (parts.size() != 3) return;
  Json config = Json::Parse(parts[0], "config.json");
  const Json own = Json::Parse(parts[1], "own.json");
  std::vector<views::LogicalTensor> tensors;
  model::Listing listing;
  std::set<std::string> names;
  for (const std::string_view line : Split(parts[2], "\n")) {
    const StoredPtr tensor = MakeTensor(Split(line, " "), line);
    if (tensor == nullptr || ElementCount(tensor->shape) > kMostElements ||
        !names.insert(tensor->name).second)
      continue;
    tensors.push_back(views::LogicalTensor::Of(tensor));
    listing.push_back({tensor->name, tensor->shape});
  }
  if (own["rules"].is_null()) {
    std::vector<std::string> warnings;
    const auto adapter = model::AdapterTensors::TakeFrom(tensors);
    Exercise(model::MergeLora(tensors, adapter, {own, "own.json"}, config, warnings));
    return;
  }
  const auto table = model::LayoutTable::FromJson(own, config, "own.json");
  const auto made = model::ApplyLayout(table, config, tensors).made;
  Exercise(made);
  Exercise(model::ApplyLayoutBackwards(table, config, made, listing).made);
}

// Reads every byte that an item points to.
struct Toucher {
  void operator()(const auto& /*scalar*/) const {}
  void operator()(pack::Bytes bytes) const { Crc32(std::vector(bytes.begin(), bytes.end())); }
  void operator()(std::string_view text) const { (*this)(io::AsBytes(text)); }
  void operator()(const pack::List& list) const {
    for (const pack::Item& item : list) std::visit(*this, item.value);
  }
  void operator()(const pack::Map& map) const {
    Require(map.keys.size() == map.values.size(), "each key has a value");
    (*this)(map.keys);
    (*this)(map.values);
  }
  void operator()(const pack::Array& array) const {
    (*this)(array.bytes);
    const auto dtype = DTypeFromName(array.dtype);
    if (!dtype || IsBitPacked(*dtype)) return;
    Require(CheckedByteCount(array.view().shape, ElementSize(*dtype)) == std::ssize(array.bytes),
            "an array has the bytes of its shape");
  }
  void operator()(const pack::Nested& nested) const {
    std::ranges::for_each(nested.components, *this);
    const internal::JaggedLayout layout = internal::LayOutJagged(nested);
    size_t size = 0;
    for (const pack::Array& component : nested.components) size += component.bytes.size();
    std::vector<std::byte> values(size);
    internal::JoinComponents(nested, layout, values, {.threads = 1});
  }
  void operator()(const pack::Pickle& pickle) const {
    (*this)(pickle.bytes);
    pickle.TypeName();
    internal::InertValueOf(pickle);
  }
};

// A packed buffer, or its frames.
void Packed(std::string_view input) {
  std::vector<std::vector<std::byte>> copies;
  for (const std::string_view part : Split(input)) {
    copies.emplace_back(io::AsBytes(part).begin(), io::AsBytes(part).end());
  }
  const std::vector<pack::Bytes> frames(copies.begin(), copies.end());
  std::visit(Toucher(), (frames.size() > 1 ? pack::Decode(frames) : pack::Unpack(frames[0])).value);
}

// A module's index, and then the record of one call.
void Calls(std::string_view input) {
  const auto parts = Split(input);
  const auto store = io::MakeMemoryStore();
  const auto output = store->Begin("index", io::Output::Kind::kFile);
  const auto file = output->Create({});
  file->WriteAt(0, io::AsBytes(parts[0]));
  file->Finish();
  output->Publish({});
  Accepts([&] { calls::Index::Read({*store, "index"}); });
  for (const auto& entry : calls::Record::Parse(parts.back(), *MakeSource("x", 4096)).tensors) {
    if (ElementCount(entry.shape) == 0) continue;
    Require(
        StridedExtent(entry.shape, entry.strides) * ElementSize(entry.dtype) == entry.elements.size,
        "a tensor's strides span its bytes");
  }
}

struct Target {
  std::string_view name;
  void (*run)(std::string_view input);
};

constexpr auto kTargets = std::to_array<Target>({
    {"safetensors", Safetensors},
    {"zip", Zip},
    {"pickle", Pickle},
    {"dcp", Dcp},
    {"folder", Folder},
    {"quantization", Quantization},
    {"model", Model},
    {"packed", Packed},
    {"calls", Calls},
#ifdef TENSORHAUL_FUZZES_REMOTE
    {"remote", Remote},
#endif
});

const Target& ChosenTarget() {
  const char* const name = std::getenv("TENSORHAUL_FUZZ_TARGET");
  const auto* target = std::ranges::find(kTargets, name != nullptr ? name : "", &Target::name);
  Require(target != kTargets.end(), "TENSORHAUL_FUZZ_TARGET names a target");
  return *target;
}

}  // namespace
}  // namespace tensorhaul::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const auto run = tensorhaul::fuzz::ChosenTarget().run;
  tensorhaul::fuzz::Accepts([&] { run({reinterpret_cast<const char*>(data), size}); });
  return 0;
}
