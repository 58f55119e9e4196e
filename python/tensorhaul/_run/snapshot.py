"""A run's state as a tree of dicts, in which all ranks call a thing by one name."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any, TypeAlias

from .._arrays import frameworks
from .._arrays.held import Copies, replica_set
from .._arrays.targets import local_identity
from .._errors import UnsupportedError
from .._model.wrappers import is_ddp
from .stateful import PerRank, is_module, is_optimizer, is_stateful, per_rank_key
from .survey import SCALARS, Survey, parameters_of

# For each parameter group of each optimizer: the names of its parameters, each with the name that
# the optimizer itself was given for it, if any.
Members: TypeAlias = dict[tuple[str, int], dict[str, str | None]]


def merged_members(first: Members, second: Members) -> Members:
    return {key: first.get(key, {}) | second.get(key, {}) for key in first | second}


class Snapshot:
    """Modules lose their wrappers' names, and optimizers call their parameters by name."""

    def __init__(self, root: Any, survey: Survey, rank: int, ranks: int) -> None:
        self.copies: dict[Hashable, Copies] = {}
        self.members: Members = {}
        self._survey = survey
        self._own_key = per_rank_key(rank, ranks)
        self._compares = ranks > 1
        self._optimizers: list[tuple[Any, dict[str, Any]]] = []
        self._groups: dict[tuple[str, int], dict[str, Any]] = {}
        try:
            self.tree = self._expand(root, "")
        except RecursionError:
            raise UnsupportedError("the state contains itself, or nests too deeply") from None
        for optimizer, state in self._optimizers if self.copies else ():
            self._note_optimizer_copies(optimizer, state)

    def list_members(self, everyones: Members) -> None:
        """Makes each parameter group list the parameters of all pipeline stages."""
        for key, group in self._groups.items():
            group["params"] = list(everyones[key])
            if "param_names" in group:
                group["param_names"] = list(everyones[key].values())

    def _expand(self, node: Any, path: str) -> Any:
        kind = type(node)
        if kind in SCALARS or frameworks.is_array(node):
            return node
        if kind is list or kind is tuple:
            return kind(self._expand(item, f"{path}{i}.") for i, item in enumerate(node))
        if isinstance(node, PerRank):
            return {self._own_key: self._expand(node.value, f"{path}{self._own_key}.")}
        if kind not in (dict, OrderedDict) and is_stateful(node):
            return self._stateful(node, path)
        if kind in (dict, OrderedDict) or (
            isinstance(node, Mapping) and not isinstance(node, dict)
        ):
            return {key: self._expand(value, f"{path}{key}.") for key, value in node.items()}
        return node

    def _stateful(self, stateful: Any, path: str) -> Any:
        state = self._survey.state_of(stateful)
        if is_optimizer(stateful, state):
            return self._optimizer(stateful, state, path)
        if is_module(stateful) and isinstance(state, Mapping):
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
        expanded: dict[str, Any] = self._expand(state, path)
        indices = [index for group in state["param_groups"] for index in group["params"]]
        names = self._survey.parameter_names(optimizer)
        if names is None or len(names) != len(indices):
            return expanded
        by_index = dict(zip(indices, names, strict=True))
        expanded["state"] = {by_index.get(key, key): own for key, own in expanded["state"].items()}
        for number, group in enumerate(expanded["param_groups"]):
            group["params"] = [by_index[index] for index in group["params"]]
            given = group.get("param_names") or [None] * len(group["params"])
            self.members[path, number] = dict(zip(group["params"], given, strict=True))
            self._groups[path, number] = group
        return expanded
