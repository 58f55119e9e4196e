"""Passes a batch of samples to another process through one block of shared memory."""

import itertools
import multiprocessing
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.shared_memory import SharedMemory
from typing import Any

import torch

from tensorhaul import serial_utils


def slots(memory: SharedMemory, sizes: Sequence[int]) -> list[memoryview]:
    bounds = itertools.accumulate(sizes, initial=0)
    return [memory.buf[start:stop] for start, stop in itertools.pairwise(bounds)]


def score(samples: list[dict[str, Any]]) -> list[float]:
    return [sample["reward"] * sample["log_probs"].sum().item() for sample in samples]


def consume(name: str, sizes: list[int]) -> list[float]:
    memory = SharedMemory(name)
    # The tensors are views of the shared memory, which can be closed only once they are gone.
    scores = score(serial_utils.batch_decode_from(slots(memory, sizes)))
    memory.close()
    return scores


def main() -> None:
    samples = [
        {"tokens": torch.randint(50_000, (n,)), "log_probs": -torch.rand(n), "reward": n / 100}
        for n in range(1, 257)
    ]
    blocks: list[SharedMemory] = []

    def allocate(sizes: list[int]) -> list[memoryview]:
        blocks.append(SharedMemory(create=True, size=sum(sizes)))
        return slots(blocks[0], sizes)

    try:
        sizes = serial_utils.batch_encode_into(samples, allocate)[1]
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as consumer:
            scores = consumer.submit(consume, blocks[0].name, sizes).result()
    finally:
        for block in blocks:
            block.unlink()
            block.close()
    if scores != score(samples):
        raise SystemExit("the consumer saw other values")
    print(f"The consumer scored {len(scores)} samples in {sum(sizes):,} shared bytes.")


if __name__ == "__main__":
    main()
