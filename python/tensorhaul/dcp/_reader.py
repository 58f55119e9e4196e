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

from .. import _core, _frameworks
from .._arguments import Path
from .._errors import InvalidArgumentError
from .._indexing import Ranges
from .._placements import Sharding
from .._transfer import Read, fill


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


def _local_read(name: str, dtensor: Any) -> Read | None:
    mesh = dtensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    rank = 0
    for position, size in zip(coordinate, mesh.shape, strict=True):
        rank = rank * size + position
    intervals = Sharding(mesh.shape, dtensor.placements, rank).intervals(dtensor.shape)
    ranges: Ranges = [[(start, stop, 1) for start, stop in pairs] for pairs in intervals]
    return Read(name, dtensor.to_local().detach(), ranges)


def resolve(item: ReadItem, planner: LoadPlanner) -> Read | None:
    """What to read for a tensor item, and where to."""
    name = item.storage_index.fqn
    target = getattr(planner, "state_dict", {}).get(item.dest_index.fqn)
    # torch's planner gives a wrong box for a strided placement, so the placements decide.
    if _frameworks.is_dtensor(target) and any(
        hasattr(p, "split_factor") for p in target.placements
    ):
        return _local_read(name, target)
    spans = zip(item.storage_offsets, item.lengths, strict=True)
    ranges: Ranges = [[(start, start + length, 1)] for start, length in spans]
    return Read(name, planner.resolve_tensor(item).detach(), ranges)


def finished() -> Future[None]:
    future: Future[None] = Future()
    future.set_result(None)
    return future


class EngineReader(StorageReader):
    """Fills all of a plan's tensors with one call to the engine."""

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
        return "://" not in os.fspath(checkpoint_id)

    def reset(self, checkpoint_id: Path | None = None) -> None:
        if checkpoint_id:
            if not self.validate_checkpoint_id(checkpoint_id):
                raise InvalidArgumentError(f"{checkpoint_id}: only local paths can be read")
            self.path = checkpoint_id
        self.load_id = str(uuid.uuid4())
        self._opened: _core.Checkpoint | None = None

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
        self._fill([read for _, read in resolved if read is not None])
        for item, read in resolved:
            if read is not None:
                planner.commit_tensor(item, read.destination)
        return finished()
