"""A replacement for `safetensors.numpy`."""

from __future__ import annotations

from .._api.arguments import Path
from .._arrays.frameworks import Array
from ._reading import read_bytes, safe_open
from ._writing import write_bytes, write_file

__all__ = ["load", "load_file", "save", "save_file"]


def load_file(filename: Path, *, backend: str = "mmap") -> dict[str, Array]:
    """All the arrays of a file, in the order of their bytes."""
    return safe_open(filename, "np", backend=backend).get_tensors()


def load(data: bytes) -> dict[str, Array]:
    """All the arrays in the bytes of a file."""
    return read_bytes(data, "numpy")


def save_file(
    tensor_dict: dict[str, Array], filename: Path, metadata: dict[str, str] | None = None
) -> None:
    """Writes a file, or replaces one atomically."""
    write_file(tensor_dict, filename, metadata)


def save(tensor_dict: dict[str, Array], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes that `save_file` would write."""
    return write_bytes(tensor_dict, metadata)
