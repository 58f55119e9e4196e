"""Takes the tensors out of a call's arguments, and puts them back."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import frameworks
from .._errors import UnsupportedError

# A dict with the first key stands for the tensor at that position. It has the second if the tensor
# had gaps, which its stored elements lack.
_TENSOR, _STRIDES = "__tensor__", "strides"
_USER_DICT = "__user_dict__"
_MAPS = dict, collections.OrderedDict
_PLAIN = type(None), bool, int, float, complex, str, bytes


def _is_plain(value: Any) -> bool:
    """Whether it comes back the same with no pickle run."""
    import torch

    if isinstance(value, np.generic) or type(value) is np.ndarray:
        return value.dtype.kind in "biufcSU"
    if type(value) in (slice, range):
        return all(type(n) in (int, type(None)) for n in (value.start, value.stop, value.step))
    if type(value) in (set, frozenset, tuple):
        return all(map(_is_plain, value))
    return type(value) in (*_PLAIN, torch.dtype, torch.device, torch.Size)


def _has_gaps(tensor: Any) -> bool:
    steps = [
        pair for pair in zip(tensor.stride(), tensor.shape, strict=True) if pair[0] and pair[1] > 1
    ]
    count = 1
    for stride, size in sorted(steps):
        if stride != count:
            return bool(tensor.numel())
        count *= size
    return False


def _once(tensor: Any, strides: Sequence[int]) -> Any:
    """Without the repeats that these strides give."""
    return tensor[tuple(slice(None) if stride else slice(1) for stride in strides)]


def _with_strides(tensor: Any, strides: Sequence[int]) -> Any:
    """A kernel may round differently for a tensor with gaps."""
    spread = tensor.new_empty_strided(tensor.shape, strides)
    _once(spread, strides).copy_(_once(tensor, strides))
    return spread


def _advice(value: Any) -> str:
    if any("Cache" in kind.__name__ for kind in type(value).__mro__):
        return "a cache changes with every call, so run the model with use_cache=False"
    return "record the modules inside this one, or leave it out and append to a CallWriter"


class Splitter:
    """An object that is passed twice stays one, since attention asks whether `key is value`."""

    def __init__(self, where: str) -> None:
        self.tensors: list[Any] = []
        self._positions: dict[int, int] = {}
        self._where = where

    def split(self, value: Any, name: str) -> Any:
        kind = type(value)
        if frameworks.is_torch(value):
            mark: dict[str, Any] = {_TENSOR: self._position(value, name)}
            return mark | {_STRIDES: value.stride()} if _has_gaps(value) else mark
        if kind is collections.UserDict:
            return {_USER_DICT: self.split(value.data, name)}
        if kind in (list, tuple):
            return kind(self.split(item, f"{name}[{i}]") for i, item in enumerate(value))
        if kind in _MAPS:
            for key in value:
                if not _is_plain(key) or key in (_TENSOR, _USER_DICT):
                    raise self._refusal(name, f"has the key {key!r}", _advice(key))
            return kind((key, self.split(item, f"{name}[{key!r}]")) for key, item in value.items())
        if not _is_plain(value):
            raise self._refusal(name, f"is a {kind.__name__}", _advice(value))
        return value

    def _position(self, tensor: Any, name: str) -> int:
        if tensor.is_meta or not frameworks.is_plain_dense(tensor):
            raise self._refusal(name, "is no plain dense tensor with values", _advice(tensor))
        if id(tensor) not in self._positions:
            self._positions[id(tensor)] = len(self.tensors)
            self.tensors.append(tensor)
        return self._positions[id(tensor)]

    def _refusal(self, name: str, cause: str, advice: str) -> UnsupportedError:
        return UnsupportedError(f"{self._where}: {name} {cause}, which cannot be stored; {advice}")


def joined(value: Any, tensors: list[Any]) -> Any:
    kind = type(value)
    if kind in (list, tuple):
        return kind(joined(item, tensors) for item in value)
    if kind not in _MAPS:
        return value
    if _USER_DICT in value:
        return collections.UserDict(joined(value[_USER_DICT], tensors))
    if _TENSOR in value:
        position = value[_TENSOR]
        if _STRIDES in value and tensors[position].stride() != value[_STRIDES]:
            tensors[position] = _with_strides(tensors[position], value[_STRIDES])
        return tensors[position]
    return kind((key, joined(item, tensors)) for key, item in value.items())


def moved(tensor: Any, device: Any) -> Any:
    """`to` would write out each repeat of an expanded tensor, such as a mask."""
    if 0 not in tensor.stride() or tensor.numel() == 0:
        return tensor.to(device)
    return _once(tensor, tensor.stride()).to(device).expand(tensor.shape)
