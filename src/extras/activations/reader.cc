#include "exec/reader.h"

#include <unistd.h>

#include <algorithm>
#include <future>

#include "base/fail.h"
#include "exec/task_loop.h"
#include "formats/torch/reader.h"
#include "tensorhaul/activations.h"
#include "tensorhaul/value.h"

namespace tensorhaul {
namespace {

constexpr int64_t kMostRunBytes = int64_t{4} << 20;

bool TakesEachOnce(const std::vector<int64_t>& indices, int64_t rows) {
  if (std::ssize(indices) != rows) return false;
  std::vector<bool> taken(rows);
  for (const int64_t index : indices) {
    if (taken[index]) return false;
    taken[index] = true;
  }
  return true;
}

}  // namespace

struct ActivationReader::File {
  io::SourcePtr source;
  views::LogicalTensor tensor;
};

class ActivationBatches::Pass {
 public:
  Pass(std::shared_ptr<const ActivationReader::File> file, BatchOptions options)
      : file_(std::move(file)),
        options_(std::move(options)),
        rows_(options_.indices ? std::ssize(*options_.indices) : file_->tensor.shape[0]) {
    if (!options_.indices || TakesEachOnce(*options_.indices, file_->tensor.shape[0])) {
      integrity_.Expect(file_->tensor);
    }
    Schedule();
  }

  bool is_ours() const { return process_ == getpid(); }

  std::optional<Tensor> Next() {
    if (!is_ours()) {
      Fail(ErrorKind::kInvalidArgument, file_->source->name(),
           "this pass was started by another process; start one in this process");
    }
    if (failure_) std::rethrow_exception(failure_);
    if (!next_.valid()) return std::nullopt;
    try {
      Tensor batch = next_.get();
      Schedule();
      return batch;
    } catch (...) {
      failure_ = std::current_exception();
      throw;
    }
  }

 private:
  // Consecutive rows of the file, and where they go in a batch.
  struct Run {
    int64_t row;
    int64_t count;
    int64_t place;
  };

  void Schedule() {
    const int64_t first = scheduled_;
    const int64_t count = std::min(options_.batch_size, rows_ - first);
    if (count == 0) return;
    scheduled_ += count;
    const auto read = [this, first, count] { return Read(first, count); };
    try {
      if (options_.read_ahead) next_ = std::async(std::launch::async, read);
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch)
      // The process is out of threads, so the caller reads.
    }
    if (!next_.valid()) next_ = std::async(std::launch::deferred, read);
  }

  std::vector<Run> Runs(int64_t first, int64_t count, int64_t row_bytes) const {
    const int64_t longest = kMostRunBytes / row_bytes;
    std::vector<Run> runs;
    for (int64_t i = 0; i < count; ++i) {
      const int64_t row = options_.indices ? (*options_.indices)[first + i] : first + i;
      if (i > 0 && runs.back().row + runs.back().count == row && runs.back().count < longest) {
        ++runs.back().count;
      } else {
        runs.push_back({row, 1, i});
      }
    }
    return runs;
  }

  Tensor Read(int64_t first, int64_t count) {
    const views::LogicalTensor& tensor = file_->tensor;
    Dims shape = tensor.shape;
    shape[0] = count;
    Tensor batch(tensor.dtype, shape);
    const int64_t row_bytes = batch.size_bytes() / count;
    if (row_bytes == 0) return batch;
    const std::vector<Run> runs = Runs(first, count, row_bytes);
    exec::Work work;
    for (const Run& run : runs) work.items.push_back({1, run.count * row_bytes});
    work.run = [&](size_t i, int64_t, const exec::StepContext& context) {
      Box box = Box::Whole(tensor.shape);
      box.origin[0] = runs[i].row;
      box.shape[0] = runs[i].count;
      std::byte* const out = static_cast<std::byte*>(batch.data()) + (runs[i].place * row_bytes);
      exec::CopyBox(tensor, box, tensor.dtype, out, context, integrity_);
      return runs[i].count * row_bytes;
    };
    exec::Job job({.threads = options_.threads}, batch.size_bytes());
    exec::RunWork(work, job);
    file_->source->CheckUnchanged();
    if (first + count == rows_) integrity_.Finish(job);
    return batch;
  }

  const std::shared_ptr<const ActivationReader::File> file_;
  const BatchOptions options_;
  const int64_t rows_;
  const pid_t process_ = getpid();
  exec::IntegrityCheck integrity_{true};
  int64_t scheduled_ = 0;
  std::exception_ptr failure_;
  // Last, since its destructor waits for the thread that uses the others.
  std::future<Tensor> next_;
};

ActivationReader::ActivationReader(const std::filesystem::path& path) {
  io::SourcePtr source = io::Locate(path).Open();
  constexpr int64_t kSniffed = 16;
  if (!formats::torch::Sniff(source->ReadString(0, std::min(kSniffed, source->size())))) {
    Fail(ErrorKind::kCorrupt, source->name(), "not a file of torch.save");
  }
  const Catalog catalog = formats::torch::OpenFile(source);
  if (catalog.tree->kind != Value::Kind::kTensor || catalog.tensors.size() != 1 ||
      catalog.tensors[0]->shape.empty()) {
    Fail(ErrorKind::kUnsupported, source->name(),
         "not a block file: it must hold just one tensor, of one dimension or more");
  }
  if (const std::string& why = catalog.tensors[0]->unreadable; !why.empty()) {
    Fail(ErrorKind::kUnsupported, source->name(), "the tensor cannot be read: {}", why);
  }
  file_ = std::make_shared<File>(std::move(source), views::LogicalTensor::Of(catalog.tensors[0]));
}

DType ActivationReader::dtype() const { return file_->tensor.dtype; }
const Dims& ActivationReader::shape() const { return file_->tensor.shape; }

ActivationBatches ActivationReader::Batches(BatchOptions options) const {
  const std::string& path = file_->source->name();
  if (options.batch_size < 1) {
    Fail(ErrorKind::kInvalidArgument, path, "batch_size must be positive, not {}",
         options.batch_size);
  }
  const int64_t rows = shape()[0];
  for (int64_t& index : options.indices ? std::span(*options.indices) : std::span<int64_t>()) {
    if (index < -rows || index >= rows) {
      Fail(ErrorKind::kInvalidArgument, path, "index {} is out of range for {} rows", index, rows);
    }
    if (index < 0) index += rows;
  }
  return ActivationBatches(std::make_unique<ActivationBatches::Pass>(file_, std::move(options)));
}

ActivationBatches::ActivationBatches(std::unique_ptr<Pass> pass) : pass_(std::move(pass)) {}
ActivationBatches::ActivationBatches(ActivationBatches&&) noexcept = default;

ActivationBatches& ActivationBatches::operator=(ActivationBatches&& other) noexcept {
  pass_.swap(other.pass_);
  return *this;
}

ActivationBatches::~ActivationBatches() {
  // A forked child would wait for a thread that it does not have.
  if (pass_ && !pass_->is_ours()) std::ignore = pass_.release();
}

std::optional<Tensor> ActivationBatches::Next() { return pass_->Next(); }

}  // namespace tensorhaul
