"""Loading onto a GPU from the page cache, with every core. Without a GPU it has no rows."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

import tensorhaul
from harness import Row, best_seconds, check_equal, versus
from loaders import Tensors
from suites.dequantize import fp8_weight, write

SHAPE = (8192, 7168)
NAMES = [f"layers.{i}.weight" for i in range(32)]


def seconds(fill: Callable[[], object]) -> float:
    return best_seconds(lambda: (fill(), torch.cuda.synchronize()))


def fill_by_safetensors(path: Path, backend: str, targets: Tensors) -> None:
    """Scaled weights cross the bus as they are stored, and are dequantized on the device."""
    dequantize = Fp8Dequantize(None)._dequantize_one
    with safe_open(path, "pt", "cuda", backend=backend) as file:
        for name, target in targets.items():
            tensor = file.get_tensor(name)
            if tensor.dtype != target.dtype:
                tensor = dequantize(tensor, file.get_tensor(name + "_scale_inv"), target.dtype)
            target.copy_(tensor)


def compare(work: str, folder: Path) -> list[Row]:
    [path] = folder.glob("*.safetensors")
    ours = {name: torch.zeros(SHAPE, dtype=torch.bfloat16, device="cuda") for name in NAMES}
    theirs = {name: torch.zeros_like(tensor) for name, tensor in ours.items()}
    own = seconds(lambda: tensorhaul.load_into(ours, folder))
    peer = min(seconds(partial(fill_by_safetensors, path, b, theirs)) for b in ("mmap", "pread"))
    check_equal(ours, theirs)
    pinned = torch.zeros(SHAPE, dtype=torch.bfloat16, pin_memory=True)
    bus = seconds(lambda: [tensor.copy_(pinned, non_blocking=True) for tensor in theirs.values()])
    return versus(work, own, {"copy from pinned memory": bus, "safetensors": peer})


def run(folder: Path) -> Iterator[Row]:
    if not torch.cuda.is_available():
        return
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    torch.set_num_threads(len(os.sched_getaffinity(0)))
    (folder / "plain").mkdir()
    first = torch.randn(SHAPE).bfloat16()
    save_file({name: first + i for i, name in enumerate(NAMES)}, folder / "plain/model.safetensors")
    yield from compare("BF16, 3.8 GB", folder / "plain")
    stored = {key: tensor for name in NAMES for key, tensor in fp8_weight(name, *SHAPE).items()}
    yield from compare("Block FP8 to 3.8 GB of BF16", write(folder / "fp8", [stored], "fp8"))
