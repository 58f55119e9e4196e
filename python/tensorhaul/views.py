"""Lazy tensors made of others, for checkpoints whose layout is not the model's.

Nothing is read until the result is, and then only the part that is asked for. `load_into` and
`convert` take a dict of lazy tensors in place of a path, and `save` takes them among other values.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Integral

from . import _core
from ._api.checkpoint import LazyTensor, view_of
from ._errors import InvalidArgumentError, WrongTypeError

__all__ = ["concatenate", "reshape", "split", "stack", "transpose", "unstack"]


def _lazy(view: _core.View, like: LazyTensor) -> LazyTensor:
    name = view.info().name
    return LazyTensor(
        _core.compose([(name, view)]), name, like._framework, like._threads, like._device
    )


def stack(tensors: Iterable[LazyTensor], dim: int = 0) -> LazyTensor:
    """As `torch.stack`."""
    listed = list(tensors)
    return _lazy(_core.View.stack([view_of(tensor) for tensor in listed], dim), listed[0])


def concatenate(tensors: Iterable[LazyTensor], dim: int = 0) -> LazyTensor:
    """As `torch.cat`."""
    listed = list(tensors)
    return _lazy(_core.View.concatenate([view_of(tensor) for tensor in listed], dim), listed[0])


def split(tensor: LazyTensor, sizes: int | Sequence[int], dim: int = 0) -> list[LazyTensor]:
    """As `torch.split`: `sizes` is the size of each piece, or a list of them."""
    view = view_of(tensor)
    if isinstance(sizes, int):
        if sizes < 1:
            raise InvalidArgumentError(f"tensor {tensor.name!r} cannot be split by {sizes}")
        whole = tensor.shape[dim] if -tensor.ndim <= dim < tensor.ndim else 0
        sizes = [min(sizes, whole - start) for start in range(0, whole, sizes)] or [0]
    return [_lazy(piece, tensor) for piece in view.split(list(sizes), dim)]


def unstack(tensor: LazyTensor, dim: int = 0) -> list[LazyTensor]:
    """As `torch.unbind`."""
    return [_lazy(piece, tensor) for piece in view_of(tensor).unstack(dim)]


def reshape(tensor: LazyTensor, shape: Sequence[int]) -> LazyTensor:
    """As `torch.reshape`: one size may be -1."""
    if not (isinstance(shape, Sequence) and all(isinstance(size, Integral) for size in shape)):
        raise WrongTypeError(f"a shape is a sequence of integers, unlike {shape!r}")
    return _lazy(view_of(tensor).reshape(list(shape)), tensor)


def transpose(tensor: LazyTensor, dim0: int = -2, dim1: int = -1) -> LazyTensor:
    """As `torch.transpose`."""
    return _lazy(view_of(tensor).transpose(dim0, dim1), tensor)
