#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "tensorhaul/convert.h"

// Only for the Python extension: neither installed nor stable.
namespace tensorhaul::internal {

// What an inference server has built from a model's config, before it takes any weights.
struct ServedModel {
  enum class Head {
    kTied,     // It uses the input embedding, and would discard a head in the checkpoint.
    kOwn,      // It waits for a head, even if the config ties it.
    kUnknown,  // It has none, or the checkpoint is not its main one.
  };

  // It takes codes and scales. Otherwise quantized weights are dequantized for it.
  bool takes_codes = false;
  // It has parameters for codes, and would cast plain weights into them.
  bool needs_codes = false;
  Head head = Head::kUnknown;
  // A doubt that the tensors are its own is an error, and not a warning.
  bool is_strict = false;
};

// The tensors that Convert would write into a Hugging Face folder, with its warnings. Nothing is
// written. Throws if they cannot suit the model.
Checkpoint OpenToServe(const std::filesystem::path& path, ConvertOptions options,
                       const ServedModel& model);

// A model's config, tokenizer and other side files, by their relative paths. The small layers that
// sentence-transformers keeps in subfolders are among them, since servers read those by themselves.
std::map<std::string, std::string> ReadSideFiles(const std::filesystem::path& path,
                                                 const SourceOptions& options,
                                                 const JobOptions& job);

}  // namespace tensorhaul::internal
