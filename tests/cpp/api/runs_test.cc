// Layouts and adapters from C++, and on several threads. Python's tests judge the values.
#include <numeric>

#include "support/checkpoints.h"
#include "support/helpers.h"
#include "tensorhaul/convert.h"
#include "tensorhaul/diff.h"

namespace tensorhaul {
namespace {

TEST(Runs, ALayoutIsRecognised) {
  const std::filesystem::path fixture = TENSORHAUL_ROOT "/tests/data/trainers/megatron-interleaved";
  const testing::TempFolder folder;
  const WriteResult result =
      Convert(fixture / "run", folder / "hf", {.config_from = fixture / "base"});
  EXPECT_EQ(result.layout, "megatron");
  EXPECT_THAT(result.warnings, ::testing::IsEmpty());
  EXPECT_EQ(Checkpoint::Open(folder / "hf").At("model.layers.1.self_attn.k_proj.weight").shape,
            (Dims{16, 12}));
}

TEST(Runs, ThreadsShareTheLengthsOfADora) {
  constexpr int64_t kRows = 1100;
  constexpr int64_t kColumns = 1000;
  std::vector<float> values(kRows * kColumns);
  std::iota(values.begin(), values.end(), 1.0F);
  const auto named = [&](const std::string& name, const Dims& shape) {
    return NamedTensor{name, {values.data(), DType::kF32, shape}};
  };
  const testing::TempFolder folder;
  Save(std::vector{named("m.weight", {kRows, kColumns})}, folder / "base.pt");
  Save(std::vector{named("m.lora_embedding_A", {2, kRows}),
                   named("m.lora_embedding_B", {kColumns, 2}),
                   named("m.lora_magnitude_vector", {kColumns})},
       folder / "lora/adapter_model.safetensors");
  testing::WriteFile(folder / "lora/adapter_config.json",
                     R"({"peft_type": "LORA", "r": 2, "lora_alpha": 3, "use_dora": true})");
  Convert(folder / "base.pt", folder / "out",
          {.job = {.threads = 4}, .merge_lora = folder / "lora"});
  EXPECT_TRUE(Diff(folder / "base.pt", folder / "out",
                   {.job = {.threads = 1}, .merge_lora = folder / "lora"})
                  .same());
  EXPECT_FALSE(Diff(folder / "base.pt", folder / "out").same());
}

}  // namespace
}  // namespace tensorhaul
