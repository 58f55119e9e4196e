#include "tensorhaul/internal/safetensors_file.h"

#include "api/checkpoint_state.h"
#include "api/output/pipeline.h"
#include "api/view.h"
#include "exec/job.h"
#include "formats/safetensors/header.h"
#include "formats/safetensors/writer.h"
#include "io/interruption.h"
#include "io/memory_store.h"

namespace tensorhaul::internal {
namespace {

namespace safetensors = formats::safetensors;

constexpr const char* kNameOfBytes = "<bytes>";

SafetensorsFile OpenOneFile(const io::SourcePtr& file) {
  safetensors::Header header = safetensors::ReadHeader(file, 0, /*ends_source=*/true);
  api::OpenedCheckpoint source;
  source.catalog.format = "safetensors";
  source.catalog.path = file->name();
  for (const size_t position : header.by_offset) {
    source.catalog.tensors.push_back(
        std::make_shared<const StoredTensor>(std::move(header.tensors[position])));
  }
  return {api::CheckpointOf(std::move(source), /*dequantize=*/false),
          header.has_metadata ? SafetensorsMetadata(std::move(header.metadata)) : std::nullopt};
}

void SaveOneFile(NamedViews tensors, const SafetensorsMetadata& metadata, const io::Location& path,
                 const JobOptions& job) {
  const api::Destination target(path, formats::SafetensorsFileWriter(),
                                api::Destination::Replace::kCheckpoint);
  api::OutputSpec output;
  for (const auto& [name, view] : tensors) {
    views::LogicalTensor tensor = view.state().tensor;
    tensor.name = name;
    output.Add(std::move(tensor), view.state().tensor.dtype, 0);
  }
  if (metadata) output.metadata = *metadata;
  const std::vector<TensorSpec> specs = exec::SpecsOf(output.tensors);
  api::WritePlan plan = api::BeginPlan(target, specs, output);
  plan.files = exec::FilePlan::Of({safetensors::LayOut(specs, 0, specs.size(), output.metadata,
                                                       path.key(), metadata.has_value())});
  plan.producers = std::move(output.tensors);
  api::WriteOutput(target, std::move(plan), /*check_records=*/false, job);
}

}  // namespace

SafetensorsFile OpenSafetensorsFile(const std::filesystem::path& path, const JobOptions& job) {
  exec::Job opening(job, 0);
  const io::ScopedPoll waiting([&] { opening.Poll(); });
  return OpenOneFile(io::Locate(path).Open());
}

SafetensorsFile OpenSafetensorsBytes(std::span<const std::byte> bytes) {
  return OpenOneFile(io::WrapMemory(bytes, kNameOfBytes));
}

std::pair<std::string_view, Dims> SafetensorsEntry(const TensorInfo& info) {
  return safetensors::EntryOf(info.dtype, info.shape);
}

void SaveSafetensorsFile(NamedViews tensors, const SafetensorsMetadata& metadata,
                         const std::filesystem::path& path, const JobOptions& job) {
  SaveOneFile(tensors, metadata, io::Locate(path), job);
}

SharedBytes SaveSafetensorsBytes(NamedViews tensors, const SafetensorsMetadata& metadata,
                                 const JobOptions& job) {
  const io::Location place(*io::MakeMemoryStore(), kNameOfBytes);
  SaveOneFile(tensors, metadata, place, job);
  const io::SourcePtr file = place.Open();
  return {{file->memory(), static_cast<size_t>(file->size())}, file};
}

}  // namespace tensorhaul::internal
