#pragma once

// Only for tests: neither installed nor stable.
namespace tensorhaul::internal {

// Makes every job of the process use the methods of large ones: several threads, mapped files and
// stores that bypass the cache.
void TreatAllJobsAsLarge(bool enabled);

}  // namespace tensorhaul::internal
