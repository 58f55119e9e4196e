"""Saving 1 GiB of DTensors from two gloo ranks, and coordinating a save of many ranks."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard

import tensorhaul
import tensorhaul.dcp
from harness import Row, check_equal, in_new_process, is_wanted, memory_growth, versus
from tensorhaul import _core
from tensorhaul._pickled.values import Node
from two_ranks import on_two_ranks, seconds

ROUNDS = 5
OURS = "tensorhaul"
RAW = "raw writes and a sync"
Contestants = Mapping[str, Callable[[], object]]


def sharded_llama(hidden: int, layers: int, vocabulary: int) -> Any:
    sizes = {"hidden_size": hidden, "intermediate_size": hidden * 11 // 4, "vocab_size": vocabulary}
    config = transformers.LlamaConfig(num_hidden_layers=layers, num_attention_heads=8, **sizes)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    for module in [*model.model.layers, model]:
        fully_shard(module)
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().to_local().uniform_()
    return model


def write_raw(shards: list[torch.Tensor], folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with (folder / str(dist.get_rank())).open("wb", buffering=0) as file:
        for shard in shards:
            file.write(shard.numpy().data)
        os.fsync(file.fileno())


def clear(folder: Path) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        os.sync()


def in_turns(contestants: Contestants, out: Path) -> tuple[dict[str, float], dict[str, float]]:
    """The best wall time and the least CPU time of each. A disk's speed drifts, hence the turns."""
    wall = dict.fromkeys(contestants, float("inf"))
    cpu = dict(wall)
    for name, save in [*contestants.items()] * ROUNDS:
        clear(out)
        start = time.process_time()
        wall[name] = min(wall[name], seconds(save, 1))
        dist.all_reduce(used := torch.tensor(time.process_time() - start))
        cpu[name] = min(cpu[name], used.item())
    return wall, cpu


def count_steps(until: Callable[[], bool]) -> tuple[int, float]:
    """A loop of small operations, which is bound by Python as a training loop's launches are."""
    layer, batch = torch.nn.Linear(32, 32), torch.ones(8, 32)
    steps, start = 0, time.perf_counter()
    while not until():
        layer(batch).sum().backward()
        steps += 1
    return steps, time.perf_counter() - start


def in_background(
    starters: Mapping[str, Callable[[], Future[Any]]], copy: Callable[[], object], out: Path
) -> Iterator[Row]:
    stall = dict.fromkeys(starters, float("inf"))
    lost = dict(stall)
    copying = float("inf")
    for name, start in [*starters.items()] * ROUNDS:
        clear(out)
        copying = min(copying, seconds(copy, 1))
        (idle := threading.Timer(0.3, lambda: None)).start()
        steps, took = count_steps(idle.finished.is_set)
        dist.barrier()
        begun = time.perf_counter()
        future = start()
        stalled = time.perf_counter() - begun
        meanwhile, until_done = count_steps(future.done)
        future.result()
        times = torch.tensor([stalled, until_done - meanwhile * took / steps])
        dist.all_reduce(times, dist.ReduceOp.MAX)
        stall[name] = min(stall[name], times[0].item())
        lost[name] = min(lost[name], times[1].item())
    yield from versus(
        "The stall of `save_async`", stall.pop(OURS), stall | {"a copy into kept buffers": copying}
    )
    yield from versus("What a Python loop then loses until the commit", lost.pop(OURS), lost)


def checkpointing(out: Path) -> Iterator[Row]:
    model = sharded_llama(768, 9, 15_000)
    optimizer = torch.optim.AdamW(model.parameters())
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    optimizer.zero_grad()
    state = {"model": model, "optimizer": optimizer}
    moments = [own[key] for own in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
    shards = [tensor.detach().to_local() for tensor in (*model.parameters(), *moments)]
    buffers = [torch.zeros_like(shard) for shard in shards]

    def for_torch() -> dict[str, Any]:
        return dict(zip(state, get_state_dict(model, optimizer), strict=True))

    if is_wanted("stall"):
        stager = dcp.staging.DefaultStager(dcp.staging.StagingOptions(False, False, False, False))
        starters = {
            OURS: lambda: tensorhaul.save_async(state, out, threads=1),
            "`dcp.async_save`": lambda: dcp.async_save(for_torch(), checkpoint_id=out),
            "`dcp.async_save`, with a kept stager": lambda: dcp.async_save(
                for_torch(), checkpoint_id=out, async_stager=stager
            ),
        }
        yield from in_background(
            starters, lambda: list(map(torch.Tensor.copy_, buffers, shards)), out
        )
    if not is_wanted("dcp"):
        return
    contestants = {
        RAW: lambda: write_raw(shards, out),
        "`dcp.save`": lambda: dcp.save(for_torch(), checkpoint_id=out),
        "`dcp.save` with our writer": lambda: dcp.save(
            for_torch(), storage_writer=tensorhaul.dcp.FileSystemWriter(out)
        ),
        OURS: lambda: tensorhaul.save(state, out, threads=1),
    }
    wall, cpu = in_turns(contestants, out)
    expected = {str(i): shard.clone() for i, shard in enumerate(shards)}
    for shard in shards:
        shard.zero_()
    dcp.load(for_torch(), checkpoint_id=out)
    check_equal({str(i): shard for i, shard in enumerate(shards)}, expected)
    yield from versus("A sharded DCP save", wall.pop(OURS), wall)
    yield from versus("Its CPU time", cpu.pop(OURS), cpu)


def exporting(out: Path) -> Iterator[Row]:
    model = sharded_llama(1280, 10, 28_000)
    shards = [parameter.detach().to_local() for parameter in model.parameters()]

    def by_torch() -> None:
        writer = dcp.HuggingFaceStorageWriter(
            str(out), save_distributed=True, enable_consolidation=True
        )
        dcp.save(model.state_dict(), storage_writer=writer)

    def export(shares_files: str) -> None:
        os.environ["TENSORHAUL_SHARED_FILES"] = shares_files
        tensorhaul.save(model, out, max_shard_size="600MB", threads=1)

    owners = "ours, with one owner for each file"
    contestants = {
        RAW: lambda: write_raw(shards, out),
        "torch's consolidating writer": by_torch,
        owners: lambda: export("0"),
        OURS: lambda: export("1"),
    }
    memory = memory_growth(contestants[owners]), memory_growth(by_torch)
    wall, _ = in_turns(contestants, out)
    written = {n: t for path in out.glob("*.safetensors") for n, t in load_file(path).items()}
    check_equal(written, {name: t.full_tensor() for name, t in model.state_dict().items()})
    shared, owned = wall.pop(OURS), wall.pop(owners)
    yield from versus("A Hugging Face export", shared, wall)
    yield from versus("The same, with one owner for each file", owned, wall)
    yield Row(
        "Its memory beyond the model, on rank 0",
        memory[0],
        "torch's consolidating writer",
        memory[1],
    )


def saving(folder: Path) -> Iterator[Row]:
    if is_wanted("stall dcp"):
        yield from checkpointing(folder / "out")
    if is_wanted("export"):
        yield from exporting(folder / "out")


def coordinating(out: Path, ranks: int, tensors: int = 1000) -> Row:
    """Every rank really writes its piece of each tensor, in turn. Only rank 0 is timed."""
    row = np.zeros((1, 4), np.float32)
    names = [f"model.layers.{i}.mlp.down_proj.weight" for i in range(tensors)]
    tree = Node("dict", [part for name in names for part in (name, Node("tensor", [], name))])
    options = _core.SaveOptions(_core.Format.DCP, {}, 5_000_000_000, None, None)
    rows = [row + i for i in range(tensors)]

    def part_of(rank: int) -> _core.RankSave:
        ranges = [[(rank, rank + 1, 1)], [(0, 4, 1)]]
        held = [_core.Held(name, "float32", (ranks, 4), ranges, 1, False) for name in names]
        for one, values in zip(held, rows, strict=True):
            one.bind(values, "float32")
        views = [(name, one.view()) for name, one in zip(names, held, strict=True)]
        return _core.RankSave(
            _core.SaveInput(tree, views, held, out, options, {}, ""), rank, ranks, 1
        )

    spent = 0.0

    def timed(step: Callable[..., Any], *arguments: Any) -> Any:
        nonlocal spent
        start = time.perf_counter()
        result = step(*arguments)
        spent += time.perf_counter() - start
        return result

    planning = 0.0

    def save() -> None:
        nonlocal planning
        first = part_of(0)
        for rank in range(ranks):
            timed(first.add_manifest, part_of(rank).manifest())
        answers = [first.answer(question) for question in timed(first.questions)]
        orders = timed(first.orders, answers)
        planning = spent
        for rank in range(1, ranks):
            (other := part_of(rank)).accept(orders[rank])
            other.start(print, 1, False).wait()
        first.accept(orders[0])
        timed(lambda: first.start(print, 1, False).wait())

    memory = memory_growth(save)
    last = tensorhaul.open(out)[names[-1]].read()
    check_equal({"last": last}, {"last": torch.full((ranks, 4), tensors - 1.0)})
    shutil.rmtree(out)
    times = f"{planning:.2f} s to plan, {spent - planning:.2f} s to commit, {memory}"
    return Row(f"Rank 0 of {ranks:,}, with {ranks * tensors:,} pieces", times)


def run(folder: Path) -> Iterator[Row]:
    yield from on_two_ranks(saving, folder)
    if is_wanted("pieces"):
        for ranks in 256, 1024:
            yield in_new_process(partial(coordinating, folder / "many", ranks))
