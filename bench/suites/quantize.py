"""Writing block FP8. Both sides write to memory, since the disk would be all that is timed."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import tensorhaul
from harness import THREADS, Row, best_seconds, check_equal, versus
from support import oracles


def run(folder: Path) -> Iterator[Row]:
    weights = {f"{i}.weight": oracles.random_weight((4096, 4096), torch.bfloat16) for i in range(4)}
    source = folder / "source.safetensors"
    save_file(weights, source)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        output = Path(memory) / "out.safetensors"
        remove = partial(output.unlink, missing_ok=True)
        convert = partial(tensorhaul.convert, source, output, quantize="fp8", threads=THREADS)
        ours = best_seconds(convert, before=remove)
        check_equal(load_file(output), oracles.transformers_fp8(weights))
        peers = {
            "`Fp8Quantize`, in memory": best_seconds(lambda: oracles.transformers_fp8(weights)),
            "the same, file to file": best_seconds(
                lambda: save_file(oracles.transformers_fp8(load_file(source)), output),
                before=remove,
            ),
        }
    yield from versus("`convert --quantize fp8` of 128 MiB, file to file", ours, peers)
