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


class IdleQueue:
    """Stands for a device's queue, and for its events."""

    def record_event(self) -> "IdleQueue":
        return self

    def synchronize(self) -> None:
        pass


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

    def load_in_batches(discards: bool = True) -> None:
        pump = device_copy.BatchPump
        with (
            mock.patch.object(transfer, "is_staged", lambda _: True),
            mock.patch.multiple(device_copy, device_stream=lambda _: IdleQueue(), pinned=kept),
            mock.patch.object(pump, "_deliver", (lambda *_: None) if discards else pump._deliver),
        ):
            load()

    load_in_batches(discards=False)
    check_equal(targets, saved)
    turns = [(best_seconds(load_in_batches, 3), best_seconds(load, 3)) for _ in range(10)]
    own, peer = map(min, zip(*turns, strict=True))
    return versus(work, own, {"`load_into` on the CPU": peer})


def run(folder: Path) -> Iterator[Row]:
    for work, (count, shape) in WORKS.items():
        yield from compare(work, folder / f"{count}.safetensors", count, shape)
