#include "formats/containers/pickle/reader.h"
#include "formats/containers/pickle/writer.h"
#include "support/helpers.h"

namespace tensorhaul::pickle {
namespace {

using namespace std::string_literals;
using testing::FailsWith;
using Kind = Node::Kind;

auto Parsing(const std::string& bytes) {
  return [bytes] { Document::Parse(bytes, "file"); };
}

std::string Sample() {
  Writer out;
  out.Mark().Int(-1).Int(int64_t{1} << 40).BigInt("\0\0\0\0\0\0\0\x80\0"s).Float(0.1);
  out.Bytes("\0\x7F\x80\xFF"s).Global("torch:Size").Mark().Ints({2, 300}).Call();
  return out.Global("os:system").Mark().String("true").Call().Tuple().Finish();
}

TEST(Pickle, ReadsWhatItWrites) {
  const std::string bytes = Sample() + "rest";
  const Document document = Document::Parse(bytes, "file");
  const Node& root = document.root();
  EXPECT_EQ(document.size(), std::ssize(bytes) - 4);
  EXPECT_EQ(root.at(0).AsInt(), -1);
  EXPECT_EQ(root.at(1).AsInt(), int64_t{1} << 40);
  EXPECT_EQ(root.at(2).kind, Kind::kBigInt);
  EXPECT_EQ(root.at(3).real, 0.1);
  EXPECT_EQ(root.at(4).text, "\0\x7F\x80\xFF"s);
  EXPECT_EQ(root.at(5).AsDims(), (Dims{2, 300}));
  EXPECT_EQ(root.at(6).maker(), "os:system");
}

TEST(Pickle, ReadsProtocolFive) {
  // pickle.dumps(("int16", (2,), 1), 5)
  const std::string bytes =
      "\x80\x05\x95\x11\0\0\0\0\0\0\0\x8C\x05int16\x94K\x02\x85\x94K\x01\x87\x94."s;
  const Document document = Document::Parse(bytes, "file");
  EXPECT_EQ(document.root().at(0).AsString(), "int16");
  EXPECT_EQ(document.root().at(1).AsDims(), Dims{2});
}

TEST(Pickle, RefusesEveryTruncation) {
  const std::string bytes = Sample();
  for (size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THAT(Parsing(bytes.substr(0, size)), FailsWith(ErrorKind::kTruncated, "file"));
  }
}

TEST(Pickle, KeepsCyclesAsReferences) {
  const std::string bytes = "\x80\x02]q\0h\0a."s;
  const Document document = Document::Parse(bytes, "file");
  EXPECT_EQ(&document.root().at(0), &document.root());
}

TEST(Pickle, LimitsNestingAndExpansion) {
  EXPECT_THAT(Parsing("\x80\x02N" + std::string(20'000, '\x85') + "."),
              FailsWith(ErrorKind::kUnsupported, "nests deeper"));
  Writer out;
  const int64_t encode = out.Global("_codecs:encode").Remember();
  const int64_t text =
      out.Mark().String(std::string(100'000, 'x')).String("latin1").Tuple().Remember();
  for (int i = 0; i < 100; ++i) out.Recall(encode).Recall(text).Emit(Op::kReduce);
  EXPECT_THAT(Parsing(out.Finish()), FailsWith(ErrorKind::kUnsupported, "expands"));
  EXPECT_THAT(Parsing("\x80\x02Nr\xFF\xFF\xFF\xFF."), FailsWith(ErrorKind::kCorrupt, "memo"));
}

// Folds each object into the first item of its state.
Document ParseFolding(const std::string& bytes) {
  return Document::Parse(bytes, "file", INT64_MAX,
                         [](const Node& object) { return object.state->at(0).AsInt(); });
}

TEST(Pickle, FoldsObjectsIntoNumbers) {
  Writer out;
  out.Mark();
  for (const int64_t number : {1000, 2000}) {
    out.Global("m:Thing").Mark().Call().Ints({number, 777}).Emit(Op::kBuild);
  }
  const std::string bytes = out.Ints({5, 600}).Tuple().Finish();
  const Document document = ParseFolding(bytes);
  EXPECT_EQ(document.root().at(0).kind, Kind::kFolded);
  EXPECT_EQ(document.root().at(0).text, "Thing");
  EXPECT_EQ(document.root().at(0).integer, 1000);
  EXPECT_EQ(document.root().at(1).integer, 2000);
  EXPECT_EQ(document.root().at(2).AsDims(), (Dims{5, 600}));
}

TEST(Pickle, FoldingKeepsWhatIsUsedAgain) {
  Writer out;
  // The first 256 entries of the memo always count as used again.
  for (int i = 0; i < 300; ++i) {
    out.Int(i).Remember();
    out.Emit(Op::kPop);
  }
  out.Mark().Emit(Op::kEmptyList);
  const int64_t list = out.Remember();
  out.Global("m:Thing").Mark().Call().Mark().Int(1000);
  const int64_t inner = out.Ints({300, 400}).Remember();
  out.Recall(list).Ints({500, 600}).Emit(Op::kAppend).Tuple().Emit(Op::kBuild);
  // These would take the place of nodes that were freed.
  out.Ints(Dims(20, 999));
  const std::string bytes = out.Recall(inner).Tuple().Finish();
  const Document document = ParseFolding(bytes);
  EXPECT_EQ(document.root().at(0).at(0).AsDims(), (Dims{500, 600}));
  EXPECT_EQ(document.root().at(1).integer, 1000);
  EXPECT_EQ(document.root().at(3).AsDims(), (Dims{300, 400}));
}

TEST(Pickle, WritesNoNameThatHidesOpcodes) {
  EXPECT_THAT([] { Writer().Global("a:b\nR"); }, FailsWith(ErrorKind::kInvalidArgument, "module"));
}

}  // namespace
}  // namespace tensorhaul::pickle
