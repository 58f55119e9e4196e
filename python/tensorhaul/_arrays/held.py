"""Hands the core the tensors that are to be saved, wherever they lie."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from .. import _core
from .._api.arguments import dtype_name
from .._api.checkpoint import LazyTensor, view_of
from .._api.indexing import Ranges
from . import frameworks
from .frameworks import Array
from .targets import Shards, identity


class Copies(NamedTuple):
    """What is known of other ranks' copies of a tensor, as in `internal::Copies`."""

    replica_set: int = 0
    is_buffer: bool = False


def replica_set(ranks: Sequence[int]) -> int:
    """A number for these ranks, which is not 0."""
    return 1 + int(hashlib.sha256(str(sorted(ranks)).encode()).hexdigest()[:15], 16)


class HeldArray(NamedTuple):
    core: _core.Held
    array: Array
    is_on_device: bool


def can_stream(tensor: Any) -> bool:
    """Whether it lies on a device from which parts can be copied as they are needed."""
    if tensor.is_cpu:
        return False
    from .device_copy import device_stream

    return device_stream(tensor.device) is not None


def wait_for(device: Any) -> None:
    """Returns once the work that this thread has queued there is done."""
    from .device_copy import device_stream

    if (stream := device_stream(device)) is not None:
        stream.synchronize()


def _fetcher(tensor: Any) -> Callable[[int, memoryview], None]:
    import torch

    memory = tensor.detach().as_strided([frameworks.extent_of(tensor)], [1]).view(torch.uint8)

    def fetch(offset: int, out: memoryview) -> None:
        torch.frombuffer(out, dtype=torch.uint8).copy_(memory[offset : offset + len(out)])

    return fetch


class HeldArrays:
    """It must live while its views are read. Tied tensors get one view."""

    def __init__(self, copies: Mapping[Hashable, Copies] | None = None) -> None:
        self.all: list[HeldArray] = []
        self._copies = copies or {}
        self._views: dict[Hashable, _core.View] = {}
        self._shards = Shards()
        self._replica_sets: dict[int, int] = {}

    def view(self, name: str, leaf: Any, may_be_sharded: bool) -> _core.View:
        if isinstance(leaf, LazyTensor):
            return view_of(leaf)
        if not (may_be_sharded and frameworks.is_dtensor(leaf)):
            return self._hold(name, leaf, leaf.shape, None, None)
        mesh = leaf.device_mesh
        if id(mesh) not in self._replica_sets:
            self._replica_sets[id(mesh)] = replica_set(mesh.mesh.flatten().tolist())
        copies = Copies(self._replica_sets[id(mesh)])
        read = self._shards.read(name, leaf)
        if read is None:
            return _core.Held(name, dtype_name(leaf.dtype), leaf.shape, None, *copies).view()
        return self._hold(name, read.destination, leaf.shape, read.ranges, copies)

    def wait_for_devices(self) -> None:
        """Other threads will copy from them, and not in this thread's queues."""
        for device in {one.array.device for one in self.all if one.is_on_device}:
            wait_for(device)

    def _hold(
        self,
        name: str,
        array: Array,
        shape: Sequence[int],
        ranges: Ranges | None,
        copies: Copies | None,
    ) -> _core.View:
        framework = frameworks.of(array, name)
        is_on_device = False
        if isinstance(framework, frameworks.Torch):
            array = framework.resolved(array, name)
            is_on_device = can_stream(array) and array.numel() > 0
        own = identity(array)
        key = own, tuple(shape), id(ranges)
        if key in self._views:
            return self._views[key]
        copies = copies or self._copies.get(own, Copies())
        if is_on_device:
            held = _core.Held(name, dtype_name(array.dtype), shape, ranges, *copies)
            held.bind_fetch(array.stride(), _fetcher(array))
        else:
            if isinstance(framework, frameworks.Torch):
                memory, dtype = framework.export(array if array.is_cpu else array.cpu())
            else:
                memory, dtype = framework.readable(array, name)
            held = _core.Held(name, dtype, shape, ranges, *copies)
            held.bind(memory, dtype)
        self.all.append(HeldArray(held, array, is_on_device))
        view = self._views[key] = held.view()
        return view
