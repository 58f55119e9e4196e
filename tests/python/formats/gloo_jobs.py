"""Real multi-rank runs on loopback: `gloo_jobs.py JOB WORLD_SIZE FOLDER`."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from format_support import assert_same
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard


def whole(tree):
    if isinstance(tree, dict):
        return {key: whole(value) for key, value in tree.items()}
    return tree.full_tensor() if isinstance(tree, DTensor) else tree


def save_per_rank(tree, folder, stem="model"):
    folder.mkdir(exist_ok=True)
    torch.save(
        tree, folder / f"{stem}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"
    )


def save_truth(tree, path):
    tree = whole(tree)
    if dist.get_rank() == 0:
        torch.save(tree, path)


def train_with_fsdp(folder):
    config = transformers.LlamaConfig(
        vocab_size=37,
        hidden_size=16,
        intermediate_size=22,
        num_hidden_layers=1,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    model = transformers.LlamaForCausalLM(config)
    fully_shard(model, mesh=init_device_mesh("cpu", (4,)))
    optimizer = torch.optim.AdamW(model.parameters())
    tokens = torch.randint(37, (2, 5))
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    weights, state = get_state_dict(model, optimizer)
    run = {"model": {f"_orig_mod.{k}": v for k, v in weights.items()}, "optim": state, "step": 1000}
    dcp.save(run, checkpoint_id=folder / "fsdp")
    save_truth(run, folder / "fsdp.pt")
    save_per_rank(model.state_dict(), folder / "verl")
    save_per_rank(optimizer.state_dict(), folder / "verl", "optim")
    if dist.get_rank() == 0:
        config.save_pretrained(folder / "base")
        config.save_pretrained(folder / "verl" / "huggingface")
        (folder / "base" / "tokenizer.json").write_text("{}")


def write(folder):
    train_with_fsdp(folder)
    line = init_device_mesh("cpu", (4,))
    grid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    tree = {
        "rows": distribute_tensor(torch.randn(13, 5), line, [Shard(0)]),
        "columns": distribute_tensor(torch.randn(3, 7).bfloat16(), line, [Shard(1)]),
        "short": distribute_tensor(torch.randn(2, 3), line, [Shard(0)]),
        "grid": distribute_tensor(torch.randn(5, 7, 2), grid, [Shard(0), Shard(1)]),
        "twice": distribute_tensor(torch.randn(11, 2), grid, [Shard(0), Shard(0)]),
        "hybrid": distribute_tensor(torch.randn(9, 2), grid, [Replicate(), Shard(0)]),
        "buffer": torch.randn(4, 3),
    }
    save_truth(tree, folder / "mixed.pt")
    dcp.save(tree, checkpoint_id=folder / "dcp")
    dcp.save(tree, checkpoint_id=folder / "dcp-rank-local", use_collectives=False)
    writer = dcp.HuggingFaceStorageWriter(str(folder / "hf-pieces"), save_distributed=True)
    dcp.save(tree, storage_writer=writer)
    save_per_rank(tree, folder / "ranks")

    layer = torch.nn.Sequential(torch.nn.Linear(3, 14))
    parallelize_module(layer, grid["tp"], {"0": ColwiseParallel()})
    fully_shard(layer, mesh=grid["dp"])
    strided = distribute_tensor(torch.randn(3, 16), line, [_StridedShard(1, split_factor=2)])
    special = {**layer.state_dict(), "strided": strided}
    truth = {**whole(special), "legacy": torch.arange(24.0).reshape(8, 3)}
    row = 2 * dist.get_rank()
    shard = sharded_tensor.Shard.from_tensor_and_offsets(
        truth["legacy"][row : row + 2].clone(), [row, 0], dist.get_rank()
    )
    special["legacy"] = sharded_tensor.init_from_local_shards([shard], 8, 3)
    save_truth(truth, folder / "special.pt")
    save_per_rank(special, folder / "special")

    shards = [
        sharded_tensor.Shard.from_tensor_and_offsets(torch.randn(1, 3), [at, 0], dist.get_rank())
        for at in (row, row + 1)
    ]
    mode = dcp.filesystem.SerializationFormat.SAFETENSORS
    writer = dcp.FileSystemWriter(folder / "two-chunks", serialization_format=mode)
    dcp.save({"w": sharded_tensor.init_from_local_shards(shards, 8, 3)}, storage_writer=writer)

    own = torch.full((3,), float(dist.get_rank()))
    unsound = {
        "partial": DTensor.from_local(own, line, [Partial()]),
        "own": own,
        "ok": torch.ones(2),
    }
    save_per_rank({**unsound, "bn.running_mean": own}, folder / "unsound")
    dcp.save({"own": own}, checkpoint_id=folder / "conflict", use_collectives=False)


def read(folder):
    """Reshards our folder with torch's reader, and torch's folder with ours."""
    import tensorhaul.dcp

    truth = torch.load(folder / "mixed.pt")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    ours = tensorhaul.dcp.FileSystemReader(folder / "dcp")
    for reader in dcp.FileSystemReader(folder / "ours"), ours:
        tree = {
            k: distribute_tensor(torch.zeros_like(v), mesh, [Shard(1)]) for k, v in truth.items()
        }
        dcp.load(tree, storage_reader=reader)
        assert_same(whole(tree), truth)


def rank_main(rank, job, world_size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    store = f"file://{folder}/{job}.store"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=world_size)
    {"write": write, "read": read}[job](folder)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    # Imported once, before the ranks fork.
    assert transformers.LlamaForCausalLM
    arguments = (sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
    torch.multiprocessing.start_processes(rank_main, arguments, arguments[1], start_method="fork")
