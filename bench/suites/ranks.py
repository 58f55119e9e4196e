"""Loading on two gloo ranks with one thread each, and planning one rank of many."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file
from torch.distributed.checkpoint import format_utils
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, zeros
from torch.testing._internal.distributed.fake_pg import FakeStore

import tensorhaul
import tensorhaul.dcp
from harness import Row, best_seconds, check_equal, memory_growth, versus
from tensorhaul._api.load_into import _Destination
from tensorhaul._model.matching import Source, match
from two_ranks import RANKS, on_two_ranks, seconds

FP8 = {f"layers.{i}.weight": (4096, 8192) for i in range(32)}
# Half of the tensors are small, as a model's norms and biases are.
PICKLED = {f"layers.{i}.weight": (2048, 4096) for i in range(64)}
PICKLED |= {f"layers.{i}.bias": (2048,) for i in range(64)}


def write_inputs(folder: Path) -> None:
    codes = (torch.randn(128, 8192) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    stored = {name: codes.repeat(32, 1) for name in FP8}
    stored |= {name + "_scale_inv": torch.rand(32, 64) * 1e-3 + 1e-4 for name in FP8}
    (folder / "fp8").mkdir()
    save_file(stored, folder / "fp8/model.safetensors")
    index = {"weight_map": dict.fromkeys(stored, "model.safetensors")}
    (folder / "fp8/model.safetensors.index.json").write_text(json.dumps(index))
    del stored
    values = torch.randn(2048 * 4096).bfloat16()
    saved = {name: values[: torch.Size(s).numel()].view(s).clone() for name, s in PICKLED.items()}
    torch.save(saved, folder / "model.pt")


def sharded(folder: Path, dim: int) -> Iterator[Row]:
    mesh = init_device_mesh("cpu", (RANKS,))
    options = {"dtype": torch.bfloat16, "device_mesh": mesh, "placements": [Shard(dim)]}
    ours, theirs = ({name: zeros(s, **options) for name, s in FP8.items()} for _ in range(2))
    own = seconds(lambda: tensorhaul.load_into(ours, folder, threads=1), 5)
    reader = dcp.QuantizedHuggingFaceStorageReader(str(folder), target_dtype=torch.bfloat16)
    peer = seconds(lambda: dcp.load(theirs, storage_reader=reader), 2)
    check_equal(*({name: t.to_local() for name, t in side.items()} for side in (ours, theirs)))
    peers = {"dcp.load, torch's quantized reader": peer}
    yield from versus(f"1 GiB of FP8 into Shard({dim})", own, peers)


def broadcast(path: Path) -> Iterator[Row]:
    ours, theirs = (
        {name: torch.zeros(s, dtype=torch.bfloat16) for name, s in PICKLED.items()}
        for _ in range(2)
    )

    def under_dcp(module: object, state: dict[str, torch.Tensor]) -> Callable[[], None]:
        return lambda: dcp.load(
            state,
            storage_reader=module.BroadcastingTorchSaveReader(),
            planner=module.DynamicMetaLoadPlanner(),
            checkpoint_id=path,
        )

    def direct() -> None:
        tensorhaul.load_into(ours, path, broadcast=True, threads=1)

    own_memory, peer_memory = map(memory_growth, (direct, under_dcp(format_utils, theirs)))
    check_equal(ours, theirs)
    peer = {"torch's reader": seconds(under_dcp(format_utils, theirs), 3)}
    yield from versus("Broadcast 1 GiB of torch.save", seconds(direct, 5), peer)
    yield from versus("The same under dcp.load", seconds(under_dcp(tensorhaul.dcp, ours), 5), peer)
    yield Row("The coordinator's memory beyond its targets", own_memory, *peer, peer_memory)


def loading(folder: Path) -> Iterator[Row]:
    yield from broadcast(folder / "model.pt")
    for dim in 0, 1:
        yield from sharded(folder / "fp8", dim)


def planning(folder: Path) -> Iterator[Row]:
    """The names of DeepSeek-V3's experts, on tensors so small that reading them takes no time."""
    folder.mkdir()
    layers, experts = 59, 257
    stored = {}
    for layer in range(layers):
        for expert in range(experts):
            for projection in "gate", "up", "down":
                name = f"model.layers.{layer}.mlp.experts.{expert}.{projection}_proj.weight"
                stored[name] = torch.empty(8, 8, dtype=torch.float8_e4m3fn)
                stored[name + "_scale_inv"] = torch.empty(1, 1)
    save_file(stored, folder / "model.safetensors")
    opening = {"opening them": best_seconds(lambda: tensorhaul.open(folder))}

    dist.init_process_group("fake", store=FakeStore(), rank=77, world_size=1024)
    mesh = init_device_mesh("cpu", (256, 4))
    model = {
        f"model.layers.{layer}.mlp.experts.{name}": zeros(
            (experts, rows, 8), device_mesh=mesh, placements=[Shard(0), Shard(1)]
        )
        for layer in range(layers)
        for name, rows in [("gate_up_proj", 16), ("down_proj", 8)]
    }
    checkpoint = tensorhaul.open(folder)
    own = best_seconds(lambda: tensorhaul.load_into(model, checkpoint, threads=1))
    dist.destroy_process_group()
    yield from versus(f"Plan one rank of 1,024 over {len(stored):,} tensors", own, opening)
    sharding = tensorhaul.Sharding(1024, [tensorhaul.Shard(0)], 77)
    own = best_seconds(lambda: sum(len(sharding.intervals(t.shape)) for t in checkpoint.values()))
    yield from versus("Sharding.intervals of each, from Python", own, opening)


def matching(folder: Path) -> Iterator[Row]:
    """Every name needs all steps: a wrapper's prefix, transformers' rules and fused experts."""
    sizes = {"vocab_size": 8, "hidden_size": 8, "moe_intermediate_size": 4}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    config = transformers.Qwen3MoeConfig(num_hidden_layers=59, num_experts=512, **sizes)
    model = transformers.Qwen3MoeModel(config)
    stored = {}
    for name, tensor in model.state_dict().items():
        layer, _, kind = f"module.model.{name}".partition("experts.")
        if not kind:
            stored[layer] = tensor
            continue
        halves = kind.split("_")[:-1]
        for half, experts in zip(halves, tensor.chunk(len(halves), 1), strict=True):
            for number, weight in enumerate(experts):
                stored[f"{layer}experts.{number}.{half}_proj.weight"] = weight.clone()
    folder.mkdir()
    save_file(stored, folder / "model.safetensors")
    opening = {"opening them": best_seconds(lambda: tensorhaul.open(folder))}

    loaded = transformers.Qwen3MoeModel(config)
    checkpoint = tensorhaul.open(folder)
    tensorhaul.load_into(loaded, checkpoint)
    check_equal(loaded.state_dict(), model.state_dict())

    def match_names() -> None:
        destination = _Destination(loaded)
        wish = destination.wish(True, None)
        match(Source(checkpoint._core, models=destination.models), wish, 1)

    own = best_seconds(match_names)
    yield from versus(f"Match a model's names with {len(stored):,} tensors", own, opening)


def run(folder: Path) -> Iterator[Row]:
    yield from planning(folder / "many")
    yield from matching(folder / "renamed")
    write_inputs(folder)
    yield from on_two_ranks(loading, folder)
