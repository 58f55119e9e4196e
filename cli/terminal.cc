#include "terminal.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <system_error>

#include "tensorhaul/error.h"

namespace tensorhaul::cli {
namespace {

std::atomic<int> pending_signal = 0;

void HandleStopSignals(void (*handler)(int)) {
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
    struct sigaction action{};
    // A signal that nohup or the shell has set to be ignored stays so.
    if (sigaction(number, nullptr, &action) != 0 || action.sa_handler == SIG_IGN) continue;
    action.sa_handler = handler;
    action.sa_flags = SA_RESTART | SA_RESETHAND;
    sigaction(number, &action, nullptr);
  }
}

std::string FormatDuration(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole >= 3600) return fmt::format("{}h {:02}m", whole / 3600, whole / 60 % 60);
  return whole >= 60 ? fmt::format("{}m {:02}s", whole / 60, whole % 60)
                     : fmt::format("{}s", whole);
}

int TerminalWidth(int descriptor) {
  winsize size{};
  return ioctl(descriptor, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string_view Setting(const char* name) {
  const char* const value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe)
  return value != nullptr ? value : "";
}

}  // namespace

void IgnoreWriteSignals() {
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGXFSZ, SIG_IGN);
}

void RaisePendingSignal() {
  if (pending_signal != 0) std::raise(pending_signal);
}

void Print(std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stdout) == text.size() && std::fflush(stdout) == 0)
    return;
  if (errno != EPIPE) {
    throw Error(ErrorKind::kIo, "standard output", std::generic_category().message(errno), errno);
  }
}

TextOptions TextOptionsOfOutput() {
  if (isatty(STDOUT_FILENO) == 0) return {};
  return {TerminalWidth(STDOUT_FILENO), Setting("NO_COLOR").empty() && Setting("TERM") != "dumb"};
}

void PrintWarnings(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) {
    std::fprintf(stderr, "tensorhaul: warning: %s\n", warning.c_str());
  }
}

ProgressBar::ProgressBar() : visible_(isatty(STDERR_FILENO) != 0) {
  HandleStopSignals([](int number) { pending_signal = number; });
}

ProgressBar::~ProgressBar() {
  HandleStopSignals(SIG_DFL);
  if (drawn_) std::fputs("\r\033[K", stderr);
}

double ProgressBar::seconds() const {
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
}

bool ProgressBar::operator()(const Progress& progress) {
  if (visible_ && progress.done_bytes > 0) {
    const auto done = static_cast<double>(progress.done_bytes);
    const double fraction = std::min(1.0, done / static_cast<double>(progress.total_bytes));
    const std::string text =
        fmt::format("{:3.0f}%  {} of {}  {}/s  {} left", std::floor(100 * fraction),
                    FormatSize(progress.done_bytes), FormatSize(progress.total_bytes),
                    FormatSize(std::llround(done / seconds())),
                    FormatDuration(seconds() * (1 - fraction) / fraction));
    const int columns = TerminalWidth(STDERR_FILENO);
    const int width = std::clamp(columns - 56, 1, 40);
    std::string bar(static_cast<size_t>(fraction * width), '#');
    bar.resize(width, '.');
    std::fprintf(stderr, "\r%.*s\033[K", columns - 1, ("[" + bar + "] " + text).c_str());
    drawn_ = true;
  }
  return pending_signal == 0;
}

}  // namespace tensorhaul::cli
