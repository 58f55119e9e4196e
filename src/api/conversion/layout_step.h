#pragma once

#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "api/layouts.h"
#include "tensorhaul/convert.h"

namespace tensorhaul::api {

// The part of a conversion that gives a framework's tensors the names and forms of transformers.
// The source and the options must outlive it. Call the three steps in their order.
class LayoutStep {
 public:
  LayoutStep(const OpenedCheckpoint& source, const ConvertOptions& options)
      : source_(source), options_(options) {}

  // Takes all the source's tensors. `reference` are the weights that go with the config, if any.
  void Choose(std::span<const views::LogicalTensor> tensors, const model::Renamer& renamer,
              const model::Listing& reference, std::vector<std::string>& warnings);
  // Takes the selected ones. Those without a rule stay for now, so that a filter can name them.
  void Apply(std::vector<views::LogicalTensor>& tensors, std::vector<std::string>& warnings);
  // Throws if one of those is left that the table does not drop.
  void DropTheRest(std::vector<views::LogicalTensor>& tensors) const;

  bool is_chosen() const { return table_.has_value(); }
  std::string name() const { return table_ ? table_->name : ""; }

 private:
  const OpenedCheckpoint& source_;
  const ConvertOptions& options_;
  std::optional<model::LayoutTable> table_;
  std::unordered_set<std::string> dropped_;
  std::unordered_set<std::string> unused_;
};

}  // namespace tensorhaul::api
