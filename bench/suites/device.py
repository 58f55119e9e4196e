"""Loading onto a GPU from the page cache, with every core. Without a GPU it has no rows."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tensorhaul
from harness import Row, best_seconds, check_equal, is_wanted, versus
from loaders import Tensors
from suites.dequantize import fp8_weight, write

BACKENDS = "mmap", "pread"
Shapes = dict[str, tuple[int, ...]]
# Gives a tensor of an open file on the device. Codes cross the bus as they are stored.
Getter = Callable[[Any, str], torch.Tensor]


def seconds(fill: Callable[[], object]) -> float:
    return best_seconds(lambda: (fill(), torch.cuda.synchronize()))


def layers(count: int, *shape: int) -> Shapes:
    return {f"layers.{i}.weight": shape for i in range(count)}


def plain(folder: Path, shapes: Shapes) -> Getter:
    folder.mkdir()
    first = torch.randn(next(iter(shapes.values()))).bfloat16()
    save_file({name: first + i for i, name in enumerate(shapes)}, folder / "model.safetensors")
    return lambda file, name: file.get_tensor(name)


def block_fp8(folder: Path, shapes: Shapes) -> Getter:
    weights = (fp8_weight(name, *shape) for name, shape in shapes.items())
    write(folder, [{key: tensor for one in weights for key, tensor in one.items()}], "fp8")
    dequantize = Fp8Dequantize(None)._dequantize_one
    return lambda file, name: dequantize(
        file.get_tensor(name), file.get_tensor(name + "_scale_inv"), torch.bfloat16
    )


def mxfp4(folder: Path, shapes: Shapes) -> Getter:
    experts, columns, rows = next(iter(shapes.values()))
    blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
    stored = {}
    for i, name in enumerate(shapes):
        stored[name + "_blocks"] = blocks + i
        stored[name + "_scales"] = torch.randint(118, 126, blocks.shape[:-1], dtype=torch.uint8)
    write(folder, [stored], "mxfp4")
    return lambda file, name: convert_moe_packed_tensors(
        file.get_tensor(name + "_blocks"), file.get_tensor(name + "_scales")
    )


WORKS = {
    "BF16, 3.8 GB": (plain, layers(32, 8192, 7168)),
    "BF16, 3,000 tensors, 0.4 GB": (plain, layers(3000, 128, 576)),
    "Block FP8 to 3.8 GB of BF16": (block_fp8, layers(32, 8192, 7168)),
    "MXFP4 to 4.2 GB of BF16, transposed": (mxfp4, layers(8, 32, 2880, 2880)),
}


def fill_by_safetensors(path: Path, backend: str, get: Getter, targets: Tensors) -> None:
    with safe_open(path, "pt", "cuda", backend=backend) as file:
        for name, target in targets.items():
            target.copy_(get(file, name))


def compare(work: str, folder: Path, shapes: Shapes, get: Getter) -> list[Row]:
    [path] = folder.glob("*.safetensors")
    ours = {
        n: torch.zeros(shape, dtype=torch.bfloat16, device="cuda") for n, shape in shapes.items()
    }
    theirs = {name: torch.zeros_like(tensor) for name, tensor in ours.items()}
    peer = min(seconds(partial(fill_by_safetensors, path, b, get, theirs)) for b in BACKENDS)
    own = {}
    for setting in "0", "1":
        os.environ["TENSORHAUL_DEVICE_UNPACK"] = setting
        for tensor in ours.values():
            tensor.zero_()
        own[setting] = seconds(lambda: tensorhaul.load_into(ours, folder))
        check_equal(ours, theirs)
    pinned = torch.zeros_like(next(iter(ours.values())), device="cpu", pin_memory=True)
    bus = seconds(lambda: [tensor.copy_(pinned, non_blocking=True) for tensor in theirs.values()])
    peers = {"copy from pinned memory": bus, "safetensors": peer}
    return versus(work, own["0"], peers) + versus("The same, unpacked there", own["1"], peers)


def run(folder: Path) -> Iterator[Row]:
    if not torch.cuda.is_available():
        return
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    for number, (work, (make, shapes)) in enumerate(WORKS.items()):
        if is_wanted(work):
            own = folder / str(number)
            yield from compare(work, own, shapes, make(own, shapes))
