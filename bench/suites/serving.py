"""The drop-in for safetensors, and the tensors that vLLM is handed, against safetensors itself."""

import ctypes
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

import tensorhaul
from harness import Row, best_seconds, check_equal, evict, versus
from tensorhaul._arrays.deferred import PartReader

SHAPES = {"16 tensors of 28 MiB": (16, 2048, 7168), "3,000 tensors of 16 KiB": (3000, 64, 128)}
ROUNDS = 3


def touched(path: Path, **options: str) -> dict[str, torch.Tensor]:
    """The original maps the file, so its tensors have not been read until they are used."""
    tensors = safetensors.torch.load_file(path, **options)
    for tensor in tensors.values():
        tensor.view(torch.int64).sum()
    return tensors


def in_turns(
    work: str, contestants: dict[str, Callable[[], object]], before: Callable[[], object]
) -> list[Row]:
    """The first is ours."""
    times = dict.fromkeys(contestants, float("inf"))
    for name in list(contestants) * ROUNDS:
        times[name] = min(times[name], best_seconds(contestants[name], 4, before))
    return versus(work, times.pop(next(iter(times))), times)


def load_file(work: str, path: Path, is_cold: bool) -> list[Row]:
    def reset() -> None:
        ctypes.CDLL(None).malloc_trim(0)
        if is_cold:
            evict(path.parent)

    check_equal(tensorhaul.safetensors.torch.load_file(path), touched(path))
    contestants = {
        "": partial(tensorhaul.safetensors.torch.load_file, path),
        "safetensors, and a touch of every byte": partial(touched, path),
        'safetensors with `backend="pread"`': partial(
            safetensors.torch.load_file, path, backend="pread"
        ),
    }
    return in_turns(f"{'Cold: ' if is_cold else ''}`load_file` of {work}", contestants, reset)


def as_vllm_does(work: str, path: Path) -> list[Row]:
    """Rank 1 of 2 takes rows of one tensor and columns of the next."""

    def half(number: int, tensor: torch.Tensor) -> torch.Tensor:
        size = tensor.shape[number % 2] // 2
        return tensor.narrow(number % 2, size, size)

    halves = {n: half(i, t).clone() for i, (n, t) in enumerate(touched(path).items())}
    parameters = {name: torch.zeros_like(tensor) for name, tensor in halves.items()}

    def fill(get_tensor: Callable[[str], torch.Tensor]) -> None:
        for number, (name, parameter) in enumerate(parameters.items()):
            parameter.copy_(half(number, get_tensor(name)))

    def ours() -> None:
        fill(PartReader(tensorhaul.open(path)._core).tensor)

    ours()
    check_equal(parameters, halves)
    contestants = {
        "": ours,
        "safetensors, as vLLM uses it": lambda: fill(safetensors.safe_open(path, "pt").get_tensor),
    }
    return in_turns(f"Half of each of {work}, by `narrow` and `copy_`", contestants, lambda: None)


def run(folder: Path) -> Iterator[Row]:
    for work, (count, *shape) in SHAPES.items():
        path = folder / str(count) / "model.safetensors"
        path.parent.mkdir()
        first = torch.randn(shape)
        tensors = {f"layers.{i}.weight": (first * (1 + i / 64)).bfloat16() for i in range(count)}
        safetensors.torch.save_file(tensors, path)
        del tensors
        os.sync()
        for is_cold in False, True:
            yield from load_file(work, path, is_cold)
        yield from as_vllm_does(work, path)
