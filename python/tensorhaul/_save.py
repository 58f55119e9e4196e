"""Writing tensors from memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from . import _core, _frameworks
from ._arguments import Path, Size, byte_count
from ._errors import InvalidArgumentError, warn
from ._trees import flatten


def save(
    tree: Any,
    path: Path,
    format: str | None = None,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: Size = "5GB",
    threads: int | None = None,
) -> None:
    """Writes a nested dict of tensors or arrays. Replaces an existing checkpoint, atomically.

    A path that ends in ".safetensors" is one file, and any other a Hugging Face folder.
    """
    if format not in (None, "safetensors"):
        raise InvalidArgumentError(f"format must be 'safetensors', not {format!r}")
    tensors = [
        (name, *_frameworks.of(leaf, name).readable(leaf, name))
        for name, leaf in flatten(tree).items()
    ]
    result = _core.save(tensors, path, dict(metadata or {}), byte_count(max_shard_size), threads)
    warn(result.warnings)
