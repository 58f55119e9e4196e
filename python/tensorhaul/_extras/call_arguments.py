"""Takes the tensors out of a call's arguments, and puts them back."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._arrays import frameworks
from .._errors import UnsupportedError

# A dict with only this key stands for the tensor at that position.
_TENSOR = "__tensor__"
_MAPS = dict, collections.OrderedDict
_PLAIN = type(None), bool, int, float, complex, str, bytes


def _is_plain(value: Any) -> bool:
    """Whether it comes back the same with no pickle run."""
    import torch

    if isinstance(value, np.generic) or type(value) is np.ndarray:
        return value.dtype.kind in "biufcSU"
    if type(value) in (slice, range):
        return all(type(n) in (int, type(None)) for n in (value.start, value.stop, value.step))
    if type(value) in (set, frozenset):
        return all(type(item) in _PLAIN for item in value)
    return type(value) in (*_PLAIN, torch.dtype, torch.device, torch.Size)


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
            return {_TENSOR: self._position(value, name)}
        if kind in (list, tuple):
            return kind(self.split(item, f"{name}[{i}]") for i, item in enumerate(value))
        if kind in _MAPS and _TENSOR not in value and all(map(_is_plain, value)):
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


def joined(value: Any, tensors: Sequence[Any]) -> Any:
    kind = type(value)
    if kind in (list, tuple):
        return kind(joined(item, tensors) for item in value)
    if kind not in _MAPS:
        return value
    if _TENSOR in value:
        return tensors[value[_TENSOR]]
    return kind((key, joined(item, tensors)) for key, item in value.items())


def moved(tensor: Any, device: Any) -> Any:
    """`to` would write out each repeat of an expanded tensor, such as a mask."""
    if 0 not in tensor.stride() or tensor.numel() == 0:
        return tensor.to(device)
    once = tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
    return once.to(device).expand(tensor.shape)
