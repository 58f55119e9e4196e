"""Python's indexing, as a selection for the core."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from .._errors import InvalidArgumentError, OutOfRangeError, WrongTypeError

# For each dimension, (start, stop, step) triples.
Ranges: TypeAlias = list[list[tuple[int, int, int]]]


def selected_shape(ranges: Ranges) -> list[int]:
    return [sum(len(range(*triple)) for triple in triples) for triples in ranges]


def from_intervals(intervals: Sequence[Sequence[tuple[int, int]]]) -> Ranges:
    return [[(start, stop, 1) for start, stop in pairs] for pairs in intervals]


def checked_intervals(intervals: Any, shape: Sequence[int]) -> list[list[tuple[int, int]]]:
    """A caller's own ranges, checked before memory is set aside for them."""
    try:
        checked = [
            [(operator.index(a), operator.index(b)) for a, b in pairs] for pairs in intervals
        ]
        inside = all(
            0 <= a <= b <= size
            for pairs, size in zip(checked, shape, strict=True)
            for a, b in pairs
        )
    except (TypeError, ValueError):
        inside = False
    if not inside:
        raise InvalidArgumentError(
            f"a shard is a Sharding, or for each dimension of {list(shape)} a list of "
            f"(start, stop) ranges within it, not {intervals!r}"
        )
    return checked


def _position(item: Any, size: int, name: str) -> int:
    is_scalar = getattr(item, "ndim", 0) == 0
    is_mask = isinstance(item, bool) or str(getattr(item, "dtype", "")).endswith("bool")
    if is_mask or not hasattr(item, "__index__") or not is_scalar:
        raise WrongTypeError(f"tensor {name!r} takes integers, slices, ... and None, not {item!r}")
    position = operator.index(item)
    if not -size <= position < size:
        raise OutOfRangeError(f"index {position} is outside tensor {name!r}'s dimension of {size}")
    return position % size


def from_index(index: Any, shape: Sequence[int], name: str) -> tuple[Ranges, list[int]]:
    """What to read for `tensor[index]`, and the shape of the result."""
    items = list(index) if isinstance(index, tuple) else [index]
    ellipses = [i for i, item in enumerate(items) if item is ...]
    unnamed = len(shape) - sum(item is not None and item is not ... for item in items)
    if unnamed < 0 or len(ellipses) > 1:
        raise OutOfRangeError(f"too many indices for tensor {name!r} of shape {list(shape)}")
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * unnamed

    ranges: Ranges = []
    result: list[int] = []
    for item in items:
        if item is None:
            result.append(1)
        elif isinstance(item, slice):
            if item.step is not None and item.step < 1:
                raise InvalidArgumentError(f"a slice of tensor {name!r} needs a positive step")
            start, stop, step = item.indices(shape[len(ranges)])
            ranges.append([(start, max(start, stop), step)])
            result.append(len(range(start, stop, step)))
        else:
            position = _position(item, shape[len(ranges)], name)
            ranges.append([(position, position + 1, 1)])
    return ranges, result
