"""Timing, and the table that the suites print.

A suite is a module `bench/suites/NAME.py` with a function `run(folder)` that yields rows. The
folder is new, and is removed afterwards.
"""

import multiprocessing
import os
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

Result = TypeVar("Result")
THREADS = 2
MEMORY_COPY = "memory copy"


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    peer: str = ""
    theirs: str = ""
    ratio: str = ""

    def __str__(self) -> str:
        return f"| {self.work} | {self.ours} | {self.peer} | {self.theirs} | {self.ratio} |"


HEADER = "| Work | tensorhaul | Peer | Peer's | Speed ratio |\n|---|--:|---|--:|--:|"


def is_wanted(work: str) -> bool:
    """$ROWS may hold parts of rows' names, with commas between them, to run only those."""
    return any(part in work.lower() for part in os.environ.get("ROWS", "").lower().split(","))


def best_seconds(
    run: Callable[[], object], repeats: int = 7, before: Callable[[], object] | None = None
) -> float:
    """The fastest of several runs; slow contestants get two. `before` is not timed."""
    times: list[float] = []
    while len(times) < repeats and (len(times) < 2 or sum(times) < 2):
        if before is not None:
            before()
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
        del result
    return min(times)


def in_new_process(work: Callable[[], Result]) -> Result:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(work).result()


def memory_copy_seconds(size: int) -> float:
    """Copying `size` bytes between existing buffers: the faster of torch and the C library."""
    from concurrent.futures import ThreadPoolExecutor

    source = torch.ones(size, dtype=torch.uint8)
    target = torch.zeros(size, dtype=torch.uint8)
    halves = [np.array_split(side.numpy(), THREADS) for side in (target, source)]
    with ThreadPoolExecutor(THREADS) as pool:
        by_libc = best_seconds(lambda: list(pool.map(np.copyto, *halves)))
    return min(by_libc, best_seconds(lambda: target.copy_(source)))


def versus(work: str, ours: float, peers: Mapping[str, float]) -> list[Row]:
    """One row for each peer, from times in seconds. A ratio above 1 means that we are faster."""
    rows = []
    for peer, theirs in peers.items():
        ratio = theirs / ours
        shown = f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"
        label, own = ("", "") if rows else (work, f"{ours * 1000:,.0f} ms")
        rows.append(Row(label, own, peer, f"{theirs * 1000:,.0f} ms", shown))
    return rows


def check_equal(actual: Mapping[str, torch.Tensor], expected: Mapping[str, torch.Tensor]) -> None:
    """A time counts only if the bits are right."""
    if actual.keys() != expected.keys():
        raise AssertionError(f"the names differ: {sorted(actual.keys() ^ expected.keys())[:3]}")
    for name, tensor in expected.items():
        bits = [t.contiguous().view(-1).view(torch.uint8) for t in (actual[name], tensor)]
        if actual[name].shape != tensor.shape or not torch.equal(*bits):
            raise AssertionError(f"{name} differs from the peer's")


def memory_growth(work: Callable[[], object]) -> str:
    """How far the resident size rises above what it is now."""

    def resident(field: str) -> int:
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    work()
    return f"{(resident('VmHWM') - before) / 2**20:,.0f} MiB"


def evict(folder: Path) -> None:
    """Drops a folder's files from the page cache."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
