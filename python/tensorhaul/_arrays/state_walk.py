"""The tensors of modules and nested containers, by dotted name."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from .._errors import InvalidArgumentError, UnsupportedError, WrongTypeError
from . import frameworks
from .frameworks import Array


def _storage(tensor: Any) -> Hashable:
    try:
        return int(frameworks.local_part(tensor).untyped_storage()._cdata)
    except RuntimeError:
        # Sparse tensors, and those of some devices, show none.
        return id(tensor)


def _copies(module: Any, state: Mapping[str, Any]) -> set[str]:
    """The entries that are not the module's own memory, because a hook made them."""
    own = {_storage(tensor) for tensor in (*module.parameters(), *module.buffers())}
    return {
        name
        for name, value in state.items()
        if (_storage(value) not in own if frameworks.is_torch(value) else _holds_arrays(value))
    }


def hand_back_to_module(
    module: Any, state: Mapping[str, Any], replaced: Iterable[str] = ()
) -> None:
    """Has the module load its filled state, if some entries are copies or were `replaced`."""
    if copies := _copies(module, state).union(replaced):
        ignored = module.load_state_dict(state, strict=False).unexpected_keys
        if lost := sorted(copies.intersection(ignored)):
            raise UnsupportedError(
                f"{type(module).__name__}.state_dict() gives copies that its "
                f"load_state_dict() does not take back, so these are not filled: {lost}"
            )


def _holds_arrays(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return any(map(_holds_arrays, value.values() if isinstance(value, Mapping) else value))
    return frameworks.is_array(value)


class Tree:
    """Anything with a `state_dict` method counts as its state, at any depth.

    A failure is kept in `error` and the walk goes on, since `tensors` must still show which ranks
    are to hear of it.
    """

    def __init__(self, root: Any) -> None:
        self.arrays: dict[str, Array] = {}
        self.tensors: list[Array] = []
        # The outermost modules, each with its path, which ends in a dot or is empty.
        self.modules: list[tuple[str, Any]] = []
        self.optimizers: list[str] = []
        # All other leaves, by name. `...` stands for one that is no scalar.
        self.values: dict[str, Any] = {}
        self.error: Exception | None = None
        self._owners: list[tuple[Any, Any]] = []
        if isinstance(root, Mapping) or hasattr(root, "state_dict"):
            self._add(root, "")
        else:
            kind = type(root).__name__
            self.error = WrongTypeError(f"expected a module or a dict of tensors, not a {kind}")

    def _add(self, node: Any, prefix: str) -> None:
        try:
            self._visit(node, prefix)
        except Exception as error:
            self.error = self.error or error
            if hasattr(node, "named_buffers"):
                self.tensors += node.parameters()

    def _visit(self, node: Any, prefix: str) -> None:
        if frameworks.is_array(node):
            self.tensors.append(node)
            if prefix[:-1] in self.arrays:
                raise InvalidArgumentError(f"two entries have the dotted name {prefix[:-1]!r}")
            self.arrays[prefix[:-1]] = node
        elif callable(getattr(node, "state_dict", None)):
            if frameworks.is_module(node):
                self.modules.append((prefix, node))
            state = node.state_dict()
            self._add(state, prefix)
            self._owners.append((node, state))
        elif isinstance(node, Mapping | list | tuple):
            if isinstance(node, Mapping) and "state" in node and "param_groups" in node:
                self.optimizers.append(prefix)
            for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
                self._add(child, f"{prefix}{key}.")
        else:
            is_scalar = node is None or type(node) in (bool, int, float, str)
            self.values[prefix[:-1]] = node if is_scalar else ...

    def hand_back(self) -> None:
        """Gives each object its filled state, unless that was its own memory all along."""
        for owner, state in self._owners:
            if not hasattr(owner, "named_buffers"):
                if hasattr(owner, "load_state_dict"):
                    owner.load_state_dict(state)
            else:
                hand_back_to_module(owner, state)
