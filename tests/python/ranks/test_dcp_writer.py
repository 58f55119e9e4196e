"""The drop-in writer, under torch's own `dcp.save`. Each `on_` function runs on every rank."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rank_support import assert_gathers_to, blank, run_ranks
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import tensorhaul
from support import assert_same_tensors, cli
from tensorhaul.dcp import FileSystemWriter


def on_saving(folder):
    mesh = init_device_mesh("cpu", (2,))
    caching = dcp.DefaultSavePlanner(enable_plan_caching=True)
    reused = FileSystemWriter(folder)
    ways = [
        lambda state: dcp.save(state, storage_writer=FileSystemWriter(folder, thread_count=2)),
        lambda state: dcp.async_save(state, storage_writer=FileSystemWriter(folder)).result(),
        *[lambda state: dcp.save(state, storage_writer=reused, planner=caching)] * 3,
    ]
    for number, save in enumerate(ways):
        shapes = {"rows": (7, 3), "columns": (3, 1), "copies": (2, 5), "none": (0, 2)}
        expected = {name: torch.randn(shape) for name, shape in shapes.items()}
        cuts = Shard(0), Shard(1), Replicate(), Shard(0)
        state = {
            name: distribute_tensor(tensor, mesh, [cut], src_data_rank=None)
            for (name, tensor), cut in zip(expected.items(), cuts, strict=True)
        }
        save(state | {"step": number, "list": [1, "a"]})
        loaded = {name: blank(tensor, mesh, [Shard(0)]) for name, tensor in expected.items()}
        loaded |= {"step": None, "list": None}
        dcp.load(loaded, checkpoint_id=folder)
        assert (loaded.pop("step"), loaded.pop("list")) == (number, [1, "a"])
        assert_gathers_to(loaded, expected)

    class Failing(dcp.DefaultSavePlanner):
        def resolve_data(self, item):
            if dist.get_rank() == 1:
                raise OSError("no disk")
            return super().resolve_data(item)

    with pytest.raises(CheckpointException, match="no disk"):
        dcp.save(state | {"step": -1}, storage_writer=FileSystemWriter(folder), planner=Failing())
    with pytest.raises(CheckpointException, match="overwrite is False"):
        dcp.save(state, storage_writer=FileSystemWriter(folder, overwrite=False))
    assert tensorhaul.load(folder)["step"] == len(ways) - 1


def test_torch_reads_what_it_writes_and_a_failure_keeps_the_old(tmp_path):
    (tmp_path / "model.safetensors").write_text("kept")
    (tmp_path / "__7_0.distcp").write_text("outdated")
    (tmp_path / "run").mkdir()
    run_ranks(2, on_saving, tmp_path / "run")
    cli("verify", tmp_path / "run")
    dcp.save({"a": torch.ones(2)}, storage_writer=FileSystemWriter(tmp_path))
    assert sorted(os.listdir(tmp_path)) == [".metadata", "__0_0.distcp", "model.safetensors", "run"]


def test_what_it_leaves_to_torch(tmp_path):
    state = {"a": torch.randn(3, 2)}
    safetensors = dcp.filesystem.SerializationFormat.SAFETENSORS
    dcp.save(
        state, storage_writer=FileSystemWriter(tmp_path / "a", serialization_format=safetensors)
    )
    dcp.save(state, storage_writer=FileSystemWriter(tmp_path / "b"), use_collectives=False)
    assert (tmp_path / "b/__0.metadata").exists()
    for name in "ab":
        assert_same_tensors(tensorhaul.load(tmp_path / name), state)
