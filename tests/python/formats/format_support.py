"""What the tests of PyTorch's formats share."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from support import assert_same_bits, cli, raw_bytes

HERE = Path(__file__).parent


def report(*arguments, status=0):
    return json.loads(cli(*arguments, "--json", status=status).stdout)


def run_ranks(job, world_size, folder):
    command = [sys.executable, HERE / "gloo_jobs.py", job, str(world_size), folder]
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        command, env=os.environ | paths, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr


def assert_same(got, wanted, path="tree"):
    """Compares two trees: types, order, values, and the bits of tensors."""
    assert type(got) is type(wanted), path
    if isinstance(wanted, torch.Tensor):
        assert_same_bits(got, wanted, path)
    elif isinstance(wanted, np.ndarray):
        np.testing.assert_array_equal(got, wanted, strict=True)
    elif isinstance(wanted, dict):
        assert got.keys() == wanted.keys(), path
        for key in wanted:
            assert_same(got[key], wanted[key], f"{path}.{key}")
    elif isinstance(wanted, list | tuple):
        assert len(got) == len(wanted), path
        for i, (a, b) in enumerate(zip(got, wanted, strict=True)):
            assert_same(a, b, f"{path}.{i}")
    else:
        assert got == wanted, path


def dcp_save(tree, folder, **writer_options):
    dcp.save(tree, storage_writer=dcp.FileSystemWriter(folder, **writer_options), no_dist=True)
    return folder


def dcp_load(folder):
    """The whole tree, by torch's own reader."""
    merged = Path(f"{folder}.merged.pt")
    dcp_to_torch_save(folder, merged)
    return torch.load(merged, weights_only=False)


def flip_bit(path, inside):
    """Damages the file in the middle of the tensor `inside`."""
    data = bytearray(path.read_bytes())
    needle = raw_bytes(inside).numpy().tobytes()
    data[data.index(needle) + len(needle) // 2] ^= 4
    path.write_bytes(data)
