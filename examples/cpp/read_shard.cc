// Reads one rank's rows of a weight in bfloat16, then dequantizes the whole checkpoint.
#include <tensorhaul/checkpoint.h>
#include <tensorhaul/convert.h>

#include <iostream>

namespace th = tensorhaul;

int main(int argc, char** argv) {
  if (argc != 4) {
    std::cerr << "usage: read_shard CHECKPOINT TENSOR OUTPUT\n";
    return 2;
  }
  try {
    const auto checkpoint = th::Checkpoint::Open(argv[1]);
    const th::TensorInfo& info = checkpoint.At(argv[2]);
    const th::Sharding sharding({4}, {th::Placement::Shard(0)}, /*rank=*/1);
    const th::Tensor shard =
        checkpoint.Load(info.name, th::DType::kBF16, sharding.Intervals(info.shape));
    std::cout << "rank 1 of 4 holds " << shard.shape()[0] << " of " << info.shape[0] << " rows\n";

    const th::WriteResult result = th::Convert(argv[1], argv[3], {.dequantize = true});
    std::cout << "wrote " << result.tensors << " tensors\n";
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 2;
  }
}
