#pragma once

#include <string_view>

namespace tensorhaul::fuzz {

// The target for what servers and a user's settings say. An input has three parts: a parser's name,
// the text that it parses, and what that parser needs besides. It opens no socket, reads no file
// and runs no command.
void Remote(std::string_view input);

}  // namespace tensorhaul::fuzz
