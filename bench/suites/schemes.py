"""Every quantization scheme against its own package.

We read from files in the page cache into existing tensors. The packages get their input in memory,
and allocate their output, since they have no other way.
"""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import tensorhaul
from harness import (
    MEMORY_COPY,
    THREADS,
    Row,
    best_seconds,
    check_equal,
    is_wanted,
    memory_copy_seconds,
    versus,
)
from support import oracles, write_folder

HEADER = (
    "| Scheme | tensorhaul | Its package | Speed ratio | Ratio to a memory copy |\n"
    "|---|--:|--:|--:|--:|"
)
SHAPE = (4096, 4096)
COPIES = 4  # Of one weight: 128 MiB of output.

FROM_COMPRESSED_TENSORS = [
    "fp8 per tensor",
    "fp8 per channel",
    "fp8 block",
    "int8",
    "packed int4",
    "packed int4 group 32",
    "packed int4 asymmetric",
    "packed int4 ordered",
    "packed int8",
    "mxfp4",
    "nvfp4",
]
SCHEMES = {
    **{f"compressed-tensors {n}": oracles.COMPRESSED_TENSORS[n] for n in FROM_COMPRESSED_TENSORS},
    "fbgemm FP8": oracles.fbgemm,
    "ModelOpt FP8": partial(oracles.modelopt, algorithm="FP8"),
    "ModelOpt NVFP4": partial(oracles.modelopt, algorithm="NVFP4"),
    "ComfyUI FP8": oracles.comfy,
    **{f"GPTQ int{b}": partial(oracles.gptq, bits=b, group_size=128) for b in (2, 3, 4, 8)},
    "GPTQ int4 `desc_act`": partial(oracles.gptq, bits=4, group_size=128, desc_act=True),
    "AWQ": partial(oracles.awq, group_size=128),
    "bitsandbytes NF4": partial(oracles.bitsandbytes_4bit, kind="nf4"),
    "bitsandbytes FP4 nested": partial(
        oracles.bitsandbytes_4bit, kind="fp4", compress_statistics=True
    ),
    "bitsandbytes int8": oracles.bitsandbytes_8bit,
}


def reading(name: str, make: Callable[..., oracles.Sample], folder: Path, copy: float) -> Row:
    sample = make(SHAPE)
    dtype, modules = sample.dtypes[0], [f"layers.{i}" for i in range(COPIES)]
    config = sample.quantization and {"quantization_config": sample.quantization}
    stored = {key: tensor for module in modules for key, tensor in sample.stored(module).items()}
    write_folder(folder, stored, config=config)

    target = {f"{module}.weight": torch.zeros(SHAPE, dtype=dtype) for module in modules}
    seconds = best_seconds(lambda: tensorhaul.load_into(target, folder, threads=THREADS))
    # bitsandbytes drops the sign of FP4's zero on CPUs with AVX-512, and adding zero does the same.
    as_compared = (lambda t: t + 0.0) if name.startswith("bitsandbytes FP4") else (lambda t: t)
    expected = dict.fromkeys(target, as_compared(sample.dequantize(dtype)))
    check_equal({key: as_compared(tensor) for key, tensor in target.items()}, expected)
    theirs = best_seconds(lambda: [sample.dequantize(dtype) for _ in modules], repeats=3)
    shutil.rmtree(folder)
    package, memory = versus(name, seconds, {"its package": theirs, MEMORY_COPY: copy})
    return Row(name, package.ours, package.theirs, package.ratio, memory.ratio)


def run(folder: Path) -> Iterator[Row]:
    copy = memory_copy_seconds(COPIES * SHAPE[0] * SHAPE[1] * 2)
    for name, make in SCHEMES.items():
        if is_wanted(name):
            yield reading(name, make, folder / "model", copy)
