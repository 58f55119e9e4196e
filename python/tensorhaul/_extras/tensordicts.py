"""TensorDicts on the wire, with their entries that are no tensors.

TransferQueue rebuilds those only from a pickle. So they are written as small pickles of a known
form, which we recognise without running them.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._arrays.frameworks import is_torch
from .._errors import CorruptError
from .._pickled.opaque import Opaque
from .._pickled.values import SCALARS

_MARK = "__tq_tensordict__"
_DEEPEST = 30


class Rows:
    """Tensors that differ in one dimension, and become a jagged one."""

    def __init__(self, tensors: list[Any], ragged_dim: int) -> None:
        self.tensors = tensors
        self.ragged_dim = ragged_dim


class Call:
    """Its pickle calls `maker` with `args`."""

    def __init__(self, maker: Any, *args: Any) -> None:
        self._reduced = maker, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced

    def is_plain(self) -> bool:
        return _hold_no_objects(self._reduced[1])


def _hold_no_objects(values: Any, depth: int = 0) -> bool:
    """Other objects may rely on their identities, which only a pickle with a memo keeps."""
    for value in values:
        kind = type(value)
        if kind in SCALARS or isinstance(value, np.generic):
            continue
        if kind is np.ndarray:
            items = value.flat if value.dtype.hasobject else ()
        elif kind is Call:
            items = value._reduced[1]
        elif kind in (list, tuple, dict):
            items = value.items() if kind is dict else value
        else:
            return False
        if depth >= _DEEPEST or not _hold_no_objects(items, depth + 1):
            return False
    return True


def is_plain_object_array(array: np.ndarray[Any, Any]) -> bool:
    return type(array) is np.ndarray and array.dtype == object and _hold_no_objects(array.flat)


def _stack_call(items: Any, depth: int, tensordict: Any) -> Call:
    if depth == 0:
        return Call(tensordict.NonTensorData, items)
    parts = (_stack_call(item, depth - 1, tensordict) for item in items)
    return Call(tensordict.NonTensorStack, *parts)


def _wire_entry(entry: Any, batch_size: Any, tensordict: Any) -> Any:
    if type(entry) is getattr(tensordict, "NonTensorData", None) and entry.batch_size == batch_size:
        # A TensorDict wraps a string again by itself.
        return entry.data if type(entry.data) is str else _stack_call(entry.data, 0, tensordict)
    return entry


def _stacked_entry(stack: Any, key: str) -> Any:
    """None if the members' tensors are too unlike for a jagged one."""
    parts = [member.get(key) for member in stack.tensordicts]
    if not all(map(is_torch, parts)):
        return stack.get(key)
    # Stacking would promote unlike dtypes.
    if len({(part.dtype, part.ndim) for part in parts}) > 1:
        return None
    if len({part.shape for part in parts}) == 1:
        return stack.get(key)
    if stack.stack_dim != 0 or any(part.is_nested for part in parts):
        return None
    ragged = [dim for dim in range(parts[0].ndim) if len({part.shape[dim] for part in parts}) > 1]
    return Rows(parts, ragged[0]) if len(ragged) == 1 else None


def wire_form(value: Any, tensordict: Any) -> Any:
    """What to encode for a tensor collection; None if only its own pickle holds all of it."""
    if type(value) is getattr(tensordict, "NonTensorStack", None) and value.numel() > 0:
        return _stack_call(value.tolist(), value.ndim, tensordict)
    # Tensor classes, and stacks of unlike keys, hold more than their items show.
    hidden = any(getattr(value, flag, False) for flag in ("_is_non_tensor", "_has_exclusive_keys"))
    if not isinstance(value, tensordict.TensorDictBase) or hidden:
        return None
    if isinstance(value, tensordict.LazyStackedTensorDict):
        try:
            entries = {key: _stacked_entry(value, key) for key in value.keys()}  # noqa: SIM118
        except RuntimeError:
            return None
        if any(entry is None for entry in entries.values()):
            return None
    else:
        entries = dict(value.items())
    data = {key: _wire_entry(entry, value.batch_size, tensordict) for key, entry in entries.items()}
    return {_MARK: True, "batch_size": list(value.batch_size), "data": data}


def _installed() -> Any:
    try:
        import tensordict  # type: ignore[import-untyped, import-not-found, unused-ignore]
    except ImportError:
        return None
    return tensordict


def make_tensordict(marked: dict[Any, Any]) -> Any:
    """A TensorDict, if the map is one and the package is installed; else the map."""
    is_one = marked.keys() == {_MARK, "batch_size", "data"} and marked[_MARK] is True
    if not is_one or (tensordict := _installed()) is None:
        return marked
    try:
        size = marked["batch_size"]
        data = dict(marked["data"])
        for key, entry in data.items():
            # TransferQueue writes the fields of a NonTensorData.
            if isinstance(entry, dict) and entry.get("_is_non_tensor") is True:
                data[key] = tensordict.NonTensorData(data=entry["data"], batch_size=size)
        return tensordict.TensorDict(data, batch_size=size)
    except (RuntimeError, TypeError, ValueError, KeyError) as error:
        raise CorruptError(f"a TensorDict is inconsistent: {error}") from error


def _is_call_of(saved: Any, package: str, name: str) -> bool:
    maker = saved.maker if isinstance(saved, Opaque) and saved.args is not None else None
    return isinstance(maker, str) and maker.startswith(package) and maker.endswith(f":{name}")


def _plain(saved: Any) -> Any:
    """Raises a TypeError for anything but strings, numbers and containers of them."""
    kind = type(saved)
    is_numpy = isinstance(saved, np.generic | np.ndarray)
    if kind in SCALARS or is_numpy:
        return saved
    if kind in (list, tuple):
        return kind(map(_plain, saved))
    if kind is dict:
        return {_plain(key): _plain(item) for key, item in saved.items()}
    return _object_array(saved)


def _object_array(saved: Any) -> np.ndarray[Any, Any]:
    if not _is_call_of(saved, "numpy", "_reconstruct") or saved.args[0].maker != "numpy:ndarray":
        raise TypeError
    _, shape, dtype, _, items = saved.state
    is_of_objects = _is_call_of(dtype, "numpy", "dtype") and dtype.args[0] in ("O8", "O4")
    if not is_of_objects or type(items) is not list or len(items) != math.prod(shape):
        raise TypeError
    array = np.empty(len(items), object)
    for position, item in enumerate(items):
        array[position] = _plain(item)
    return array.reshape(shape)


def _non_tensor(saved: Any, tensordict: Any) -> Any:
    if _is_call_of(saved, "tensordict", "NonTensorData") and saved.state is None:
        [data] = saved.args
        return tensordict.NonTensorData(_plain(data)) if tensordict else _plain(data)
    if not _is_call_of(saved, "tensordict", "NonTensorStack") or saved.state is not None:
        raise TypeError
    parts = [_non_tensor(part, tensordict) for part in saved.args]
    return tensordict.NonTensorStack(*parts) if tensordict else parts


def make_non_tensor(saved: Any) -> Any:
    """The entry or the array of objects that a pickle describes; None if it is anything else."""
    try:
        if not _is_call_of(saved, "numpy", "_reconstruct"):
            return _non_tensor(saved, _installed())
        array = _object_array(saved)
        # Those of nothing but None have always needed allow_pickle.
        return None if array.size and all(item is None for item in array.flat) else array
    except (TypeError, ValueError, LookupError, AttributeError, RuntimeError):
        return None
