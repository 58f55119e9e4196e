"""The one way in which Python has the core fill tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _core, _frameworks
from ._errors import UnsupportedError
from ._frameworks import Array, Framework
from ._indexing import Ranges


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


def fill(
    checkpoint: _core.Checkpoint, reads: Sequence[Read], threads: int | None, fresh: bool = False
) -> None:
    """Fills each destination in place. `fresh` says that they are all newly allocated."""
    requests = []
    uploads = []
    tensors = []
    for name, destination, ranges in reads:
        framework = _frameworks.of(destination, name)
        if _frameworks.is_torch(destination):
            tensors.append(destination)
            if not destination.is_cpu and not destination.is_meta:
                uploads.append((destination, framework.empty(destination.shape, destination.dtype)))
                destination = uploads[-1][1]
        requests.append((name, *framework.writable(destination, name), ranges))
    checkpoint.read(requests, fresh, threads)
    for destination, staged in uploads:
        destination.detach().copy_(staged)
    if tensors and not fresh:
        import torch

        # Autograd must learn that what it may have saved has changed.
        for tensor in tensors:
            torch.autograd.graph.increment_version(tensor)
