#pragma once

#include <optional>
#include <string>
#include <vector>

#include "api/opened_checkpoint.h"
#include "model/layouts/apply.h"
#include "model/renaming.h"

// Chooses a layout for a conversion or a load, and applies it. Errors name the checkpoint.
namespace tensorhaul::api {

// The value of a `layout` option that keeps the names. An empty one recognises the layout.
inline constexpr std::string_view kNoLayout = "none";

// The table that a `layout` option means for tensors of a framework that have these names. Nothing
// if it says none, or recognises none.
std::optional<model::LayoutTable> ChooseLayout(const std::string& layout,
                                               std::span<const std::string> names,
                                               const Catalog& catalog, const Json& config);

// Whether the rules rename the queries of a known layout, and so are meant to stand for its table.
bool RenamesByHand(const model::Renamer& renamer, std::span<const std::string> names);

// Warns if rules rename a tensor whose rows are not in transformers' order. `config` may be null.
void WarnOfRowOrder(const model::Renamer& renamer, std::span<const std::string> names,
                    const Catalog& catalog, const Json& config, std::vector<std::string>& warnings);

// Checks the trainer's settings too, and reads what is dropped only if it is zero.
model::LaidOut LayOutModel(const model::LayoutTable& table, const OpenedCheckpoint& source,
                           const Json& config, std::vector<views::LogicalTensor> tensors,
                           std::vector<std::string>& warnings);

// Throws if a tensor that the layout left alone has the name of one that it made.
void CheckNamesDiffer(const model::LaidOut& result, const std::string& path);

std::vector<std::string> NamesOf(std::span<const views::LogicalTensor> tensors);

}  // namespace tensorhaul::api
