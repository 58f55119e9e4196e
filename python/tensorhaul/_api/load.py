"""Reading a whole checkpoint into new tensors."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any

from .. import _core
from .._arrays import frameworks
from .._arrays.frameworks import Array
from .._arrays.transfer import Read, fill, framework_dtype
from .._errors import InvalidArgumentError
from .._pickled.values import Node, build_tree
from .arguments import BlockSize, DTypeLike, Path, chosen_device, dtype_name, source_options
from .checkpoint import open_core


def _view(base: Array, shape: list[int], alias: _core.Alias) -> Array:
    if frameworks.is_torch(base):
        return base.as_strided(shape, alias.strides, alias.offset).detach()
    import numpy as np

    strides = [stride * base.itemsize for stride in alias.strides]
    memory = base.reshape(-1).view(np.uint8)
    return np.ndarray(shape, base.dtype, memory, alias.offset * base.itemsize, strides)


class _TorchLeaves:
    """Gives loaded tensors their flags. Tied parameters are one object, as in a module."""

    def __init__(self, loaded: dict[str, Array]) -> None:
        self._loaded = loaded
        self._parameters: dict[Hashable, Array] = {}

    def __call__(self, node: Node) -> Array:
        tensor = self._loaded[node.text]
        grad = node.requires_grad and (tensor.is_floating_point() or tensor.is_complex())
        if not node.is_parameter:
            return tensor.requires_grad_() if grad else tensor
        parameter = sys.modules["torch"].nn.Parameter(tensor, grad)
        key = tensor.data_ptr() or node.text, tensor.shape, tensor.stride(), grad
        return self._parameters.setdefault(key, parameter)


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
    select: str | None = None,
    map_location: Any = None,
) -> Any:
    """Returns the tree as it was saved, with new tensors. `dtype` casts the floating ones.

    No pickle is run: an object of an unknown class comes back as an `Opaque`.

    With `select`, only that subtree is read and returned. `map_location` is torch's name for
    `device`. The other options are those of `open`.
    """
    framework = frameworks.full_name(framework)
    device = chosen_device(device, map_location)
    arrays = frameworks.named(framework)
    cast = None if dtype is None else dtype_name(dtype)
    if cast is not None and not _core.is_floating(cast):
        raise InvalidArgumentError(f"dtype casts the floating tensors, so it cannot be {cast}")
    options = source_options(weights, variant, block_size, verify)
    checkpoint = open_core(path, options, dequantize, threads, select=select)
    aliases = _core.aliases_of(checkpoint, threads)
    loaded: dict[str, Array] = {}
    dtypes: dict[str, Any] = {}
    for info in checkpoint.tensors():
        if (name := info.name) in aliases:
            continue
        wanted = cast if cast is not None and info.follows_dtype else info.dtype
        if wanted not in dtypes:
            dtypes[wanted] = framework_dtype(checkpoint, name, wanted, arrays)
        try:
            loaded[name] = arrays.empty(info.shape, dtypes[wanted], device)
        except (RuntimeError, MemoryError):
            # A sparse tensor can be far too large to allocate; reading none of it names the cause.
            nothing = arrays.empty([0] * len(info.shape), dtypes[wanted])
            fill(checkpoint, [Read(name, nothing, [[] for _ in info.shape])], threads)
            raise
    if str(device) != "meta":
        fill(checkpoint, ((name, out, None) for name, out in loaded.items()), threads, fresh=True)
    for name, alias in aliases.items():
        loaded[name] = _view(loaded[alias.base], checkpoint.info(name).shape, alias)
    if framework == "numpy":
        return build_tree(checkpoint, lambda node: loaded[node.text], None, loaded)
    return build_tree(checkpoint, _TorchLeaves(loaded), sys.modules["torch"], loaded)
