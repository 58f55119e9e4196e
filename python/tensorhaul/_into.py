"""Filling tensors that already exist."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from . import _core, _frameworks
from ._arguments import BlockSize, Path, source_options
from ._checkpoint import Checkpoint, LazyTensor, open_quietly
from ._errors import InvalidArgumentError, warn
from ._ranks import Ranks
from ._targets import Target, describe
from ._transfer import fill_together, mark_changed
from ._trees import Tree
from .views import _view


class LoadResult(NamedTuple):
    """As `load_state_dict` reports: the targets not filled, and the tensors not read."""

    missing_keys: list[str]
    unexpected_keys: list[str]


def _ranks_for(dtensors: list[Any], broadcast: bool, group: Any) -> Ranks:
    if group is not None or (broadcast and not dtensors):
        return Ranks.of_group(group)
    return Ranks.of_meshes(list({id(t.device_mesh): t.device_mesh for t in dtensors}.values()))


def load_into(
    target: Any,
    path: Path | Mapping[str, LazyTensor] | None,
    strict: bool = True,
    select: str | None = None,
    broadcast: bool = False,
    group: Any = None,
    *,
    dequantize: bool = True,
    verify: bool = True,
    threads: int | None = None,
    weights: Path | None = None,
    variant: str | None = None,
    block_size: BlockSize = None,
) -> LoadResult:
    """Fills a module, or a nested dict of tensors or DTensors, in place and in their own dtypes.

    Each rank reads only its own shards. Experts are fused or split to fit. `path` may also be a
    mapping of names to lazy tensors, and `select` names the subtree to read. With `strict`, a
    target that the checkpoint lacks is an error. All names and shapes are checked before the first
    byte is written.

    The ranks of `group`, else of the DTensors' mesh, must all call this, and an error on one is
    raised on all. With `broadcast`, only the first of them reads, and the others' paths are
    ignored. The other options are those of `open`.
    """
    warnings: list[str] = []

    def open_source() -> _core.Checkpoint:
        if path is None:
            raise InvalidArgumentError("the path is None on a rank that must read the checkpoint")
        if isinstance(path, Checkpoint):
            checkpoint = path._core
        elif isinstance(path, Mapping):
            checkpoint = _core.compose([(name, _view(lazy)) for name, lazy in path.items()])
        else:
            options = source_options(weights, variant, block_size, verify)
            checkpoint = open_quietly(path, options, dequantize)
            warnings.extend(checkpoint.warnings)
        return _core.subtree(checkpoint, select) if select else checkpoint

    tree = Tree(target)
    dtensors = list(filter(_frameworks.is_dtensor, tree.tensors))
    ranks = _ranks_for(dtensors, broadcast, group)
    ranks.error = tree.error
    targets: list[Target] = []
    elsewhere: list[str] = []
    with ranks.attempt():
        targets, elsewhere = describe(tree.arrays)
    if elsewhere and not targets and not ranks.sets:
        ranks.agree()
        return LoadResult([], [])
    if broadcast and ranks.sets:
        from ._broadcast import broadcast_into

        missing, unexpected = broadcast_into(targets, open_source, strict, threads, ranks)
    else:
        if ranks.error is None:
            with ranks.attempt():
                match = _core.match(open_source(), [t.parameter for t in targets], strict)
        ranks.agree()
        fill_together(match.checkpoint, [targets[i].read for i in match.to_read], threads, ranks)
        missing, unexpected = match.missing, match.unexpected
    mark_changed(dtensors)
    with ranks.attempt():
        tree.hand_back()
    ranks.agree()
    warn(warnings)
    others = set(elsewhere)
    return LoadResult(missing, [name for name in unexpected if name not in others])
