"""Writes a dict of tensors as one file, or as its bytes."""

from __future__ import annotations

from collections.abc import Mapping

from .. import _core
from .._api.arguments import Path, checked_path
from .._arrays.frameworks import Array
from .._arrays.held import HeldArrays
from .._errors import WrongTypeError
from ._reading import as_safetensor_errors


def _views(
    held: HeldArrays, tensors: Mapping[str, Array], metadata: dict[str, str] | None
) -> list[tuple[str, _core.View]]:
    if not all(isinstance(name, str) for name in tensors):
        raise WrongTypeError("the tensors' names must be strings")
    if metadata is not None and not (
        isinstance(metadata, dict)
        and all(isinstance(text, str) for item in metadata.items() for text in item)
    ):
        raise WrongTypeError(f"metadata maps strings to strings, unlike {metadata!r}")
    views = [(name, held.view(name, tensor, False)) for name, tensor in tensors.items()]
    held.wait_for_devices()
    return views


def write_file(
    tensors: Mapping[str, Array], filename: Path, metadata: dict[str, str] | None
) -> None:
    path, held = checked_path(filename, "filename"), HeldArrays()
    with as_safetensor_errors(OSError):
        _core.save_safetensors_file(_views(held, tensors, metadata), metadata, path)


def write_bytes(tensors: Mapping[str, Array], metadata: dict[str, str] | None) -> bytes:
    held = HeldArrays()
    with as_safetensor_errors():
        return _core.save_safetensors_bytes(_views(held, tensors, metadata), metadata)
