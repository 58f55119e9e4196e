"""Writing DCP folders under torch's `dcp.save`."""

from __future__ import annotations

import dataclasses
import io
import os
import pickle
import threading
from typing import Any

from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from .. import _core
from .._arrays.held import HeldArrays
from .._errors import ExistsError


@dataclasses.dataclass
class _Ticket:
    """Tells a rank where to write.

    A planner that caches its plans hands out the first save's plan again, so a ticket counts from
    when it arrives, and is not taken from the plan.
    """

    token: Any
    rank: int

    def __post_init__(self) -> None:
        _arrived.token = self.token

    def __reduce__(self) -> tuple[Any, ...]:
        return _Ticket, (self.token, self.rank)


# One thread takes all the steps of one save.
_arrived = threading.local()


class FileSystemWriter(filesystem.FileSystemWriter):
    """Writes a DCP folder under `dcp.save` and `dcp.async_save`, atomically and with less work.

    torch's own code does the writing for extensions, safetensors and `use_collectives=False`.
    """

    _draft: _core.DcpDraft | None = None

    @property
    def _folder(self) -> str:
        return os.fspath(self.path)

    @property
    def _is_torchs_job(self) -> bool:
        form = getattr(self, "serialization_format", None)
        return bool(
            getattr(getattr(self, "transforms", None), "extensions", None)
            or (form is not None and form.name != "TORCH_SAVE")
            or not getattr(self, "use_collectives", True)
        )

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        if self._is_torchs_job:
            return super().prepare_local_plan(plan)
        if not self.overwrite and os.path.exists(os.path.join(self._folder, ".metadata")):
            raise ExistsError(f"{self._folder}: a checkpoint is there, and overwrite is False")
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        if self._is_torchs_job:
            return super().prepare_global_plan(plans)
        size = sum(item.tensor_storage_size() or 0 for plan in plans for item in plan.items)
        self._draft = _core.DcpDraft(self._folder, size)
        return [
            dataclasses.replace(plan, storage_data=_Ticket(self._draft.token, rank))
            for rank, plan in enumerate(plans)
        ]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        if self._is_torchs_job:
            return super().write_data(plan, planner)
        held = HeldArrays()
        items: list[_core.View | bytes] = []
        for item in plan.items:
            data = planner.resolve_data(item)
            items.append(
                data.getvalue()
                if isinstance(data, io.BytesIO)
                else held.view(item.index.fqn, data, False)
            )
        held.wait_for_devices()
        rank = plan.storage_data.rank
        places = _core.write_dcp_items(self._folder, _arrived.token, rank, items, self.thread_count)
        future: Future[list[WriteResult]] = Future()
        future.set_result(
            [
                WriteResult(item.index, length, filesystem._StorageInfo(file, offset, length))
                for item, (file, offset, length) in zip(plan.items, places, strict=True)
            ]
        )
        return future

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        draft, self._draft = self._draft, None
        if draft is None:
            super().finish(metadata, results)
            return
        if version := getattr(filesystem, "CURRENT_DCP_VERSION", None):
            metadata.version = version
        metadata.storage_data = {one.index: one.storage_data for own in results for one in own}
        metadata.storage_meta = self.storage_meta()
        draft.publish(pickle.dumps(metadata))
