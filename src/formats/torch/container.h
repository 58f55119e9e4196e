#pragma once

#include <memory>
#include <optional>
#include <string>
#include <unordered_map>

#include "formats/containers/pickle/reader.h"
#include "formats/containers/zip/reader.h"

namespace tensorhaul::formats::torch {

// A record of our own, which torch ignores: a JSON object of strings.
inline constexpr std::string_view kMetadataRecord = "tensorhaul_metadata.json";

// The bytes behind one or more tensors.
struct Storage {
  zip::Contents contents{};
  DType dtype = DType::kU8;
  bool big_endian = false;
};

// What surrounds the pickle of a torch.save: a zip archive, the legacy layout, or nothing.
class Container {
 public:
  Container(const io::Extent& bytes, std::shared_ptr<zip::Inflater> inflater);

  const std::string& path() const { return bytes_.source->name(); }
  const pickle::Document& document() const { return *pickle_.document; }

  // What our writer stored beside the pickle, such as a quantization config.
  std::map<std::string, std::string> ReadMetadata() const;

  // The storage that a node of the document stands for, or nothing if it is no storage.
  std::optional<Storage> FindStorage(const pickle::Node& node);

  // Counts work on the tensors inside tensors. Throws once it is out of proportion to the pickle.
  void ChargeInnerTensors(int64_t steps);

 private:
  struct Pickle {
    std::unique_ptr<const std::string> bytes;
    std::optional<pickle::Document> document;
  };

  void OpenZip();
  void OpenLegacy(int64_t at);
  // Reads the pickle that starts at `at`, and moves `at` past it.
  Pickle NextPickle(int64_t& at) const;
  Storage Resolve(const pickle::Node& id);
  Storage Embedded(const pickle::Node& bytes);

  io::Extent bytes_;
  std::shared_ptr<zip::Inflater> inflater_;
  Pickle pickle_;
  std::optional<zip::Archive> archive_;
  std::string root_;
  bool big_endian_ = false;
  int64_t inner_steps_ = 0;
  std::unordered_map<std::string, zip::Contents> by_key_;
  std::unordered_map<const pickle::Node*, Storage> embedded_;
};

}  // namespace tensorhaul::formats::torch
