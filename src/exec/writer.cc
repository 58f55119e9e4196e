#include "exec/writer.h"

#include <algorithm>
#include <deque>
#include <numeric>

#include "exec/scatter.h"

namespace tensorhaul::exec {
namespace {

// A file from its creation until it is synced.
class OpenFile {
 public:
  OpenFile(FileLayout layout, io::Output& output, Scatter& scatter)
      : file_(output.Create(layout.name)),
        crcs_(layout.needs_crcs ? layout.slots.size() : 0),
        framing_bytes_(layout.size) {
    file_->Reserve(layout.size);
    if (layout.bypasses_cache) file_->BypassCache();
    for (size_t s = 0; s < layout.slots.size(); ++s) {
      FileLayout::Slot& slot = layout.slots[s];
      framing_bytes_ -=
          scatter.Add(slot.tensor, std::move(slot.part),
                      {file_.get(), slot.offset, crcs_.empty() ? nullptr : &crcs_[s]});
    }
    if (layout.needs_crcs) {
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
