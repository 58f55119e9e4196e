"""Packed batch buffers, against TransferQueue and a memory copy."""

import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tensordict import TensorDict

from harness import (
    MEMORY_COPY,
    THREADS,
    Row,
    best_seconds,
    check_equal,
    memory_copy_seconds,
    versus,
)
from tensorhaul import serial_utils

sys.path.append(str(Path(__file__).parents[2] / "tests/python"))
from support.transfer_queue import original

PEER = "TransferQueue"


def pool(size: int) -> Callable[[list[int]], list[torch.Tensor]]:
    """Hands out slices of memory that already exists, as a transport does."""
    memory = torch.zeros(size, dtype=torch.uint8)
    return lambda sizes: list(memory[: sum(sizes)].split(sizes))


def small_samples() -> Iterator[Row]:
    samples = [
        {
            "input_ids": torch.randint(50_000, (512,)),
            "attention_mask": torch.ones(512, dtype=torch.int64),
            "log_probs": torch.randn(512),
            "reward": i / 7,
        }
        for i in range(4096)
    ]
    allocate = pool(64 << 20)

    def round_trip(module: Any, workers: int) -> list[Any]:
        buffers, _ = module.batch_encode_into(samples, allocate, num_workers=workers)
        return module.batch_decode_from(buffers)

    def best(module: Any) -> float:
        return min(best_seconds(lambda n=n: round_trip(module, n)) for n in (1, THREADS))

    for decoded, sample in zip(round_trip(serial_utils, THREADS), samples, strict=True):
        check_equal(*({k: torch.as_tensor(v) for k, v in it.items()} for it in (decoded, sample)))
    work = "Encode and decode 4,096 samples of three 512-element tensors and a float"
    yield from versus(work, best(serial_utils), {PEER: best(original)})


def ragged_batch() -> Iterator[Row]:
    offsets = torch.cat(
        [torch.zeros(1, dtype=torch.int64), torch.randint(64, 1024, (1024,)).cumsum(0)]
    )
    count = int(offsets[-1])
    fields = {name: torch.randint(50_000, (count,)) for name in ("ids", "positions", "mask")}
    fields |= {name: torch.randn(count) for name in ("old", "new", "advantages")}
    nested = {n: torch.nested.nested_tensor_from_jagged(v, offsets) for n, v in fields.items()}
    batch = TensorDict(nested, batch_size=[1024])
    allocate = pool(64 << 20)

    def round_trip(module: Any) -> TensorDict:
        buffers, _ = module.batch_encode_into([batch], allocate, num_workers=THREADS)
        return module.batch_decode_from(buffers)[0]

    check_equal({name: it.values() for name, it in round_trip(serial_utils).items()}, fields)
    ours, theirs = (best_seconds(lambda m=m: round_trip(m)) for m in (serial_utils, original))
    work = "Encode and decode a `TensorDict` of 1,024 sequences of 64 to 1,023 in 6 jagged fields"
    yield from versus(work, ours, {PEER: theirs})


def large_tensors() -> Iterator[Row]:
    tensors = [torch.randn(8_000_000) for _ in range(16)]
    size = sum(tensor.nbytes for tensor in tensors)
    allocate = pool(size + 4096)

    def encode(module: Any) -> list[torch.Tensor]:
        return module.batch_encode_into(tensors, allocate, num_workers=THREADS)[0]

    decoded = serial_utils.batch_decode_from(encode(serial_utils))
    check_equal(*({str(i): it for i, it in enumerate(side)} for side in (decoded, tensors)))
    ours = best_seconds(lambda: encode(serial_utils))
    peers = {MEMORY_COPY: memory_copy_seconds(size), PEER: best_seconds(lambda: encode(original))}
    yield from versus("Encode 512 MB of large tensors, 2 workers", ours, peers)


def run(folder: Path) -> Iterator[Row]:
    yield from small_samples()
    yield from ragged_batch()
    yield from large_tensors()
