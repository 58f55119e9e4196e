// The other end is python/tensorhaul/__main__.py. A word is sent as its bytes and a zero, and the
// answer is one such word for each rank.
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

// Gives fewer words than ranks if the relay has gone.
std::vector<std::string> Exchange(int socket, int ranks, const std::string& word) {
  for (size_t sent = 0; sent <= word.size();) {
    const ssize_t count = write(socket, word.c_str() + sent, word.size() + 1 - sent);
    if (count < 0 && errno != EINTR) return {};
    if (count > 0) sent += count;
  }
  std::vector<std::string> words;
  std::string next;
  while (std::ssize(words) < ranks) {
    char byte = 0;
    const ssize_t count = read(socket, &byte, 1);
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) break;
    if (byte != 0) {
      next += byte;
    } else {
      words.push_back(std::exchange(next, {}));
    }
  }
  return words;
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
  team.all_gather = [socket, ranks = team.size](const std::string& word) {
    return Exchange(socket, ranks, word);
  };
  return team;
}

}  // namespace tensorhaul::cli
