#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

// What the user and the host program can say about all remote stores.
namespace tensorhaul::io {

// An environment variable, without spaces around it. It is empty if it is not set.
std::string Setting(const char* name);
// The same for a path, or else `usual`. A leading "~/" is the user's home.
std::string PathSetting(const char* name, const std::string& usual);
// Whether it is 1, true, yes or on.
bool IsSwitchedOn(const char* name);

// These throw if their variables hold nonsense.
int64_t RequestsInFlight();
int64_t MostAttempts();
std::chrono::seconds PatienceWithSilence();

// A program, with its arguments, that prints AWS keys as a credential process does. It is asked in
// place of the AWS CLI. Set it before any store is used.
std::vector<std::string>& KeyCommandOfHost();

}  // namespace tensorhaul::io
