"""Reading a whole checkpoint into new tensors."""

from __future__ import annotations

from typing import Any

from . import _frameworks
from ._arguments import BlockSize, DTypeLike, Path, dtype_name, source_options
from ._checkpoint import open_core
from ._errors import InvalidArgumentError
from ._transfer import Read, fill, framework_dtype


def load(
    path: Path,
    dtype: DTypeLike | None = None,
    device: Any = "cpu",
    *,
    dequantize: bool = True,
    verify: bool = True,
    threads: int | None = None,
    framework: str = "torch",
    weights: Path | None = None,
    variant: str | None = None,
    block_size: BlockSize = None,
) -> Any:
    """Reads a checkpoint into new tensors. `dtype` casts the floating ones.

    The other options are those of `open`.
    """
    arrays = _frameworks.named(framework)
    cast = None if dtype is None else dtype_name(dtype)
    if cast is not None and "float" not in cast:
        raise InvalidArgumentError(f"dtype casts the floating tensors, so it cannot be {cast}")
    checkpoint = open_core(path, source_options(weights, variant, block_size, verify), dequantize)
    reads = []
    for info in checkpoint.tensors():
        wanted = cast if cast is not None and info.follows_dtype else info.dtype
        found = framework_dtype(checkpoint, info.name, wanted, arrays)
        reads.append(Read(info.name, arrays.empty(info.shape, found, device)))
    fill(checkpoint, reads, threads, fresh=True)
    return {read.name: read.destination for read in reads}
