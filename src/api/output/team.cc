#include "api/output/team.h"

#include <algorithm>
#include <numeric>

#include "base/crc.h"
#include "base/fail.h"
#include "io/store.h"

namespace tensorhaul::api {
namespace {

constexpr std::string_view kWritten = "written";

// Equal in two processes that would write the same tensors into the same places.
std::string Fingerprint(const Layout& layout, const OutputSpec& output) {
  uint32_t crc = 0;
  const auto add = [&](const std::string& text) { crc = Crc32(io::AsBytes(text), crc); };
  for (const TensorSpec& spec : exec::SpecsOf(output.tensors)) {
    add(fmt::format("{} {} {}\n", spec.name, DTypeName(spec.dtype), FormatDims(spec.shape)));
  }
  for (const FileLayout& file : layout) add(fmt::format("{} {}\n", file.name, file.size));
  return std::to_string(crc);
}

// The largest file that is left goes to the rank that has least.
Layout OwnFiles(const Layout& layout, const Team& team) {
  std::vector<size_t> order(layout.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](size_t f) { return layout[f].size; });
  Dims bytes(team.size, 0);
  std::vector<bool> own(layout.size());
  for (const size_t f : order) {
    const auto least = std::ranges::min_element(bytes);
    *least += layout[f].size;
    own[f] = least - bytes.begin() == team.rank;
  }
  Layout files;
  for (size_t f = 0; f < layout.size(); ++f) {
    if (own[f]) files.push_back(layout[f]);
  }
  return files;
}

}  // namespace

WriteResult WriteTogether(const Destination& target, OutputSpec output, const Team& team,
                          bool check_records, const JobOptions& job) {
  const std::string path = target.path().key();
  if (team.rank < 0 || team.rank >= team.size || !team.all_gather) {
    Fail(ErrorKind::kInvalidArgument, "", "rank {} of {} is not in a team", team.rank, team.size);
  }
  const auto exchange = [&](const std::string& message) {
    std::vector<std::string> messages = team.all_gather(message);
    if (std::ssize(messages) != team.size) {
      Fail(ErrorKind::kCancelled, path, "stopped, because another rank failed or died");
    }
    return messages;
  };
  WriteResult result{.tensors = std::ssize(exec::SpecsOf(output.tensors))};
  const Layout layout = target.LayOut(output, result.warnings);
  for (const FileLayout& file : layout) result.bytes += file.size;
  const std::string fingerprint = Fingerprint(layout, output);
  if (std::ranges::count(exchange(fingerprint), fingerprint) != team.size) {
    Fail(ErrorKind::kInvalidArgument, path,
         "the ranks would write different outputs; give each the same source and options");
  }

  const io::Store& store = target.path().store();
  std::unique_ptr<io::Output> files;
  if (team.rank == 0) {
    files = store.Begin(path, target.kind());
    files->RequireSpace(result.bytes);
  }
  const std::string token = exchange(files ? files->token() : "")[0];
  if (!files) files = store.Join(path, target.kind(), token);
  if (!files) {
    Fail(ErrorKind::kNotFound, token,
         "rank {} cannot see this folder; the output must be on a file system that all ranks "
         "share, under the same path",
         team.rank);
  }
  std::vector<std::string> own;
  exec::WriteLayout(OwnFiles(layout, team), output.tensors, *files, check_records,
                    CollectingWarnings(job, own));
  // Only the rank that wrote a tensor knows of its overflows.
  std::string written;
  for (const std::string& warning : own) written += (written.empty() ? "" : "; ") + warning;
  for (const std::string& message : exchange(std::string(kWritten) + written)) {
    if (message.size() > kWritten.size())
      result.warnings.push_back(message.substr(kWritten.size()));
  }
  if (team.rank == 0) target.Publish(*files, result.warnings);
  exchange("published");
  return result;
}

}  // namespace tensorhaul::api
