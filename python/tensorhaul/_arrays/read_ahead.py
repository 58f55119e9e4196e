"""Reads ahead for deferred tensors in a store, where each read costs a round trip.

A model takes the same part of a tensor as it took of that tensor in the layer before. A wrong guess
costs only its bytes.
"""

from __future__ import annotations

import math
import re
import threading
from typing import NamedTuple

import torch

from .. import _core
from .deferred import PartRead, PartReader
from .strided_parts import Part

_MOST_BYTES = 256 << 20
# It holds at most this share of what has been used, which bounds the waste of early guesses.
_SHARE_OF_USED = 1 / 8


class _Use(NamedTuple):
    name: str
    part: Part | None
    dtype: torch.dtype


def _kinds(name: str) -> tuple[str, str]:
    """Equal for the same tensor in all layers; and in all experts too."""
    return re.sub(r"\d+", "#", name, count=1), re.sub(r"\d+", "#", name)


class ReadAhead(PartReader):
    """It expects the tensors to be used in the checkpoint's order."""

    def __init__(
        self, checkpoint: _core.Checkpoint, threads: int | None, dequantized_dtype: torch.dtype
    ) -> None:
        super().__init__(checkpoint, threads, dequantized_dtype)
        self._names = checkpoint.names()
        self._positions = {name: position for position, name in enumerate(self._names)}
        self._next = 0
        self._used_bytes = 0
        # By kind; None where the last of that kind was skipped.
        self._last_uses: dict[str, _Use | None] = {}
        self._held: dict[_Use, torch.Tensor] = {}
        self._lock = threading.Lock()

    def read(self, read: PartRead) -> None:
        use = _Use(read.name, read.part, read.out.dtype)
        with self._lock:
            self._note(use, read.out.nbytes)
            if (held := self._held.pop(use, None)) is not None:
                read.out.copy_(held)
                return
            guesses = self._guess()
            self.read_all([read, *(PartRead(g.name, g.part, out) for g, out in guesses.items())])
            self._held |= guesses

    def _note(self, use: _Use, size: int) -> None:
        position = self._positions[use.name]
        for skipped in self._names[self._next : position]:
            self._last_uses |= dict.fromkeys(_kinds(skipped))
        self._last_uses |= dict.fromkeys(_kinds(use.name), use)
        self._next = max(self._next, position + 1)
        self._used_bytes += size

    def _guess(self) -> dict[_Use, torch.Tensor]:
        positions = self._positions
        self._held = {
            use: out for use, out in self._held.items() if positions[use.name] >= self._next
        }
        room = min(_MOST_BYTES, self._used_bytes * _SHARE_OF_USED)
        room -= sum(out.nbytes for out in self._held.values())
        held_names = {use.name for use in self._held}
        guesses = {}
        for name in self._names[self._next :]:
            in_layer, anywhere = _kinds(name)
            like = self._last_uses.get(in_layer, self._last_uses.get(anywhere))
            if like is None or name in held_names:
                continue
            own, other = self.checkpoint.info(name), self.checkpoint.info(like.name)
            if (own.shape, own.dtype, own.scheme) != (other.shape, other.dtype, other.scheme):
                continue
            sizes = own.shape if like.part is None else like.part.sizes
            room -= math.prod(sizes) * like.dtype.itemsize
            if room < 0:
                break
            out = torch.empty(size=sizes, dtype=like.dtype, device="cpu")
            guesses[like._replace(name=name)] = out
        return guesses
