"""Filling tensors that already exist."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .. import _core
from .._arrays import frameworks
from .._arrays.state_walk import Tree
from .._arrays.targets import TensorToFill, describe
from .._arrays.transfer import fill_together, mark_changed
from .._dist.communicator import Ranks, meshes_of
from .._errors import InvalidArgumentError, listed, warn
from .._model import pretrained
from .._model.matching import Report, Source, Wish, match
from .._model.ties import DeclaredTies
from .arguments import BlockSize, Path, layout_option, pattern_list, source_options
from .checkpoint import LazyTensor, core_of, open_quietly, with_adapter


class LoadResult(NamedTuple):
    """As `load_state_dict` reports: the targets not filled, and the tensors not read."""

    missing_keys: list[str]
    unexpected_keys: list[str]


class _Destination:
    """The target's tensors. With a device, they get their memory once all has been checked."""

    def __init__(self, root: Any) -> None:
        self.tree = Tree(root)
        self.targets: list[TensorToFill] = []
        self.elsewhere: list[str] = []
        self.warnings: list[str] = []
        self.models: pretrained.Models = ()
        self.is_fresh = False
        self._root = root
        self._device: Any = None

    def wish(self, strict: bool, device: Any) -> Wish:
        tree = self.tree
        if device is not None:
            from .._model import meta

            self._device = meta.checked_device(device)
        self.targets, self.elsewhere = describe(tree, allow_meta=device is not None)
        self.models = pretrained.outermost(tree.modules)
        self._ties = DeclaredTies(tree, self.models)
        return Wish(
            tuple(self._ties.noted(target.parameter) for target in self.targets),
            bool(strict),
            tuple(path for path, _ in tree.modules),
            tuple(tree.optimizers),
            tuple(tree.values.items()),
        )

    def prepare(self, report: Report) -> list[TensorToFill]:
        """The targets in the order of the wish, ready to be written."""
        if unset := pretrained.unset_rotary_buffers(self.models):
            self.warnings.append(
                f"these buffers do not hold what the config gives: {listed(unset)}. If to_empty() "
                "left them so, keep the model on the meta device and pass device= instead"
            )
        changed = self._ties.rearrange(report.borrowed, report.separated)
        if changed:
            self.tree = Tree(self._root)
        if self._device is not None:
            from .._model import meta

            self.is_fresh = all(getattr(t.read.destination, "is_meta", False) for t in self.targets)
            self.warnings += meta.materialize(self.tree, self._device, report.unfilled)
            self.tree = Tree(self._root)
            meta.check_materialized(self.tree, report.unfilled)
        if self.tree.error is not None:
            raise self.tree.error
        if changed or self._device is not None:
            self.targets, _ = describe(self.tree, allow_meta=True)
        return self.targets


def _ranks_for(tensors: list[Any], broadcast: bool, group: Any) -> Ranks:
    meshes = meshes_of(filter(frameworks.is_dtensor, tensors))
    if group is not None or (broadcast and not meshes):
        return Ranks.of_group(group)
    return Ranks.of_meshes(meshes)


def load_into(
    target: Any,
    path: Path | Mapping[str, LazyTensor] | None,
    strict: bool = True,
    select: str | None = None,
    broadcast: bool = False,
    group: Any = None,
    *,
    device: Any = None,
    rename: str | Iterable[str] | Mapping[str, str] | None = None,
    layout: Path | None = None,
    merge_lora: Path | None = None,
    dequantize: bool = True,
    verify: bool = True,
    threads: int | None = None,
    weights: Path | None = None,
    variant: str | None = None,
    block_size: BlockSize = None,
) -> LoadResult:
    """Fills a module, or a nested dict of tensors or DTensors, in place and in their own dtypes.

    Each rank reads only its own shards. `path` may also be a mapping of names to lazy tensors.
    `select` names the subtree to read, and `rename` takes rules as in `convert`. Names that do not
    match then are tried without wrappers' parts, and by a transformers model's own rules. With
    `strict`, a target that the checkpoint lacks is an error. All names and shapes are checked
    before the first byte is written.

    A run of Megatron or torchtitan, or a release of Meta or Mistral, fills a transformers model
    through its layout, and a Hugging Face folder fills such a framework's model. `layout` chooses
    another, and `merge_lora` merges an adapter, as in `convert`.

    With `device`, modules end up on that device. Their tensors on the meta device get memory there,
    and those that the checkpoint does not fill are initialised.

    The ranks of `group`, else of the DTensors' mesh, must all call this, and an error on one is
    raised on all. With `broadcast`, only the first of them reads, and the others' paths are
    ignored. The other options are those of `open`.
    """
    warnings: list[str] = []
    destination = _Destination(target)

    def open_source() -> Source:
        if path is None:
            raise InvalidArgumentError("the path is None on a rank that must read the checkpoint")
        if isinstance(path, Mapping):
            checkpoint = core_of(path)
        else:
            options = source_options(weights, variant, block_size, verify)
            checkpoint = open_quietly(path, options, dequantize, threads)
            warnings.extend(checkpoint.warnings)
        subtree = select or ""
        if merge_lora is not None:
            known = len(checkpoint.warnings)
            base = _core.subtree(checkpoint, subtree) if subtree else checkpoint
            checkpoint, subtree = with_adapter(base, merge_lora, dequantize, threads), ""
            warnings.extend(checkpoint.warnings[known:])
        rules = pattern_list(rename)
        return Source(checkpoint, subtree, rules, destination.models, layout_option(layout))

    ranks = _ranks_for(destination.tree.tensors, broadcast, group)
    ranks.error = destination.tree.error
    wish = Wish(())
    with ranks.attempt():
        wish = destination.wish(strict, device)
    targets = destination.targets
    if destination.elsewhere and not targets and not ranks.sets:
        ranks.agree()
        return LoadResult([], [])
    if broadcast and ranks.sets:
        from .._dist.broadcast import broadcast_into

        naming = {}
        with ranks.attempt():
            naming = {"select": select, "rename": pattern_list(rename)}
        report = broadcast_into(
            targets, wish, open_source, threads, ranks, destination.prepare, naming
        )
    else:
        if ranks.error is None:
            with ranks.attempt():
                found, report = match(
                    open_source(), wish, threads, lambda i: destination.targets[i].read.ranges
                )
        ranks.agree()
        with ranks.attempt():
            targets = destination.prepare(report)
        ranks.agree()
        reads = [targets[i].read for i in found.to_read]
        fill_together(found.checkpoint, reads, threads, ranks, destination.is_fresh)
    mark_changed(filter(frameworks.is_dtensor, destination.tree.tensors))
    with ranks.attempt():
        destination.tree.hand_back()
    ranks.agree()
    warn(warnings + report.warnings + destination.warnings)
    others = set(destination.elsewhere)
    return LoadResult(report.missing, [name for name in report.unexpected if name not in others])
