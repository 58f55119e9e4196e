"""Moves batches to where the core cannot write: devices, and other ranks.

Two buffers take turns, so that one batch is read while the one before it is on its way.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch

from .. import _core
from .._dist.communicator import Ranks
from . import frameworks
from .frameworks import Array

BATCH_BYTES = 16 << 20

# The position of a destination, a box of it as origin and shape, and the offset in the batch.
Piece: TypeAlias = tuple[int, list[int], list[int], int]


class Step(NamedTuple):
    """One rank's part in moving one batch. The rank that reads it has no parent."""

    batch: int
    size: int
    parent: int | None
    children: list[int]
    pieces: list[Piece]


def schedule(
    reader: _core.BatchReader,
    owners: Sequence[tuple[int, int]],
    ranks: Sequence[int],
    round_bytes: int,
) -> dict[int, list[list[Step]]]:
    """Each rank's steps, in rounds. `owners` has a rank and a position for each request."""
    return {
        rank: [[Step(*fields) for fields in steps] for steps in rounds]
        for rank, rounds in reader.schedule(owners, ranks, round_bytes).items()
    }


def device_stream(device: torch.device) -> Any:
    """The queue that copies to the device run in, or None if they must block."""
    current = getattr(getattr(torch, device.type, None), "current_stream", None)
    return None if current is None or device.type == "cpu" else current(device)


def pinned(size: int) -> torch.Tensor:
    return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)


class _Slot:
    """A buffer, and what must finish before it is used again."""

    def __init__(self, size: int, pin: bool, wire: torch.device) -> None:
        self.host = pinned(size) if pin else torch.empty(size, dtype=torch.uint8, device="cpu")
        self.wire = self.host if wire.type == "cpu" else torch.empty_like(self.host, device=wire)
        self.sends: list[tuple[int, Any]] = []
        self.events: list[Any] = []

    def settle(self, ranks: Ranks) -> None:
        for peer, work in self.sends:
            with ranks.attempt(peer):
                work.wait()
        with ranks.attempt():
            for event in self.events:
                event.synchronize()
        self.sends, self.events = [], []


def _as_tensor(array: Array) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array.detach()
    return torch.from_numpy(frameworks.named("numpy").writable(array, "")[0])


class BatchPump:
    """Runs one rank's steps. After an error it keeps passing messages, so that no rank waits."""

    def __init__(
        self,
        destinations: Sequence[Array],
        largest: int,
        ranks: Ranks,
        reader: _core.BatchReader | None,
        threads: int | None,
    ) -> None:
        self._destinations = [_as_tensor(array) for array in destinations]
        self._ranks = ranks
        self._reader = reader
        self._threads = threads
        self._wire = ranks.device if ranks.sets else torch.device("cpu")
        devices = {self._wire, *(tensor.device for tensor in self._destinations)}
        self._queues = {device: device_stream(device) for device in devices}
        pin = any(queue is not None for queue in self._queues.values())
        self._slots = [_Slot(largest, pin, self._wire) for _ in range(2)]

    def run(self, steps: Sequence[Step]) -> None:
        """Returns once all has arrived. Errors are left with the ranks."""
        try:
            for number, step in enumerate(steps):
                slot = self._slots[number % 2]
                slot.settle(self._ranks)
                self._move(step, slot)
        finally:
            for slot in self._slots:
                slot.settle(self._ranks)

    def _region(self, piece: Piece) -> torch.Tensor:
        position, origin, shape, _ = piece
        tensor = self._destinations[position]
        for dim, (start, size) in enumerate(zip(origin, shape, strict=True)):
            if size != tensor.shape[dim]:
                tensor = tensor.narrow(dim, start, size)
        return tensor

    def _in_place(self, step: Step) -> torch.Tensor | None:
        """The destination's own bytes, if the batch is just those and can be put there."""
        if len(step.pieces) != 1 or not self._ranks.sets:
            return None
        region = self._region(step.pieces[0])
        arrives_on = torch.device("cpu") if step.parent is None else self._wire
        if region.device != arrives_on or not region.is_contiguous():
            return None
        return region.as_strided([region.numel()], [1]).view(torch.uint8)

    def _move(self, step: Step, slot: _Slot) -> None:
        ranks = self._ranks
        in_place = self._in_place(step)
        data = (slot.host if step.parent is None else slot.wire)[: step.size]
        data = data if in_place is None else in_place
        if step.parent is not None:
            with ranks.attempt(step.parent):
                ranks.receive(data, step.parent)
        elif ranks.error is None and self._reader is not None:
            with ranks.attempt():
                self._reader.read(step.batch, data.numpy(), self._threads)
        if step.children and data.device != self._wire:
            data = slot.wire[: step.size].copy_(data, non_blocking=True)
        for child in step.children:
            with ranks.attempt(child):
                slot.sends.append((child, ranks.start_send(data, child)))
        with ranks.attempt():
            devices = {data.device}
            if in_place is None and ranks.error is None:
                devices.update(self._unpack(piece, data) for piece in step.pieces)
            queues = (self._queues.get(device) for device in devices)
            slot.events = [queue.record_event() for queue in queues if queue is not None]

    def _unpack(self, piece: Piece, data: torch.Tensor) -> torch.device:
        region = self._region(piece)
        _, _, shape, offset = piece
        values = data[offset : offset + math.prod(shape) * region.element_size()]
        queued = self._queues[region.device] is not None
        region.copy_(values.view(region.dtype).view(shape), non_blocking=queued)
        return region.device
