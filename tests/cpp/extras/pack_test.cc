#include "tensorhaul/pack.h"

#include <array>
#include <cstring>

#include "support/helpers.h"

namespace tensorhaul::pack {
namespace {

using ::testing::ElementsAre;
using testing::FailsWith;

std::vector<int16_t> Elements(const Array& array) {
  std::vector<int16_t> elements(array.bytes.size() / 2);
  std::memcpy(elements.data(), array.bytes.data(), array.bytes.size());
  return elements;
}

TEST(Pack, AMessageComesBack) {
  const std::array<int16_t, 6> data = {1, 2, 3, 4, 5, 6};
  Message message;
  message.AddMap(2).AddString("x").AddTensor({data.data(), DType::kI16, {3, 2}, {1, 3}});
  message.AddString("rest").AddList(3).AddFloat(2).AddInt(-7).AddUnsigned(UINT64_MAX);
  std::vector<std::byte> buffer(message.PackedSize());
  const std::span<std::byte> destination = buffer;
  PackBatch({&message, 1}, {&destination, 1});

  for (const Item& item : {Unpack(buffer), Decode(message.Frames())}) {
    const auto& x = item.At("x").As<Array>();
    EXPECT_EQ(x.view().dtype, DType::kI16);
    EXPECT_THAT(x.shape, ElementsAre(3, 2));
    EXPECT_THAT(Elements(x), ElementsAre(1, 4, 2, 5, 3, 6));
    const auto& rest = item.At("rest").As<List>();
    EXPECT_EQ(rest[0].As<double>(), 2);
    EXPECT_EQ(rest[1].As<int64_t>(), -7);
    EXPECT_EQ(rest[2].As<uint64_t>(), UINT64_MAX);
    EXPECT_THAT([&] { item.At("y"); }, FailsWith(ErrorKind::kInvalidArgument, "no key 'y'"));
    EXPECT_THAT([&] { item.As<List>(); }, FailsWith(ErrorKind::kInvalidArgument, "type"));
  }
}

TEST(Pack, AMessageHoldsExactlyOneValidValue) {
  const auto refused = [](const char* words) {
    return FailsWith(ErrorKind::kInvalidArgument, words);
  };
  const std::array<std::byte, 6> bytes{};
  EXPECT_THAT([] { Message().AddList(2).AddNone().PackedSize(); }, refused("lacks 1"));
  EXPECT_THAT([] { Message().AddNone().AddNone(); }, refused("complete"));
  EXPECT_THAT([] { Message().AddString("\xff"); }, refused("UTF-8"));
  EXPECT_THAT([] { Message().AddTensor({nullptr, DType::kF32, {2}}); }, refused("valid tensor"));
  const Array odd{ArrayKind::kNumPy, "float32", {2}, bytes};
  EXPECT_THAT([&] { Message().AddArray(odd); }, refused("6 bytes"));
}

}  // namespace
}  // namespace tensorhaul::pack
