#include "tensorhaul/save.h"

#include "jobs/target.h"

namespace tensorhaul {

WriteResult Save(std::span<const NamedTensor> tensors, const std::filesystem::path& destination,
                 const SaveOptions& options) {
  const jobs::Target target(destination, jobs::Target::Replace::kModel);
  jobs::Contents contents{.metadata = options.metadata, .max_shard_size = options.max_shard_size};
  for (const NamedTensor& tensor : tensors) {
    const auto stored = std::make_shared<const formats::StoredTensor>(
        formats::StoredTensor::InMemory(tensor.name, tensor.view));
    contents.parameters += ElementCount(stored->shape);
    contents.tensors.push_back(exec::ProduceTensor(views::LogicalTensor::Of(stored), stored->dtype,
                                                   std::ssize(contents.tensors)));
  }
  return target.Write(std::move(contents), false, options.job);
}

}  // namespace tensorhaul
