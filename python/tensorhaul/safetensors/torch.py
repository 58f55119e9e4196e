"""A replacement for `safetensors.torch`."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import torch

from .._api.arguments import Path
from .._arrays import deferred, frameworks
from .._errors import Error, InvalidArgumentError, listed
from ._reading import as_safetensor_errors, read_bytes, safe_open
from ._writing import write_bytes, write_file

__all__ = ["load", "load_file", "load_model", "save", "save_file", "save_model"]


def _overlapping(tensors: Mapping[str, Any]) -> list[list[str]]:
    """The groups of names whose tensors share memory."""
    spans: dict[Hashable, list[tuple[int, int, str]]] = {}
    for name, tensor in tensors.items():
        is_plain = frameworks.is_torch(tensor) and frameworks.is_plain_dense(tensor)
        if is_plain and not tensor.is_meta and tensor.numel():
            extent = frameworks.extent_of(tensor) * tensor.dtype.itemsize
            storage = tensor.device, tensor.untyped_storage().data_ptr()
            spans.setdefault(storage, []).append((tensor.data_ptr(), extent, name))
    groups: list[list[str]] = []
    for in_storage in spans.values():
        reached = 0
        for start, extent, name in sorted(in_storage):
            if start >= reached:
                groups.append([])
            groups[-1].append(name)
            reached = max(reached, start + extent)
    return [sorted(group) for group in groups if len(group) > 1]


def _stand_ins(state: Mapping[str, Any], preferred: Collection[str] = ()) -> dict[str, str]:
    """For each tensor that need not be stored, the name of the one that holds all its memory."""
    stand_ins: dict[str, str] = {}
    for group in _overlapping(state):
        whole = [n for n in group if state[n].nbytes == state[n].untyped_storage().nbytes()]
        if not whole:
            raise Error(f"{listed(group)} share memory, but none of them holds all of it")
        kept = next((name for name in whole if name in preferred), whole[0])
        stand_ins |= {name: kept for name in group if name != kept}
    return stand_ins


def _checked(tensors: Any, needs_contiguous: bool = True) -> dict[str, torch.Tensor]:
    if not isinstance(tensors, dict):
        raise InvalidArgumentError(f"expected a dict of tensors, not a {type(tensors).__name__}")
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise InvalidArgumentError(f"{name!r} is a {type(tensor).__name__}, not a tensor")
        if tensor.layout is not torch.strided:
            raise InvalidArgumentError(f"tensor {name!r} is sparse; save its to_dense()")
    if groups := _overlapping(tensors):
        raise Error(
            f"{listed(groups[0])} share memory, which the file would not show; use save_model, "
            "or save clones"
        )
    for name, tensor in tensors.items():
        if needs_contiguous and not tensor.is_contiguous():
            raise InvalidArgumentError(f"tensor {name!r} is not contiguous; save its contiguous()")
    return tensors


def load_file(
    filename: Path, device: Any = "cpu", *, backend: str = "mmap"
) -> dict[str, torch.Tensor]:
    """All the tensors of a file, in the order of their bytes."""
    return safe_open(filename, "pt", device, backend=backend).get_tensors()


def load(data: bytes) -> dict[str, torch.Tensor]:
    """All the tensors in the bytes of a file."""
    return read_bytes(data, "torch")


def save_file(
    tensors: dict[str, torch.Tensor], filename: Path, metadata: dict[str, str] | None = None
) -> None:
    """Writes a file, or replaces one atomically. The tensors must be contiguous and apart."""
    write_file(_checked(tensors), filename, metadata)


def save(tensors: dict[str, torch.Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The bytes that `save_file` would write."""
    return write_bytes(_checked(tensors), metadata)


def save_model(
    model: torch.nn.Module,
    filename: Path,
    metadata: dict[str, str] | None = None,
    force_contiguous: bool = True,
) -> None:
    """Writes a module's state, with tied tensors once. The metadata names those left out."""
    state = model.state_dict()
    if stand_ins := _stand_ins(state):
        metadata = stand_ins | (metadata or {})
    kept = {name: tensor for name, tensor in state.items() if name not in stand_ins}
    write_file(_checked(kept, needs_contiguous=not force_contiguous), filename, metadata)


def load_model(
    model: torch.nn.Module,
    filename: Path,
    strict: bool = True,
    device: Any = "cpu",
    *,
    backend: str = "mmap",
) -> tuple[set[str], list[str]]:
    """Fills a module by its `load_state_dict`, and returns the missing and the unexpected names.

    Each tensor is read straight into its parameter, wherever that lies.
    """
    file = safe_open(filename, "pt", device, backend=backend)._file
    reader = deferred.PartReader(file.checkpoint)
    own = model.state_dict()
    # A module may keep any other tensor as it is given, such as its extra state.
    copied = {name for name in own if not name.endswith("_extra_state")}
    with as_safetensor_errors():
        state = {
            name: reader.tensor(name) if name in copied else file.read([file.info(name)])[name]
            for name in file.checkpoint.names()
        }
    tied = _stand_ins(own, preferred=state)
    with deferred.filling(model):
        result = model.load_state_dict(state, strict=False)
    missing = set(result.missing_keys) - tied.keys()
    unexpected = result.unexpected_keys + [name for name in tied if name not in result.missing_keys]
    if strict and (missing or unexpected):
        lists = ("lacks", sorted(missing)), ("has the unexpected", sorted(unexpected))
        causes = " and ".join(f"{verb} {listed(names)}" for verb, names in lists if names)
        raise Error(f"{file.checkpoint.path}: for a {type(model).__name__}, the file {causes}")
    return missing, unexpected
