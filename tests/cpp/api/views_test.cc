#include "tensorhaul/views.h"

#include "support/helpers.h"
#include "tensorhaul/save.h"
#include "tensorhaul/tree.h"

namespace tensorhaul::testing {
namespace {

TEST(Compose, ShowsNothingElseOfItsSource) {
  const TempFolder folder;
  const float one = 1;
  const NamedTensor tensor{"w", {&one, DType::kF32, {1}}};
  Value tree = Value::Dict();
  tree.Add(Value::String("w"), Value::TensorNamed("w")).Add(Value::String("step"), Value::Int(7));
  Save(tree, {&tensor, 1}, folder / "a.pt");

  const std::pair<std::string, View> named("v", View(Checkpoint::Open(folder / "a.pt"), "w"));
  const Checkpoint composed = Compose({&named, 1});
  const Value shown = TreeOf(composed);
  ASSERT_EQ(shown.items.size(), 2);
  EXPECT_EQ(shown.items[0].text, "v");
  EXPECT_THAT([&] { composed.AsStored(); }, FailsWith(ErrorKind::kUnsupported, "no stored form"));
}

}  // namespace
}  // namespace tensorhaul::testing
