#include "misuse.h"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

#include "tensorhaul/error.h"

namespace tensorhaul::cli {
namespace {

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

// A line that offers the nearest of the names, if one is near or begins with `typed`.
std::string Suggestion(const std::string& typed, const std::vector<std::string>& names) {
  const auto distance = [&](const std::string& name) {
    return typed.size() > 3 && name.starts_with(typed) ? 1 : EditDistance(typed, name);
  };
  const auto nearest = std::ranges::min_element(names, {}, distance);
  if (nearest == names.end() || distance(*nearest) > std::max<size_t>(2, nearest->size() / 3))
    return {};
  return fmt::format("Did you mean {}?\n", *nearest);
}

std::string SuggestCommand(const CLI::App& app) {
  std::vector<std::string> names;
  for (const CLI::App* command : app.get_subcommands({})) names.push_back(command->get_name());
  names.insert(names.end(), {"--help", "--version"});
  return app.remaining().empty() ? "" : Suggestion(app.remaining().front(), names);
}

std::string SuggestOptions(const CLI::App& command) {
  std::vector<std::string> names;
  for (const CLI::Option* option : command.get_options()) {
    for (const std::string& name : option->get_lnames()) names.push_back("--" + name);
  }
  std::string lines;
  for (const std::string& stray : command.remaining()) {
    if (stray.starts_with('-')) lines += Suggestion(stray.substr(0, stray.find('=')), names);
  }
  return lines;
}

}  // namespace

std::string DescribeMisuse(const CLI::App* app, const CLI::Error& error) {
  const bool extras = dynamic_cast<const CLI::ExtrasError*>(&error) != nullptr;
  std::string cause = error.what();
  // A stray argument may be a signed URL.
  for (const std::string& stray : app->remaining(true)) {
    const size_t at = cause.find(stray);
    if (at != std::string::npos && stray.find("://") != std::string::npos) {
      cause.replace(at, stray.size(), "(a URL)");
    }
  }
  if (app->get_subcommands().empty()) {
    return fmt::format("tensorhaul: error: {}\n{}\n{}", Printable(cause), SuggestCommand(*app),
                       app->help());
  }
  const CLI::App& command = *app->get_subcommands().front();
  if (const std::string suggestions = SuggestOptions(command); !suggestions.empty())
    return fmt::format("tensorhaul: error: {}\n{}", Printable(cause), suggestions);
  const std::vector<std::string> strays = command.remaining();
  const bool has_stray_value = extras && !strays.empty() && !strays.front().starts_with("--");
  const auto hint = [&](const char* option, const char* words) {
    const CLI::Option* found = command.get_option_no_throw(option);
    return extras && found != nullptr && found->count() > 0 ? words : "";
  };
  return fmt::format(
      "tensorhaul: error: {}\n{}{}Run 'tensorhaul {} --help' for the options.\n", Printable(cause),
      hint("--dequantize", "A dtype is given like this: --dequantize=bf16\n"),
      has_stray_value
          ? "An option takes one value; quote a pattern, so that the shell leaves it alone.\n"
          : "",
      command.get_name());
}

}  // namespace tensorhaul::cli
