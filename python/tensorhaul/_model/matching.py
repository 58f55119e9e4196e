"""Has the core find each target's tensor, and says what a load leaves out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import _core
from .._api.indexing import Ranges
from .._arrays.targets import Parameter
from .._errors import listed
from . import pretrained


class Wish(NamedTuple):
    """What a rank wants filled. It can be hashed, and sent to the rank that reads."""

    parameters: tuple[Parameter, ...]
    strict: bool = True
    # Where modules and optimizers stand: paths that end in a dot, or the empty one.
    modules: tuple[str, ...] = ()
    optimizers: tuple[str, ...] = ()
    # What the target holds besides tensors, by name. `...` stands for any value but a scalar.
    values: tuple[tuple[str, Any], ...] = ()


class Report(NamedTuple):
    missing: list[str]
    unexpected: list[str]
    # The missing parameters, and those that the model can do without.
    unfilled: list[str]
    # Those that are filled from what a config ties them to, and those that must leave their ties.
    borrowed: list[str]
    separated: list[str]
    warnings: list[str]


class Source(NamedTuple):
    """A checkpoint, and all that says how its names become the target's."""

    checkpoint: _core.Checkpoint
    select: str = ""
    rename: Sequence[str] = ()
    models: pretrained.Models = ()
    # The empty one is recognised.
    layout: str = "none"


def _unfilled_state(wish: Wish, saved: Mapping[str, Any], unexpected: Sequence[str]) -> list[str]:
    """Warnings of optimizers and plain values, which are part of a run but are not filled."""
    warnings = []
    values = {_core.unwrapped_name(name): value for name, value in wish.values}
    for path in wish.optimizers:
        who = f"the optimizer {path[:-1]!r}" if path else "the optimizer"
        if unread := [name for name in unexpected if name.startswith(f"{path}state.")]:
            warnings.append(
                f"{who} has no tensors yet for its saved state, so these were not read: "
                f"{listed(unread)}; tensorhaul.restore brings back a whole run"
            )
        elif not any(name.startswith(path) for name in saved) and not any(
            parameter.name.startswith(path) for parameter in wish.parameters
        ):
            warnings.append(f"nothing is saved for {who}, so it stays as it is")
    if differing := [name for name, value in values.items() if saved.get(name, value) != value]:
        warnings.append(
            f"only tensors are filled, so these keep values other than the saved ones: "
            f"{listed(differing)}; tensorhaul.restore brings them back"
        )
    return warnings


def match(
    source: Source,
    wish: Wish,
    threads: int | None,
    held: Callable[[int], Ranges | None] = lambda position: None,
) -> tuple[_core.Match, Report]:
    """`held` gives what is wanted of the parameter at a position, or None for all of it."""
    models = source.models
    config = pretrained.sizes_of(models)
    matcher = _core.Matcher(
        source.checkpoint, wish.parameters, source.select, source.rename, source.layout, config
    )
    if models and not matcher.settled():
        from .conversion_rules import translate

        translate(matcher, models)
    unfilled = matcher.missing()
    excused, trainable = pretrained.excused(models, unfilled, matcher.unexpected)
    found = matcher.finish(wish.strict, excused, wish.modules, held, threads)
    unexpected = found.unexpected
    warnings = []
    if trainable:
        warnings.append(f"it lacks {listed(trainable)}; the model allows that, so they are new")
    if any(".lora_A." in name for name in unfilled) and pretrained.has_derived_adapters(models):
        warnings.append(
            "it lacks the model's adapters, which PEFT derived from the weights that are now "
            "replaced; load the base model before adding such adapters"
        )
    if wish.values or wish.optimizers:
        warnings += _unfilled_state(wish, matcher.saved_values(), unexpected)
    warnings = found.warnings + [f"{source.checkpoint.path}: {text}" for text in warnings]
    return found, Report(
        found.missing, unexpected, unfilled, found.borrowed, found.separated, warnings
    )
