"""What a checkpoint holds, before its tensors are read, and how new values are made of it."""

from __future__ import annotations

import collections
import copy
import sys
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .. import _core
from .._arrays import frameworks
from .._arrays.frameworks import Array
from .._arrays.transfer import Read, fill, framework_dtype
from .._errors import CorruptError, InvalidArgumentError, UnknownClassError
from .._pickled.opaque import Opaque
from .._pickled.values import SCALARS, build_tree, globals_in
from .records import NAMESPACES

# In torch's optimizers these have their parameter's shape.
MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer", "square_avg")
_KEY_TYPES: dict[str, Callable[[str], Hashable]] = {
    "int": int,
    "float": float,
    "bool": "True".__eq__,
    "NoneType": lambda _: None,
}


@dataclass(frozen=True, slots=True)
class SavedTensor:
    name: str


def refilled(like: Any, entries: Mapping[Any, Any]) -> Any:
    """A dict of the same kind, with other entries."""
    made = copy.copy(like) if isinstance(like, dict) else {}
    made.clear()
    for key, value in entries.items():
        made[key] = value
    return made


class Saved:
    """`tree` has a `SavedTensor` for each tensor, and its keys have the types that they had."""

    def __init__(
        self, checkpoint: _core.Checkpoint, dtensors: list[Any], threads: int | None
    ) -> None:
        """`dtensors` are those of the state, after which new ones are sharded."""
        self.checkpoint = checkpoint
        # The arrays that are still to be filled, by the names of their tensors.
        self.destinations: dict[str, Array] = {}
        self._threads = threads
        self._layouts: dict[tuple[int, ...], dict[Hashable, Any]] = collections.defaultdict(dict)
        for one in dtensors:
            self._layouts[tuple(one.shape)][id(one.device_mesh), one.placements] = one
        self._torch = sys.modules.get("torch")
        self._key_types = _core.key_types_of(checkpoint)
        self._tensor_types = _core.tensor_types_of(checkpoint)
        self.tree = build_tree(checkpoint, lambda node: SavedTensor(node.text), self._torch)
        if self._key_types:
            try:
                self.tree = self._retyped(self.tree, "")
            except (KeyError, ValueError) as error:
                raise CorruptError(f"{checkpoint.path}: a key's type is wrong: {error}") from None

    def _retyped(self, node: Any, path: str) -> Any:
        if type(node) is list:
            return [self._retyped(item, f"{path}{i}.") for i, item in enumerate(node)]
        if type(node) is not dict:
            return node
        retyped = {}
        for key, value in node.items():
            kind = self._key_types.get(f"{path}{key}")
            retyped[_KEY_TYPES[kind](key) if kind else key] = self._retyped(value, f"{path}{key}.")
        return retyped

    @cached_property
    def _aliases(self) -> dict[str, _core.Alias]:
        return _core.aliases_of(self.checkpoint, self._threads)

    def identity(self, tensor: SavedTensor) -> Hashable:
        """Equal for two places at which one tensor was pickled."""
        alias = self._aliases.get(tensor.name)
        base = (tensor.name, 0) if alias is None else (alias.base, alias.offset)
        return base, self.shape_of(tensor)

    def tensors_under(self, path: str) -> dict[str, SavedTensor]:
        names = self.checkpoint.names()
        return {name[len(path) :]: SavedTensor(name) for name in names if name.startswith(path)}

    def shape_of(self, tensor: SavedTensor) -> tuple[int, ...]:
        return tuple(self.checkpoint.info(tensor.name).shape)

    def dtype_of(self, tensor: SavedTensor, framework: str = "torch") -> Any:
        dtype = self.checkpoint.info(tensor.name).dtype
        return framework_dtype(self.checkpoint, tensor.name, dtype, frameworks.named(framework))

    def into(self, array: Array, tensor: SavedTensor) -> Array:
        self.destinations[tensor.name] = array
        return array

    def new(self, node: Any, path: str, like: Any = None, reads_now: bool = False) -> Any:
        """A new value. It may be of the classes in `like`, and a tensor is where `like` is."""
        if type(node) in SCALARS:
            return node
        if isinstance(node, SavedTensor):
            return self._new_array(node, like, reads_now)
        if isinstance(node, Opaque):
            return self._new_object(node, path, like)

        def new(item: Any, key: Any) -> Any:
            return self.new(item, f"{path}{key}.", like, reads_now)

        if isinstance(node, dict):
            return refilled(node, {new(k, k): new(value, k) for k, value in node.items()})
        if type(node) in NAMESPACES:
            return type(node)(**self.new(vars(node), path, like, reads_now))
        if type(node) not in (list, tuple, set, frozenset, collections.deque):
            return node
        items = [new(item, i) for i, item in enumerate(node)]
        is_deque = type(node) is collections.deque
        return collections.deque(items, node.maxlen) if is_deque else type(node)(items)

    def _new_array(self, tensor: SavedTensor, like: Any, reads_now: bool) -> Array:
        if not reads_now and (sharded := self._new_dtensor(tensor)) is not None:
            return self.into(sharded, tensor)
        was_numpy = self._tensor_types.get(tensor.name) == "ndarray"
        stays_numpy = was_numpy and not frameworks.is_torch(like)
        is_numpy = self._torch is None or frameworks.is_numeric_numpy(like) or stays_numpy
        name = "numpy" if is_numpy else "torch"
        device = like.device if frameworks.is_torch(like) else "cpu"
        array = frameworks.named(name).empty(
            self.shape_of(tensor), self.dtype_of(tensor, name), device
        )
        if not reads_now:
            return self.into(array, tensor)
        fill(self.checkpoint, [Read(tensor.name, array)], self._threads, fresh=True)
        return array

    def _new_dtensor(self, tensor: SavedTensor) -> Any:
        """For a tensor that was one or is a moment, if the state has DTensors of its shape."""
        alike = self._layouts.get(self.shape_of(tensor))
        kind = self._tensor_types.get(tensor.name)
        is_known = kind == "DTensor" if kind else tensor.name.rpartition(".")[2] in MOMENTS
        if not alike or not (is_known or _core.is_sharded(self.checkpoint, tensor.name)):
            return None
        if len(alike) > 1:
            raise InvalidArgumentError(
                f"{self.checkpoint.path}: the state has no tensor yet for {tensor.name!r}, and its "
                "DTensors of that shape are sharded in several ways; create it before restoring, "
                "or put an optimizer itself in the state, and not its state dict"
            )
        [example] = alike.values()
        return sys.modules["torch"].empty_like(example.detach(), dtype=self.dtype_of(tensor))

    def _new_object(self, saved: Opaque, path: str, like: Any) -> Any:
        """Nothing is imported, and nothing is called but a class that the caller has named."""
        allowed: list[Any] = getattr(
            getattr(self._torch, "serialization", None), "get_safe_globals", list
        )()
        known = globals_in([like, *(one for one in allowed if isinstance(one, type))])
        maker = known.get(saved.maker) if isinstance(saved.maker, str) else None
        if maker is not None and saved.args is None:
            return maker
        if not isinstance(maker, type):
            raise UnknownClassError(
                f"{self.checkpoint.path}: {path[:-1]!r} holds a {saved.maker}, which only running "
                "its pickle could rebuild; have one in the state at that place, or pass the class "
                "to torch.serialization.add_safe_globals"
            )
        parts = saved.args, saved.state, saved.appended, saved.entries
        # The class's own code may look at the tensors.
        args, state, appended, entries = self.new(parts, path, like, reads_now=True)
        kind: Any = maker
        made = kind.__new__(kind, *args) if saved.is_instance else kind(*args)
        for item in appended:
            made.append(item)
        for key, value in entries.items():
            made[key] = value
        if state is not None and hasattr(made, "__setstate__"):
            made.__setstate__(state)
        elif state is not None:
            # An object with slots has two dicts.
            for attributes in state if isinstance(state, tuple) else [state]:
                for key, value in (attributes or {}).items():
                    object.__setattr__(made, key, value)
        return made
