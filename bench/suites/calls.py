"""Recording the calls of a real model's layers, against a torch.save for each call."""

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers

from harness import THREADS, Row, in_new_process, memory_growth, versus
from support import HUB_MODEL
from tensorhaul import ptq_io

BATCHES = 64
PEER = "`torch.save` for each call"


def batches() -> Iterator[dict[str, torch.Tensor]]:
    """Two padded samples each, of up to 128 tokens."""
    generator = torch.Generator().manual_seed(0)
    for _ in range(BATCHES):
        lengths = torch.randint(32, 129, (2, 1), generator=generator)
        mask = (torch.arange(int(lengths.max())) < lengths).long()
        tokens = torch.randint(40_000, mask.shape, generator=generator)
        yield {"input_ids": tokens, "attention_mask": mask}


@contextlib.contextmanager
def saving_each_call(model: Any, folder: Path) -> Iterator[None]:
    folder.mkdir()
    numbers = iter(range(BATCHES * len(model.layers)))

    def save(_: object, *call: Any) -> None:
        torch.save(call, folder / f"{next(numbers)}.pt")

    with contextlib.ExitStack() as hooks:
        for layer in model.layers:
            hooks.enter_context(layer.register_forward_pre_hook(save, with_kwargs=True))
        yield


@torch.no_grad()
def measure(contestant: str, folder: Path) -> tuple[float, int]:
    """The seconds outside the layers' own work, and the MiB by which the process grew."""
    torch.set_num_threads(THREADS)
    model = transformers.AutoModel.from_pretrained(HUB_MODEL, dtype=torch.float32).eval()
    working = [0.0]

    def timed(forward: Any, *args: Any, **kwargs: Any) -> Any:
        working[0] -= time.perf_counter()
        output = forward(*args, **kwargs)
        working[0] += time.perf_counter()
        return output

    model(**next(batches()), use_cache=False)
    for layer in model.layers:
        layer.forward = partial(timed, layer.forward)
    recorders = {
        "none": contextlib.nullcontext,
        "ours": partial(ptq_io.record_calls, model, "layers.*", folder),
        PEER: partial(saving_each_call, model, folder),
    }

    def run_model() -> None:
        with recorders[contestant]():
            for batch in batches():
                model(**batch, use_cache=False)

    start = time.perf_counter()
    growth = memory_growth(run_model)
    seconds = time.perf_counter() - start - working[0]
    if contestant == "ours" and len(ptq_io.CallReader(folder, "layers.29")) != BATCHES:
        raise AssertionError("calls are missing")
    shutil.rmtree(folder, ignore_errors=True)
    os.sync()
    return seconds, int(growth.split()[0].replace(",", ""))


def run(folder: Path) -> Iterator[Row]:
    alone, ours, theirs = (
        in_new_process(partial(measure, name, folder / "calls")) for name in ("none", "ours", PEER)
    )
    work = "Record 30 layers of SmolLM2 over 64 batches: time outside the layers"
    yield from versus(work, ours[0], {PEER: theirs[0]})
    beyond = [f"{max(growth - alone[1], 0)} MiB" for _, growth in (ours, theirs)]
    yield Row("The same: memory beyond the model's own run", beyond[0], PEER, beyond[1])
