"""Storage readers for safetensors folders."""

from __future__ import annotations

import torch
from torch.distributed.checkpoint.metadata import STORAGE_TYPES, TensorStorageMetadata

from .. import _core
from .._api.arguments import Path, source_options
from .._arrays.transfer import Read, fill
from .._errors import warn
from ._reader import EngineReader, describe


def _open_folder(path: Path, dequantize: bool, block_size: int | None) -> _core.Checkpoint:
    source = source_options(block_size=block_size)
    checkpoint = _core.Checkpoint.open_like_torch_reader(path, source, dequantize)
    warn(checkpoint.warnings)
    return checkpoint


class HuggingFaceStorageReader(EngineReader):
    """Reads tensors as they are stored. With `thread_count` 1, the default, all CPUs are used."""

    def __init__(self, path: Path, thread_count: int = 1) -> None:
        super().__init__(path, thread_count if thread_count > 1 else None)
        self.thread_count = thread_count

    def _open(self) -> _core.Checkpoint:
        return _open_folder(self.path, False, None)


class QuantizedHuggingFaceStorageReader(HuggingFaceStorageReader):
    """Dequantizes to `target_dtype` while it reads.

    `block_size` counts only where the config gives none. MXFP4 weights keep their `_blocks` name
    and stored orientation.
    """

    def __init__(
        self,
        path: Path,
        thread_count: int = 1,
        target_dtype: torch.dtype = torch.float32,
        block_size: int = 128,
    ) -> None:
        super().__init__(path, thread_count)
        self.target_dtype = target_dtype
        self.block_size = block_size

    def _open(self) -> _core.Checkpoint:
        return _open_folder(self.path, True, None if self.block_size == 128 else self.block_size)

    def _describe(self) -> dict[str, STORAGE_TYPES]:
        logical = self._checkpoint.tensors()
        described = describe(logical)
        for info in logical:
            entry = described[info.name]
            if info.scheme and isinstance(entry, TensorStorageMetadata):
                entry.properties.dtype = self.target_dtype
        # A state dict may ask for the scales too.
        stored = self._checkpoint.as_stored().tensors()
        return described | describe(info for info in stored if info.name not in described)

    def _rounds_first(self, read: Read) -> bool:
        """Whether going straight to the destination's dtype would skip a rounding."""
        return (
            self.target_dtype not in (torch.float32, torch.float64, read.destination.dtype)
            and read.destination.is_floating_point()
            and read.destination.dtype.itemsize > 1
            and bool(self._checkpoint.info(read.name).scheme)
        )

    def _fill(self, reads: list[Read]) -> None:
        logical = [read for read in reads if read.name in self._checkpoint]
        super()._fill([read for read in logical if not self._rounds_first(read)])
        for read in filter(self._rounds_first, logical):
            rounded = torch.empty(read.destination.shape, dtype=self.target_dtype)
            super()._fill([read._replace(destination=rounded)])
            read.destination.copy_(rounded)
        if scales := [read for read in reads if read.name not in self._checkpoint]:
            fill(self._checkpoint.as_stored(), scales, self._threads)
