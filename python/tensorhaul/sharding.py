"""A drop-in replacement for `transformers.distributed.sharding_utils`."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ._api.checkpoint import LazyTensor
from ._dist.placements import Shard, Sharding, sharding_of
from ._errors import InvalidArgumentError, UnsupportedError

if TYPE_CHECKING:
    import torch

__all__ = ["DtensorShardOperation"]

_Intervals = list[list[tuple[int, int]]]


class DtensorShardOperation:
    """Cuts a checkpoint's tensor down to this rank's shard of a DTensor, reading only that."""

    def __init__(self, param: Any) -> None:
        self.device_mesh = param.device_mesh
        self.placements = tuple(param.placements)
        self._shape = tuple(param.shape)
        self.param_ndim = len(self._shape)
        sharding = sharding_of(param)
        if sharding is None:
            raise InvalidArgumentError("this rank is not in the parameter's mesh")
        self._sharding = sharding

    def shard_tensor(
        self, source: Any, tensor_idx: int | None = None, device: Any = None, dtype: Any = None
    ) -> torch.Tensor | None:
        """This rank's part of `source`: a tensor, a safetensors slice or a lazy tensor.

        With `tensor_idx`, the source is that one expert of the parameter's first dimension, and the
        result is None if the rank does not own it.
        """
        shape = list(source.get_shape() if hasattr(source, "get_shape") else source.shape)
        expected = self.param_ndim - (tensor_idx is not None)
        if len(shape) != expected:
            raise InvalidArgumentError(
                f"a source of shape {shape} is not {'all' if tensor_idx is None else 'one expert'} "
                f"of a parameter of shape {list(self._shape)}"
            )
        if tensor_idx is None:
            return _read(source, self._sharding.intervals(shape), device, dtype)
        if not 0 <= tensor_idx < self._shape[0]:
            raise InvalidArgumentError(f"there is no expert {tensor_idx} among {self._shape[0]}")
        experts, *intervals = self._for_expert(shape).intervals([self._shape[0], *shape])
        if not any(start <= tensor_idx < stop for start, stop in experts):
            return None
        return _read(source, intervals, device, dtype)

    def _for_expert(self, shape: Sequence[int]) -> Sharding:
        """One group of a strided dimension, such as the gate, is cut in one piece."""
        mesh = self._sharding.mesh
        placements = list(self._sharding.placements)
        dims = [p.dim % self.param_ndim if hasattr(p, "dim") else None for p in placements]
        for at, (placement, dim) in enumerate(zip(placements, dims, strict=True)):
            if not dim or not hasattr(placement, "split_factor"):
                continue
            size, whole = shape[dim - 1], self._shape[dim]
            if size == whole:
                continue
            group = -(-whole // int(placement.split_factor))
            if size not in (group, whole % group):
                raise InvalidArgumentError(
                    f"an expert of shape {list(shape)} is neither all of dimension {dim} of "
                    f"{list(self._shape)}, nor one of its {placement.split_factor} groups"
                )
            if mesh[at] > 1 and any(
                dims[m] == dim and mesh[m] > 1 for m in range(at + 1, len(mesh))
            ):
                raise UnsupportedError(
                    f"under {self.placements}, a rank's part of a group depends on which group it "
                    "is; join the groups with tensorhaul.views.concatenate, or use load_into"
                )
            placements[at] = Shard(dim)
        return Sharding(mesh, placements, self._sharding.rank)


def _read(source: Any, intervals: _Intervals, device: Any, dtype: Any) -> torch.Tensor:
    import torch

    shape = [sum(stop - start for start, stop in pairs) for pairs in intervals]
    if isinstance(source, LazyTensor):
        out = torch.empty(
            shape, dtype=dtype or source.dtype, device="cpu" if device is None else device
        )
        source.read(shard=intervals, out=out)
        return out
    if 0 in shape:
        # A safetensors slice refuses an empty range, and shows its dtype only by being read.
        sizes = source.get_shape() if hasattr(source, "get_shape") else source.shape
        sample = source[(slice(0, 1),) * len(shape)] if all(sizes) else source[...]
        return sample.new_empty(shape, device=device, dtype=dtype)  # type: ignore[no-any-return]
    boxes = itertools.product(*([slice(*pair) for pair in pairs] for pairs in intervals))
    pieces: list[torch.Tensor] = [source[box or ...] for box in boxes]
    for dim, pairs in reversed(list(enumerate(intervals))):
        if (count := len(pairs)) > 1:
            pieces = [torch.cat(pieces[i : i + count], dim) for i in range(0, len(pieces), count)]
    return pieces[0].to(device=device, dtype=dtype)
