"""What `inspect`, `diff` and `verify` return. The fields are the keys of the program's JSON."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class TensorStats:
    """The first three are of the finite values, and None if there are none."""

    min: float | None
    max: float | None
    rms: float | None
    nans: int
    infinities: int
    zeros: int


@dataclass(frozen=True)
class InspectedTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    scheme: str | None
    stored_bytes: int
    unreadable: str | None = None
    stats: TensorStats | None = None


@dataclass(frozen=True)
class Subtotal:
    tensors: int
    parameters: int
    stored_bytes: int
    bits_per_weight: float


@dataclass(frozen=True)
class Outlier:
    """A tensor whose RMS is far from that of the same tensor in other layers."""

    name: str
    rms: float
    typical_rms: float


@dataclass(frozen=True)
class Adapter:
    type: str | None
    base: str | None
    rank: int | None
    alpha: float | None


@dataclass(frozen=True)
class TensorDiff:
    """The measures are None if `not_compared` gives a reason."""

    name: str
    differs: bool
    dtype_a: str
    dtype_b: str
    shape_a: tuple[int, ...]
    shape_b: tuple[int, ...]
    not_compared: str | None
    elements_beyond_tolerance: int | None
    max_absolute_error: float | None
    max_relative_error: float | None
    relative_error: float | None
    """The norm of a - b over that of b."""
    cosine: float | None
    norm_a: float | None
    norm_b: float | None
    nans_a: int | None
    nans_b: int | None
    infinities_a: int | None
    infinities_b: int | None


@dataclass(frozen=True)
class ValueDiff:
    path: str
    a: Any
    b: Any
    only_in: str | None
    """It is "a" or "b" if the other checkpoint lacks the value, which is then None there."""


@dataclass(frozen=True)
class _Report:
    _text: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._text


@dataclass(frozen=True)
class InspectReport(_Report):
    """What a checkpoint holds. Printing it gives the program's report."""

    path: str
    format: str
    files: int
    quant_method: str | None
    schemes: dict[str, Subtotal]
    parameters: int
    model_parameters: int
    """Without the optimizer's and the trainer's state."""
    stored_bytes: int
    dequantized_bytes: int
    subtrees: dict[str, Subtotal]
    metadata: dict[str, str]
    values: dict[str, Any]
    """The step, the learning rate and whatever else is no weight, by dotted path."""
    adapter: Adapter | None
    outliers: list[Outlier]
    warnings: list[str]
    tensors: list[InspectedTensor]


@dataclass(frozen=True)
class DiffReport(_Report):
    """How two checkpoints differ. Printing it gives the program's report."""

    same: bool
    """Only the tensors count."""
    common_tensors: int
    only_in_a: list[str]
    only_in_b: list[str]
    max_absolute_error: float
    max_relative_error: float
    changed: list[TensorDiff]
    """The worst first."""
    values: list[ValueDiff]
    warnings: list[str]

    def __bool__(self) -> bool:
        raise TypeError("a DiffReport is neither true nor false; use its `same`")


@dataclass(frozen=True)
class VerifyReport(_Report):
    """What is wrong. It is true if `ok` is. Printing gives the program's report."""

    ok: bool
    tensors: int
    checksummed_bytes: int
    problems: list[str]
    nans: dict[str, int]
    infinities: dict[str, int]
    warnings: list[str]

    def __bool__(self) -> bool:
        return self.ok
