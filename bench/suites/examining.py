"""`inspect --stats`, against the same figures from safetensors and torch, and a plain load."""

import math
from collections.abc import Iterator
from pathlib import Path

import safetensors.torch
import torch

import tensorhaul
from harness import Row, best_seconds, versus
from support import peak_memory

Figures = tuple[float | None, float | None, float | None, int, int, int]


def figures_of(tensor: torch.Tensor) -> Figures:
    """It counts NaNs and infinities only if the range shows that there are some."""
    low, high = (value.item() for value in torch.aminmax(tensor))
    nans = infinities = 0
    if not (math.isfinite(low) and math.isfinite(high)):
        nans, infinities = int(tensor.isnan().sum()), int(tensor.isinf().sum())
        tensor = tensor[tensor.isfinite()]
        low, high = (value.item() for value in torch.aminmax(tensor))
    # By rows, since torch loses digits in one long sum of float32.
    rows = torch.linalg.vector_norm(tensor, dim=-1, dtype=torch.float32)
    rms = rows.double().norm().item() / math.sqrt(tensor.numel())
    return low, high, rms, nans, infinities, tensor.numel() - int(tensor.count_nonzero())


def by_torch(path: Path) -> dict[str, Figures]:
    return {name: figures_of(tensor) for name, tensor in safetensors.torch.load_file(path).items()}


def by_tensorhaul(path: Path) -> dict[str, Figures]:
    return {
        tensor.name: (stats.min, stats.max, stats.rms, stats.nans, stats.infinities, stats.zeros)
        for tensor in tensorhaul.inspect(path, stats=True).tensors
        if (stats := tensor.stats)
    }


def measure(path: Path, dtype: torch.dtype) -> Iterator[Row]:
    tensors = {f"layers.{i}.weight": torch.randn(2048, 7168).to(dtype) for i in range(16)}
    safetensors.torch.save_file(tensors, path)
    torch.testing.assert_close(by_tensorhaul(path), by_torch(path), rtol=1e-5, atol=0)
    peers = {
        "safetensors and torch": best_seconds(lambda: by_torch(path)),
        "`load`": best_seconds(lambda: tensorhaul.load(path), 15),
        "`load_into` existing tensors": best_seconds(
            lambda: tensorhaul.load_into(tensors, path), 15
        ),
    }
    work = f"Statistics of 16 tensors of 2048x7168 in {str(dtype).removeprefix('torch.')}"
    yield from versus(work, best_seconds(lambda: by_tensorhaul(path), 15), peers)


def run(folder: Path) -> Iterator[Row]:
    path = folder / "model.safetensors"
    for dtype in torch.bfloat16, torch.float32:
        yield from measure(path, dtype)
    memory = peak_memory("inspect", path, "--stats")
    yield Row("The same: the program's peak memory", f"{memory / 1e6:.0f} MB")
