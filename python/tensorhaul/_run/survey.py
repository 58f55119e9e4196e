"""A first look at a state: who else takes part, and what its parameters are called."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any

from .._api.checkpoint import LazyTensor
from .._arrays import frameworks
from .._arrays.targets import local_identity
from .._dist.communicator import Ranks, meshes_of
from .._errors import InvalidArgumentError
from .._model.wrappers import unwrapped_state
from .._pickled.values import SCALARS
from .records import fields_of, is_named_tuple, is_record
from .stateful import PerRank, get_state, is_optimizer, is_stateful


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Survey:
    """It never fails, since a rank must know whom to tell of a failure.

    With `asks_objects`, each object counts as its state, for which it is asked once.
    """

    def __init__(self, root: Any, asks_objects: bool = True) -> None:
        self.dtensors: list[Any] = []
        self.has_per_rank = False
        self.has_plain_values = False
        self.has_optimizer = False
        self._states: dict[int, tuple[Any, Any]] = {}
        # Each dict and module, with its dotted path.
        self._containers: list[tuple[str, Any]] = []
        self._modules: dict[int, dict[str, Any]] = {}
        seen: dict[int, Any] = {}
        waiting = [("", root)]
        while waiting:
            path, node = waiting.pop()
            if frameworks.is_array(node):
                if frameworks.is_dtensor(node):
                    self.dtensors.append(node)
            elif id(node) not in seen:
                seen[id(node)] = node
                children = self._children(path, node, asks_objects)
                waiting += [(f"{path}{key}", child) for key, child in reversed(children)]

    def _children(self, path: str, node: Any, asks_objects: bool) -> list[tuple[str, Any]]:
        if isinstance(node, PerRank):
            self.has_per_rank = self.has_plain_values = True
            return [("", node.value)]
        if asks_objects and is_stateful(node):
            try:
                state = self.state_of(node)
            except Exception:
                # It fails again when the state is wanted.
                return [("", list(node.parameters()))] if frameworks.is_module(node) else []
            if is_optimizer(node, state):
                self.has_optimizer = self.has_plain_values = True
                return [("", parameter) for parameter in parameters_of(node)]
            if not frameworks.is_module(node) or not isinstance(state, Mapping):
                return [("", state)]
            self._containers.append((path, node))
            node = state
        elif isinstance(node, Mapping):
            self._containers.append((path, node))
        elif is_named_tuple(node) or not isinstance(node, list | tuple):
            self.has_plain_values |= not isinstance(node, LazyTensor | tuple)
            node = fields_of(node) if is_record(node) else {}
        items = node.items() if isinstance(node, Mapping) else enumerate(node)
        children = [(f"{key}.", child) for key, child in items if type(child) not in SCALARS]
        self.has_plain_values |= len(children) < len(node)
        return children

    def state_of(self, stateful: Any) -> Any:
        if id(stateful) not in self._states:
            self._states[id(stateful)] = stateful, get_state(stateful)
        return self._states[id(stateful)][1]

    def unwrapped_state_of(self, module: Any) -> dict[str, Any]:
        if id(module) not in self._modules:
            self._modules[id(module)] = unwrapped_state(module, self.state_of(module))
        return self._modules[id(module)]

    @cached_property
    def _names(self) -> list[tuple[str, dict[Hashable, str]]]:
        found = []
        for path, node in self._containers:
            entries = self.unwrapped_state_of(node) if frameworks.is_module(node) else node
            names: dict[Hashable, str] = {}
            for key, value in entries.items():
                if frameworks.is_torch(value):
                    names.setdefault(local_identity(value), str(key))
            found.append((path, names))
        return found

    def parameter_names(self, optimizer: Any) -> list[str] | None:
        """Its parameters' names in the module that has them all, else their paths in the state.

        None if the state lacks one of them.
        """
        wanted = [local_identity(parameter) for parameter in parameters_of(optimizer)]
        paths = {
            key: path + name for path, names in self._names[::-1] for key, name in names.items()
        }
        for names in [*(names for _, names in self._names), paths]:
            if all(key in names for key in wanted):
                found = [names[key] for key in wanted]
                return found if len(set(found)) == len(found) else None
        return None

    def is_collective(self, group: Any) -> bool:
        return group is not None or self.has_per_rank or bool(self.dtensors)

    def ranks(self, group: Any, *, to_save: bool) -> Ranks:
        """Those of `group`; else the world, if the state has a PerRank or DTensors."""
        if not self.is_collective(group):
            return Ranks()
        everyone = Ranks.of_group(group)
        if group is not None or not self.dtensors:
            return everyone
        meshes = meshes_of(self.dtensors)
        if max(_root_of(mesh).size() for mesh in meshes) >= everyone.size:
            return everyone
        if to_save:
            # Pipeline stages that saved apart would replace each other's checkpoints.
            raise InvalidArgumentError(
                "the DTensors' mesh has only some of the ranks, so pass the ranks that save "
                "together as group=, such as torch.distributed.group.WORLD"
            )
        return Ranks.of_meshes(meshes)


def _root_of(mesh: Any) -> Any:
    """The mesh that this one was sliced from."""
    if hasattr(mesh, "_get_root_mesh"):
        return mesh._get_root_mesh()
    from torch.distributed import device_mesh

    older: Any = device_mesh._mesh_resources
    return older.get_root_mesh(mesh) if hasattr(older, "get_root_mesh") else mesh
