"""Block files of activations that are larger than memory."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from .. import _core
from .._api.arguments import Path, anchored, is_url, joined
from .._arrays import frameworks
from .._errors import CorruptError, OutOfRangeError, UnsupportedError, WrongTypeError
from .appending import AppendingWriter

if TYPE_CHECKING:
    import torch


def block_path(data_dir: Path, quant_target: str, layer_idx: int) -> str:
    return joined(data_dir, f"block_{layer_idx}_{quant_target}_in.pkl")


class ActivationWriter(AppendingWriter):
    """Appends batches to the file that `save_ptq_inps` would write, as they are produced.

    The file appears, or replaces the old one, only on `close`. A `with` block closes the writer,
    or discards its batches if the block raises.
    """

    def __init__(
        self, data_dir: Path, quant_target: str, layer_idx: int, *, threads: int | None = None
    ) -> None:
        super().__init__()
        self.path = block_path(data_dir, quant_target, layer_idx)
        self._writer: _core.ActivationWriter = _core.ActivationWriter(self.path, threads)

    @property
    def rows(self) -> int:
        with self._lock:
            return self._writer.rows

    def append(self, batch: frameworks.Array) -> None:
        """Writes a tensor or array. One whose dtype or trailing shape differs is refused."""
        memory, dtype = frameworks.of(batch, "batch").readable(batch, "batch")
        with self._lock:
            self._writer.append(memory, dtype)


class ActivationReader:
    """Reads a block file in mini-batches. `len` is its number of rows, and an index gives one.

    It can be pickled, for a DataLoader's workers.
    """

    def __init__(self, data_dir: Path, quant_target: str, layer_idx: int) -> None:
        self.path = block_path(data_dir, quant_target, layer_idx)
        self._open(self.path)

    def _open(self, path: str) -> None:
        self._reader = _core.ActivationReader(path)
        self._origin = anchored(path), _stamp(path)
        framework = frameworks.named("torch")
        self.shape = framework.shape(self._reader.shape)
        self.dtype: torch.dtype = framework.dtype(self._reader.dtype)
        if self.dtype is None:
            raise UnsupportedError(f"{self.path}: torch has no dtype {self._reader.dtype}")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int) -> torch.Tensor:
        [row] = row_numbers([index])
        if not -len(self) <= row < len(self):
            raise OutOfRangeError(f"{self.path}: index {row} is out of range for {len(self)} rows")
        [batch] = self.batches(1, [row], read_ahead=False)
        return batch[0]

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (batch[0] for batch in self.batches(1, read_ahead=False))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open(self._origin[0])
        if (self._origin, self.shape) != (state["_origin"], state["shape"]):
            raise CorruptError(
                f"{self.path}: has been replaced since this reader was made; make another"
            )

    def batches(
        self,
        batch_size: int,
        indices: Iterable[int] | torch.Tensor | None = None,
        *,
        device: Any = "cpu",
        read_ahead: bool = True,
        threads: int | None = None,
    ) -> Iterator[torch.Tensor]:
        """Yields new tensors of `batch_size` rows: all in order, or those at `indices`.

        With `read_ahead`, the next batch is read while the caller works on this one. A pass that
        takes each row once checks the file's checksum before it yields its last batch.
        """
        rows = None if indices is None else row_numbers(indices)
        return self._tensors(self._reader.batches(batch_size, rows, read_ahead, threads), device)

    def _tensors(self, batches: _core.ActivationBatches, device: Any) -> Iterator[torch.Tensor]:
        for rows, octets in iter(batches.next, None):
            yield tensor_of(octets, self.dtype).view(rows, *self.shape[1:]).to(device)


def tensor_of(octets: Any, dtype: torch.dtype) -> torch.Tensor:
    """The bytes of a NumPy array, as a tensor of one dimension."""
    import torch

    if octets.size == 0:
        return torch.empty(0, dtype=dtype, device="cpu")
    return torch.from_numpy(octets).view(dtype)


def _stamp(path: str) -> tuple[int, int] | None:
    if is_url(path):
        return None
    status = os.stat(path)
    return status.st_size, status.st_mtime_ns


def row_numbers(indices: Any) -> list[int]:
    numbers = indices.tolist() if frameworks.is_array(indices) else indices
    try:
        numbers = list(numbers)
        if any(isinstance(number, bool) for number in numbers):
            raise TypeError("a mask is not one")
        return [operator.index(number) for number in numbers]
    except TypeError as error:
        raise WrongTypeError(f"indices must be a sequence of row numbers: {error}") from error
