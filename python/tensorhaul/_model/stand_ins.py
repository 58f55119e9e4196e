"""Objects that pass for tensors in transformers' conversions, and build views instead."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _core


class StandIn:
    def __init__(self, view: _core.View) -> None:
        self.made = view
        self.shape = torch.Size(view.info().shape)
        self.ndim = len(self.shape)

    def contiguous(self) -> StandIn:
        return self

    def numel(self) -> int:
        return self.shape.numel()

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def squeeze(self) -> StandIn:
        ones = [dim for dim, size in enumerate(self.shape) if size == 1]
        view = self.made
        for dim in reversed(ones):
            [view] = view.unstack(dim)
        return StandIn(view)

    def unbind(self, dim: int = 0) -> list[StandIn]:
        return [StandIn(view) for view in self.made.unstack(dim)]

    def reshape(self, *shape: Any) -> StandIn:
        sizes = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        return StandIn(self.made.reshape(list(sizes)))

    view = reshape

    def transpose(self, dim0: int, dim1: int) -> StandIn:
        return StandIn(self.made.transpose(dim0, dim1))

    def chunk(self, chunks: int, dim: int = 0) -> list[StandIn]:
        pieces = torch.empty(self.shape[dim], device="meta").chunk(chunks)
        return [StandIn(view) for view in self.made.split([len(piece) for piece in pieces], dim)]

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        known = _FUNCTIONS.get(function)
        return NotImplemented if known is None else known(*args, **(kwargs or {}))


class Experts(StandIn):
    """All of a list that is about to be stacked, so that no object is made for each expert."""


def _stack(tensors: Sequence[StandIn], dim: int = 0) -> StandIn:
    if len(tensors) == 1 and isinstance(tensors[0], Experts):
        return StandIn(tensors[0].made)
    return StandIn(_core.View.stack([tensor.made for tensor in tensors], dim))


def _concatenate(tensors: Sequence[StandIn], dim: int = 0) -> StandIn:
    return StandIn(_core.View.concatenate([tensor.made for tensor in tensors], dim))


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    torch.cat: _concatenate,
    torch.chunk: StandIn.chunk,
    torch.reshape: StandIn.reshape,
    torch.stack: _stack,
    torch.transpose: StandIn.transpose,
    torch.unbind: StandIn.unbind,
}
