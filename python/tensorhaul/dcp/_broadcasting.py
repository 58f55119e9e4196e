"""A storage reader for a file that only one rank can see."""

from __future__ import annotations

import os
from typing import Any

from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from .._api.arguments import Path, is_url, source_options
from .._api.checkpoint import open_core
from .._arrays.frameworks import check_writable
from .._arrays.targets import Parameter, TensorToFill
from .._arrays.transfer import Read
from .._dist.broadcast import broadcast_into
from .._dist.communicator import Ranks
from .._errors import InvalidArgumentError, UnsupportedError
from .._model.matching import Source, Wish
from ._reader import finished, resolve, unplanned


def _target(read: Read, whole: Any) -> TensorToFill:
    dtype = check_writable(read.destination, read.name)
    return TensorToFill(Parameter(read.name, dtype, tuple(whole.shape)), read)


class BroadcastingTorchSaveReader(StorageReader):
    """Streams a checkpoint from one rank, and sends each other rank only its own shards.

    Use it with `DynamicMetaLoadPlanner`. `group` must be the process group that `dcp.load` is
    given, and `coordinator_rank` counts within it. The other ranks' `checkpoint_id` is ignored.
    """

    def __init__(
        self, checkpoint_id: Path | None = None, coordinator_rank: int = 0, group: Any = None
    ) -> None:
        self.checkpoint_id = checkpoint_id
        self.coordinator_rank = coordinator_rank
        self.group = group

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        """Empty: the planner describes the state dict, and `read_data` checks the file."""
        return Metadata(state_dict_metadata={})

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        self.is_coordinator = is_coordinator

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, global_plan: list[LoadPlan]) -> list[LoadPlan]:
        return global_plan

    def reset(self, checkpoint_id: Path | None = None) -> None:
        self.checkpoint_id = checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return is_url(checkpoint_id) or os.path.isfile(checkpoint_id)

    def _open(self) -> Source:
        if self.checkpoint_id is None:
            raise InvalidArgumentError("checkpoint_id must be set on the coordinator")
        return Source(open_core(self.checkpoint_id, source_options(), dequantize=True))

    def _resolve(self, item: ReadItem, planner: LoadPlanner) -> Read | None:
        if item.type is LoadItemType.BYTE_IO:
            raise UnsupportedError(
                f"{item.storage_index.fqn!r} is not a tensor, "
                f"and {type(self).__name__} only supports loading Tensors"
            )
        return resolve(item, planner)

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        ranks = Ranks.of_group(self.group, self.coordinator_rank)
        state = getattr(planner, "state_dict", {})
        resolved: list[tuple[ReadItem, Read]] = []
        targets: list[TensorToFill] = []
        with ranks.attempt():
            pairs = ((item, self._resolve(item, planner)) for item in plan.items)
            resolved = [(item, read) for item, read in pairs if read is not None]
            targets = [_target(read, state[item.dest_index.fqn]) for item, read in resolved]
            targets += [_target(read, state[read.name]) for read in unplanned(plan, planner)]
        wish = Wish(tuple(target.parameter for target in targets))
        broadcast_into(targets, wish, self._open, None, ranks)
        for item, read in resolved:
            planner.commit_tensor(item, read.destination)
        return finished()
