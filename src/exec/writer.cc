#include "exec/writer.h"

#include <algorithm>
#include <deque>
#include <list>
#include <numeric>

#include "base/little_endian.h"
#include "exec/scatter.h"
#include "io/interruption.h"

namespace tensorhaul::exec {
namespace {

// Takes one slot's bytes for a streamed file, and writes the slot's CRC-32 after the last of them.
class SlotWithCrc final : public io::OutputFile {
 public:
  SlotWithCrc(io::OutputFile& file, const CrcAccumulator& crc, std::array<int64_t, 2> crc_offsets)
      : file_(file), crc_(crc), crc_offsets_(crc_offsets) {}

  bool is_streamed() const override { return true; }
  void Reserve(int64_t size) override {
    missing_ = size;
    if (size == 0) Finish();
  }
  void WriteAt(int64_t offset, std::span<const std::byte> bytes) override {
    file_.WriteAt(offset, bytes);
    if (missing_.fetch_sub(std::ssize(bytes)) == std::ssize(bytes)) Finish();
  }
  void Finish() override {
    std::string field;
    AppendLittle(field, crc_.value(), sizeof(uint32_t));
    for (const int64_t offset : crc_offsets_) file_.WriteAt(offset, io::AsBytes(field));
  }

 private:
  io::OutputFile& file_;
  const CrcAccumulator& crc_;
  std::array<int64_t, 2> crc_offsets_;
  std::atomic<int64_t> missing_ = 0;
};

void WriteFramingAroundCrcs(const FileLayout& layout, io::OutputFile& file) {
  Dims holes;
  for (const auto& offsets : layout.crc_offsets)
    holes.insert(holes.end(), offsets.begin(), offsets.end());
  std::ranges::sort(holes);
  for (const auto& [offset, bytes] : layout.framing(std::vector<uint32_t>(layout.slots.size()))) {
    const int64_t end = offset + std::ssize(bytes);
    auto hole = std::ranges::lower_bound(holes, offset);
    for (int64_t at = offset; at < end; ++hole) {
      const int64_t stop = hole != holes.end() ? std::min(*hole, end) : end;
      file.WriteAt(at, io::AsBytes(bytes).subspan(at - offset, stop - at));
      if (stop == end) break;
      at = stop + int64_t{sizeof(uint32_t)};
    }
  }
}

// A file from its creation until it is synced.
class OpenFile {
 public:
  OpenFile(FileLayout layout, io::Output& output, Scatter& scatter)
      : file_(output.Create(layout.name)),
        crcs_(layout.needs_crcs ? layout.slots.size() : 0),
        framing_bytes_(layout.size) {
    file_->Reserve(layout.size);
    if (layout.bypasses_cache) file_->BypassCache();
    const bool streams_crcs = layout.needs_crcs && file_->is_streamed();
    for (size_t s = 0; s < layout.slots.size(); ++s) {
      FileLayout::Slot& slot = layout.slots[s];
      Scatter::Place place{file_.get(), slot.offset, crcs_.empty() ? nullptr : &crcs_[s]};
      if (streams_crcs) place.file = &slots_.emplace_back(*file_, crcs_[s], layout.crc_offsets[s]);
      const int64_t bytes = scatter.Add(slot.tensor, std::move(slot.part), place);
      if (streams_crcs) slots_.back().Reserve(bytes);
      framing_bytes_ -= bytes;
    }
    if (streams_crcs) {
      WriteFramingAroundCrcs(layout, *file_);
    } else if (layout.needs_crcs) {
      waiting_ = std::move(layout);
    } else {
      WriteFraming(layout, {}, *file_);
    }
  }

  void Finish(Job& job) {
    std::vector<uint32_t> values(crcs_.size());
    std::ranges::transform(crcs_, values.begin(), &CrcAccumulator::value);
    WriteFraming(waiting_, values, *file_);
    file_->Finish();
    job.AddProgress(framing_bytes_);
  }

 private:
  std::unique_ptr<io::OutputFile> file_;
  std::vector<CrcAccumulator> crcs_;
  std::list<SlotWithCrc> slots_;
  int64_t framing_bytes_;
  FileLayout waiting_{};  // The layout, if its framing must wait for the CRCs.
};

}  // namespace

FilePlan FilePlan::Of(Layout layout) {
  FilePlan plan;
  for (const FileLayout& file : layout) plan.sizes.push_back(file.size);
  plan.lay_out = [files = std::make_shared<Layout>(std::move(layout))](size_t file) {
    return std::move((*files)[file]);
  };
  return plan;
}

void WriteFiles(const FilePlan& plan, std::span<const size_t> chosen, const Producers& producers,
                io::Output& output, bool check_records, const JobOptions& options) {
  int64_t bytes = 0;
  for (const size_t file : chosen) bytes += plan.sizes[file];
  Job job(options, bytes);
  const io::ScopedPoll waiting([&] { job.Poll(); });
  IntegrityCheck integrity(check_records);
  Scatter scatter(producers, integrity);
  for (size_t next = 0; next < chosen.size();) {
    std::deque<OpenFile> files;
    for (; next < chosen.size() && std::ssize(files) < plan.files_at_once; ++next) {
      job.Poll();
      files.emplace_back(plan.lay_out(chosen[next]), output, scatter);
    }
    scatter.Run(job);
    for (OpenFile& file : files) {
      job.Poll();
      file.Finish(job);
    }
  }
  integrity.Finish(job);
  job.Report();
}

void WriteLayout(Layout layout, const Producers& producers, io::Output& output, bool check_records,
                 const JobOptions& options) {
  std::vector<size_t> all(layout.size());
  std::iota(all.begin(), all.end(), 0);
  WriteFiles(FilePlan::Of(std::move(layout)), all, producers, output, check_records, options);
}

void WriteFraming(const FileLayout& layout, std::span<const uint32_t> crcs, io::OutputFile& file) {
  if (!layout.framing) return;
  for (const Framing& framing : layout.framing(crcs)) {
    file.WriteAt(framing.offset, io::AsBytes(framing.bytes));
  }
}

}  // namespace tensorhaul::exec
