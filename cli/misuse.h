#pragma once

#include <CLI/CLI.hpp>
#include <string>

namespace tensorhaul::cli {

// What is wrong with a command line, and what may have been meant.
std::string DescribeMisuse(const CLI::App* app, const CLI::Error& error);

}  // namespace tensorhaul::cli
