"""What the storage readers share: serving `dcp.load` from an open checkpoint."""

from __future__ import annotations

import os
import uuid
from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import (
    STORAGE_TYPES,
    ChunkStorageMetadata,
    Metadata,
    StorageMeta,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from .. import _core
from .._api.arguments import Path, is_url
from .._api.indexing import Ranges
from .._arrays import frameworks
from .._arrays.targets import local_ranges
from .._arrays.transfer import Read, fill
from .._dist.placements import shard_order
from .._errors import InvalidArgumentError


def describe(tensors: Iterable[_core.TensorInfo]) -> dict[str, STORAGE_TYPES]:
    """Each tensor is one chunk, since the engine reads any part of it at once."""
    described: dict[str, STORAGE_TYPES] = {}
    for info in tensors:
        size = torch.Size(info.shape)
        described[info.name] = TensorStorageMetadata(
            properties=TensorProperties(dtype=getattr(torch, info.dtype, torch.uint8)),
            size=size,
            chunks=[ChunkStorageMetadata(offsets=torch.Size([0] * len(size)), sizes=size)],
        )
    return described


def _is_misplanned(target: Any) -> bool:
    """Whether it is a DTensor whose box torch's planner may get wrong."""
    if not frameworks.is_dtensor(target):
        return False
    order = shard_order(target)
    strided = any(hasattr(placement, "split_factor") for placement in target.placements)
    return strided or list(order) != sorted(order)


def _local_read(name: str, dtensor: Any) -> Read | None:
    ranges = local_ranges(dtensor)
    return None if ranges is None else Read(name, dtensor.to_local().detach(), ranges)


def resolve(item: ReadItem, planner: LoadPlanner) -> Read | None:
    """What to read for a tensor item, and where to."""
    name = item.storage_index.fqn
    target = getattr(planner, "state_dict", {}).get(item.dest_index.fqn)
    if _is_misplanned(target):
        return _local_read(name, target)
    # An item's offsets count from the origin of the chunk that the metadata lists.
    origin = item.storage_index.offset or [0] * len(item.lengths)
    spans = zip(origin, item.storage_offsets, item.lengths, strict=True)
    ranges: Ranges = [[(base + at, base + at + length, 1)] for base, at, length in spans]
    return Read(name, planner.resolve_tensor(item).detach(), ranges)


def unplanned(plan: LoadPlan, planner: LoadPlanner) -> list[Read]:
    """The shards that have no item, because their wrong box lay outside the tensor."""
    planned = {item.dest_index.fqn for item in plan.items}
    reads = (
        _local_read(name, target)
        for name, target in getattr(planner, "state_dict", {}).items()
        if name not in planned and _is_misplanned(target)
    )
    return [read for read in reads if read is not None and read.destination.numel()]


def finished() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


class EngineReader(StorageReader):
    """Fills all of a plan's tensors with one call to the engine."""

    _opened: _core.Checkpoint | None = None

    def __init__(self, path: Path, threads: int | None = None) -> None:
        self._threads = threads
        self.reset(path)

    @abstractmethod
    def _open(self) -> _core.Checkpoint: ...

    @property
    def _checkpoint(self) -> _core.Checkpoint:
        if self._opened is None:
            self._opened = self._open()
        return self._opened

    @property
    def checkpoint_id(self) -> Path:
        return self.path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return is_url(checkpoint_id) or "://" not in os.fspath(checkpoint_id)

    def reset(self, checkpoint_id: Path | None = None) -> None:
        if checkpoint_id:
            if not self.validate_checkpoint_id(checkpoint_id):
                raise InvalidArgumentError(
                    f"{checkpoint_id}: only local paths and s3, gs, hf and web URLs can be read"
                )
            self.path = checkpoint_id
        self.load_id = str(uuid.uuid4())
        self._opened = None

    def _describe(self) -> dict[str, STORAGE_TYPES]:
        return describe(self._checkpoint.tensors())

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        # Each load starts here, and must see the files as they are now.
        self._opened = None
        return Metadata(self._describe(), storage_meta=StorageMeta(load_id=self.load_id))

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        pass

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def _fill(self, reads: list[Read]) -> None:
        fill(self._checkpoint, reads, self._threads)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        resolved = [(item, resolve(item, planner)) for item in plan.items]
        extra = [read for read in unplanned(plan, planner) if read.name in self._checkpoint]
        self._fill([read for _, read in resolved if read is not None] + extra)
        for item, read in resolved:
            if read is not None:
                planner.commit_tensor(item, read.destination)
        return finished()
