#pragma once

#include <functional>
#include <string_view>
#include <vector>

#include "catalog/catalog.h"
#include "views/logical.h"

// What the fuzz targets share.
namespace tensorhaul::fuzz {

// An input stands for several files, with this between them. So no length has to follow an edit.
inline constexpr std::string_view kSeparator = "\n@@@\n";

// At least one part.
std::vector<std::string_view> Split(std::string_view input,
                                    std::string_view separator = kSeparator);

// Reports a broken promise as a crash.
void Require(bool holds, std::string_view promise);

// Runs `step`, which may refuse its input with an Error. Any other exception is a finding.
bool Accepts(const std::function<void()>& step);

// `size` bytes that repeat `pattern`. Some lie in memory of exactly that size, where ASan sees a
// stray pointer, and the others are read as files are.
io::SourcePtr MakeSource(std::string_view pattern, int64_t size);
io::SourcePtr MakeSource(std::string_view bytes);

// Checks what a catalog promises, recognises its quantization, and reads from its tensors.
void Exercise(Catalog catalog);
// Reads from views.
void Exercise(std::vector<views::LogicalTensor> tensors);

}  // namespace tensorhaul::fuzz
