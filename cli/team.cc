// The other end is python/tensorhaul/__main__.py. A message is sent as its bytes and a zero, and
// the answer is one such message for each rank.
#include "team.h"

#include <sys/prctl.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <sstream>
#include <utility>

namespace tensorhaul::cli {
namespace {

// Gives fewer messages than ranks if the relay has gone.
std::vector<std::string> Exchange(int socket, int ranks, const std::string& message) {
  for (size_t sent = 0; sent <= message.size();) {
    const ssize_t count = write(socket, message.c_str() + sent, message.size() + 1 - sent);
    if (count < 0 && errno != EINTR) return {};
    if (count > 0) sent += count;
  }
  std::vector<std::string> messages;
  std::string next;
  while (std::ssize(messages) < ranks) {
    char byte = 0;
    const ssize_t count = read(socket, &byte, 1);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) break;
    if (byte != 0) {
      next += byte;
    } else {
      messages.push_back(std::exchange(next, {}));
    }
  }
  return messages;
}

}  // namespace

std::optional<Team> InheritedTeam() {
  const char* const setting = std::getenv("TENSORHAUL_TEAM");  // NOLINT(concurrency-mt-unsafe)
  Team team;
  int socket = -1;
  std::istringstream fields(setting != nullptr ? setting : "");
  if (!(fields >> team.rank >> team.size >> socket)) return std::nullopt;
  // Stops the job, and so removes what it wrote, if the relay is killed.
  prctl(PR_SET_PDEATHSIG, SIGHUP);
  team.all_gather = [socket, ranks = team.size](const std::string& message) {
    return Exchange(socket, ranks, message);
  };
  return team;
}

}  // namespace tensorhaul::cli
