"""Which part of a tensor a rank holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import _core
from .._errors import UnsupportedError, WrongTypeError, warn

_FSDP_DIFFERS = (
    "{} are applied from left to right, as distribute_tensor does. If they come from fully_shard, "
    "whose cut is made last, the rank may hold other elements: fill that tensor with load_into"
)


@dataclass(frozen=True)
class Replicate:
    """Every rank along the mesh dimension holds all of it."""


@dataclass(frozen=True)
class Shard:
    """Dimension `dim` is chunked among the ranks, as by `torch.chunk`."""

    dim: int


@dataclass(frozen=True)
class StridedShard:
    """Dimension `dim` is chunked into `split_factor` groups, and each group among the ranks."""

    dim: int
    split_factor: int


def _fields(placement: Any) -> tuple[int | None, int | None]:
    # torch's classes are recognised by name, so that torch need not be imported.
    kinds = {kind.__name__.lstrip("_") for kind in type(placement).__mro__}
    if "StridedShard" in kinds:
        return placement.dim, int(placement.split_factor)
    if "Shard" in kinds:
        return placement.dim, None
    if "Replicate" in kinds:
        return None, None
    if "Partial" in kinds:
        raise UnsupportedError("a Partial placement holds addends, not a part of the tensor")
    raise WrongTypeError(f"{placement!r} is not a Shard, StridedShard or Replicate")


class Sharding:
    """One rank's part of a tensor, by the rules of torch's DTensor.

    There is one placement, ours or torch's, per mesh dimension. Ranks are row-major over the mesh.
    """

    def __init__(self, mesh: int | Sequence[int], placements: Sequence[Any], rank: int) -> None:
        self._mesh = (mesh,) if isinstance(mesh, int) else tuple(mesh)
        self._placements = tuple(placements)
        self._rank = rank
        self._core = _core.Sharding(self._mesh, [_fields(p) for p in self._placements], rank)
        if any(type(p).__name__ == "_StridedShard" for p in self._placements[:-1]):
            _, fields, _ = _core.held_by_dtensor(self._core, [])
            if fields != [_fields(p) for p in self._placements]:
                warn([_FSDP_DIFFERS.format(self._placements)])

    @property
    def mesh(self) -> tuple[int, ...]:
        return self._mesh

    @property
    def placements(self) -> tuple[Any, ...]:
        return self._placements

    @property
    def rank(self) -> int:
        return self._rank

    def intervals(self, shape: Sequence[int]) -> list[list[tuple[int, int]]]:
        """For each dimension, the (start, stop) ranges that the rank holds, in order."""
        return self._core.intervals(tuple(shape))

    def __reduce__(self) -> tuple[Any, ...]:
        return Sharding, (self._mesh, self._placements, self._rank)

    def __repr__(self) -> str:
        return f"Sharding(mesh={self._mesh}, placements={self._placements}, rank={self._rank})"


def _placement(dim: int | None, split_factor: int | None) -> Any:
    if dim is None:
        return Replicate()
    return Shard(dim) if split_factor is None else StridedShard(dim, split_factor)


def shard_order(dtensor: Any) -> tuple[int, ...]:
    """The mesh dimensions that cut, in the order in which they do; or none, for left to right."""
    entries = getattr(getattr(dtensor, "_spec", None), "shard_order", None) or ()
    return tuple(axis for entry in entries for axis in entry.mesh_dims)


def sharding_of(dtensor: Any) -> Sharding | None:
    """What this rank holds of a DTensor; None if it is outside the mesh.

    The mesh dimensions are in the order in which they cut, which need not be the DTensor's.
    """
    mesh = dtensor.device_mesh
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return None
    rank = 0
    for position, size in zip(coordinate, mesh.shape, strict=True):
        rank = rank * size + position
    spelled = _core.Sharding(tuple(mesh.shape), [_fields(p) for p in dtensor.placements], rank)
    sizes, fields, rank = _core.held_by_dtensor(spelled, shard_order(dtensor))
    return Sharding(sizes, [_placement(*pair) for pair in fields], rank)
