#include "exec/reader.h"

#include "base/crc.h"
#include "base/fail.h"
#include "extras/calls/layout.h"
#include "tensorhaul/internal/calls.h"

namespace tensorhaul::internal {
namespace {

[[noreturn]] void FailForLackOf(const std::string& module, const io::Location& folder) {
  std::vector<std::string> recorded;
  for (const std::string& name : folder.List()) {
    if (const auto other = calls::ModuleOfIndex(name)) recorded.emplace_back(*other);
  }
  Fail(ErrorKind::kNotFound, folder.key(), "holds no calls of module {}{}", Quoted(module),
       recorded.empty() ? ", nor of any other" : "; it has those of " + QuotedList(recorded));
}

views::LogicalTensor ElementsOf(const calls::TensorEntry& entry, std::string name,
                                const io::SourcePtr& data) {
  const auto& [offset, size, crc32] = entry.elements;
  StoredTensor stored = StoredTensor::Dense(std::move(name), entry.dtype,
                                            {size / ElementSize(entry.dtype)}, data, offset);
  for (Chunk& chunk : stored.chunks) {
    chunk.record = std::make_shared<ChecksummedRange>(ChecksummedRange{offset, size, crc32, size});
  }
  return views::LogicalTensor::Of(std::make_shared<StoredTensor>(std::move(stored)));
}

}  // namespace

struct CallReader::State {
  calls::Index index;
  io::SourcePtr data;
};

CallReader::CallReader(const std::filesystem::path& folder, const std::string& module) {
  const io::Location given = io::Locate(folder);
  auto state = std::make_shared<State>();
  given.store().ReadOneVersion(given.key(), [&](const io::Store& store) {
    const io::Location place(store, given.key());
    const io::Location file = place / calls::IndexName(module);
    if (!file.Exists()) FailForLackOf(module, place);
    state->index = calls::Index::Read(file);
    state->data = (place / state->index.data_name).Open();
  });
  const int64_t size = state->data->size();
  if (size != state->index.data_size) {
    Fail(size < state->index.data_size ? ErrorKind::kTruncated : ErrorKind::kCorrupt,
         state->data->name(), "has {} bytes, but {} were recorded; copy it again", size,
         state->index.data_size);
  }
  state_ = std::move(state);
}

int64_t CallReader::size() const { return std::ssize(state_->index.records); }
const std::string& CallReader::data_path() const { return state_->data->name(); }

Call CallReader::Read(int64_t position, const JobOptions& job) const {
  const io::SourcePtr& data = state_->data;
  const std::string which = fmt::format("call {} of {}", position, state_->index.module);
  if (position < 0 || position >= size()) {
    Fail(ErrorKind::kInvalidArgument, data->name(), "there is no {}", Printable(which));
  }
  const calls::Blob& place = state_->index.records[position];
  const std::string bytes = data->ReadString(place.offset, place.size);
  if (Crc32(io::AsBytes(bytes)) != place.crc32) {
    Fail(ErrorKind::kCorrupt, data->name(), "{} does not match its checksum", Printable(which));
  }
  calls::Record record = calls::Record::Parse(bytes, *data);

  Call call{std::move(record.arguments), {}};
  std::vector<views::LogicalTensor> sources;
  sources.reserve(record.tensors.size());
  plan::Plan plan;
  for (calls::TensorEntry& entry : record.tensors) {
    const views::LogicalTensor& source = sources.emplace_back(
        ElementsOf(entry, fmt::format("{}, tensor {}", which, sources.size()), data));
    call.tensors.push_back(
        {Tensor(entry.dtype, source.shape), std::move(entry.shape), std::move(entry.strides)});
    plan::AddRead(plan, source, SelectAll(source.shape), call.tensors.back().elements.view());
  }
  exec::RunPlan(std::move(plan), {.check_records = true, .fresh_memory = true}, job);
  return call;
}

}  // namespace tensorhaul::internal
