"""Jobs whose cost must not grow faster than their size. Most are compared with an easier case."""

import json
import os
import pickle
import resource
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

import tensorhaul
from harness import THREADS, Row, best_seconds, check_equal, is_wanted, versus
from support import cli, peak_memory
from tensorhaul import ptq_io

RANKS = 1024
TENSORS = 1000


def write_many_ranks(folder: Path) -> dict[str, torch.Tensor]:
    """One rank saves a row of each tensor, and its file then stands for every rank's."""
    rows = {f"layers.{i}.weight": torch.full((1, 8), float(i)) for i in range(TENSORS)}
    dcp.save(rows, checkpoint_id=folder, no_dist=True)
    metadata = dcp.FileSystemReader(folder).read_metadata()
    places = {index.fqn: place for index, place in metadata.storage_data.items()}
    metadata.storage_data = {}
    for entry in metadata.state_dict_metadata.values():
        entry.size, entry.chunks = torch.Size([RANKS, 8]), []
    for rank in range(RANKS):
        file = f"__{rank}_0.distcp"
        if rank:
            os.link(folder / "__0_0.distcp", folder / file)
        for name, place in places.items():
            chunk = ChunkStorageMetadata(torch.Size([rank, 0]), torch.Size([1, 8]))
            metadata.state_dict_metadata[name].chunks.append(chunk)
            index = MetadataIndex(name, chunk.offsets, rank)
            metadata.storage_data[index] = type(place)(file, place.offset, place.length)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    return {name: row.expand(RANKS, 8) for name, row in rows.items()}


def many_ranks(folder: Path) -> Iterator[Row]:
    expected = dict(list(write_many_ranks(folder).items())[::100])
    target = {name: torch.zeros(RANKS, 8) for name in expected}
    ours = best_seconds(lambda: tensorhaul.load_into(target, folder, threads=THREADS), 2)
    check_equal(target, expected)
    theirs = best_seconds(lambda: dcp.load(target, checkpoint_id=folder, no_dist=True), 1)
    work = "A DCP folder of 1,024 ranks and 1,000 tensors: open, and read ten"
    yield from versus(work, ours, {"`dcp.load`": theirs})
    ten = [argument for name in expected for argument in ("--include", name)]
    size = peak_memory("convert", folder, folder.with_name("ten.safetensors"), *ten)
    yield Row("Its peak RSS, in `convert`", f"{size >> 20:,} MiB")


def small_chunks(folder: Path) -> Iterator[Row]:
    def reads() -> int:
        return int(Path("/proc/self/io").read_text().split()[5])

    saved = {f"layers.{i}.weight": torch.randn(33, 65) for i in range(2000)}
    dcp.save(saved, checkpoint_id=folder, no_dist=True)
    before = reads()
    loaded = tensorhaul.load(folder, threads=THREADS)
    count = (reads() - before) / len(saved)
    check_equal(loaded, saved)
    yield Row("`load` of a DCP folder with 2,000 chunks", f"{count:.2f} reads for each")


def cpu_seconds(*arguments: object) -> float:
    def so_far() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = so_far()
    cli(*arguments)
    return so_far() - before


def transposing(folder: Path) -> Iterator[Row]:
    tensor = torch.arange(1 << 28, dtype=torch.int32).reshape(16384, 16384)
    output = folder / "out.safetensors"
    times: dict[str, list[float]] = {"plain.pt": [], "transposed.pt": []}
    torch.save({"w": tensor}, folder / "plain.pt")
    torch.save({"w": tensor.t()}, folder / "transposed.pt")
    for name in list(times) * 3:
        output.unlink(missing_ok=True)
        os.sync()
        times[name].append(cpu_seconds("convert", folder / name, output))
    check_equal({"w": tensorhaul.open(output)["w"][::97]}, {"w": tensor.t()[::97]})
    work = "`convert` of a transposed 1 GiB tensor, in CPU time"
    yield from versus(work, min(times["transposed.pt"]), {"a plain one": min(times["plain.pt"])})


def sharding(folder: Path) -> Iterator[Row]:
    source, plan = folder / "model.safetensors", folder / "plan.json"
    save_file({f"layers.{i}.weight": torch.randn(RANKS, 48) for i in range(300)}, source)
    plan.write_text(json.dumps({"*": ["Shard(0)"]}))

    def seconds(ranks: int) -> float:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
            output = Path(memory) / "sharded"
            run = partial(cli, "shard", source, output, "--mesh", f"dp={ranks}", "--plan", plan)
            best = best_seconds(run, 3, partial(shutil.rmtree, output, ignore_errors=True))
            cli("diff", source, output)
            return best

    work = "`shard` of 300 tensors for 1,024 ranks"
    yield from versus(work, seconds(RANKS), {"four times that for 256": 4 * seconds(RANKS // 4)})


def crowded_folder(folder: Path) -> Iterator[Row]:
    empty, crowded = folder / "empty", folder / "crowded"
    empty.mkdir()
    crowded.mkdir()
    for number in range(60_000):
        (crowded / f"{number}.txt").touch()
    os.sync()

    def saves(parent: Path) -> None:
        for number in range(100):
            tensorhaul.save({"w": torch.ones(3)}, parent / f"{number}.safetensors")

    ours, alone = (best_seconds(partial(saves, parent), 3) for parent in (crowded, empty))
    yield from versus(
        "100 calls of `save` beside 60,000 files", ours, {"in an empty folder": alone}
    )


def many_writers(folder: Path) -> Iterator[Row]:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    writers: list[ptq_io.ActivationWriter] = []

    def discard() -> None:
        while writers:
            writers.pop().discard()

    def open_in(folders: list[Path]) -> None:
        for layer, parent in enumerate(folders):
            writers.append(ptq_io.ActivationWriter(parent, "mlp", layer))
            writers[-1].append(torch.ones(1, 3))

    apart = [folder / str(number) for number in range(801)]
    for parent in apart:
        parent.mkdir()
    together = [apart.pop()] * len(apart)
    ours, alone = (best_seconds(partial(open_in, it), 3, discard) for it in (together, apart))
    discard()
    work = "Opening 800 activation writers in one folder"
    yield from versus(work, ours, {"each in an empty folder": alone})


def run(folder: Path) -> Iterator[Row]:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    for part in small_chunks, many_ranks, transposing, sharding, crowded_folder, many_writers:
        if is_wanted(part.__name__):
            (folder / "part").mkdir()
            yield from part(folder / "part")
            shutil.rmtree(folder / "part")
