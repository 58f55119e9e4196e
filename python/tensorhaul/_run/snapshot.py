"""A run's state as a tree of dicts, in which all ranks call a thing by one name."""

from __future__ import annotations

import zlib
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from .._api.checkpoint import LazyTensor
from .._arrays import frameworks
from .._arrays.held import Copies, replica_set
from .._arrays.targets import local_identity
from .._errors import InvalidArgumentError, UnsupportedError, listed
from .._model.wrappers import is_ddp
from .._pickled.values import SCALARS
from .records import fields_of, holds, is_part_of_run, is_record
from .stateful import PerRank, is_optimizer, is_stateful, per_rank_key
from .survey import Survey, parameters_of


@dataclass
class Outline:
    """What the ranks must know of each other's trees, since those are merged key by key."""

    # For each parameter group of each optimizer: the names of its parameters, each with the name
    # that the optimizer itself was given for it, if any.
    members: dict[tuple[str, int], dict[str, str | None]] = field(default_factory=dict)
    # For each container, digests of the forms that the ranks' have. None stands for one of tensors
    # or objects, which pipeline stages divide among them.
    forms: dict[str, set[int | None]] = field(default_factory=dict)

    def merged(self, other: Outline) -> Outline:
        return Outline(
            {
                k: self.members.get(k, {}) | other.members.get(k, {})
                for k in self.members | other.members
            },
            {
                k: self.forms.get(k, set()) | other.forms.get(k, set())
                for k in self.forms | other.forms
            },
        )


class Snapshot:
    """Modules lose their wrappers' names, and optimizers call their parameters by name."""

    def __init__(self, root: Any, survey: Survey, rank: int, ranks: int) -> None:
        self.copies: dict[Hashable, Copies] = {}
        self.outline = Outline()
        self._survey = survey
        self._own_key = per_rank_key(rank, ranks)
        self._compares = ranks > 1
        # How many of each have been met so far.
        self._arrays = self._objects = 0
        self._optimizers: list[tuple[Any, dict[str, Any]]] = []
        self._groups: dict[tuple[str, int], dict[str, Any]] = {}
        try:
            self.tree = self._expand(root, "")
        except RecursionError:
            raise UnsupportedError("the state contains itself, or nests too deeply") from None
        for optimizer, state in self._optimizers if self.copies else ():
            self._note_optimizer_copies(optimizer, state)

    def reconcile(self, everyones: Outline) -> None:
        """Makes each parameter group list the parameters of all pipeline stages.

        Raises if the ranks' plain values would be mixed into one that none of them has.
        """
        forms = everyones.forms
        if mixed := [
            path[:-1] for path in forms if len(forms[path]) > 1 and None not in forms[path]
        ]:
            raise InvalidArgumentError(
                f"these have other keys or lengths on other ranks: {listed(mixed)}; wrap a value "
                "that belongs to one rank in PerRank, and give pipeline stages different keys"
            )
        for key, group in self._groups.items():
            group["params"] = list(everyones.members[key])
            if "param_names" in group:
                group["param_names"] = list(everyones.members[key].values())

    def _note_form(self, path: str, form: Any) -> None:
        if self._compares and path:
            self.outline.forms[path] = {None if form is None else zlib.crc32(ascii(form).encode())}

    def _expand(self, node: Any, path: str) -> Any:
        kind = type(node)
        if kind in SCALARS:
            return node
        if frameworks.is_array(node) or kind is LazyTensor:
            self._arrays += 1
            return node
        if isinstance(node, PerRank):
            self._objects += 1
            return {self._own_key: self._expand(node.value, f"{path}{self._own_key}.")}
        if kind not in (dict, OrderedDict, list, tuple) and is_stateful(node):
            state = self._stateful(node, path)
            self._objects += 1
            return state
        if isinstance(node, Mapping) and (
            kind in (dict, OrderedDict) or not isinstance(node, dict)
        ):
            return self._mapping(node, path)
        if kind is not list and not holds(node, is_part_of_run):
            if isinstance(node, dict):
                self._note_form(
                    path, None if holds(node, frameworks.is_array) else sorted(map(str, node))
                )
            return node
        # DCP would store a tuple or an object whole.
        if kind is list or kind is tuple:
            objects = self._objects
            items = [self._expand(item, f"{path}{i}.") for i, item in enumerate(node)]
            self._note_form(path, len(items) if objects == self._objects else None)
            return items
        if isinstance(node, Mapping) or is_record(node):
            return self._mapping(node if isinstance(node, Mapping) else fields_of(node), path)
        raise UnsupportedError(
            f"{path[:-1]!r} is a {kind.__name__} that holds modules, optimizers or DTensors, and "
            "cannot be restored in place; give it state_dict and load_state_dict, or use a dict"
        )

    def _mapping(self, node: Mapping[Any, Any], path: str) -> dict[Any, Any]:
        before = self._arrays, self._objects
        entries = {key: self._expand(value, f"{path}{key}.") for key, value in node.items()}
        is_plain = before == (self._arrays, self._objects)
        self._note_form(path, sorted(map(str, entries)) if is_plain else None)
        return entries

    def _stateful(self, stateful: Any, path: str) -> Any:
        state = self._survey.state_of(stateful)
        if is_optimizer(stateful, state):
            return self._optimizer(stateful, state, path)
        if frameworks.is_module(stateful) and isinstance(state, Mapping):
            state = self._survey.unwrapped_state_of(stateful)
            if self._compares:
                self._note_module_copies(stateful)
        return self._expand(state, path)

    def _note_module_copies(self, module: Any) -> None:
        for buffer in module.buffers():
            self.copies[local_identity(buffer)] = Copies(is_buffer=True)
        for wrapper in filter(is_ddp, module.modules()):
            import torch.distributed as dist

            ranks = replica_set(dist.get_process_group_ranks(wrapper.process_group))
            parameters = wrapper.module.named_parameters()
            synced = [(name, tensor, False) for name, tensor in parameters]
            if wrapper.broadcast_buffers:
                synced += [(name, tensor, True) for name, tensor in wrapper.module.named_buffers()]
            for name, tensor, is_buffer in synced:
                if name not in wrapper.parameters_to_ignore:
                    self.copies[local_identity(tensor)] = Copies(ranks, is_buffer)

    def _note_optimizer_copies(self, optimizer: Any, state: dict[str, Any]) -> None:
        """What an optimizer derives from DDP's gradients is as equal as those are."""
        for index, parameter in enumerate(parameters_of(optimizer)):
            copies = self.copies.get(local_identity(parameter))
            own = state["state"].get(index)
            if copies is None or not isinstance(own, dict):
                continue
            for value in own.values():
                if frameworks.is_torch(value) and value.shape == parameter.shape:
                    self.copies[local_identity(value)] = copies

    def _optimizer(self, optimizer: Any, state: dict[str, Any], path: str) -> dict[str, Any]:
        self._optimizers.append((optimizer, state))
        compares, self._compares = self._compares, False
        expanded: dict[str, Any] = self._expand(state, path)
        self._compares = compares
        indices = [index for group in state["param_groups"] for index in group["params"]]
        names = self._survey.parameter_names(optimizer)
        if names is None or len(names) != len(indices):
            # A position must mean the same parameter on every rank.
            self._note_form(
                path,
                ([p.shape for p in parameters_of(optimizer)], sorted(map(str, state["state"]))),
            )
            return expanded
        by_index = dict(zip(indices, names, strict=True))
        expanded["state"] = {by_index.get(key, key): own for key, own in expanded["state"].items()}
        for number, group in enumerate(expanded["param_groups"]):
            group["params"] = [by_index[index] for index in group["params"]]
            given = group.get("param_names") or [None] * len(group["params"])
            self.outline.members[path, number] = dict(zip(group["params"], given, strict=True))
            self._groups[path, number] = group
        return expanded
