#include "exec/writer.h"

#include <unistd.h>
#include <zlib.h>

#include <algorithm>

#include "base/fail.h"
#include "exec/scatter.h"
#include "formats/torch/writer.h"
#include "io/store.h"
#include "tensorhaul/activations.h"

namespace tensorhaul {
namespace {

// The slabs of a transposed batch would otherwise take 32 MiB on each thread.
constexpr int64_t kMostMemory = 32'000'000;

// A torch.save file in which the elements' offset depends on neither their shape nor their size,
// so that they can be written before those are known.
FileLayout LayOut(DType dtype, const Dims& shape) {
  using formats::zip::NewRecord;
  const TensorSpec spec{"", dtype, shape, ElementCount(shape) * ElementSize(dtype)};
  std::vector<NewRecord> records =
      formats::torch::ArchiveRecords(Value::TensorNamed(""), {&spec, 1}, {{"", 0}});
  std::ranges::stable_partition(
      records, [](const NewRecord& record) { return record.tensor != NewRecord::kNoTensor; });
  // Past 4 GiB the elements' header gains a zip64 field. After a record of this length, the
  // header reaches the same 64-byte boundary with the field and without it.
  records.insert(records.begin(), {"archive/.padding", std::string(32, ' ')});
  formats::zip::FileWriter file;
  file.AddArchive(std::move(records));
  return file.Finish("");
}

}  // namespace

struct ActivationWriter::Output {
  explicit Output(const io::Location& path)
      : draft(path.store().Begin(path.key(), io::Output::Kind::kFile)) {}

  void Write(const views::LogicalTensor& batch, const JobOptions& options) {
    const int64_t bytes = batch.size_bytes();
    exec::Job job(options, bytes);
    exec::IntegrityCheck integrity(false);
    CrcAccumulator batch_crc;
    exec::Producers producers;
    producers.push_back(exec::ProduceTensor(batch, batch.dtype));
    exec::Scatter scatter(producers, integrity);
    scatter.Add(0, {}, {file.get(), start + size, &batch_crc});
    scatter.Run(job);
    crc = crc32_combine(crc, batch_crc.value(), bytes);
    size += bytes;
  }

  std::unique_ptr<io::Output> draft;
  std::unique_ptr<io::OutputFile> file = draft->Create({});
  const pid_t process = getpid();
  const int64_t start = LayOut(DType::kU8, {1}).slots[0].offset;
  int64_t size = 0;
  uint32_t crc = 0;
};

ActivationWriter::ActivationWriter(const std::filesystem::path& path, const JobOptions& job)
    : path_(path), job_(job) {
  job_.max_memory = std::min(job_.max_memory, kMostMemory);
  const io::Location location = io::Locate(path);
  if (location.store().is_remote()) {
    Fail(ErrorKind::kUnsupported, location.key(),
         "a block file grows, so it cannot be written to a URL");
  }
  if (location.IsFolder()) {
    Fail(ErrorKind::kExists, path.string(), "is a folder, so a block file cannot replace it");
  }
  location.store().Recover(location.key(), io::Output::Kind::kFile);
  output_ = std::make_unique<Output>(location);
}

ActivationWriter::ActivationWriter(ActivationWriter&&) noexcept = default;
ActivationWriter::~ActivationWriter() { Discard(); }

ActivationWriter& ActivationWriter::operator=(ActivationWriter&& other) noexcept {
  if (this == &other) return *this;
  Discard();
  path_ = std::move(other.path_);
  job_ = std::move(other.job_);
  dtype_ = other.dtype_;
  shape_ = std::move(other.shape_);
  output_ = std::move(other.output_);
  return *this;
}

void ActivationWriter::CheckOpen() const {
  if (!output_) Fail(ErrorKind::kInvalidArgument, path_.string(), "the writer is closed");
  if (output_->process != getpid()) {
    Fail(ErrorKind::kInvalidArgument, path_.string(), "the writer belongs to another process");
  }
}

void ActivationWriter::Append(const ConstTensorView& batch) {
  CheckOpen();
  if (batch.shape.empty()) {
    Fail(ErrorKind::kInvalidArgument, path_.string(), "a batch needs a first dimension of rows");
  }
  const auto tensor = views::LogicalTensor::Of(
      std::make_shared<StoredTensor>(StoredTensor::InMemory("batch", batch)));
  Dims shape = batch.shape;
  shape[0] = rows();
  if (!shape_.empty() && (batch.dtype != dtype_ || shape != shape_)) {
    Fail(ErrorKind::kInvalidArgument, path_.string(),
         "a batch of {} with the shape {} cannot follow {} with the shape {}: "
         "only the first dimension may differ",
         DTypeName(batch.dtype), FormatDims(batch.shape), DTypeName(dtype_), FormatDims(shape_));
  }
  shape[0] += batch.shape[0];
  if (!CheckedByteCount(shape, ElementSize(batch.dtype))) {
    Fail(ErrorKind::kUnsupported, path_.string(), "the shape {} is too large", FormatDims(shape));
  }
  try {
    if (tensor.size_bytes() > 0) output_->Write(tensor, job_);
  } catch (...) {
    Discard();
    throw;
  }
  dtype_ = batch.dtype;
  shape_ = std::move(shape);
}

void ActivationWriter::Commit() {
  CheckOpen();
  const std::unique_ptr<Output> output = std::move(output_);
  if (shape_.empty()) {
    Fail(ErrorKind::kInvalidArgument, path_.string(), "there is no batch to save");
  }
  const FileLayout layout = LayOut(dtype_, shape_);
  if (layout.slots[0].offset != output->start) throw std::logic_error("the elements have moved");
  exec::WriteFraming(layout, {&output->crc, 1}, *output->file);
  output->file->Finish();
  output->draft->Publish({});
}

void ActivationWriter::Discard() {
  // A forked child must leave its parent's unfinished file alone.
  if (output_ && output_->process != getpid()) std::ignore = output_.release();
  output_.reset();
}

}  // namespace tensorhaul
