"""The command line's `inspect`, `diff` and `verify`, with their flags as keywords."""

from __future__ import annotations

import json
from typing import Any

from .. import _core
from .._pickled.values import build_plain
from . import reports
from .arguments import (
    BlockSize,
    Path,
    Patterns,
    Size,
    byte_count,
    checked_path,
    layout_option,
    pattern_list,
    source_options,
)

_REAL_KEYS = ("max_absolute_error", "max_relative_error", "relative_error", "norm_a", "norm_b")


def _typed(fields: dict[str, Any]) -> dict[str, Any]:
    """JSON has lists for shapes, and a string for an infinite measure."""
    shapes = {key: tuple(value) for key, value in fields.items() if key.startswith("shape")}
    reals = {key: float(fields[key]) for key in _REAL_KEYS if fields.get(key) is not None}
    return fields | shapes | reals


def _inspected(fields: dict[str, Any]) -> reports.InspectedTensor:
    stats = fields.pop("stats", None)
    return reports.InspectedTensor(**_typed(fields), stats=stats and reports.TensorStats(**stats))


def _value_diff(fields: dict[str, Any], a: Any, b: Any) -> reports.ValueDiff:
    sides = [side for side in "ab" if side in fields]
    only_in = sides[0] if len(sides) == 1 else None
    return reports.ValueDiff(fields["path"], build_plain(a, None), build_plain(b, None), only_in)


def inspect(
    path: Path,
    stats: bool = False,
    *,
    select: str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    max_memory: Size = "256MB",
    threads: int | None = None,
    weights: Path | None = None,
    variant: str | None = None,
    block_size: BlockSize = None,
) -> reports.InspectReport:
    """Describes a checkpoint, and reads no weights unless `stats` asks for their statistics."""
    result = _core.inspect(
        checked_path(path),
        source_options(weights, variant, block_size),
        select or "",
        pattern_list(include),
        pattern_list(exclude),
        bool(stats),
        threads,
        byte_count(max_memory),
    )
    fields = json.loads(result.json())
    for key in "schemes", "subtrees":
        fields[key] = {name: reports.Subtotal(**totals) for name, totals in fields[key].items()}
    fields["values"] = {name: build_plain(value, None) for name, value in result.values()}
    fields["adapter"] = fields["adapter"] and reports.Adapter(**fields["adapter"])
    fields["outliers"] = [reports.Outlier(**outlier) for outlier in fields["outliers"]]
    fields["tensors"] = [_inspected(tensor) for tensor in fields["tensors"]]
    return reports.InspectReport(result.text(), **fields)


def diff(
    a: Path,
    b: Path,
    *,
    atol: float = 0,
    rtol: float = 0,
    select: str | None = None,
    select_a: str | None = None,
    select_b: str | None = None,
    layout_a: Path | None = None,
    layout_b: Path | None = None,
    rename_a: Patterns = None,
    rename_b: Patterns = None,
    merge_lora: Path | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    max_memory: Size = "256MB",
    threads: int | None = None,
    weights: Path | None = None,
    variant: str | None = None,
    block_size: BlockSize = None,
) -> reports.DiffReport:
    """Compares two checkpoints of any formats. Errors are relative to `b`.

    `select` keeps a subtree in either side or both, whichever makes their names agree. `merge_lora`
    is merged into `a`. The other options are as for `convert`.
    """
    result = _core.diff(
        checked_path(a, "a"),
        checked_path(b, "b"),
        atol,
        rtol,
        source_options(weights, variant, block_size),
        "" if merge_lora is None else checked_path(merge_lora, "merge_lora"),
        _core.DiffSide(select_a or "", layout_option(layout_a), pattern_list(rename_a)),
        _core.DiffSide(select_b or "", layout_option(layout_b), pattern_list(rename_b)),
        select or "",
        pattern_list(include),
        pattern_list(exclude),
        threads,
        byte_count(max_memory),
    )
    fields = _typed(json.loads(result.json()))
    fields["changed"] = [reports.TensorDiff(**_typed(changed)) for changed in fields["changed"]]
    sides = result.values_of_a(), result.values_of_b()
    fields["values"] = list(map(_value_diff, fields["values"], *sides))
    return reports.DiffReport(result.text(), **fields)


def verify(
    path: Path,
    *,
    strict: bool = False,
    max_memory: Size = "256MB",
    threads: int | None = None,
    weights: Path | None = None,
    variant: str | None = None,
    block_size: BlockSize = None,
) -> reports.VerifyReport:
    """Reads all of a checkpoint. Damage is in the report; only a failure to look raises.

    With `strict`, infinities, a misfit with the config and unchecked weight files are problems too.
    """
    source = source_options(weights, variant, block_size)
    result = _core.verify(checked_path(path), source, bool(strict), threads, byte_count(max_memory))
    return reports.VerifyReport(result.text(), **json.loads(result.json()))
