"""A gloo group that only saves use.

A save's messages then never mix with the training's collectives, and no rank waits for a disk in
NCCL, whose timeout would end the job.
"""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._errors import Error
from .communicator import Ranks, lost

_CONNECTING = timedelta(minutes=5)
# A rank that dies is noticed at once. This is for a machine that stops answering.
_WAITING = timedelta(hours=2)
_OBJECT_TAG = 0
_PARCEL_TAG = 1

# By members, and this rank's position among them.
groups: dict[tuple[tuple[int, ...], int], Any] = {}


class _Work:
    def __init__(self, work: Any) -> None:
        self._works = [work]

    def wait(self) -> None:
        # A work keeps the group's connections open, so no traceback may hold it.
        self._works.pop().wait(_WAITING)


class Channel(Ranks):
    """The same ranks as `training`, over the private group."""

    def __init__(self, training: Ranks) -> None:
        """All ranks call it together. It raises any error that `training` holds, on all of them."""
        super().__init__()
        self.sets, self.rank, self.device = training.sets, training.rank, torch.device("cpu")
        self._positions = {rank: position for position, rank in enumerate(self.members)}
        self._key = tuple(self.members), self.position
        try:
            self._connect(training)
        except BaseException:
            self.close()
            raise

    def _connect(self, training: Ranks) -> None:
        if training.agree(more=self._key not in groups):
            name = training.scatter([uuid.uuid4().hex] * self.size)
            training.agree()
            c10d: Any = dist.distributed_c10d
            store = c10d.PrefixStore(f"tensorhaul/{name}", c10d._get_default_store())
            try:
                groups[self._key] = c10d.ProcessGroupGloo(
                    store, self.position, self.size, _CONNECTING
                )
            except RuntimeError as error:
                raise Error(
                    "the ranks cannot reach each other by gloo; GLOO_SOCKET_IFNAME must name a "
                    f"network that joins them: {error}"
                ) from error

    def close(self) -> None:
        """Ends the waits of the other ranks. The next save connects again."""
        groups.pop(self._key, None)

    def start_send(self, tensor: torch.Tensor, peer: int) -> Any:
        return _Work(groups[self._key].send([tensor], self._positions[peer], _OBJECT_TAG))

    def receive(self, tensor: torch.Tensor, peer: int) -> None:
        groups[self._key].recv([tensor], self._positions[peer], _OBJECT_TAG).wait(_WAITING)

    def exchange(
        self, sent: Sequence[tuple[int, memoryview]], received: Sequence[tuple[int, memoryview]]
    ) -> None:
        """As `internal::Exchange`. It may run beside the other methods."""
        failures = []
        works = []
        for method, parcels in ("recv", received), ("send", sent):
            for position, memory in parcels:
                tensors = [torch.frombuffer(memory, dtype=torch.uint8)]
                try:
                    work = _Work(getattr(groups[self._key], method)(tensors, position, _PARCEL_TAG))
                    works.append((position, work))
                except RuntimeError as error:
                    failures.append(lost(self.members[position], error))
        for position, work in works:
            try:
                work.wait()
            except RuntimeError as error:
                failures.append(lost(self.members[position], error))
        if failures:
            raise failures[0]
