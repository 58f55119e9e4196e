"""Moves batches to where the core cannot write: devices, and other ranks.

The core's threads run ahead into a ring of buffers, while this thread sends the full ones on.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch

from .. import _core
from .._dist.communicator import Ranks
from . import frameworks
from .frameworks import Array
from .transfer import devices_unpack
from .unpacking import Piece, bytes_of, region_of, unpack, values_at

BATCH_BYTES = 16 << 20
RING_BATCHES = 8
# The batches that are on their way at once, so that one is copied while the last is unpacked.
_LANES = 2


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


@functools.cache
def _own_stream(device: torch.device, lane: int) -> Any:
    """It is kept, since torch holds on to the memory that each stream has used."""
    return torch.cuda.Stream(device)


class _Lane:
    """Carries one batch at a time. Its streams follow what the caller has queued."""

    def __init__(self, number: int, with_streams: Iterable[torch.device], size: int) -> None:
        self._size = size
        self._buffers: dict[torch.device, torch.Tensor] = {}
        self._streams = {one: _own_stream(one, number) for one in with_streams}
        for device, stream in self._streams.items():
            stream.wait_stream(device_stream(device))
        self.sends: list[tuple[int, Any]] = []
        # What must finish before the batch's memory is used again.
        self.queues: dict[torch.device, Any] = {}
        self.events: list[Any] = []

    def on(self, device: torch.device) -> contextlib.AbstractContextManager[Any]:
        stream = self._streams.get(device)
        return contextlib.nullcontext() if stream is None else torch.cuda.stream(stream)

    def buffer(self, device: torch.device, size: int) -> torch.Tensor:
        if device not in self._buffers:
            self._buffers[device] = torch.empty(self._size, dtype=torch.uint8, device=device)
        return self._buffers[device][:size]

    def bring(self, data: torch.Tensor, device: torch.device) -> torch.Tensor:
        if data.device == device:
            return data
        return self.buffer(device, len(data)).copy_(data, non_blocking=device.type != "cpu")

    def use(self, device: torch.device) -> bool:
        """Notes that work is about to be queued there. False if it would block instead."""
        if (queue := self._streams.get(device) or device_stream(device)) is not None:
            self.queues[device] = queue
        return queue is not None

    def record(self) -> None:
        while self.queues:
            self.events.append(self.queues.popitem()[1].record_event())

    def settle(self, ranks: Ranks) -> None:
        for peer, work in self.sends:
            with ranks.attempt(peer):
                work.wait()
        with ranks.attempt():
            self.record()
            for event in self.events:
                event.synchronize()
        self.sends, self.events = [], []


def _as_tensor(array: Array) -> torch.Tensor:
    if isinstance(array, torch.Tensor):
        return array
    return torch.from_numpy(frameworks.named("numpy").writable(array, "")[0])


class BatchPump:
    """Runs one rank's steps. After an error it keeps passing messages, so that no rank waits."""

    def __init__(
        self,
        destinations: Sequence[Array],
        steps: Sequence[Step],
        ranks: Ranks,
        reader: _core.BatchReader | None,
        threads: int | None,
    ) -> None:
        """Takes the host's memory for all the `steps` that will be run."""
        self._destinations = [_as_tensor(array) for array in destinations]
        self._devices = [tensor.device for tensor in self._destinations]
        self._ranks = ranks
        self._reader = reader
        self._threads = threads
        self._wire = ranks.device if ranks.sets else torch.device("cpu")
        devices = {self._wire, *self._devices}
        size = max((step.size for step in steps), default=0)
        gpus = {one for one in devices if one.type == "cuda" and devices_unpack()}
        self._unpacking = {torch.device("cpu"), *gpus}
        self._lanes = [_Lane(number, gpus, size) for number in range(_LANES)]
        # Another rank takes batches from host memory more slowly than one thread reads them.
        is_slow = ranks.sets and self._wire.type == "cpu"
        self._depth = _LANES if reader is None else _LANES + 1 if is_slow else RING_BATCHES
        pin = any(device_stream(device) is not None for device in devices)
        self._ring = [
            pinned(size) if pin else torch.empty(size, dtype=torch.uint8, device="cpu")
            for _ in steps[: self._depth]
            if reader is not None or self._wire.type == "cpu"
        ]
        if self._wire.type != "cpu":
            for lane in self._lanes:
                with lane.on(self._wire):
                    lane.buffer(self._wire, size)

    @torch.no_grad()
    def run(self, steps: Sequence[Step]) -> None:
        """Returns once all has arrived. Errors are left with the ranks."""
        places = [self._place(number, step) for number, step in enumerate(steps)]
        try:
            if self._reader is not None:
                buffers = [
                    (s.batch, data.numpy()) for s, (data, _) in zip(steps, places, strict=True)
                ]
                with self._ranks.attempt():
                    self._reader.start(buffers, self._depth - _LANES, self._threads)
            for number, step in enumerate(steps):
                lane = self._lanes[number % _LANES]
                with lane.on(self._wire):
                    lane.settle(self._ranks)
                    self._move(step, *places[number], lane)
        finally:
            if self._reader is not None:
                self._reader.stop()
            for lane in self._lanes:
                with lane.on(self._wire):
                    lane.settle(self._ranks)

    def _place(self, number: int, step: Step) -> tuple[torch.Tensor, bool]:
        """Where a batch is read or received, and whether that is its destination's own memory."""
        device = torch.device("cpu") if step.parent is None else self._wire
        if len(step.pieces) == 1 and self._ranks.sets:
            region = region_of(step.pieces[0], self._destinations)
            if region.device == device and region.is_contiguous():
                return bytes_of(region), True
        if device.type == "cpu":
            return self._ring[number % self._depth][: step.size], False
        return self._lanes[number % _LANES].buffer(device, step.size), False

    def _move(self, step: Step, data: torch.Tensor, is_in_place: bool, lane: _Lane) -> None:
        ranks = self._ranks
        if ranks.sets:
            lane.use(self._wire)
        if step.parent is not None:
            with ranks.attempt(step.parent):
                ranks.receive(data, step.parent)
        elif ranks.error is None and self._reader is not None:
            with ranks.attempt():
                self._reader.next()
        if step.children:
            data = lane.bring(data, self._wire)
        for child in step.children:
            with ranks.attempt(child):
                lane.sends.append((child, ranks.start_send(data, child)))
        with ranks.attempt():
            if not is_in_place and ranks.error is None:
                self._deliver(data, step.pieces, lane)
            lane.record()

    def _deliver(self, data: torch.Tensor, pieces: Sequence[Piece], lane: _Lane) -> None:
        by_device: dict[torch.device, list[Piece]] = {}
        for piece in pieces:
            by_device.setdefault(self._devices[piece[0]], []).append(piece)
        for device, own in by_device.items():
            is_queued = lane.use(device)
            with lane.on(device):
                is_encoded = any(piece[-1] is not None for piece in own)
                if is_encoded or (len(own) > 1 and device in self._unpacking):
                    unpack(lane.bring(data, device), own, self._destinations)
                    continue
                for piece in own:
                    region = region_of(piece, self._destinations)
                    values = values_at(data, piece[2], region.dtype, region.shape)
                    region.copy_(values, non_blocking=is_queued)
