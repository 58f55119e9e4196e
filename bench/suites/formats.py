"""PyTorch's own checkpoints, with checksums on."""

import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import tensorhaul
from harness import THREADS, Row, best_seconds, check_equal, versus
from support import peak_memory


def weights(count: int) -> dict[str, torch.Tensor]:
    """Tensors of 32 MiB each."""
    first = torch.randn(4096, 4096).bfloat16()
    return {f"layers.{i}.weight": first + i for i in range(count)}


def loading(folder: Path) -> Iterator[Row]:
    saved = weights(16)
    dcp.save(saved, checkpoint_id=folder / "dcp", no_dist=True)
    torch.save(saved, folder / "model.pt")
    os.sync()
    target = {name: torch.zeros_like(tensor) for name, tensor in saved.items()}
    ours = best_seconds(lambda: tensorhaul.load_into(target, folder / "dcp", threads=THREADS))
    check_equal(target, saved)
    theirs = best_seconds(lambda: dcp.load(target, checkpoint_id=folder / "dcp", no_dist=True))
    yield from versus("`load_into` from a 512 MiB DCP folder", ours, {"`dcp.load`": theirs})

    path = folder / "model.pt"
    ours = best_seconds(lambda: tensorhaul.load(path, threads=THREADS))
    check_equal(tensorhaul.load(path), saved)
    save_file(saved, plain := folder / "model.safetensors")
    os.sync()
    peers = {
        "tensorhaul, from safetensors": best_seconds(
            lambda: tensorhaul.load(plain, threads=THREADS)
        ),
        "`torch.load`": best_seconds(lambda: torch.load(path)),
        "`torch.load(mmap=True)` plus `clone`": best_seconds(
            lambda: [tensor.clone() for tensor in torch.load(path, mmap=True).values()]
        ),
    }
    yield from versus("`load` of a 512 MiB torch.save file into new tensors", ours, peers)


def converting(folder: Path) -> Iterator[Row]:
    source, outputs = folder / "dcp", folder / "outputs"
    dcp.save(weights(64), checkpoint_id=source, no_dist=True)

    def clear() -> None:
        shutil.rmtree(outputs, ignore_errors=True)
        outputs.mkdir()
        os.sync()

    def copy() -> None:
        subprocess.run(["cp", "-r", "--reflink=never", source, outputs], check=True)
        os.sync()

    command = ("tensorhaul", "convert", source, outputs / "model.pt")
    sizes = []
    ours, theirs = [], []
    # In turns, since the disk's speed drifts.
    for _ in range(2):
        theirs.append(best_seconds(copy, 1, clear))
        ours.append(best_seconds(lambda: sizes.append(peak_memory(*command[1:])), 1, clear))
    subprocess.run(["tensorhaul", "diff", *command[2:]], check=True, capture_output=True)
    yield from versus(
        "`convert` of a 2 GiB DCP folder", min(ours), {"`cp -r` plus `sync`": min(theirs)}
    )
    clear()
    peer = ["-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch"]
    peer_size = peak_memory(*peer, *command[2:], program=sys.executable)
    yield Row(
        "Its peak RSS", f"{max(sizes) >> 20} MiB", "`dcp_to_torch_save`", f"{peer_size >> 20} MiB"
    )


def transposing(folder: Path) -> Iterator[Row]:
    source, output = folder / "transposed.pt", folder / "out.safetensors"
    tensor = torch.arange(1 << 28, dtype=torch.int32).reshape(16384, 16384).t()
    torch.save({"w": tensor}, source)
    size = peak_memory("convert", source, output, "--max-memory", "64MB")
    check_equal({"w": tensorhaul.open(output)["w"][::97]}, {"w": tensor[::97]})
    yield Row("Peak RSS for one transposed 1 GiB tensor, `--max-memory 64MB`", f"{size >> 20} MiB")


def run(folder: Path) -> Iterator[Row]:
    warnings.filterwarnings("ignore", "torch.distributed is disabled")
    for part in loading, converting, transposing:
        (folder / "part").mkdir()
        yield from part(folder / "part")
        shutil.rmtree(folder / "part")
