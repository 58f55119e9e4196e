"""Puts the pieces of a batch into their destinations, with torch operations on any device."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import TypeAlias

import torch

# As `BatchReader::Encoded`: the order, the block, the codes' dtype, the nibbles' values, and the
# scales' dtype and offset.
Encoded: TypeAlias = tuple[list[int], list[int], str, list[float], str, int]
# The position of a destination, a box of it as origin and shape or None for all, the offset in the
# batch, and how it is encoded there.
Piece: TypeAlias = tuple[int, tuple[list[int], list[int]] | None, int, Encoded | None]


def region_of(piece: Piece, destinations: Sequence[torch.Tensor]) -> torch.Tensor:
    position, box, _, _ = piece
    tensor = destinations[position]
    if box is not None:
        for dim, (start, size) in enumerate(zip(*box, strict=True)):
            if size != tensor.shape[dim]:
                tensor = tensor.narrow(dim, start, size)
    return tensor


def bytes_of(contiguous: torch.Tensor) -> torch.Tensor:
    return contiguous.as_strided((contiguous.numel(),), (1,)).view(torch.uint8)


def values_at(
    batch: torch.Tensor, offset: int, dtype: torch.dtype, shape: Sequence[int]
) -> torch.Tensor:
    return batch[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def unpack(
    batch: torch.Tensor, pieces: Sequence[Piece], destinations: Sequence[torch.Tensor]
) -> None:
    """The batch lies on the destinations' device. One operation copies most of the plain pieces."""
    parts = []
    end = 0
    for piece in pieces:
        region = region_of(piece, destinations)
        _, _, offset, encoded = piece
        if encoded is not None:
            _dequantize(batch, offset, encoded, region)
        elif offset < end or not region.is_contiguous():
            region.copy_(values_at(batch, offset, region.dtype, region.shape))
        else:
            if offset > end:
                # The parts must cover the batch, so what lies between them goes onto itself.
                parts.append(batch[end:offset])
            parts.append(bytes_of(region))
            end = offset + region.nbytes
    if parts:
        torch.split_with_sizes_copy(batch[:end], [part.numel() for part in parts], out=parts)


@functools.cache
def _pair_table(
    nibble_values: tuple[float, ...], dtype: torch.dtype, device: torch.device
) -> torch.Tensor:
    """For each byte, the values of its two codes as one integer."""
    pairs = [(low, high) for high in nibble_values for low in nibble_values]
    table = torch.tensor(pairs, dtype=dtype, device="cpu")
    return table.view(torch.int32 if dtype.itemsize == 2 else torch.int64).flatten().to(device)


def _dequantize(batch: torch.Tensor, offset: int, encoded: Encoded, region: torch.Tensor) -> None:
    order, block, codes_dtype, nibble_values, scales_dtype, scales_offset = encoded
    out = region.permute(order)
    grid = [size // step for size, step in zip(out.shape, block, strict=True)]
    out = out.view([size for pair in zip(grid, block, strict=True) for size in pair])
    if nibble_values:
        table = _pair_table(tuple(nibble_values), out.dtype, out.device)
        pairs = batch[offset : offset + out.numel() // 2]
        out.copy_(table.index_select(0, pairs.int()).view(out.dtype).view(out.shape))
    else:
        out.copy_(values_at(batch, offset, getattr(torch, codes_dtype), out.shape))
    one_for_each_block = [size for blocks in grid for size in (blocks, 1)]
    # torch multiplies in float32, and rounds once.
    out.mul_(values_at(batch, scales_offset, getattr(torch, scales_dtype), one_for_each_block))
    # Devices differ in the NaN that they make.
    region.masked_fill_(region.isnan(), math.nan)
