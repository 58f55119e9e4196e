"""The one way in which Python has the core fill tensors."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .. import _core
from .._api.indexing import Ranges
from .._dist.communicator import Ranks
from .._errors import UnsupportedError
from . import frameworks
from .frameworks import Array, Framework

# Ranks compare notes after each has read about this much, so that an error soon stops them all.
ROUND_BYTES = 2 << 30


class Read(NamedTuple):
    name: str
    destination: Array
    ranges: Ranges | None = None


def framework_dtype(
    checkpoint: _core.Checkpoint, name: str, dtype: str, framework: Framework
) -> Any:
    found = framework.dtype(dtype)
    if found is None:
        raise UnsupportedError(
            f"{checkpoint.path}: tensor {name!r} is {dtype}, "
            f"which {type(framework).__name__} has no dtype for"
        )
    return found


def is_staged(array: Array) -> bool:
    """Whether it lies where the core cannot write."""
    return not getattr(array, "is_cpu", True)


def devices_unpack() -> bool:
    """Whether a CUDA device is sent whole batches, with codes and scales, on streams of our own."""
    return os.environ.get("TENSORHAUL_DEVICE_UNPACK") == "1"


def mark_changed(arrays: Iterable[Array]) -> None:
    """Autograd must learn that what it may have saved has changed."""
    for array in filter(frameworks.is_torch, arrays):
        import torch

        torch.autograd.graph.increment_version(array)


def _stage(
    requests: Sequence[Any], destinations: Sequence[Array], threads: int | None
) -> Callable[[], None]:
    """Checks the requests, and returns what runs them."""
    from . import device_copy

    size = device_copy.BATCH_BYTES
    reader = _core.BatchReader(requests, size, size // 2, threads)
    owners = [(0, i) for i in range(len(requests))]
    [steps] = device_copy.schedule(reader, owners, [0], sys.maxsize)[0]

    def run() -> None:
        alone = Ranks()
        device_copy.BatchPump(destinations, steps, alone, reader, threads).run(steps)
        alone.agree()
        reader.finish(threads)

    return run


def fill(
    checkpoint: _core.Checkpoint,
    reads: Iterable[tuple[str, Array, Ranges | None]],
    threads: int | None,
    fresh: bool = False,
) -> None:
    """Fills each destination in place. `fresh` says that they are all newly allocated."""
    requests = []
    unpacks = devices_unpack()
    staged = []
    staged_requests = []
    destinations = []
    by_type: dict[type, Framework] = {}
    for name, destination, ranges in reads:
        destinations.append(destination)
        if (framework := by_type.get(type(destination))) is None:
            framework = by_type[type(destination)] = frameworks.of(destination, name)
        if is_staged(destination):
            dtype = framework.check_writable(destination, name)
            encoded = unpacks and (destination.is_cuda or destination.is_cpu)
            shape = destination.shape
            staged.append(destination)
            staged_requests.append((_core.View(checkpoint, name), dtype, ranges, 0, encoded, shape))
        else:
            memory, dtype = framework.writable(destination, name, fresh)
            requests.append((name, memory, dtype, ranges))
    upload = _stage(staged_requests, staged, threads) if staged else None
    checkpoint.read(requests, fresh, threads)
    if upload is not None:
        upload()
    if not fresh:
        mark_changed(destinations)


def fill_together(
    checkpoint: _core.Checkpoint,
    reads: Sequence[Read],
    threads: int | None,
    ranks: Ranks,
    fresh: bool = False,
) -> None:
    """Each rank fills its own destinations, and an error stops them all."""
    rounds: list[list[Read]] = [[]]
    size = 0
    for read in reads:
        if size >= ROUND_BYTES and ranks.sets:
            rounds.append([])
            size = 0
        rounds[-1].append(read)
        size += read.destination.nbytes
    more = True
    while more:
        if rounds:
            with ranks.attempt():
                fill(checkpoint, rounds.pop(0), threads, fresh)
        more = ranks.agree(bool(rounds))
