"""The main jobs, with only what the oldest supported torch has. `./dev oldest` runs them so."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.fsdp
from torch import nn
from torch.distributed._tensor import Shard, distribute_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore

import tensorhaul
import tensorhaul.dcp
from support import assert_same_bits, assert_same_tensors


def net():
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5)).bfloat16()
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("format", ["safetensors", "torch", "dcp"])
def test_saving_and_loading_once_fsdp_is_imported(tmp_path, format):
    model = net()
    tensorhaul.save(model, tmp_path / "a", format)
    assert_same_tensors(tensorhaul.load(tmp_path / "a"), model.state_dict())
    with torch.device("meta"):
        empty = net()
    for target, device in (net(), None), (empty, "cpu"):
        assert tensorhaul.load_into(target, tmp_path / "a", device=device) == ([], [])
        assert_same_tensors(target.state_dict(), model.state_dict())
        assert target[2].weight is target[0].weight


def test_torch_and_we_read_each_other(tmp_path):
    state = net().state_dict()
    tensorhaul.save(state, tmp_path / "ours.pt")
    assert_same_tensors(torch.load(tmp_path / "ours.pt", weights_only=True), state)
    tensorhaul.save(state, tmp_path / "ours", "dcp")
    dcp.save(state, checkpoint_id=tmp_path / "theirs")
    for reader in (
        dcp.FileSystemReader(tmp_path / "ours"),
        tensorhaul.dcp.FileSystemReader(tmp_path / "theirs"),
    ):
        dcp.load(target := net().state_dict(), storage_reader=reader)
        assert_same_tensors(target, state)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_dtensor_is_filled_with_its_shard_and_is_not_saved_as_one(tmp_path, device):
    whole = torch.randn(7, 3)
    tensorhaul.save({"w": whole}, tmp_path / "a.pt")
    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        module = nn.Module()
        blank = torch.zeros(7, 3, device=device)
        module.w = nn.Parameter(distribute_tensor(blank, init_device_mesh("cpu", (2,)), [Shard(0)]))
        tensorhaul.load_into(module, tmp_path / "a.pt", device="cpu")
        assert_same_bits(module.w.to_local(), whole[4:])
        with pytest.raises(tensorhaul.UnsupportedError, match="DTensor"):
            tensorhaul.save(module, tmp_path / "b.pt")
    finally:
        dist.destroy_process_group()


def on_resuming(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))

    def new_run():
        model = nn.Linear(3, 5, bias=False)
        model.weight = nn.Parameter(distribute_tensor(torch.randn(5, 3), mesh, [Shard(0)]))
        optimizer = torch.optim.AdamW(model.parameters())
        return {"model": model, "optimizer": optimizer, "rank": tensorhaul.PerRank(None)}

    def step(state):
        weight = state["model"].weight
        weight.grad = weight.detach().clone()
        state["optimizer"].step()
        return weight.detach().full_tensor()

    state, fresh, run = new_run(), new_run(), tensorhaul.CheckpointManager(folder / "run")
    step(state)
    state["rank"].value = rank
    run.save(1, state)
    assert (run.restore(fresh), fresh["rank"].value) == (1, rank)
    assert_same_bits(expected := step(fresh), step(state))
    dcp.save(
        state["model"].state_dict(), storage_writer=tensorhaul.dcp.FileSystemWriter(folder / "dcp")
    )
    dcp.load(loaded := {"weight": torch.empty(5, 3)}, checkpoint_id=folder / "dcp")
    assert_same_bits(loaded["weight"], expected)
    # This comes last because it uses no collective. gloo's threads need the GIL to free the tensors
    # of one, even after a barrier, and abort if Python has begun to exit by then.
    tensorhaul.save(state["model"], folder / "export")
    assert_same_tensors(tensorhaul.load(folder / "export"), loaded)
    dist.destroy_process_group()


def test_two_ranks_save_resume_and_export(tmp_path):
    torch.multiprocessing.spawn(on_resuming, (tmp_path,), 2)
