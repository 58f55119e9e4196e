"""The buffers that hold a copy of the state while it is saved in the background."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Sequence
from typing import Any

from .. import _core
from . import frameworks
from .held import HeldArray, wait_for

_ALIGNMENT = 64
_PINNED_BLOCK_BYTES = 256 << 20


def _room_for(one: HeldArray) -> int:
    return int(-(-one.array.nbytes // _ALIGNMENT) * _ALIGNMENT)


class Staging:
    """The buffers are kept, since new memory costs more to touch than the copy does."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, 1)
        self._pinned: list[Any] = []

    def copy(self, arrays: Sequence[HeldArray], threads: int | None) -> None:
        """Copies the arrays, and binds each to its copy. That overwrites the last call's copies."""
        on_devices = [one for one in arrays if one.is_on_device]
        try:
            self._start_from_devices(on_devices)
            self._copy_from_host([one for one in arrays if not one.is_on_device], threads)
        finally:
            for device in {one.array.device for one in on_devices}:
                wait_for(device)

    def _copy_from_host(self, arrays: Sequence[HeldArray], threads: int | None) -> None:
        places = []
        size = 0
        for one in arrays:
            places.append((one.core, size))
            size += _room_for(one)
        if size > len(self._memory):
            # Untouched pages cost nothing, and spare a state that grows a little a new buffer.
            self._memory = mmap.mmap(-1, size + size // 16, mmap.MAP_PRIVATE)
            # After a fork, each page would be copied before it could be written again.
            self._memory.madvise(mmap.MADV_DONTFORK)
            with contextlib.suppress(OSError):
                self._memory.madvise(mmap.MADV_HUGEPAGE)
        buffer: Any = memoryview(self._memory)
        _core.move_held(places, buffer, threads)

    def _start_from_devices(self, arrays: Sequence[HeldArray]) -> None:
        free = list(self._pinned)
        left = sum(map(_room_for, arrays))
        for one in sorted(arrays, key=_room_for, reverse=True):
            room = _room_for(one)
            block = next((i for i, rest in enumerate(free) if len(rest) >= room), len(free))
            if block == len(free):
                from . import device_copy

                # torch rounds pinned memory up to a power of two anyway.
                wanted = max(room, min(left, _PINNED_BLOCK_BYTES))
                self._pinned.append(device_copy.pinned(1 << (wanted - 1).bit_length()))
                free.append(self._pinned[-1])
            tensor = one.array.detach()
            copy = free[block][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            free[block] = free[block][room:]
            left -= room
            copy.copy_(tensor, non_blocking=True)
            one.core.bind(*frameworks.named("torch").readable(copy, ""))
