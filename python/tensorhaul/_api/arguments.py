"""Turns the forms that arguments may take into the ones that the core takes."""

from __future__ import annotations

import os
import urllib.parse
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from .. import _core
from .._errors import InvalidArgumentError, WrongTypeError

Path: TypeAlias = "str | os.PathLike[str]"
Size: TypeAlias = "int | str"
BlockSize: TypeAlias = "int | Sequence[int] | None"
# Globs, or rules of renaming, which may also be a mapping.
Patterns: TypeAlias = "str | Iterable[str] | None"
# A torch or NumPy dtype, or a name such as "bf16".
DTypeLike: TypeAlias = Any


def checked_path(path: Any, role: str = "the path") -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise WrongTypeError(f"{role} must be a str or a PathLike, not a {type(path).__name__}")
    text = os.fsdecode(path)
    if not text or "\0" in text:
        raise InvalidArgumentError(f"{role} cannot be {text!r}")
    return text


def is_url(path: Path) -> bool:
    return os.fsdecode(path).lower().startswith(("s3://", "gs://", "hf://", "http://", "https://"))


def joined(folder: Path, name: str) -> str:
    """A file in a folder. A web URL keeps its query at the end."""
    text = os.fsdecode(folder)
    if not text.lower().startswith(("http://", "https://")):
        return os.path.join(text, name)
    path, mark, query = text.partition("?")
    return os.path.join(path, urllib.parse.quote(name)) + mark + query


def anchored(path: Path) -> str:
    """The same place, whatever the working directory becomes."""
    return os.fsdecode(path) if is_url(path) else os.path.join(os.getcwd(), path)


def dtype_name(dtype: DTypeLike) -> str:
    """torch's name for a dtype, without the module."""
    if isinstance(dtype, type):
        import numpy as np

        dtype = np.dtype(dtype)
    return _core.dtype_name(str(dtype))


def layout_option(layout: Path | None) -> str:
    """A layout's name or its table's file; empty if it is to be recognised."""
    return "" if layout is None else os.fsdecode(checked_path(layout, "layout"))


def chosen_device(device: Any, map_location: Any) -> Any:
    """`map_location` is torch.load's name for the device."""
    if map_location is None:
        return device
    if callable(map_location) or isinstance(map_location, Mapping):
        raise WrongTypeError(
            f"map_location is one device, not a {type(map_location).__name__}, since where a "
            "tensor was saved from is not read; without it, all come to the CPU"
        )
    if str(device) not in ("cpu", str(map_location)):
        raise InvalidArgumentError(f"device is {device!r}, but map_location is {map_location!r}")
    return map_location


def pattern_list(patterns: Patterns) -> list[str]:
    if isinstance(patterns, Mapping):
        return [f"{old}={new}" for old, new in patterns.items()]
    listed = [patterns] if isinstance(patterns, str) else list(patterns or ())
    if not all(isinstance(pattern, str) for pattern in listed):
        raise WrongTypeError(f"patterns and rules are strings, unlike {listed!r}")
    return listed


def byte_count(size: Size) -> int:
    return _core.parse_size(size) if isinstance(size, str) else int(size)


def source_options(
    weights: Path | None = None,
    variant: str | None = None,
    block_size: BlockSize = None,
    verify: bool = True,
) -> _core.SourceOptions:
    block = (block_size, block_size) if isinstance(block_size, int) else block_size
    if block is not None and len(block) != 2:
        raise InvalidArgumentError(f"block_size must be a number or (rows, columns), not {block}")
    return _core.SourceOptions(os.fspath(weights or ""), variant or "", block, bool(verify))
