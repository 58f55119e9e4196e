"""Loading when only one rank can see the files: it reads, and sends each rank its own part."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from . import _core, _staging, _transfer
from ._errors import InvalidArgumentError
from ._indexing import Ranges
from ._ranks import Ranks
from ._staging import Step
from ._targets import Parameter, Target

# A rank's parameters, what it holds of each, and whether all must be found.
_Wish: TypeAlias = tuple[tuple[Parameter, ...], list[Ranges | None], bool]


class _Orders(NamedTuple):
    """What the coordinator tells a rank. All ranks have the same number of rounds."""

    rounds: list[list[Step]]
    missing: list[str]
    unexpected: list[str]


def _plan(
    checkpoint: _core.Checkpoint, wishes: Mapping[int, _Wish], coordinator: int
) -> tuple[_core.Stream, dict[int, _Orders]]:
    matched: dict[object, tuple[dict[int, _core.View], list[str], list[str]]] = {}
    requests = []
    owners = []
    orders = {}
    for rank, (parameters, ranges, strict) in wishes.items():
        if (key := (parameters, strict)) not in matched:
            match = _core.match(checkpoint, parameters, strict)
            views = {i: _core.View(match.checkpoint, parameters[i][0]) for i in match.to_read}
            matched[key] = views, match.missing, match.unexpected
        views, missing, unexpected = matched[key]
        requests += [(view, parameters[i][1], ranges[i], rank) for i, view in views.items()]
        owners += [(rank, i) for i in views]
        orders[rank] = _Orders([[]], missing, unexpected)
    stream = _core.Stream(requests, _staging.BATCH_BYTES)
    size = 0
    for steps in _staging.schedule(stream, owners, coordinator):
        if size >= _transfer.ROUND_BYTES:
            size = 0
            for order in orders.values():
                order.rounds.append([])
        size += steps[coordinator].size
        for rank, step in steps.items():
            orders[rank].rounds[-1].append(step)
    return stream, orders


def broadcast_into(
    targets: Sequence[Target],
    open_source: Callable[[], _core.Checkpoint],
    strict: bool,
    threads: int | None,
    ranks: Ranks,
) -> tuple[list[str], list[str]]:
    """Returns the missing and the unexpected names. The first of the ranks opens the source.

    A rank that has an error already must still call this, so that the others hear of it.
    """
    if len(ranks.sets) > 1:
        with ranks.attempt():
            raise InvalidArgumentError(
                "the DTensors lie on several meshes; pass group= to broadcast"
            )
    ranks.agree()
    coordinator, *others = ranks.sets[0] if ranks.sets else [ranks.rank]
    wish = tuple(t.parameter for t in targets), [t.read.ranges for t in targets], strict
    stream = None
    order: _Orders | None
    if ranks.rank == coordinator:
        wishes = {coordinator: wish} | {rank: ranks.receive_object(rank) for rank in others}
        orders: dict[int, _Orders] = {}
        if ranks.error is None and None not in wishes.values():
            with ranks.attempt():
                stream, orders = _plan(open_source(), wishes, coordinator)
        for rank in others:
            ranks.send_object(orders.get(rank), rank)
        order = orders.get(coordinator)
    else:
        ranks.send_object(wish if ranks.error is None else None, coordinator)
        order = ranks.receive_object(coordinator)
    destinations = [target.read.destination for target in targets]
    if order is not None:
        with ranks.attempt():
            largest = max((step.size for steps in order.rounds for step in steps), default=0)
            mover = _staging.Mover(destinations, largest, ranks, stream, threads)
    ranks.agree()
    assert order is not None
    for steps in order.rounds:
        mover.run(steps)
        if steps is order.rounds[-1] and stream is not None and ranks.error is None:
            with ranks.attempt():
                stream.finish(threads)
        ranks.agree()
    _transfer.mark_changed(destinations)
    return order.missing, order.unexpected
