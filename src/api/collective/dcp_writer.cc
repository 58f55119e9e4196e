#include "tensorhaul/internal/dcp_writer.h"

#include "api/output/pipeline.h"
#include "api/view.h"
#include "base/fail.h"
#include "formats/dcp/writer.h"
#include "tensorhaul/save.h"

namespace tensorhaul::internal {

struct DcpDraft::State {
  api::Destination target;
  std::unique_ptr<io::Output> output{};
};

DcpDraft::DcpDraft(const std::filesystem::path& folder, int64_t bytes)
    : state_(std::make_unique<State>(
          State{{io::Locate(folder), Format::kDcp, api::Destination::Replace::kDcpFiles}})) {
  if (state_->target.path().store().is_remote()) {
    Fail(ErrorKind::kUnsupported, state_->target.path().key(),
         "FileSystemWriter cannot write to a URL; tensorhaul.save and save_async can");
  }
  state_->output = api::BeginOutput(state_->target, bytes);
}

DcpDraft::~DcpDraft() = default;

std::string DcpDraft::token() const { return state_->output->token(); }

void DcpDraft::Publish(std::string pickled_metadata, const JobOptions& job) {
  Layout layout;
  layout.push_back(
      FileLayout::OfText(".metadata", formats::dcp::WithChecksum(std::move(pickled_metadata))));
  exec::WriteLayout(std::move(layout), {}, *state_->output, false, job);
  exec::Job waiting(job, 0);
  std::vector<std::string> none;
  state_->target.Publish(*state_->output, {}, [&] { waiting.Poll(); }, none);
}

std::vector<DcpPlace> WriteDcpItems(const std::filesystem::path& folder, const std::string& token,
                                    int64_t rank,
                                    std::span<const std::variant<View, std::string>> items,
                                    const JobOptions& job) {
  const auto output = api::JoinOutput(io::Locate(folder), io::Output::Kind::kFolder, token, rank);
  exec::Producers producers;
  formats::torch::SpecIndex index;
  for (size_t i = 0; i < items.size(); ++i) {
    const View* const chunk = std::get_if<View>(&items[i]);
    if (chunk == nullptr) continue;
    index[std::to_string(i)] = producers.size();
    producers.push_back(exec::ProduceTensor(chunk->state().tensor, chunk->state().tensor.dtype));
  }
  const std::vector<TensorSpec> specs = exec::SpecsOf(producers);
  formats::dcp::DataFiles files(rank, 0, SaveOptions().max_shard_size, specs, index);
  std::vector<DcpPlace> places(items.size());
  for (size_t i = 0; i < items.size(); ++i) {
    if (!std::holds_alternative<View>(items[i])) continue;
    const formats::dcp::Place place = files.Add(Value::TensorNamed(std::to_string(i)));
    places[i] = {place.file_name(), place.offset, place.length};
  }
  Layout layout = files.Finish(/*is_of_a_run=*/true);

  // The planner has pickled the other values, so they need no framing, and get a file of their own.
  const std::string name = formats::dcp::Place{rank, std::ssize(layout)}.file_name();
  std::string values;
  for (size_t i = 0; i < items.size(); ++i) {
    const std::string* const bytes = std::get_if<std::string>(&items[i]);
    if (bytes == nullptr) continue;
    places[i] = {name, std::ssize(values), std::ssize(*bytes)};
    values += *bytes;
  }
  if (producers.size() < items.size())
    layout.push_back(FileLayout::OfText(name, std::move(values)));
  exec::WriteLayout(std::move(layout), producers, *output, false, job);
  return places;
}

}  // namespace tensorhaul::internal
