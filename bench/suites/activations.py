"""The activation store, against torch.cat and torch.save."""

import os
import time
from collections.abc import Iterator
from pathlib import Path

import torch

from harness import Row, best_seconds, check_equal, memory_growth, versus
from tensorhaul import ptq_io

# 16 MiB of bfloat16.
BATCH_SHAPE = (2, 1024, 4096)


def streaming(folder: Path) -> Iterator[Row]:
    batch = torch.randn(BATCH_SHAPE).bfloat16()
    times = []

    def append_and_read() -> None:
        times.append(time.perf_counter())
        with ptq_io.ActivationWriter(folder, "mlp", 0) as writer:
            for number in range(256):
                batch[0, 0, 0] = number
                writer.append(batch)
        times.append(time.perf_counter())
        batches = ptq_io.ActivationReader(folder, "mlp", 0).batches(len(batch))
        if [read[0, 0, 0].item() for read in batches] != list(range(256)):
            raise AssertionError("other batches came back")
        times.append(time.perf_counter())
        os.remove(writer.path)

    yield Row(
        "Append and read back 4 GiB in batches of 16 MiB: peak memory",
        memory_growth(append_and_read),
    )
    yield Row("The same: appending, with the sync", f"{(times[1] - times[0]) * 1000:,.0f} ms")
    yield Row("The same: reading, with the checksum", f"{(times[2] - times[1]) * 1000:,.0f} ms")


def saving(folder: Path) -> Iterator[Row]:
    first = torch.randn(BATCH_SHAPE).bfloat16()
    batches = [first + i for i in range(64)]
    path = folder / "block_0_mlp_in.pkl"
    peer = "`torch.cat`, `torch.save` and a sync"

    def ours() -> None:
        ptq_io.save_ptq_inps({"mlp_out": batches}, "mlp", "mlp", 0, folder)

    def theirs() -> None:
        torch.save(torch.cat(batches), path)
        with path.open("rb") as file:
            os.fsync(file.fileno())

    def clear() -> None:
        path.unlink(missing_ok=True)
        os.sync()

    their_growth, our_growth = memory_growth(theirs), memory_growth(ours)
    saved = torch.load(path, mmap=True).split(len(first))
    check_equal(*({str(i): it for i, it in enumerate(side)} for side in (saved, batches)))
    del saved
    times = [best_seconds(contestant, 3, clear) for contestant in (ours, theirs)]
    yield from versus("`save_ptq_inps` of 1 GiB", times[0], {peer: times[1]})
    yield Row("The same: memory beyond the inputs", our_growth, peer, their_growth)


def run(folder: Path) -> Iterator[Row]:
    yield from streaming(folder)
    yield from saving(folder)
