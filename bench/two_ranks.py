"""Runs a suite's rows on two gloo ranks, each with one core and one thread."""

import json
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
import torch.distributed as dist

from harness import Row

RANKS = 2
Rows = Callable[[Path], Iterable[Row]]


def seconds(run: Callable[[], object], repeats: int) -> float:
    """The fastest run, until the last rank is done."""
    times = []
    for _ in range(repeats):
        dist.barrier()
        start = time.perf_counter()
        run()
        dist.barrier()
        times.append(time.perf_counter() - start)
    return min(times)


def _rank_main(rank: int, measure: Rows, folder: Path) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    cpus = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cpus[rank % len(cpus)]])
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    rows = [list(vars(row).values()) for row in measure(folder)]
    if rank == 0:
        (folder / "rows.json").write_text(json.dumps(rows))
    dist.destroy_process_group()


def on_two_ranks(measure: Rows, folder: Path) -> list[Row]:
    """The first rank's rows."""
    torch.multiprocessing.spawn(_rank_main, (measure, folder), RANKS)
    return [Row(*fields) for fields in json.loads((folder / "rows.json").read_text())]
