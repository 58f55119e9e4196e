"""Writes tests/data/foreign with the real writers, for the C++ tests, which have no torch.

Run it as `python tests/python/support/foreign_files.py`.
"""

import os
import shutil
import tempfile
import zipfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh


def tensors():
    return {"a": torch.arange(12.0).view(4, 3), "b": torch.arange(10).view(5, 2)}


def write_from_rank(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = init_device_mesh("cpu", (2,))
    tree = {name: distribute_tensor(t, mesh, [Shard(0)]) for name, t in tensors().items()}
    dcp.save(tree, checkpoint_id="dcp")
    dcp.save(tree, storage_writer=dcp.FileSystemWriter("dcp-zstd", _extensions=[ZStandard()]))
    dcp.save(tree, storage_writer=dcp.HuggingFaceStorageWriter("pieces", save_distributed=True))
    torch.save(tree, f"ranks/model_world_size_2_rank_{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    folder = Path(__file__).resolve().parents[2] / "data/foreign"
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "ranks").mkdir(parents=True)
    os.chdir(folder)
    torch.save(tensors(), "zip.pt")
    torch.save(tensors(), "legacy.pt", _use_new_zipfile_serialization=False)
    with zipfile.ZipFile("zip.pt") as old, zipfile.ZipFile("deflated.pt", "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(
            write_from_rank, (f"{scratch}/store",), 2, start_method="fork"
        )
