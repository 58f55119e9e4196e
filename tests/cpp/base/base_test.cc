#include <zlib.h>

#include "base/crc.h"
#include "base/dims.h"
#include "base/flat_map.h"
#include "base/json.h"
#include "base/text.h"
#include "io/source.h"
#include "support/helpers.h"
#include "tensorhaul/job.h"

namespace tensorhaul {
namespace {

using ::testing::ElementsAre;
using testing::FailsWith;
using ::testing::Optional;

TEST(Glob, CapturesWhatEachStarTakes) {
  EXPECT_THAT(MatchGlob("model.*.w*", "model.layers.0.weight"),
              Optional(ElementsAre("layers.0", "eight")));
  EXPECT_THAT(MatchGlob("*", ""), Optional(ElementsAre("")));
  EXPECT_FALSE(MatchGlob("a*a", "a"));
  EXPECT_FALSE(MatchGlob("model", "model.weight"));
  EXPECT_FALSE(MatchGlob("*a*a*a*a*a*a*b", std::string(1'000'000, 'a')));
}

TEST(NaturalOrder, ComparesNumbersByValue) {
  EXPECT_TRUE(NaturalLess("layers.2.w", "layers.10.w"));
  EXPECT_FALSE(NaturalLess("layers.10.w", "layers.2.w"));
  EXPECT_TRUE(NaturalLess("a", "ab"));
  EXPECT_NE(NaturalLess("a01", "a1"), NaturalLess("a1", "a01"));
}

TEST(Sizes, TakeDecimalAndBinaryUnits) {
  EXPECT_EQ(ParseSize("5GB"), 5'000'000'000);
  EXPECT_EQ(ParseSize("1.5 kib"), 1536);
  EXPECT_EQ(ParseSize("64M"), 64'000'000);
  EXPECT_EQ(ParseSize("4096"), 4096);
  for (const char* bad : {"", "GB", "-1GB", "0", "5 parsecs", "1e30", "nan"}) {
    EXPECT_THAT([&] { ParseSize(bad); }, FailsWith(ErrorKind::kInvalidArgument, "not a size"));
  }
}

TEST(DTypes, TakeTheUsualSpellings) {
  for (const char* name : {"bf16", "BF16", "bfloat16", "torch.bfloat16"}) {
    EXPECT_EQ(ParseDType(name), DType::kBF16);
  }
  EXPECT_THAT([] { ParseDType(""); }, FailsWith(ErrorKind::kInvalidArgument, "not a dtype"));
}

TEST(Shapes, RefuseOverflowEvenBesideAZero) {
  EXPECT_EQ(CheckedByteCount({2, 3}, 4), 24);
  EXPECT_EQ(CheckedByteCount({0, 3}, 4), 0);
  EXPECT_FALSE(CheckedByteCount({0, int64_t{1} << 40, int64_t{1} << 40}, 1));
  EXPECT_FALSE(CheckedByteCount({-1}, 1));
}

TEST(Printable, EscapesControlCharactersAndKeepsAccents) {
  EXPECT_EQ(Printable("a\x1b[2J\n\xff\xc3\xa9"), "a\\x1b[2J\\x0a\\xff\xc3\xa9");
}

TEST(Crc, AccumulatesPiecesInAnyOrder) {
  CrcAccumulator crc;
  crc.Add(io::AsBytes("789"), 0);
  crc.Add(io::AsBytes("12"), 7);
  crc.Add(io::AsBytes("3456"), 3);
  EXPECT_EQ(crc.value(), 0xCBF43926);  // The standard check value.
}

TEST(Crc, ASeriesMayHaveGapsAndTurnBack) {
  CrcAccumulator crc;
  {
    CrcAccumulator::Series series(crc);
    series.Add(io::AsBytes("3"), 6);
    series.Add(io::AsBytes("67"), 2);
    series.Add(io::AsBytes("12"), 7);
    series.Add(io::AsBytes("45"), 4);
    series.Add(io::AsBytes("89"), 0);
  }
  EXPECT_EQ(crc.value(), 0xCBF43926);
  EXPECT_EQ(crc.bytes_added(), 9);
}

TEST(Crc, IsZlibsAtEveryLengthAndAddress) {
  std::vector<uint8_t> bytes(2400);
  for (uint32_t i = 0; i < bytes.size(); ++i) bytes[i] = i * i * 0x9E3779B9 >> 24;
  for (uint32_t size = 0; size < 2300; ++size) {
    const auto piece = std::span(bytes).subspan(size % 67, size);
    const uint32_t so_far = size % 2 * size * 0x9E3779B9;
    ASSERT_EQ(Crc32(std::as_bytes(piece), so_far), crc32(so_far, piece.data(), size)) << size;
  }
}

TEST(FlatMap, KeepsTheFirstValueOfEachKeyAsItGrows) {
  FlatMap<int, int> map;
  EXPECT_EQ(map.Find(0), nullptr);
  for (int i = 0; i < 3000; ++i) EXPECT_EQ(map.Insert(i % 1000, i).second, i < 1000);
  for (int i = 0; i < 1000; ++i) EXPECT_THAT(map.Find(i), ::testing::Pointee(i));
  EXPECT_EQ(map.Find(1000), nullptr);
}

TEST(Json, KeepsOrderAndSpelling) {
  const std::string text =
      R"({"z":[1.0,1e-05,Infinity,-Infinity,NaN],"a":1000000000000000019884624838656,)"
      R"("s":"\"\u0001é","n":null,"t":true,"e":{}})";
  EXPECT_EQ(Json::Parse(text, "").Dump(), text);
}

TEST(Json, ReadsWhatEditorsSave) {
  EXPECT_EQ(Json::Parse("\xEF\xBB\xBF{\r\n \"a\": 128.0\r\n}\r\n", "")["a"].AsInt(), 128);
  const std::string utf16("\xFF\xFE[\0\"\0\xE9\0\"\0]\0", 12);
  EXPECT_EQ(Json::Parse(utf16, "").Dump(), "[\"é\"]");
}

TEST(Json, RefusesBrokenText) {
  for (const std::string& text :
       std::vector<std::string>{"", "{", "{\"a\":}", "{\"a\":1,}", "{\"a\":tru}", "{\"a\":1} {}",
                                "[1 2]", "[1}", "7", "{\"a\":{}", "[[1]"}) {
    EXPECT_THAT([&] { Json::Parse(text, "config.json"); },
                FailsWith(ErrorKind::kCorrupt, "config.json: not valid JSON"))
        << text;
  }
  EXPECT_THAT([] { Json::Parse("// note\n{}", ""); },
              FailsWith(ErrorKind::kCorrupt, "it starts with '// note"));
  EXPECT_THAT([] { Json::Parse(std::string(5000, '[') + std::string(5000, ']'), ""); },
              FailsWith(ErrorKind::kUnsupported, "deeper than the limit of 200"));
}

}  // namespace
}  // namespace tensorhaul
