#pragma once

#include <string>
#include <unordered_map>
#include <vector>

#include "api/collective/message.h"
#include "api/output/save_plan.h"
#include "formats/dcp/flatten.h"
#include "tensorhaul/internal/rank_save.h"

namespace tensorhaul::api {

// What a name of the flattened tree stands for.
enum class EntryKind : uint8_t { kTensor, kValue, kEmptyDict };

// One rank's tree, flattened, and cut into numbered pieces: the boxes that the rank holds of each
// tensor, and the values that are stored whole.
class Holdings {
 public:
  struct Piece {
    const GivenTensors::Placed* tensor = nullptr;
    Box box{};
    const Value* value = nullptr;                       // Set in place of those two.
    std::vector<const GivenTensors::Placed*> inside{};  // The value's tensors.
  };

  // The input must outlive this.
  Holdings(const internal::RankSave::Input& input, Format format);
  Holdings(const Holdings&) = delete;
  Holdings& operator=(const Holdings&) = delete;
  ~Holdings() = default;

  const Piece& piece(int64_t number) const { return pieces_.at(number); }
  bool verifies() const { return verifies_; }

  // Writes what Roster::Add reads.
  void List(MessageWriter& manifest) const;
  // Equal for two ranks' pieces that would be stored alike.
  Dims Checksums(const Dims& numbers, const JobOptions& job) const;
  // The positions among the held tensors of those that these pieces are made of.
  std::vector<size_t> HeldIn(const Dims& numbers) const;

 private:
  struct Numbers {
    int64_t first = 0;
    int64_t end = 0;
  };

  Numbers AddTensor(const GivenTensors::Placed& placed);
  Numbers AddValue(formats::dcp::FlatItem& item);
  internal::Copies CopiesOf(const views::LogicalTensor& tensor) const;

  const internal::RankSave::Input& input_;
  std::unordered_map<const StoredTensor*, size_t> held_;
  bool verifies_ = false;
  std::vector<GivenTensors::Placed> tensors_;
  std::unordered_map<std::string_view, const GivenTensors::Placed*> by_name_;
  formats::dcp::FlatTree flat_;
  std::vector<Numbers> numbers_;  // Of each item's pieces.
  std::map<Dims, Numbers> tied_;
  std::vector<Piece> pieces_;
};

}  // namespace tensorhaul::api
