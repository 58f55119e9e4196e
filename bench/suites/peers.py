"""Plain BF16 against the other loaders, where each delivers tensors that own their memory.

Each setting runs in a process of its own, since some are read only once.
"""

import ctypes
import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from harness import (
    THREADS,
    Row,
    best_seconds,
    check_equal,
    evict,
    in_new_process,
    is_wanted,
    versus,
)
from loaders import OURS, OURS_BY_PREAD, PEERS, Contestant, Wish, write_for_tensorizer

ROUNDS = 3
DISK = "the disk's direct reads"


@dataclass(frozen=True)
class Case:
    work: str
    file: str
    existing: bool = False
    column_shard: tuple[int, int] | None = None
    cold: bool = False


# tensorizer cannot write many more tensors than this.
SHAPES = {"large": (16, 2048, 7168), "small": (3000, 64, 128)}
CASES = [
    Case("16 tensors of 28 MiB, into new memory", "large"),
    Case("16 tensors of 28 MiB, into existing tensors", "large", existing=True),
    Case("One rank of 8, by columns", "large", column_shard=(3, 8)),
    Case("3,000 tensors of 16 KiB, into new memory", "small"),
    Case("Cold: 16 tensors of 28 MiB, into new memory", "large", cold=True),
    Case("Cold: 16 tensors of 28 MiB, into existing tensors", "large", existing=True, cold=True),
]


def time_loader(contestant: Contestant, case: Case, path: Path) -> float:
    os.environ.update(contestant.environment)
    if contestant in PEERS:
        os.environ["THP_MEM_ALLOC_ENABLE"] = "1"  # torch then asks for huge pages, as we do.
    torch.set_num_threads(THREADS)
    targets = (
        {n: torch.zeros_like(t) for n, t in load_file(path).items()} if case.existing else None
    )
    load = partial(contestant.load, Wish(path, targets, case.column_shard), **contestant.options)
    stored = Wish(path, None, case.column_shard)
    check_equal(load(), stored.deliver(iter(load_file(path).items()), owned=True))

    def reset() -> None:
        # Else the allocator would hand some contestants the pages of their last run.
        ctypes.CDLL(None).malloc_trim(0)
        if case.cold:
            evict(path.parent)

    return best_seconds(load, 2 if case.cold else 4, reset)


def time_disk(path: Path) -> float:
    """Eight O_DIRECT reads of 4 MiB in flight, into buffers that are used again."""
    step, readers = 4 << 20, 8
    offsets = range(0, path.stat().st_size, step)
    buffers = [mmap.mmap(-1, step, mmap.MAP_PRIVATE) for _ in range(readers)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
    file = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read(reader: int) -> None:
        for offset in offsets[reader::readers]:
            os.preadv(file, [buffers[reader]], offset)

    with ThreadPoolExecutor(readers) as pool:
        seconds = best_seconds(lambda: list(pool.map(read, range(readers))), 2)
    os.close(file)
    return seconds


def compare(case: Case, path: Path) -> list[Row]:
    timers = [(c.name, partial(time_loader, c, case, path)) for c in [OURS, OURS_BY_PREAD, *PEERS]]
    if case.cold:
        timers.insert(1, (DISK, partial(time_disk, path)))
    times: dict[str, float] = {}
    # In turns, since the speed of a shared machine and of its disk drifts.
    for name, timer in timers * ROUNDS:
        times[name] = min(in_new_process(timer), times.get(name, float("inf")))
    return versus(case.work, times.pop(OURS.name), dict(sorted(times.items(), key=lambda t: t[1])))


def write(path: Path, count: int, *shape: int) -> None:
    path.parent.mkdir()
    first = torch.randn(shape)
    tensors = {f"layers.{i}.weight": (first * (1 + i / 64)).bfloat16() for i in range(count)}
    save_file(tensors, path)
    write_for_tensorizer(tensors, path)
    os.sync()


def run(folder: Path) -> Iterator[Row]:
    for case in filter(lambda case: is_wanted(case.work), CASES):
        path = folder / case.file / "model.safetensors"
        if not path.exists():
            write(path, *SHAPES[case.file])
        yield from compare(case, path)
