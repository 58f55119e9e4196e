"""Loading when only one rank can see the files: it reads, and sends each rank its own part."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from .. import _core
from .._api.indexing import Ranges
from .._arrays import device_copy, transfer
from .._arrays.device_copy import Step
from .._arrays.targets import TensorToFill
from .._errors import InvalidArgumentError
from .._model.matching import Report, Source, Wish, match
from .communicator import Ranks

# What a rank wants filled, and what it holds of each parameter.
_RankRequest: TypeAlias = tuple[Wish, list[Ranges | None]]


class _RankSchedule(NamedTuple):
    """What the rank that reads tells each rank. All ranks have the same number of rounds."""

    rounds: list[list[Step]]
    report: Report


def _plan(
    source: Source, wishes: Mapping[int, _RankRequest], threads: int | None
) -> tuple[_core.BatchReader, list[_RankSchedule]]:
    """The first of the wishes is that of the rank that reads. The schedules are in their order."""
    matched: dict[Wish, tuple[dict[int, _core.View], Report]] = {}
    requests = []
    owners = []
    reports = {}
    for rank, (wish, ranges) in wishes.items():
        parameters = wish.parameters
        if wish not in matched:
            found, report = match(source, wish, threads)
            views = {i: _core.View(found.checkpoint, parameters[i].name) for i in found.to_read}
            matched[wish] = views, report
        views, report = matched[wish]
        requests += [
            (view, parameters[i].dtype, ranges[i], rank, False, None) for i, view in views.items()
        ]
        owners += [(rank, i) for i in views]
        reports[rank] = report
    # All but the smallest pieces travel alone, so that they can go straight to their places.
    size = device_copy.BATCH_BYTES
    reader = _core.BatchReader(requests, size, size // 16, threads)
    rounds = device_copy.schedule(reader, owners, list(wishes), transfer.ROUND_BYTES)
    return reader, [_RankSchedule(rounds[rank], report) for rank, report in reports.items()]


def _check_naming(own: Mapping[str, object], ranks: Ranks) -> None:
    first = ranks.scatter([own] * ranks.size) or {}
    for option, value in own.items():
        if value and value != first.get(option):
            with ranks.attempt():
                raise InvalidArgumentError(
                    f"with broadcast, the reading rank's `{option}` counts for all, but this "
                    f"rank's is {value!r} and that one's {first.get(option)!r}"
                )


def broadcast_into(
    targets: Sequence[TensorToFill],
    wish: Wish,
    open_source: Callable[[], Source],
    threads: int | None,
    ranks: Ranks,
    prepare: Callable[[Report], Sequence[TensorToFill]] | None = None,
    naming: Mapping[str, object] | None = None,
) -> Report:
    """The first of the ranks opens the source. `prepare` may replace the targets once they match.

    `naming` has the options that this rank gave to choose tensors. The first rank's count for all.
    A rank that has an error already must still call this, so that the others hear of it.
    """
    if len(ranks.sets) > 1:
        with ranks.attempt():
            raise InvalidArgumentError(
                "the DTensors lie on several meshes; pass group= to broadcast"
            )
    ranks.agree()
    _check_naming(naming or {}, ranks)
    request = wish, [target.read.ranges for target in targets]
    requests = list(ranks.gather(request if ranks.error is None else None))
    wishes = {rank: one for rank, one in zip(ranks.members, requests, strict=False) if one}
    reader, orders = None, None
    if len(wishes) == ranks.size:
        with ranks.attempt():
            reader, orders = _plan(open_source(), wishes, threads)
    order = ranks.scatter(orders)
    if order is not None:
        with ranks.attempt():
            ready = targets if prepare is None else prepare(order.report)
            destinations = [target.read.destination for target in ready]
            all_steps = [step for steps in order.rounds for step in steps]
            pump = device_copy.BatchPump(destinations, all_steps, ranks, reader, threads)
    ranks.agree()
    assert order is not None
    for steps in order.rounds:
        pump.run(steps)
        if steps is order.rounds[-1] and reader is not None and ranks.error is None:
            with ranks.attempt():
                reader.finish(threads)
        ranks.agree()
    transfer.mark_changed(destinations)
    return order.report
