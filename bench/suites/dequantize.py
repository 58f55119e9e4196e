"""Quantized weights to BF16, into existing tensors, with a warm page cache."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tensorhaul
from harness import (
    MEMORY_COPY,
    THREADS,
    Row,
    best_seconds,
    check_equal,
    memory_copy_seconds,
    versus,
)
from loaders import Tensors
from support import peak_memory


def write(folder: Path, shards: list[Tensors], method: str) -> Path:
    folder.mkdir()
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(shard, folder / file)
        weight_map |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    config = {"quantization_config": {"quant_method": method}}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def fp8_weight(name: str, rows: int, columns: int) -> Tensors:
    codes = (torch.randn(128, columns) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scale = torch.rand(rows // 128, columns // 128) * 1e-3 + 1e-4
    return {name: codes.repeat(rows // 128, 1), name + "_scale_inv": scale}


def compare(
    work: str,
    folder: Path,
    shapes: dict[str, tuple[int, ...]],
    peers: dict[str, Callable[[Tensors], object]],
) -> Iterator[Row]:
    ours = {name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    theirs = {name: torch.zeros_like(tensor) for name, tensor in ours.items()}
    own = best_seconds(lambda: tensorhaul.load_into(ours, folder, threads=THREADS), repeats=15)
    times = {MEMORY_COPY: memory_copy_seconds(sum(t.nbytes for t in ours.values()))}
    for peer, fill in peers.items():
        for tensor in theirs.values():
            tensor.zero_()
        times[peer] = best_seconds(lambda fill=fill: fill(theirs))
        check_equal(ours, theirs)
    yield from versus(work, own, times)


def each_tensor(
    folder: Path,
    fill: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], object],
    suffixes: tuple[str, str],
) -> Callable[[Tensors], None]:
    """A peer that maps the files, and fills one target at a time from its codes and scales."""

    def fill_all(targets: Tensors) -> None:
        for path in folder.glob("*.safetensors"):
            with safe_open(path, "pt") as file:
                held = set(file.keys())
                for name, target in targets.items():
                    if name + suffixes[0] in held:
                        fill(target, *(file.get_tensor(name + suffix) for suffix in suffixes))

    return fill_all


@torch.compile
def compiled_fp8(target: torch.Tensor, codes: torch.Tensor, scale: torch.Tensor) -> None:
    blocks = codes.view(scale.shape[0], 128, scale.shape[1], 128).float()
    target.copy_((blocks * scale[:, None, :, None]).view(codes.shape))


def block_fp8(folder: Path) -> Iterator[Row]:
    shapes = {f"layers.{i}.weight": (2048, 7168) for i in range(16)}
    weights = [fp8_weight(name, *shape) for name, shape in shapes.items()]
    shards = [{k: v for weight in weights[half::2] for k, v in weight.items()} for half in (0, 1)]
    write(folder, shards, "fp8")
    dequantize = Fp8Dequantize(None)._dequantize_one
    suffixes = ("", "_scale_inv")

    def by_torch(targets: Tensors) -> None:
        reader = dcp.QuantizedHuggingFaceStorageReader(str(folder), THREADS, torch.bfloat16)
        dcp.load(targets, storage_reader=reader, no_dist=True)

    peers = {
        "torch's quantized reader": by_torch,
        "transformers' `Fp8Dequantize`": each_tensor(
            folder, lambda out, *stored: out.copy_(dequantize(*stored, torch.bfloat16)), suffixes
        ),
        "a `torch.compile` kernel": each_tensor(folder, compiled_fp8, suffixes),
    }
    yield from compare("Block FP8, 16 tensors of 2048x7168", folder, shapes, peers)


def mxfp4(folder: Path) -> Iterator[Row]:
    shapes = {f"layers.{i}.down_proj": (8, 2880, 2880) for i in range(4)}
    tensors = {}
    for name in shapes:
        tensors[name + "_blocks"] = torch.randint(256, (8, 2880, 90, 16), dtype=torch.uint8)
        tensors[name + "_scales"] = torch.randint(118, 126, (8, 2880, 90), dtype=torch.uint8)
    write(folder, [tensors], "mxfp4")
    peer = each_tensor(
        folder,
        lambda out, *stored: out.copy_(convert_moe_packed_tensors(*stored)),
        ("_blocks", "_scales"),
    )
    yield from compare(
        "MXFP4, 32 experts of 2880x2880, transposed", folder, shapes, {"transformers": peer}
    )


def convert_memory(folder: Path) -> Iterator[Row]:
    """The one large tensor is 2 GB even before it is dequantized."""
    small = [fp8_weight(f"layers.{i}.weight", 16384, 8192) for i in range(15)]
    write(folder, [fp8_weight("large.weight", 65536, 32768), *small], "fp8")
    size = sum(path.stat().st_size for path in folder.iterdir())
    peak = peak_memory("convert", folder, folder.with_name("out"), "--dequantize")
    yield Row(
        f"`convert --dequantize` of {size / 1e9:.1f} GB with a 2.1 GB tensor",
        f"{peak / 1e6:.0f} MB peak RSS",
    )


def run(folder: Path) -> Iterator[Row]:
    yield from block_fp8(folder / "fp8")
    yield from mxfp4(folder / "mxfp4")
    yield from convert_memory(folder / "large")
