#include "io/remote/http/call.h"

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <list>
#include <mutex>
#include <vector>

#include "base/fail.h"
#include "io/interruption.h"
#include "io/remote/http/transfer.h"
#include "io/remote/per_process.h"
#include "io/remote_settings.h"

namespace tensorhaul::io {
namespace {

constexpr int kPollMilliseconds = 20;
constexpr size_t kMostIdleHandles = 32;
// Requests for less than this cost a server little but their number.
constexpr size_t kSmallRequestBytes = size_t{64} << 10;
constexpr int64_t kSmallRequestsPerSlot = 4;

// Each multi handle keeps its connections open for the next calls.
struct IdleHandles {
  std::mutex mutex;
  std::vector<CURLM*> handles;
  std::atomic<int64_t> borrowed = 0;
};

std::atomic<int64_t> connection_users = 0;

class BorrowedHandle {
 public:
  BorrowedHandle() : idle_(OfThisProcess<IdleHandles>()) {
    static const CURLcode started = curl_global_init(CURL_GLOBAL_DEFAULT);
    const std::scoped_lock lock(idle_.mutex);
    if (idle_.handles.empty()) {
      handle_ = started == CURLE_OK ? curl_multi_init() : nullptr;
      if (handle_ == nullptr) Fail(ErrorKind::kIo, "", "libcurl cannot be started");
      // A process may have few descriptors to spare.
      curl_multi_setopt(handle_, CURLMOPT_MAXCONNECTS, long{kSmallRequestsPerSlot});
    } else {
      handle_ = idle_.handles.back();
      idle_.handles.pop_back();
    }
    ++idle_.borrowed;
  }
  BorrowedHandle(const BorrowedHandle&) = delete;
  BorrowedHandle& operator=(const BorrowedHandle&) = delete;
  ~BorrowedHandle() {
    --idle_.borrowed;
    const std::scoped_lock lock(idle_.mutex);
    if (idle_.handles.size() < kMostIdleHandles) {
      idle_.handles.push_back(handle_);
    } else {
      curl_multi_cleanup(handle_);
    }
  }

  CURLM* get() const { return handle_; }
  // This thread's share of the requests that the process may have in flight.
  int64_t ShareOf(int64_t requests) const {
    return std::max<int64_t>(requests / idle_.borrowed, 1);
  }

 private:
  IdleHandles& idle_;
  CURLM* handle_ = nullptr;
};

}  // namespace

ConnectionUser::ConnectionUser() { ++connection_users; }

ConnectionUser::~ConnectionUser() {
  if (--connection_users > 0) return;
  auto& idle = OfThisProcess<IdleHandles>();
  const std::scoped_lock lock(idle.mutex);
  for (CURLM* const handle : idle.handles) curl_multi_cleanup(handle);
  idle.handles.clear();
}

void Perform(std::span<Call> calls) {
  if (calls.empty()) return;
  const bool are_small = std::ranges::all_of(calls, [](const Call& call) {
    return !call.memory.empty() && call.memory.size() < kSmallRequestBytes;
  });
  const int64_t in_flight = RequestsInFlight() * (are_small ? kSmallRequestsPerSlot : 1);
  const BorrowedHandle multi;
  std::list<Transfer> transfers;
  for (auto next = calls.begin(); next != calls.end() || !transfers.empty();) {
    for (; next != calls.end() && std::ssize(transfers) < multi.ShareOf(in_flight); ++next) {
      transfers.emplace_back(*next, multi.get());
    }
    for (Transfer& transfer : transfers) transfer.Tend();
    int count = 0;
    if (const CURLMcode code = curl_multi_perform(multi.get(), &count); code != CURLM_OK) {
      Fail(ErrorKind::kIo, calls[0].name, "libcurl failed: {}", curl_multi_strerror(code));
    }
    bool has_news = false;
    while (const CURLMsg* message = curl_multi_info_read(multi.get(), &count)) {
      const auto ended = std::ranges::find(transfers, message->easy_handle, &Transfer::handle);
      if (ended->Conclude(message->data.result)) transfers.erase(ended);
      has_news = true;
    }
    if (has_news) continue;
    PollWhileWaiting();
    curl_multi_poll(multi.get(), nullptr, 0, kPollMilliseconds, nullptr);
  }
}

HttpResponse Perform(Call call) {
  Perform(std::span(&call, 1));
  return std::move(call.response);
}

Error Refusal(std::string_view name, std::string_view action, const HttpResponse& response,
              std::string_view code, std::string_view advice) {
  constexpr size_t kLongestCode = 400;
  std::string text = fmt::format("cannot {}: HTTP {}", action, response.status);
  if (!code.empty()) text += ' ' + Printable(code.substr(0, kLongestCode));
  if (response.attempts > 1) text += fmt::format(", after {} attempts", response.attempts);
  if (!advice.empty()) text += fmt::format("; {}", advice);
  if (response.status == 404) return {ErrorKind::kNotFound, name, text, ENOENT};
  const bool is_denied = response.status == 401 || response.status == 403;
  return {ErrorKind::kIo, name, text, is_denied ? EACCES : EIO};
}

}  // namespace tensorhaul::io
