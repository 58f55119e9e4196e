"""Reading DCP folders, and converting them to and from torch.save files."""

from __future__ import annotations

import dataclasses
import io
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.metadata import STORAGE_TYPES, BytesStorageMetadata, Metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner
from torch.futures import Future

from .. import _core
from .._api.arguments import Path, source_options
from .._api.checkpoint import open_core
from .._api.convert import convert
from .._arrays import frameworks
from .._arrays.transfer import Read, framework_dtype
from .._errors import UnsupportedError
from .._pickled.opaque import Opaque
from .._pickled.values import build_tree
from ._reader import EngineReader


def dcp_to_torch_save(dcp_checkpoint_dir: Path, torch_save_path: Path) -> None:
    """Converts in bounded memory. An existing output is replaced, atomically."""
    convert(dcp_checkpoint_dir, torch_save_path, to="torch", force=True)


def torch_save_to_dcp(torch_save_path: Path, dcp_checkpoint_dir: Path) -> None:
    """Converts in bounded memory. An existing checkpoint is replaced, atomically."""
    convert(torch_save_path, dcp_checkpoint_dir, to="dcp", force=True)


class _Entries(dict[str, STORAGE_TYPES]):
    """Lists flattened keys, but also serves a planner that asks for a top-level value whole."""

    top_level: frozenset[str] = frozenset()

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or key in self.top_level

    def __missing__(self, key: str) -> STORAGE_TYPES:
        if key not in self.top_level:
            raise KeyError(key)
        return BytesStorageMetadata()


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Opaque):
            raise pickle.PicklingError(value.maker)
        return NotImplemented


class FileSystemReader(EngineReader):
    """Reads a DCP folder under `dcp.load`, with checksums, and without running its pickles."""

    def __init__(self, path: Path, _extension_registry: object = None) -> None:
        super().__init__(path)

    def _open(self) -> _core.Checkpoint:
        return open_core(self.path, source_options(), dequantize=False)

    def _tree(self, tensor: Callable[[str], torch.Tensor]) -> dict[str, Any]:
        tree: dict[str, Any] = build_tree(self._checkpoint, lambda node: tensor(node.text), torch)
        return tree

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        metadata = super().read_metadata()
        tree = self._tree(lambda _: torch.empty(0))
        flat, metadata.planner_data = flatten_state_dict(tree)
        tensors = metadata.state_dict_metadata
        entries = _Entries({key: tensors.get(key, BytesStorageMetadata()) for key in flat})
        entries.top_level = frozenset(tree)
        metadata.state_dict_metadata = entries
        return metadata

    def _values(self, keys: list[str]) -> dict[str, Any]:
        """The values that are no tensors, with the tensors inside them."""
        reads = []
        prefixes = tuple(f"{key}." for key in keys)

        def tensor(name: str) -> torch.Tensor:
            if not name.startswith(prefixes):
                return torch.empty(0)
            info = self._checkpoint.info(name)
            dtype = framework_dtype(self._checkpoint, name, info.dtype, frameworks.named("torch"))
            made = torch.empty(info.shape, dtype=dtype)
            reads.append(Read(name, made))
            return made

        tree = self._tree(tensor)
        self._fill(reads)
        values = tree | flatten_state_dict(tree)[0]
        return {key: values[key] for key in keys}

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        items = [item for item in plan.items if item.type is LoadItemType.BYTE_IO]
        values = self._values([item.storage_index.fqn for item in items]) if items else {}
        for item in items:
            key = item.storage_index.fqn
            try:
                _PlainPickler(io.BytesIO()).dump(values[key])
            except pickle.PicklingError as error:
                raise UnsupportedError(
                    f"{self.path}: {key!r} holds a {error}, which only running its pickle could "
                    "rebuild; if you trust it, load that key with torch's FileSystemReader"
                ) from None
            # The planner unpickles what it is given, so it gets our own pickle of plain values.
            buffer = io.BytesIO()
            torch.save(values[key], buffer)
            buffer.seek(0)
            planner.load_bytes(item, buffer)
        tensors = [item for item in plan.items if item.type is not LoadItemType.BYTE_IO]
        return super().read_data(dataclasses.replace(plan, items=tensors), planner)
