#include "tensorhaul/internal/rank_save.h"

#include <algorithm>
#include <chrono>
#include <mutex>
#include <thread>

#include "api/collective/roles.h"
#include "base/fail.h"
#include "io/interruption.h"
#include "tensorhaul/version.h"

namespace tensorhaul::internal {
namespace {

using api::MessageReader;
using api::MessageWriter;

Format CheckedFormat(const RankSave::Input& input) {
  const Format format = FormatToSave(input.destination, input.options);
  if (format == Format::kTorch) {
    Fail(ErrorKind::kUnsupported, input.destination.string(),
         "several ranks cannot write a torch.save file; use the format \"dcp\"");
  }
  return format;
}

std::string AwaitReceipt(const io::Output& output, int64_t rank, exec::Job& job) {
  using namespace std::chrono_literals;
  for (auto pause = 100us;; pause = std::min<std::chrono::microseconds>(2 * pause, 5ms)) {
    if (auto receipt = output.FindReceipt(rank)) return std::move(*receipt);
    job.Report();
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace

class RankSave::State {
 public:
  explicit State(Input given)
      : input(std::move(given)),
        path(io::Locate(input.destination)),
        format(CheckedFormat(input)),
        holdings(input, format),
        roster(path.key(), input.ranks) {}

  // What all ranks must have been told alike.
  std::string Settings() const {
    const SaveOptions& options = input.options;
    return fmt::format("{} as {}, with dtype {}, in files of {} bytes, by tensorhaul {}",
                       Printable(path.key()), format == Format::kDcp ? "dcp" : "safetensors",
                       options.dtype ? DTypeName(*options.dtype) : "None", options.max_shard_size,
                       Version());
  }

  WriteResult Commit(std::string own_receipt, const JobOptions& options) {
    exec::Job job(options, 0);
    std::vector<std::string> receipts;
    for (int64_t rank = 0; rank < input.ranks; ++rank) {
      const std::string text =
          rank == 0 ? std::exchange(own_receipt, {}) : AwaitReceipt(*output, rank, job);
      MessageReader receipt(text);
      receipts.emplace_back(receipt.String());
      while (!receipt.at_end()) {
        const std::string warning(receipt.String());
        if (std::ranges::count(result.warnings, warning) == 0) result.warnings.push_back(warning);
      }
    }
    coordinator->Complete(receipts, *output, options);
    job.Report();
    target->Publish(
        *output, [&] { coordinator->CheckTarget(); }, [&] { job.Poll(); }, result.warnings);
    return result;
  }

  Input input;
  io::Location path;
  Format format;
  api::Holdings holdings;
  std::unique_ptr<io::Output> output;
  std::unique_ptr<api::RankWriter> writer;

  // These are rank 0's.
  api::Roster roster;
  int64_t ranks_listed = 0;
  bool shares_files = true;
  std::unique_ptr<api::Destination> target;
  std::unique_ptr<api::Coordinator> coordinator;
  WriteResult result;
};

RankSave::RankSave(Input input) : state_(std::make_unique<State>(std::move(input))) {}
RankSave::~RankSave() = default;

std::string RankSave::Manifest() const {
  const io::Location& path = state_->path;
  MessageWriter manifest;
  manifest.String(state_->Settings()).Int(path.store().AllowsSharedFiles(path.key()) ? 1 : 0);
  state_->holdings.List(manifest);
  return manifest.Finish();
}

void RankSave::AddManifest(std::string_view text) {
  const int64_t rank = state_->ranks_listed++;
  MessageReader manifest(text);
  if (const std::string_view settings = manifest.String(); settings != state_->Settings()) {
    Fail(ErrorKind::kInvalidArgument, "",
         "the ranks would write different outputs: rank 0 {}, but rank {} {}", state_->Settings(),
         rank, settings);
  }
  if (manifest.Int() == 0) state_->shares_files = false;
  state_->roster.Add(rank, manifest);
}

std::vector<std::string> RankSave::Questions() {
  std::vector<std::string> questions;
  for (const Dims& numbers : state_->roster.Close())
    questions.push_back(MessageWriter().Ints(numbers).Finish());
  return questions;
}

std::string RankSave::Answer(std::string_view question) const {
  const Dims numbers = MessageReader(question).Ints();
  return MessageWriter()
      .Ints(state_->holdings.Checksums(numbers, state_->input.options.job))
      .Finish();
}

std::vector<std::string> RankSave::Orders(std::span<const std::string> answers) {
  State& state = *state_;
  std::vector<Dims> checksums;
  for (const std::string& answer : answers) checksums.push_back(MessageReader(answer).Ints());
  std::vector<std::string> warnings;
  state.roster.AssignWriters(checksums, warnings);
  state.target = std::make_unique<api::Destination>(state.path, state.format,
                                                    api::Destination::Replace::kModel);
  state.coordinator = state.format == Format::kDcp
                          ? api::MakeDcpCoordinator(state.roster, state.input, *state.target)
                          : api::MakeSafetensorsCoordinator(state.roster, state.input,
                                                            *state.target, state.shares_files);
  state.result = state.coordinator->planned();
  std::ranges::move(warnings, std::back_inserter(state.result.warnings));
  state.output = api::BeginOutput(*state.target, state.result.bytes);

  std::vector<MessageWriter> writers(state.input.ranks);
  const std::string token = writers.size() > 1 ? state.output->token() : "";
  for (MessageWriter& order : writers) order.String(token);
  state.coordinator->Assign(writers);
  std::vector<std::string> orders(writers.size());
  std::ranges::transform(writers, orders.begin(), &MessageWriter::Finish);
  return orders;
}

void RankSave::Accept(std::string_view text) {
  State& state = *state_;
  MessageReader order(text);
  const std::string token(order.String());
  if (!state.output) {
    state.output = api::JoinOutput(state.path, formats::ChooseWriter(state.path, state.format).kind,
                                   token, state.input.rank);
  }
  const auto make =
      state.format == Format::kDcp ? api::MakeDcpRankWriter : api::MakeSafetensorsRankWriter;
  state.writer = make(state.holdings, state.input, order);
}

std::vector<size_t> RankSave::HeldInUse() const {
  return state_->holdings.HeldIn(state_->writer->pieces());
}

WriteResult RankSave::Run(const Exchange& exchange, const JobOptions& job) {
  exec::Job polling(job, 0);
  const io::ScopedPoll waiting([&] { polling.Poll(); });
  std::vector<std::string> warnings;
  JobOptions writing = job;
  std::mutex mutex;
  writing.warn = [&](const std::string& warning) {
    const std::scoped_lock lock(mutex);
    warnings.push_back(warning);
  };
  MessageWriter receipt;
  receipt.String(state_->writer->Write(*state_->output, exchange, writing));
  for (const std::string& warning : warnings) receipt.String(warning);
  if (state_->input.rank == 0) return state_->Commit(receipt.Finish(), job);
  // A cancelled rank's tensors may have changed while they were written.
  exec::Job(job, 0).Report();
  state_->output->LeaveReceipt(state_->input.rank, receipt.Finish());
  return {};
}

}  // namespace tensorhaul::internal
