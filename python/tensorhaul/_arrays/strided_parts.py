"""Finds which elements of a stored tensor a strided view of it shows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._api.indexing import Ranges


class Part(NamedTuple):
    """A box of a row-major tensor that has been reshaped to `shape`."""

    shape: tuple[int, ...]
    starts: tuple[int, ...]
    sizes: tuple[int, ...]
    # For each of those dimensions, the view's own that runs along it; None if none does.
    axes: tuple[int | None, ...]

    @property
    def ranges(self) -> Ranges:
        return [[(at, at + size, 1)] for at, size in zip(self.starts, self.sizes, strict=True)]


def _part_with(
    steps: Sequence[int], total: int, axes: dict[int, int], sizes: Sequence[int], offset: int
) -> Part | None:
    """`steps` are the strides of the reshaped tensor, and `axes` the view's by their strides."""
    rows = []
    for outer, step in zip([total, *steps], steps, strict=False):
        axis = axes.get(step) if outer != step else None
        start, size = offset % outer // step, 1 if axis is None else sizes[axis]
        if outer % step or start + size > outer // step:
            return None
        rows.append((outer // step, start, size, axis))
    is_whole_view = sum(axis is not None for *_, axis in rows) == len(axes)
    return Part(*zip(*rows, strict=True)) if is_whole_view else None


def part_of(
    whole: Sequence[int], sizes: Sequence[int], strides: Sequence[int], offset: int
) -> Part | None:
    """None for a view that is no such box, such as a diagonal, or that repeats elements."""
    total = math.prod(whole)
    moving = [axis for axis, size in enumerate(sizes) if size > 1]
    axes = {strides[axis]: axis for axis in moving}
    if len(axes) < len(moving) or 0 in axes or 0 in sizes or offset >= total:
        return None
    if not whole:
        return Part((), (), (), ())
    own = [math.prod(whole[dim + 1 :]) for dim in range(len(whole))]
    # The stored dimensions are kept where they can be, since merging some costs more to plan.
    split = sorted([*own, *(axes.keys() - own)], reverse=True)
    merged = sorted({*axes, 1}, reverse=True)
    found = _part_with(split, total, axes, sizes, offset)
    return found or _part_with(merged, total, axes, sizes, offset)
