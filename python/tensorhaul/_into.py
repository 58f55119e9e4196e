"""Filling tensors that already exist."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from . import _frameworks
from ._arguments import BlockSize, Path, source_options
from ._checkpoint import open_core
from ._frameworks import Array
from ._transfer import Read, fill
from ._trees import flatten


class LoadResult(NamedTuple):
    """As `load_state_dict` reports: targets that were not filled, and tensors that were not read."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def _identity(array: Array) -> Hashable:
    """Equal for tied tensors."""
    if _frameworks.is_torch(array) and array.data_ptr() != 0:
        return array.device, array.data_ptr(), array.dtype, array.shape, array.stride()
    return id(array)


def load_into(
    target: Any,
    path: Path,
    strict: bool = True,
    *,
    dequantize: bool = True,
    verify: bool = True,
    threads: int | None = None,
    weights: Path | None = None,
    variant: str | None = None,
    block_size: BlockSize = None,
) -> LoadResult:
    """Fills a module, or a nested dict of tensors, in place, casting to each tensor's dtype.

    With `strict`, a target that the checkpoint lacks is an error. All names and shapes are checked
    before the first byte is written. The other options are those of `open`.
    """
    targets = {name: leaf for name, leaf in flatten(target).items() if _frameworks.is_array(leaf)}
    checkpoint = open_core(path, source_options(weights, variant, block_size, verify), dequantize)
    # Tied tensors are filled once, under the last name that the checkpoint has.
    reads = {_identity(t): Read(name, t) for name, t in targets.items() if name in checkpoint}
    missing = [Read(name, t) for name, t in targets.items() if _identity(t) not in reads]
    fill(checkpoint, [*reads.values(), *(missing if strict else [])], threads)
    unexpected = [name for name in checkpoint.names() if name not in targets]
    return LoadResult([read.name for read in missing], unexpected)
