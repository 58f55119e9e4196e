"""Runs a model's own initialisers for some of its tensors, and leaves the others untouched."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from .pretrained import is_pretrained


class Slot(NamedTuple):
    """A place in which a module keeps a tensor."""

    name: str
    module: torch.nn.Module
    store: dict[str, Any]
    key: str
    tensor: torch.Tensor
    # Equal for tied tensors.
    identity: Hashable


def _initialisers(
    module: Any, owners: set[int], model: Any = None, adapters: Mapping[str, Any] | None = None
) -> Iterator[Callable[[], object]]:
    """Those of the owners and their ancestors, in the order of transformers: children first."""
    if not any(id(inner) in owners for inner in module.modules()):
        return
    model = module if is_pretrained(module) else model
    adapters = vars(module).get("peft_config", adapters)
    if "base_layer" in module._modules:
        # An adapter must start as no change, which its own layers' initialisers do not know.
        yield from _initialisers(module.base_layer, owners, model, adapters)
        for name, config in (adapters or {}).items():
            how = getattr(config, "init_lora_weights", None)
            if how in (True, "gaussian") and hasattr(module, "reset_lora_parameters"):
                yield partial(module.reset_lora_parameters, name, how)
        return
    for child in module.children():
        yield from _initialisers(child, owners, model, adapters)
    if hasattr(module, "reset_parameters"):
        yield module.reset_parameters
    if model is not None:
        yield partial(model._init_weights, module)


def _try_out(
    initialisers: Sequence[Callable[[], object]],
    slots: Sequence[Slot],
    wanted: set[Hashable],
    fill: int,
) -> tuple[dict[Hashable, Any], Exception | None]:
    """What the wanted tensors hold afterwards, and the first failure."""
    failure = None
    made: dict[Hashable, torch.Tensor] = {}
    try:
        for slot in slots:
            if slot.identity not in made:
                device = "cpu" if slot.identity in wanted else "meta"
                like = slot.tensor
                blank = torch.full(like.shape, fill, dtype=like.dtype, device=device)
                is_parameter = isinstance(like, torch.nn.Parameter)
                made[slot.identity] = torch.nn.Parameter(blank, False) if is_parameter else blank
            slot.store[slot.key] = made[slot.identity]
        for initialise in initialisers:
            try:
                with torch.no_grad(), torch.device("cpu"):
                    initialise()
            except Exception as error:
                failure = failure or error
        return {s.identity: s.store.get(s.key) for s in slots if s.identity in wanted}, failure
    finally:
        for slot in slots:
            slot.store[slot.key] = slot.tensor


def _are_same_values(a: Any, b: Any) -> bool:
    real = all(isinstance(t, torch.Tensor) and not t.is_meta for t in (a, b))
    return real and a.shape == b.shape and bool(((a == b) | (a.isnan() & b.isnan())).all())


def initial_values(
    root: torch.nn.Module, slots: Sequence[Slot], wanted: set[Hashable]
) -> tuple[dict[Hashable, torch.Tensor], Exception | None]:
    """The whole values of those wanted tensors that have an initialiser, and the first failure.

    `slots` are all those of `root`. A tensor has been initialised if it comes out the same from two
    runs that start from different contents.
    """
    owners = {id(slot.module) for slot in slots if slot.identity in wanted}
    if not owners:
        return {}, None
    initialisers = list(_initialisers(root, owners))
    with torch.random.fork_rng(devices=[]):
        first, _ = _try_out(initialisers, slots, wanted, 0)
    second, failure = _try_out(initialisers, slots, wanted, 1)
    return {key: t for key, t in second.items() if _are_same_values(first[key], t)}, failure
