"""Plain safetensors, with a warm page cache."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import tensorhaul
from harness import (
    MEMORY_COPY,
    Row,
    best_seconds,
    check_equal,
    memory_copy_seconds,
    versus,
)
from loaders import Tensors, Wish, by_safetensors, by_tensorhaul
from support import bytes_read


def plain(path: Path, tensors: Tensors) -> Iterator[Row]:
    wish = Wish(path, {name: torch.zeros_like(tensor) for name, tensor in tensors.items()})
    own = best_seconds(partial(by_tensorhaul, wish), repeats=15)
    check_equal(wish.targets, tensors)
    times = {MEMORY_COPY: memory_copy_seconds(sum(t.nbytes for t in tensors.values()))}
    for backend in ("mmap", "pread"):
        times[f"safetensors, {backend} and `copy_`"] = best_seconds(
            partial(by_safetensors, wish, backend), repeats=15
        )
    yield from versus("Plain BF16, 16 tensors of 2048x7168", own, times)


def one_rank(path: Path, tensors: Tensors) -> Iterator[Row]:
    shard = tensorhaul.Sharding((8,), [tensorhaul.Shard(0)], rank=3)
    before = bytes_read()
    parts = {name: lazy.read(shard=shard) for name, lazy in tensorhaul.open(path).items()}
    ratio = (bytes_read() - before) / sum(part.nbytes for part in parts.values())
    check_equal(parts, {name: tensor.chunk(8)[3] for name, tensor in tensors.items()})
    yield Row("One rank of 8, by rows", f"reads {ratio:.4f}x the bytes that it needs")


def many_files(folder: Path) -> Iterator[Row]:
    """Shaped like DeepSeek-V3's folder, with tiny tensors."""
    folder.mkdir()
    kinds = ("gate", "up", "down")
    names = [
        f"model.layers.{i // 780}.mlp.experts.{i // 3 % 260}.{kinds[i % 3]}_proj.weight"
        for i in range(45_500)
    ]
    weight_map = {}
    for number in range(163):
        file = f"model-{number + 1:05}-of-00163.safetensors"
        shard = {}
        for name in names[number * 280 : (number + 1) * 280]:
            shard[name] = torch.zeros(2, 2, dtype=torch.float8_e4m3fn)
            shard[name + "_scale_inv"] = torch.ones(1, 1)
        save_file(shard, folder / file)
        weight_map |= dict.fromkeys(shard, file)
    index = json.dumps({"metadata": {}, "weight_map": weight_map}, indent=2, sort_keys=True)
    (folder / "model.safetensors.index.json").write_text(index)

    reader = dcp.HuggingFaceStorageReader(str(folder))
    if set(tensorhaul.open(folder, dequantize=False)) != set(
        reader.read_metadata().state_dict_metadata
    ):
        raise AssertionError("the names differ from the peer's")
    own = best_seconds(lambda: tensorhaul.open(folder))
    peers = {"torch's `read_metadata`": best_seconds(reader.read_metadata)}
    yield from versus("Open 163 files with 91,000 tensors", own, peers)


def run(folder: Path) -> Iterator[Row]:
    tensors = {f"layers.{i}.weight": torch.randn(2048, 7168).bfloat16() for i in range(16)}
    path = folder / "plain.safetensors"
    save_file(tensors, path)
    yield from plain(path, tensors)
    yield from one_rank(path, tensors)
    yield from many_files(folder / "many")
