"""Writing tensors from memory."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from .. import _core
from .._arrays import frameworks
from .._errors import WrongTypeError, warn
from .._pickled.opaque import Opaque
from .._pickled.values import describe_tree
from .arguments import Path, Size, byte_count, checked_path
from .checkpoint import Checkpoint, LazyTensor, view_of


def _state_of(value: Any) -> Any:
    stateful = not isinstance(value, Opaque | type) and callable(getattr(value, "state_dict", None))
    return value.state_dict() if stateful else value


def save(
    tree: Any,
    path: Path,
    format: str | None = None,
    *,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: Size = "5GB",
    threads: int | None = None,
) -> None:
    """Writes a tree of tensors or arrays, or a module's state. Replaces a checkpoint atomically.

    `format` is "safetensors", "torch" or "dcp", and by default follows the path: a ".safetensors"
    file, a ".pt", ".pth", ".bin" or ".pkl" file of torch.save, or else a Hugging Face folder.
    safetensors holds only tensors; the others hold any value that can be pickled. A module or
    optimizer in a dict is pickled whole for "torch", as by torch.save, and else counts as its
    state, as for dcp.save. A lazy tensor is streamed from its file.
    """
    path = checked_path(path, "the second argument, the path,")
    if isinstance(tree, Checkpoint):
        raise WrongTypeError(
            "saving an open checkpoint would lose its config and its other values; use convert, "
            "or save dict(checkpoint)"
        )
    chosen = _core.format_to_save(path, format)
    tree = _state_of(tree)
    if chosen is not _core.Format.TORCH and type(tree) is dict:
        tree = {key: _state_of(value) for key, value in tree.items()}
    metadata = dict(metadata or {})
    if not all(isinstance(text, str) for item in metadata.items() for text in item):
        raise WrongTypeError(f"metadata maps strings to strings, unlike {metadata!r}")
    only_tensors = chosen is _core.Format.SAFETENSORS
    described, leaves = describe_tree(tree, arrays_are_tensors=only_tensors)
    tensors = []
    views = []
    for number, (name, leaf) in enumerate(leaves):
        if isinstance(leaf, LazyTensor):
            views.append((str(number), view_of(leaf)))
        else:
            tensors.append((str(number), *frameworks.of(leaf, name).readable(leaf, name)))
    size = byte_count(max_shard_size)
    warn(_core.save(described, tensors, views, path, format, metadata, size, threads).warnings)
