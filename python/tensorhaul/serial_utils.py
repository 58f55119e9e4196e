"""Packs values with tensors into buffers, in the wire format of TransferQueue.

A replacement for `transfer_queue.utils.serial_utils`. A buffer, frame or item is a contiguous CPU
tensor, or anything with the buffer protocol: bytes, a bytearray, a memoryview, a NumPy array.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, cast

from . import _core
from ._extras import packing

__all__ = [
    "batch_decode_from",
    "batch_encode_into",
    "calc_packed_size",
    "decode",
    "encode",
    "pack_into",
    "unpack_from",
]

_Buffers = TypeVar("_Buffers", bound=Sequence[Any])
_MOST_WORKERS = 64
_packer = _core.Packer(packing)


def calc_packed_size(items: Iterable[Any]) -> int:
    """The bytes that `pack_into` writes for these items."""
    return _packer.packed_size(items)


def pack_into(target_buffer: Any, items: Iterable[Any]) -> None:
    """Writes a table and the items, with no padding, at the start of the buffer."""
    _packer.pack_frames(target_buffer, items)


def unpack_from(source_buffer: Any) -> list[memoryview]:
    """Views of the items in a packed buffer, which they keep alive."""
    return _packer.unpack_frames(source_buffer)


def encode(obj: Any) -> list[bytes | memoryview]:
    """The frames of a value: msgpack, then a view of the bytes of each tensor or array."""
    return _packer.encode(obj)


def decode(frames: Any, *, allow_pickle: bool = False, copy: bool = False) -> Any:
    """The value in frames. Its tensors and arrays are views of them, unless `copy`.

    A pickled object is an error unless `allow_pickle`, with which the sender can run any code.
    """
    alone = isinstance(frames, bytes | bytearray | memoryview)
    return _packer.decode([frames] if alone else frames, bool(allow_pickle), bool(copy))


def batch_encode_into(
    objs: Iterable[Any], alloc_buff_func: Callable[[list[int]], _Buffers], num_workers: int = 1
) -> tuple[_Buffers, list[int]]:
    """Packs each value into a buffer of its own, and returns the buffers and the bytes used.

    `alloc_buff_func` is called once, with the sizes, and returns buffers at least that long.
    The bytes do not depend on `num_workers`, the number of threads that copy.
    """
    threads = min(max(num_workers, 1), _MOST_WORKERS)
    return cast("tuple[_Buffers, list[int]]", _packer.encode_batch(objs, alloc_buff_func, threads))


def batch_decode_from(
    source_buffers: Iterable[Any], *, allow_pickle: bool = False, copy: bool = False
) -> list[Any]:
    """The value in each buffer. Dense tensors and arrays are views that keep their buffer alive.

    With `copy`, each has memory of its own, so the buffers can be used again at once. A pickled
    object is an error unless `allow_pickle`, with which the sender can run any code.
    """
    return _packer.decode_batch(source_buffers, bool(allow_pickle), bool(copy))
