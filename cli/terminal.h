#pragma once

#include <chrono>
#include <string>
#include <string_view>
#include <vector>

#include "tensorhaul/inspect.h"
#include "tensorhaul/job.h"

namespace tensorhaul::cli {

// Makes a closed pipe and a file-size limit errors that can be reported, not signals that kill.
void IgnoreWriteSignals();

// Ends the process by the signal that asked a job to stop, if one did.
void RaisePendingSignal();

// Writes to standard output. A reader that has gone away is no error.
void Print(std::string_view text);

// The width and the colour of standard output, if it is a terminal. NO_COLOR turns colour off.
TextOptions TextOptionsOfOutput();

void PrintWarnings(const std::vector<std::string>& warnings);

// A job's progress callback. While it lives, Ctrl-C stops the job in good order, and a second one
// ends the process. It draws a bar if standard error is a terminal.
class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  bool operator()(const Progress& progress);

  double seconds() const;

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  bool visible_;
  bool drawn_ = false;
};

}  // namespace tensorhaul::cli
