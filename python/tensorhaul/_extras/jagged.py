"""torch's jagged tensors, taken apart and put together without a step for each row."""

from __future__ import annotations

import functools
import inspect
import itertools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def ragged_dim_of(tensor: torch.Tensor) -> int:
    """Among the dimensions of its components."""
    return next(dim for dim, size in enumerate(tensor.shape[1:]) if not isinstance(size, int))


@functools.cache
def _takes_lengths() -> bool:
    import torch

    return "max_seqlen" in inspect.signature(torch.nested.nested_tensor_from_jagged).parameters


class Offsets:
    """Where the rows of jagged tensors start. Those made with one can be combined."""

    def __init__(self, offsets: list[int]) -> None:
        import torch

        self._tensor = torch.tensor(offsets, dtype=torch.int64, device="cpu")
        lengths = [stop - start for start, stop in itertools.pairwise(offsets)]
        # Without the longest, to_padded_tensor would pad each row to the length of all together.
        self._bounds: dict[str, Any] = (
            {"min_seqlen": min(lengths), "max_seqlen": max(lengths)} if _takes_lengths() else {}
        )

    def jagged(self, values: torch.Tensor, ragged_dim: int) -> torch.Tensor:
        import torch

        return torch.nested.nested_tensor_from_jagged(
            values, self._tensor, jagged_dim=ragged_dim + 1, **self._bounds
        )
