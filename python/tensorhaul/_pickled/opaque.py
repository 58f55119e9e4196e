"""Objects of a checkpoint whose classes are not imported, and the few that are rebuilt."""

from __future__ import annotations

import argparse
import collections
import datetime
import io
import pathlib
import re
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass(eq=False)
class Opaque:
    """What a pickle says about an object. Nothing in it was imported or called.

    The object's attributes and dict entries can be read as usual, and `save` writes it back.
    """

    maker: str | Opaque
    """`"module:name"` of the class or function, or the object that would have been called."""
    args: tuple[Any, ...] | None = None
    """None if this stands for the class or function itself."""
    state: Any = None
    appended: list[Any] = field(default_factory=list)
    entries: dict[Any, Any] = field(default_factory=dict)
    is_instance: bool = False
    """Made by `maker.__new__`, not by a call."""

    def __getattr__(self, name: str) -> Any:
        state = self.__dict__.get("state")
        for part in state if isinstance(state, tuple) else (state,):
            if isinstance(part, dict) and name in part and not name.startswith("__"):
                return part[name]
        raise AttributeError(f"the saved {self.__dict__.get('maker')} has no attribute {name!r}")

    def __getitem__(self, key: Any) -> Any:
        return self.entries[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.entries or self.appended)


def _attributes(kind: type) -> Callable[[Opaque], Any]:
    def make(saved: Opaque) -> Any:
        # update() would walk any iterable, and a few bytes make a range of any length.
        if not isinstance(saved.state, dict | None):
            raise TypeError
        made = kind()
        vars(made).update(saved.state or {})
        return made

    return make


def _plain(kind: Callable[..., Any], *argument_types: type) -> Callable[[Opaque], Any]:
    def make(saved: Opaque) -> Any:
        args = saved.args or ()
        if saved.state is not None or not all(type(arg) in argument_types for arg in args):
            raise TypeError
        return kind(*args)

    return make


def _defaultdict(saved: Opaque) -> Any:
    factories = {f"builtins:{kind.__name__}": kind for kind in (dict, list, set, int, float, str)}
    factory = factories[saved.args[0].maker] if saved.args else None
    return collections.defaultdict(factory, saved.entries)


def _deque(saved: Opaque) -> Any:
    # The arguments are nothing, or an empty tuple and the longest length.
    if saved.args and saved.args[0] != ():
        raise TypeError
    return collections.deque(saved.appended, saved.args[1] if saved.args else None)


def _bytes_io(saved: Opaque) -> Any:
    made = io.BytesIO(saved.state[0])
    made.seek(saved.state[1])
    return made


def _dtype(saved: Opaque) -> Any:
    # Object arrays hold pointers, and structured ones may; both stay opaque.
    import numpy as np

    code = (saved.args or ())[0]
    if not re.fullmatch(r"[biufcSU]\d{1,6}", code):
        raise TypeError
    return np.dtype(code).newbyteorder(saved.state[1])


def _array(data: Any, dtype: Any, shape: Any, order: Any) -> Any:
    import numpy as np

    if not isinstance(dtype, np.dtype) or not isinstance(data, bytes | bytearray):
        raise TypeError
    if type(shape) is not tuple or any(type(size) is not int for size in shape):
        raise TypeError
    return np.frombuffer(data, dtype).reshape(shape, order=order).copy(order=order)


def _reconstructed_array(saved: Opaque) -> Any:
    _, shape, dtype, is_fortran, data = saved.state
    if (saved.args or ())[0].maker != "numpy:ndarray":
        raise TypeError
    return _array(data, dtype, shape, "F" if is_fortran else "C")


def _scalar(saved: Opaque) -> Any:
    dtype, data = saved.args or ()
    # An empty string is pickled with one character of padding.
    if dtype.itemsize == 0:
        return dtype.type()
    return _array(data, dtype, (), "C")[()]


_MAKERS: dict[str, Callable[[Opaque], Any]] = {
    "argparse:Namespace": _attributes(argparse.Namespace),
    "types:SimpleNamespace": _attributes(types.SimpleNamespace),
    "builtins:bytearray": _plain(bytearray, bytes),
    "builtins:complex": _plain(complex, float, int),
    "builtins:frozenset": _plain(frozenset, list),
    "builtins:range": _plain(range, int),
    "builtins:slice": _plain(slice, int, type(None)),
    "collections:Counter": _plain(collections.Counter, dict),
    "collections:defaultdict": _defaultdict,
    "collections:deque": _deque,
    "datetime:date": _plain(datetime.date, bytes),
    "datetime:datetime": _plain(datetime.datetime, bytes),
    "datetime:timedelta": _plain(datetime.timedelta, int),
    "_io:BytesIO": _bytes_io,
    "pathlib:PosixPath": _plain(pathlib.Path, str),
    "pathlib:PurePosixPath": _plain(pathlib.PurePosixPath, str),
    "pathlib:PureWindowsPath": _plain(pathlib.PureWindowsPath, str),
    "pathlib:WindowsPath": _plain(pathlib.PureWindowsPath, str),
    "numpy:dtype": _dtype,
    "numpy.core.multiarray:_reconstruct": _reconstructed_array,
    "numpy.core.multiarray:scalar": _scalar,
    "numpy.core.numeric:_frombuffer": lambda saved: _array(*(saved.args or ())),
}


def _torch_value(saved: Opaque, torch: Any) -> Any:
    if saved.args is None:
        # Not getattr, since torch imports some of its attributes on demand.
        constant = vars(torch)[str(saved.maker).removeprefix("torch:")]
        return constant if isinstance(constant, torch.dtype) else saved
    layouts = {str(v): v for v in vars(torch).values() if type(v) is torch.layout}
    makers = {
        "torch:Size": _plain(torch.Size, tuple),
        "torch:device": _plain(torch.device, str, int),
        "torch.serialization:_get_layout": _plain(layouts.__getitem__, str),
        "torch.torch_version:TorchVersion": _plain(torch.torch_version.TorchVersion, str),
    }
    return makers[str(saved.maker)](saved)


def revive(saved: Opaque, torch: Any) -> Any:
    """The real value, if it is of a known plain type and well formed; else `saved`.

    `torch` is the module, or None if its types are to stay opaque.
    """
    if not isinstance(saved.maker, str):
        return saved
    name = saved.maker.replace("numpy._core.", "numpy.core.").replace("pathlib._local:", "pathlib:")
    try:
        if name.startswith("torch") and torch is not None:
            return _torch_value(saved, torch)
        return saved if saved.args is None else _MAKERS[name](saved)
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError, RuntimeError):
        return saved
