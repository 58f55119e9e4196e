"""The host's half of a load onto a device, which needs no GPU: the batches are thrown away."""

from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import save_file

import tensorhaul
from harness import THREADS, Row, best_seconds, check_equal, versus
from tensorhaul._arrays import device_copy, transfer

WORKS = {"32 tensors, 1 GiB": (32, (4096, 4096)), "3,000 tensors, 0.4 GiB": (3000, (128, 576))}


def compare(work: str, path: Path, count: int, shape: tuple[int, int]) -> list[Row]:
    first = torch.randn(shape).bfloat16()
    saved = {f"layers.{i}.weight": first + i for i in range(count)}
    save_file(saved, path)
    targets = {name: torch.zeros_like(tensor) for name, tensor in saved.items()}

    def load() -> object:
        return tensorhaul.load_into(targets, path, threads=THREADS)

    # Pinned memory is kept from one load to the next, and so is this.
    ring = [torch.zeros(device_copy.BATCH_BYTES, dtype=torch.uint8)]
    ring += [ring[0].clone() for _ in range(device_copy.RING_BATCHES - 1)]

    def kept(size: int) -> torch.Tensor:
        ring.append(ring.pop(0))
        return ring[-1][:size]

    with (
        mock.patch.object(transfer, "is_staged", lambda _: True),
        mock.patch.object(device_copy, "device_stream", lambda _: mock.Mock()),
        mock.patch.object(device_copy, "pinned", kept),
    ):
        load()
        check_equal(targets, saved)
        with mock.patch.object(device_copy.BatchPump, "_deliver", lambda *_: None):
            own = best_seconds(load, repeats=15)
    return versus(work, own, {"`load_into` on the CPU": best_seconds(load, repeats=15)})


def run(folder: Path) -> Iterator[Row]:
    for work, (count, shape) in WORKS.items():
        yield from compare(work, folder / f"{count}.safetensors", count, shape)
