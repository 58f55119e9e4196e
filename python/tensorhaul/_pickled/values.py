"""Turns the extension's description of a tree into Python values, and back.

In a description None, bool, int, float, str and bytes stand for themselves. All else is a `Node`,
but for the tensors that `build_tree` was handed.
"""

from __future__ import annotations

import contextlib
import copyreg
import functools
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import _core
from .._api.checkpoint import LazyTensor
from .._arrays import frameworks
from .._errors import CorruptError, UnsupportedError, WrongTypeError
from .opaque import Opaque, revive

SCALARS = frozenset((type(None), bool, int, float, str, bytes))
_SEQUENCES: dict[type, str] = {list: "list", tuple: "tuple", set: "set"}
# No module has a name for these types.
_SINGLETONS = {type(value): value for value in (None, NotImplemented, ...)}
# The `integer` of a tensor's node, as the DCP writer reads it.
_WAS_NDARRAY, _WAS_DTENSOR = 1, 2


class Node(NamedTuple):
    """A `tensorhaul::Value` that is no scalar."""

    kind: str
    items: Sequence[Any]
    text: str = ""
    attributes: Sequence[Any] = ()
    integer: int = 0
    is_parameter: bool = False
    requires_grad: bool = False


class _Builder:
    """Builds values. `tensor` gives the object for a tensor's node."""

    def __init__(self, tensor: Callable[[Node], Any], torch: Any) -> None:
        self._tensor = tensor
        self._torch = torch
        self._enclosing: list[Any] = []
        self._in_cycle: set[int] = set()

    def build(self, described: Any) -> Any:
        if type(described) is not tuple:
            return described
        node = Node(*described)
        if node.kind == "global":
            return revive(Opaque(node.text), self._torch)
        if node.kind == "cycle":
            outer = self._enclosing[-node.integer] if node.integer <= len(self._enclosing) else None
            self._in_cycle.add(id(outer))
            return Opaque("builtins:Ellipsis") if outer is None else outer
        # A tuple does not exist until its items do, so nothing in it can refer back to it.
        made = self._start(node)
        self._enclosing.append(made)
        items = []
        for item in node.items:
            items.append(self.build(item) if type(item) is tuple else item)
        attributes = _pairs([self.build(item) for item in node.attributes])
        self._enclosing.pop()
        if attributes and hasattr(made, "__dict__"):
            # Only the instance's dict: no setter runs, and no method is hidden.
            vars(made).update((k, v) for k, v in attributes if not hasattr(type(made), str(k)))
        return self._finish(node, made, items)

    def _start(self, node: Node) -> Any:
        if node.kind == "tensor":
            return self._tensor(node)
        if node.kind in ("call", "instance"):
            return Opaque("", (), is_instance=node.kind == "instance")
        kind = {"list": list, "set": set, "dict": dict, "ordered_dict": OrderedDict}.get(node.kind)
        return kind and kind()

    def _finish(self, node: Node, made: Any, items: list[Any]) -> Any:
        if node.kind == "tuple":
            return tuple(items)
        if node.kind == "list":
            made.extend(items)
        elif node.kind == "set":
            made.update(items)
        elif isinstance(made, dict):
            made.update(_pairs(items))
        elif isinstance(made, Opaque):
            maker, made.args, made.state, made.appended, made.entries = items
            named = isinstance(maker, Opaque) and maker.args is None
            made.maker = maker.maker if named else maker
            if id(made) not in self._in_cycle:
                return revive(made, self._torch)
        return made


def build_tree(
    checkpoint: _core.Checkpoint,
    tensor: Callable[[Node], Any],
    torch: Any,
    made: dict[str, Any] | None = None,
) -> Any:
    """What was saved. `torch` is the module, or None to leave its types opaque.

    `made` has tensors by name, which spares `tensor` a call for those that have no flags.
    """
    try:
        return _Builder(tensor, torch).build(_core.tree_of(checkpoint, made or {}))
    except (TypeError, RecursionError) as error:
        raise CorruptError(f"{checkpoint.path}: its values cannot be rebuilt: {error}") from error


def _pairs(items: list[Any]) -> list[tuple[Any, Any]]:
    return list(zip(items[::2], items[1::2], strict=True))


class _Describer:
    """Describes values. Tensors go into `tensors`, with their paths."""

    def __init__(self, arrays_are_tensors: bool) -> None:
        self.tensors: list[tuple[str, Any]] = []
        self.path: list[Any] = []
        self.globals: dict[str, Any] = {}
        self._arrays_are_tensors = arrays_are_tensors
        self._enclosing: list[int] = []

    def describe(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return value
        if id(value) in self._enclosing:
            return Node(
                "cycle", [], integer=len(self._enclosing) - self._enclosing.index(id(value))
            )
        self._enclosing.append(id(value))
        node = self._composite(value)
        self._enclosing.pop()
        return node

    def _flat(self, pairs: Iterable[tuple[Any, Any]]) -> list[Any]:
        items = []
        for key, value in pairs:
            self.path.append(key)
            items += [self.describe(key), self.describe(value)]
            self.path.pop()
        return items

    def _composite(self, value: Any) -> Node:
        as_tensor = self._arrays_are_tensors and frameworks.is_numeric_numpy(value)
        if as_tensor or frameworks.is_torch(value) or isinstance(value, LazyTensor):
            return self._leaf(value)
        if type(value) in _SEQUENCES:
            return Node(_SEQUENCES[type(value)], self._flat(enumerate(value))[1::2])
        if type(value) is OrderedDict:
            return Node(
                "ordered_dict", self._flat(value.items()), "", self._flat(vars(value).items())
            )
        if type(value) is dict or (isinstance(value, Mapping) and not isinstance(value, dict)):
            return Node("dict", self._flat(value.items()))
        if isinstance(value, type) and value in _SINGLETONS:
            return self._composite(Opaque("builtins:type", (_SINGLETONS[value],)))
        if isinstance(value, type | types.FunctionType):
            node = _global(value, value.__qualname__)
            self.globals[node.text] = value
            return node
        saved = value if isinstance(value, Opaque) else _reduce(value)
        if isinstance(saved, str):
            return _global(value, saved)
        if saved.args is None:
            return Node("global", [], str(saved.maker))
        maker = Opaque(saved.maker) if isinstance(saved.maker, str) else saved.maker
        # A live object expects its arrays back as arrays. What a container holds is the user's.
        outside = self._arrays_are_tensors
        self._arrays_are_tensors = outside and saved is value
        parts = [self.describe(part) for part in (maker, saved.args, saved.state)]
        self._arrays_are_tensors = outside
        parts += [self.describe(saved.appended), self.describe(saved.entries)]
        return Node("instance" if saved.is_instance else "call", parts)

    def _leaf(self, tensor: Any) -> Node:
        name = str(len(self.tensors))
        self.tensors.append((".".join(map(str, self.path)), tensor))
        if isinstance(tensor, LazyTensor):
            return Node("tensor", [], name)
        torch = sys.modules.get("torch")
        return Node(
            "tensor",
            [],
            name,
            self._flat(getattr(tensor, "__dict__", {}).items()),
            _type_number(tensor),
            is_parameter=torch is not None and isinstance(tensor, torch.nn.Parameter),
            requires_grad=bool(getattr(tensor, "requires_grad", False)),
        )


def _type_number(tensor: Any) -> int:
    """What DCP notes, since a file shows neither an array nor a DTensor that is in one piece."""
    if not frameworks.is_torch(tensor):
        return _WAS_NDARRAY
    is_whole = frameworks.is_dtensor(tensor) and tensor._local_tensor.shape == tensor.shape
    return _WAS_DTENSOR if is_whole else 0


def _is_torch_leaf(leaf: Any) -> bool:
    if isinstance(leaf, LazyTensor):
        return leaf._framework == "torch"
    return frameworks.is_torch(leaf)


def describe_tree(
    tree: Any, *, arrays_are_tensors: bool = False
) -> tuple[Any, list[tuple[str, Any]]]:
    """The description, and the tensors that it names by their positions, each with its path.

    NumPy arrays of numbers count as tensors, outside the state of pickled objects. Beside torch
    tensors they do so only if `arrays_are_tensors`.
    """
    try:
        describer = _Describer(arrays_are_tensors=True)
        described = describer.describe(tree)
        mixed = len({_is_torch_leaf(leaf) for _, leaf in describer.tensors}) > 1
        if mixed and not arrays_are_tensors:
            describer = _Describer(arrays_are_tensors=False)
            described = describer.describe(tree)
    except RecursionError:
        raise UnsupportedError("the values nest too deeply to be saved") from None
    except TypeError as error:
        raise WrongTypeError(f"{'.'.join(map(str, describer.path))!r}: {error}") from error
    return described, describer.tensors


def describe_plain(value: Any) -> Any:
    """For a value without torch tensors. Its NumPy arrays are values like any other."""
    return _Describer(arrays_are_tensors=False).describe(value)


def build_plain(described: Any, torch: Any) -> Any:
    """For a description without tensors."""
    return _Builder(lambda node: None, torch).build(described)


def globals_in(value: Any) -> dict[str, Any]:
    """The classes and functions that saving `value` would name, as far as it can be saved."""
    describer = _Describer(arrays_are_tensors=False)
    with contextlib.suppress(TypeError, RecursionError):
        describer.describe(value)
    return describer.globals


def _global(value: Any, name: str) -> Node:
    """Names a class, function or constant, if the name leads back to it."""
    own = getattr(value, "__module__", None)
    for module in [own] if own else [type(value).__module__, *sys.modules]:
        try:
            if functools.reduce(getattr, name.split("."), sys.modules[module]) is value:
                return Node("global", [], f"{module}:{name}")
        except (AttributeError, KeyError, ImportError):
            continue
    raise TypeError(f"cannot save {value!r}, which has no importable name")


def _reduce(value: Any) -> Opaque | str:
    """Asks an object how pickle would save it. A string names a constant."""
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(2)
    if isinstance(reduced, str):
        return reduced
    parts: list[Any] = [*reduced, None, None, None]
    maker, args, state, appended, entries = parts[:5]
    is_instance = getattr(maker, "__name__", "") == "__newobj__"
    if is_instance:
        maker, args = args[0], args[1:]
    return Opaque(maker, tuple(args), state, list(appended or ()), dict(entries or ()), is_instance)
