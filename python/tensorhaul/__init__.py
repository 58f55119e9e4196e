"""Move tensors between checkpoint files, ranks and buffers."""

import importlib as _importlib
import typing as _typing

from . import _aws_keys, _core
from ._api.checkpoint import Checkpoint, LazyTensor, open
from ._api.convert import ConvertResult, convert
from ._api.examine import diff, inspect, verify
from ._api.load import load
from ._api.load_into import LoadResult, load_into
from ._api.manager import CheckpointManager
from ._api.reports import DiffReport, InspectReport, VerifyReport
from ._api.restore import restore
from ._api.save import save, save_async
from ._dist.placements import Replicate, Shard, Sharding, StridedShard
from ._errors import (
    AmbiguousError,
    CorruptError,
    Error,
    ExistsError,
    InvalidArgumentError,
    NoSuchTensorError,
    NotFoundError,
    StorageError,
    UnsupportedError,
)
from ._pickled.opaque import Opaque
from ._run.stateful import PerRank

__version__: str = _core.version()
_aws_keys.offer()

__all__ = [
    "AmbiguousError",
    "Checkpoint",
    "CheckpointManager",
    "ConvertResult",
    "CorruptError",
    "DiffReport",
    "Error",
    "ExistsError",
    "InspectReport",
    "InvalidArgumentError",
    "LazyTensor",
    "LoadResult",
    "NoSuchTensorError",
    "NotFoundError",
    "Opaque",
    "PerRank",
    "Replicate",
    "Shard",
    "Sharding",
    "StorageError",
    "StridedShard",
    "UnsupportedError",
    "VerifyReport",
    "convert",
    "diff",
    "inspect",
    "load",
    "load_into",
    "open",
    "restore",
    "save",
    "save_async",
    "verify",
]

_MODULES = ("dcp", "ptq_io", "safetensors", "serial_utils", "sharding", "transformers", "views")

# Pickles and tracebacks then name no private module.
for _name in __all__:
    globals()[_name].__module__ = __name__


if _typing.TYPE_CHECKING:
    from . import dcp, ptq_io, safetensors, serial_utils, sharding, transformers, views  # noqa: F401
else:

    def __getattr__(name: str) -> object:
        """Imports a public module on first use, since some of them import torch."""
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _importlib.import_module(f"{__name__}.{name}")
