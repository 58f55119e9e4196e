"""Move tensors between checkpoint files, ranks and buffers."""

from . import _core, sharding, views
from ._checkpoint import Checkpoint, LazyTensor, open
from ._convert import convert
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
from ._into import LoadResult, load_into
from ._load import load
from ._opaque import Opaque
from ._placements import Replicate, Shard, Sharding, StridedShard
from ._save import save

__version__: str = _core.version()

__all__ = [
    "AmbiguousError",
    "Checkpoint",
    "CorruptError",
    "Error",
    "ExistsError",
    "InvalidArgumentError",
    "LazyTensor",
    "LoadResult",
    "NoSuchTensorError",
    "NotFoundError",
    "Opaque",
    "Replicate",
    "Shard",
    "Sharding",
    "StorageError",
    "StridedShard",
    "UnsupportedError",
    "convert",
    "load",
    "load_into",
    "open",
    "save",
    "sharding",
    "views",
]
