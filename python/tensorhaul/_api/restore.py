"""Bringing a training run back."""

from __future__ import annotations

from typing import Any

from .. import _core
from .._arrays import frameworks
from .._arrays.state_walk import Tree
from .._arrays.targets import describe
from .._arrays.transfer import Read, fill_together, mark_changed
from .._dist.communicator import Ranks
from .._errors import NoSuchTensorError, listed, warn
from .._model.matching import Source, Wish, match
from .._run.in_flight import process
from .._run.restore_plan import RestorePlan
from .._run.saved import Saved
from .._run.survey import Survey
from .arguments import Path, checked_path


def _settle_surplus(plan: RestorePlan, ranks: Ranks) -> list[str]:
    """Adopts what no rank's state has, and returns what has no place to go."""
    surplus = ranks.combine({one.path for one in plan.surplus}, set.union)
    claimed = ranks.combine(surplus & plan.claimed, set.union)
    unread = []
    with ranks.attempt():
        for path, adopt in plan.surplus:
            if path in claimed:
                continue
            if adopt is None:
                unread.append(path)
            else:
                adopt()
    return unread


def _checked_reads(saved: Saved, threads: int | None) -> tuple[_core.Match, list[Read], list[str]]:
    targets, _ = describe(Tree(saved.destinations), allow_meta=False)
    wish = Wish(tuple(target.parameter for target in targets))
    found, report = match(Source(saved.checkpoint), wish, threads, lambda i: targets[i].read.ranges)
    return found, [targets[i].read for i in found.to_read], report.warnings


def restore(
    state: Any,
    path: Path,
    *,
    group: Any = None,
    strict_ranks: bool = True,
    threads: int | None = None,
) -> None:
    """Brings a dict of modules, optimizers, other objects, tensors and plain values back, in place.

    The sharding may differ from the one that was saved. Anything in `state` that the checkpoint
    lacks is an error, raised before anything is changed. Each `PerRank` gets its own rank's value.
    If the number of ranks has changed that is an error; without `strict_ranks` it stays as it is.

    If the state holds DTensors or a `PerRank`, or `group` is given, all ranks must call this, and
    an error on one is raised on all.
    """
    process.wait()
    survey = Survey(state)
    ranks = survey.ranks(group, to_save=False)
    everyone = Ranks.of_group(group) if survey.has_per_rank else ranks
    with ranks.attempt():
        saved = Saved(_core.open_to_restore(checked_path(path), threads), survey.dtensors, threads)
        plan = RestorePlan(saved, survey, everyone.position, everyone.size, strict_ranks)
        plan.add(state)
        if plan.missing:
            raise NoSuchTensorError(f"{saved.checkpoint.path}: it lacks {listed(plan.missing)}")
    ranks.agree()
    unread = _settle_surplus(plan, ranks)
    with ranks.attempt():
        found, reads, warnings = _checked_reads(saved, threads)
    ranks.agree()
    fill_together(found.checkpoint, reads, threads, ranks)
    mark_changed(filter(frameworks.is_dtensor, saved.destinations.values()))
    with ranks.attempt():
        for change in plan.changes:
            change()
    ranks.agree()
    if unread:
        warnings.append(f"{saved.checkpoint.path}: the state has no place for {listed(unread)}")
    warn(saved.checkpoint.warnings + warnings)
