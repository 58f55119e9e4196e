#include "tensorhaul/tree.h"

#include "support/helpers.h"
#include "tensorhaul/diff.h"
#include "tensorhaul/save.h"
#include "tensorhaul/verify.h"

namespace tensorhaul {
namespace {

using testing::FailsWith;

class SavedTree : public ::testing::TestWithParam<Format> {
 protected:
  SavedTree() {
    Value model = Value::Dict();
    model.Add(Value::String("w"), Value::TensorNamed("x"))
        .Add(Value::String("tied"), Value::TensorNamed("x"));
    tree_.Add(Value::String("model"), model).Add(Value::String("step"), Value::Int(7));
  }

  void SaveTo(const std::filesystem::path& path) const {
    const NamedTensor tensor{"x", {values_.data(), DType::kF32, {3, 2}, {1, 3}}};
    Save(tree_, {&tensor, 1}, path, {.format = GetParam()});
  }

  testing::TempFolder folder_;
  std::vector<float> values_ = {0, 1, 2, 3, 4, 5};
  Value tree_ = Value::Dict();
};

TEST_P(SavedTree, ComesBackWithItsTies) {
  SaveTo(folder_ / "out");
  const Checkpoint checkpoint = Checkpoint::Open(folder_ / "out");
  const Value tree = TreeOf(checkpoint);
  EXPECT_EQ(tree.items.at(1).items.at(1).text, "model.w");
  EXPECT_EQ(tree.items.at(3).integer, 7);
  EXPECT_EQ(AliasesOf(checkpoint).at("model.tied").base, "model.w");
  const Tensor loaded = checkpoint.Load("model.tied");
  const auto* data = static_cast<const float*>(loaded.data());
  EXPECT_THAT(std::vector(data, data + 6), ::testing::ElementsAre(0, 3, 1, 4, 2, 5));
  EXPECT_TRUE(Verify(folder_ / "out").ok());
}

TEST_P(SavedTree, DiffersByWhatWasChanged) {
  SaveTo(folder_ / "a");
  values_[4] += 0.5F;
  SaveTo(folder_ / "b");
  EXPECT_EQ(Diff(folder_ / "a", folder_ / "b").changed.at(0).max_absolute_error, 0.5);
  EXPECT_TRUE(Diff(folder_ / "a", folder_ / "b", {.atol = 0.5}).same());
}

TEST_P(SavedTree, NeedsEachTensorThatItNames) {
  tree_.Add(Value::String("more"), Value::TensorNamed("y"));
  EXPECT_THAT([&] { SaveTo(folder_ / "out"); }, FailsWith(ErrorKind::kInvalidArgument, "'y'"));
}

// Damage may go unnoticed where no checksum lies, but it may never crash or hang.
TEST_P(SavedTree, SurvivesDamageToEachByte) {
  SaveTo(folder_ / "out");
  const auto file = GetParam() == Format::kDcp ? folder_ / "out/.metadata" : folder_ / "out";
  const std::string sound = testing::ReadFile(file);
  int noticed = 0;
  for (size_t at = 0; at < sound.size(); ++at) {
    std::string damaged = sound;
    damaged[at] = static_cast<char>(damaged[at] ^ (1 << (at % 8)));
    testing::WriteFile(file, damaged);
    try {
      noticed += Verify(folder_ / "out").ok() ? 0 : 1;
    } catch (const Error&) {
      ++noticed;
    }
  }
  EXPECT_GT(noticed, sound.size() / 4);
}

INSTANTIATE_TEST_SUITE_P(Formats, SavedTree, ::testing::Values(Format::kTorch, Format::kDcp));

}  // namespace
}  // namespace tensorhaul
