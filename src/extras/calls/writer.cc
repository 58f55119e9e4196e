#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <unordered_set>

#include "base/fail.h"
#include "base/text.h"
#include "exec/reader.h"
#include "extras/calls/blob_writer.h"
#include "tensorhaul/internal/calls.h"

namespace tensorhaul::internal {
namespace {

constexpr size_t kLongestFileName = 255;

// A kernel may round differently for other strides, so their order is kept, and so are repeats.
calls::TensorEntry Store(const ConstTensorView& tensor, calls::BlobWriter& data,
                         const JobOptions& job) {
  const Dims& shape = tensor.shape;
  const Dims strides = tensor.strides.empty() ? RowMajorStrides(shape) : tensor.strides;
  calls::TensorEntry entry{tensor.dtype, shape, strides};
  if (ElementCount(shape) == 0) return entry;
  std::vector<size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::erase_if(order, [&](size_t d) { return strides[d] == 0 || shape[d] == 1; });
  std::ranges::stable_sort(order, std::greater(), [&](size_t d) { return strides[d]; });
  ConstTensorView own{tensor.data, tensor.dtype};
  for (const size_t d : order) {
    own.shape.push_back(shape[d]);
    own.strides.push_back(strides[d]);
  }
  const Dims dense = RowMajorStrides(own.shape);
  for (size_t i = 0; i < order.size(); ++i) entry.strides[order[i]] = dense[i];

  std::optional<Tensor> gathered;
  if (dense != own.strides) {
    const auto source =
        views::LogicalTensor::Of(std::make_shared<StoredTensor>(StoredTensor::InMemory("", own)));
    plan::Plan plan;
    plan::AddRead(plan, source, SelectAll(own.shape),
                  gathered.emplace(own.dtype, own.shape).view());
    exec::RunPlan(std::move(plan), {}, job);
  }
  const auto* const first = static_cast<const std::byte*>(gathered ? gathered->data() : own.data);
  entry.elements = data.Add(std::span(first, ElementCount(own.shape) * ElementSize(own.dtype)));
  return entry;
}

// The data files that no index will name once those of `arriving` have replaced their namesakes.
io::EntryNames UnusedData(const io::Location& folder, const std::vector<std::string>& arriving) {
  if (!folder.IsFolder()) return {};
  const std::unordered_set<std::string> replaced(arriving.begin(), arriving.end());
  const std::vector<std::string> names = folder.List();
  io::EntryNames unused;
  for (const std::string& name : names) {
    if (calls::IsDataName(name)) unused.insert(name);
  }
  for (const std::string& name : names) {
    if (unused.empty() || !calls::ModuleOfIndex(name) || replaced.contains(name)) continue;
    try {
      unused.erase(calls::Index::Read(folder / name).data_name);
    } catch (const Error&) {
      // It may yet be mended, and then need any of them.
      return {};
    }
  }
  return unused;
}

}  // namespace

std::vector<std::string> OutermostMatches(const std::string& pattern,
                                          const std::vector<std::string>& module_names) {
  std::unordered_set<std::string_view> matching;
  for (const std::string& name : module_names) {
    // The model itself has the empty name, and would hide all others.
    if (name.empty() ? pattern.empty() : MatchGlob(pattern, name).has_value())
      matching.insert(name);
  }
  std::vector<std::string> outermost;
  for (const std::string& name : module_names) {
    bool is_wanted = matching.contains(name);
    for (size_t dot = name.find('.'); is_wanted && dot != std::string::npos;
         dot = name.find('.', dot + 1)) {
      is_wanted = !matching.contains(std::string_view(name).substr(0, dot));
    }
    if (is_wanted) outermost.push_back(name);
  }
  return outermost;
}

struct CallWriter::Draft {
  explicit Draft(io::Location location)
      : folder(std::move(location)),
        output(folder.store().Begin(folder.key(), io::Output::Kind::kFolder)) {}

  const io::Location folder;
  const std::unique_ptr<io::Output> output;
  const std::string data_name = calls::NewDataName();
  calls::BlobWriter data{output->Create(data_name)};
  std::map<std::string, std::vector<calls::Blob>> records;  // By module.
  const pid_t process = getpid();
};

CallWriter::CallWriter(const std::filesystem::path& folder, const JobOptions& job) : job_(job) {
  const io::Location location = io::Locate(folder);
  folder_ = location.key();
  if (location.store().is_remote()) {
    Fail(ErrorKind::kUnsupported, folder_, "a recording grows, so it cannot be written to a URL");
  }
  location.store().Recover(folder_, io::Output::Kind::kFolder);
  if (location.Exists() && !location.IsFolder()) {
    Fail(ErrorKind::kExists, folder_, "is no folder, so calls cannot be recorded in it");
  }
  draft_ = std::make_unique<Draft>(location);
}

CallWriter::~CallWriter() { Discard(); }

CallWriter::Draft& CallWriter::OpenDraft() {
  if (!draft_) Fail(ErrorKind::kInvalidArgument, folder_, "the writer is closed");
  if (draft_->process != getpid()) {
    Fail(ErrorKind::kInvalidArgument, folder_, "the writer belongs to another process");
  }
  return *draft_;
}

void CallWriter::AddModule(const std::string& module) {
  Draft& draft = OpenDraft();
  if (draft.records.contains(module)) return;
  if (calls::IndexName(module).size() > kLongestFileName) {
    Fail(ErrorKind::kInvalidArgument, folder_, "the name of module {} is too long for a file",
         Quoted(module));
  }
  draft.records.try_emplace(module);
}

void CallWriter::Append(const std::string& module, Value arguments,
                        std::span<const ConstTensorView> tensors) {
  AddModule(module);
  try {
    calls::Record record{std::move(arguments)};
    for (const ConstTensorView& tensor : tensors) {
      record.tensors.push_back(Store(tensor, draft_->data, job_));
    }
    const std::string bytes = std::move(record).Dump();
    draft_->records[module].push_back(draft_->data.Add(io::AsBytes(bytes)));
  } catch (...) {
    Discard();
    throw;
  }
}

void CallWriter::Commit() {
  OpenDraft();
  const std::unique_ptr<Draft> draft = std::move(draft_);
  if (draft->records.empty())
    Fail(ErrorKind::kInvalidArgument, folder_, "there is no call to save");
  draft->data.Finish();
  for (auto& [module, records] : draft->records) {
    const calls::Index index{module, draft->data_name, draft->data.size(), std::move(records)};
    const std::unique_ptr<io::OutputFile> file = draft->output->Create(calls::IndexName(module));
    file->WriteAt(0, io::AsBytes(index.Dump()));
    file->Finish();
  }
  draft->output->Publish(
      {.check = [&] { return UnusedData(draft->folder, draft->output->Entries()); }});
}

void CallWriter::Discard() {
  // A forked child must leave its parent's unfinished files alone.
  if (draft_ && draft_->process != getpid()) std::ignore = draft_.release();
  draft_.reset();
}

}  // namespace tensorhaul::internal
