"""Keeps a torch tensor's memory where it is while views point into it.

Holding the tensor is not enough. `resize_` frees its memory, and so does `share_memory_`, which
sending it through a queue calls.
"""

from __future__ import annotations

import dataclasses
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from .._errors import InvalidArgumentError

_SHARING = "_share_fd_cpu_", "_share_filename_cpu_"


@dataclasses.dataclass
class _Hold:
    undo: Callable[[], None]
    anchors: int = 0


# The garbage collector may release an anchor while this thread is making another.
_lock = threading.RLock()
# By the storage and the address of its memory.
_anchored: dict[tuple[int, int], _Hold] = {}


def _can_swap(storage: Any) -> bool:
    return hasattr(storage, "_swap_data_ptr_")


def _take_ownership(storage: Any) -> Callable[[], None]:
    """Leaves the storage only the address, so that it has nothing to free, and cannot grow."""
    native = sys.modules["torch"]._C
    address, users = storage.data_ptr(), native._storage_Use_Count(storage._cdata)
    owner = native._construct_storage_from_data_pointer(address, storage.device, storage.nbytes())
    storage._swap_data_ptr_(owner)

    def give_back() -> None:
        if storage.data_ptr() != address:
            return
        storage._swap_data_ptr_(owner)
        # A new user may be a NumPy array, whose mark on the storage the swap has just undone.
        if native._storage_Use_Count(storage._cdata) > users:
            _fix_size(storage)

    return give_back


def _refuse_sharing(*_: object) -> NoReturn:
    raise InvalidArgumentError(
        "views of serial_utils point into this tensor, so this release of torch cannot move it to "
        "shared memory; share it first, or decode with copy=True"
    )


def _fix_size(storage: Any) -> None:
    """torch never resizes memory that NumPy has seen."""
    torch = sys.modules["torch"]
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


def _allow_sharing(storage: Any) -> None:
    for name in _SHARING:
        delattr(storage, name)


def _hold(storage: Any) -> Callable[[], None]:
    is_shared = storage.is_shared()
    if _can_swap(storage) and not is_shared:
        return _take_ownership(storage)
    _fix_size(storage)
    if is_shared:
        return lambda: None
    for name in _SHARING:
        setattr(storage, name, _refuse_sharing)
    return functools.partial(_allow_sharing, storage)


class Anchor:
    """While one lives, the bytes that the storage has now stay valid at their address."""

    _key: tuple[int, int] | None = None

    def __init__(self, storage: Any) -> None:
        self._storage = storage
        with _lock:
            # A storage that has moved since its last anchor needs a hold of its own.
            key = storage._cdata, storage.data_ptr()
            hold = _anchored.get(key) or _Hold(_hold(storage))
            hold.anchors += 1
            _anchored[key] = hold
            self._key = key

    def __del__(self) -> None:
        if self._key is None or sys.is_finalizing():
            return
        with _lock:
            hold = _anchored[self._key]
            hold.anchors -= 1
            if hold.anchors == 0:
                del _anchored[self._key]
                hold.undo()
