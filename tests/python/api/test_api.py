"""`open`, `load_into` and the errors, and how they behave inside someone's process."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import tensorhaul
from support import assert_same_bits, assert_same_tensors, bytes_read, cli
from tensorhaul import Replicate, Shard, Sharding, StridedShard

GRID = torch.arange(64.0).view(8, 8)


@pytest.fixture
def path(tmp_path):
    save_file({"grid": GRID, "layer.bias": torch.arange(3.0)}, tmp_path / "t.safetensors")
    return tmp_path / "t.safetensors"


def test_the_mapping(path):
    with tensorhaul.open(path) as checkpoint:
        assert (sorted(checkpoint), len(checkpoint)) == (["grid", "layer.bias"], 2)
        assert checkpoint.get("bias") is None
        assert 3 not in checkpoint
        with pytest.raises(KeyError, match=r"no tensor 'bias' \(there is 'layer.bias'\)"):
            checkpoint["bias"]
        lazy = checkpoint["grid"]
    assert (lazy.shape, lazy.get_shape(), lazy.dtype) == ((8, 8), [8, 8], torch.float32)
    for index in (3, (..., -1), (None, slice(2, 6), None, 1), slice(9, 2), (), np.int64(2)):
        assert_same_bits(lazy[index], GRID[index])
    for index, error in [(8, IndexError), ((0, 0, 0), IndexError), ([0], TypeError)]:
        with pytest.raises(error, match="'grid'"):
            lazy[index]


@pytest.mark.parametrize(
    ("mesh", "placements", "shape", "expected"),
    [
        ((2,), [Replicate()], (4,), [[(0, 4)], [(0, 4)]]),
        ((2,), [Shard(0)], (5,), [[(0, 3)], [(3, 5)]]),
        ((4,), [Shard(-1)], (3,), [[(0, 1)], [(1, 2)], [(2, 3)], []]),
        ((2,), [StridedShard(0, 2)], (8,), [[(0, 2), (4, 6)], [(2, 4), (6, 8)]]),
        ((2,), [StridedShard(0, 2)], (7,), [[(0, 2), (4, 6)], [(2, 4), (6, 7)]]),
        ((2,), [StridedShard(0, 1)], (4,), [[(0, 2)], [(2, 4)]]),
        ((2,), [StridedShard(0, 4)], (2,), [[(0, 2)], []]),
        ((2, 2), [Shard(0), Shard(0)], (8,), [[(0, 2)], [(2, 4)], [(4, 6)], [(6, 8)]]),
        ((2, 2), [StridedShard(0, 2), Shard(0)], (4,), [[(0, 1)], [(2, 3)], [(1, 2)], [(3, 4)]]),
        (
            (3, 2),
            [StridedShard(0, 2), Shard(0)],
            (13,),
            [[(0, 3)], [(7, 9)], [(3, 6)], [(9, 11)], [(6, 7)], [(11, 13)]],
        ),
    ],
)
def test_intervals_of_each_rank(mesh, placements, shape, expected):
    ranks = [Sharding(mesh, placements, rank) for rank in range(len(expected))]
    assert [shard.intervals(shape)[0] for shard in ranks] == expected


def test_shards_on_two_dimensions(path):
    lazy = tensorhaul.open(path)["grid"]
    mixed = Sharding((2, 2), [Shard(0), StridedShard(1, split_factor=2)], rank=1)
    assert_same_bits(lazy.read(shard=mixed), GRID[:4, [2, 3, 6, 7]])
    disjoint = GRID[[0, 1, 4, 5]][:, [0, 1, 4, 5]]
    both = Sharding((2, 2), [StridedShard(0, 2), StridedShard(-1, 2)], rank=0)
    assert_same_bits(lazy.read(shard=both), disjoint)
    assert_same_bits(lazy.read(torch.float16, [[(0, 2), (4, 6)]] * 2), disjoint.half())
    with pytest.raises(ValueError, match=r"'grid'.*dimension 2"):
        lazy.read(shard=Sharding((2,), [Shard(2)], 0))
    for ranges in ([[(0, 2**40)], [(0, 1)]], [(0, 2), (0, 2)], [[(0, 2)]]):
        with pytest.raises(tensorhaul.InvalidArgumentError, match=r"'grid'.*\[8, 8\]"):
            lazy.read(shard=ranges)
    with pytest.raises(ValueError, match="outside mesh"):
        Sharding((2,), [Shard(0)], 2)


def test_an_interleaved_shard_is_read_in_one_pass(tmp_path):
    values = torch.randn(256, 256)
    save_file({"t": values}, tmp_path / "t.safetensors")
    lazy = tensorhaul.open(tmp_path / "t.safetensors")["t"]
    shard = Sharding((2,), [StridedShard(1, 128)], rank=1)
    assert_same_bits(lazy.read(shard=shard), values[:, 1::2])
    before = bytes_read()
    lazy.read(shard=shard)
    assert bytes_read() - before < 1.1 * values.nbytes


def test_load_into_fills_in_place_and_reports(path):
    target = {"layer": {"bias": torch.zeros(3, dtype=torch.float16), "new": torch.zeros(1)}}
    assert tensorhaul.load_into(target, path, strict=False) == (["layer.new"], ["grid"])
    assert target["layer"]["bias"].tolist() == [0, 1, 2]
    array = np.zeros((8, 8), order="F")
    tensorhaul.load_into({"grid": array[::-1]}, path)
    assert (array[::-1] == GRID.numpy()).all()


def test_one_error_lists_every_mismatch_before_anything_is_written(path):
    target = {"layer.bias": torch.zeros(3), "grid": torch.zeros(8, 7), "absent": torch.zeros(1)}
    with pytest.raises(tensorhaul.Error) as raised:
        tensorhaul.load_into(target, path)
    for words in ("t.safetensors", "'grid'", "[8, 8]", "[8, 7]", "'absent'"):
        assert words in str(raised.value)
    assert not target["layer.bias"].any()


@pytest.mark.parametrize(
    ("target", "words"),
    [
        (torch.zeros(8, 8, device="meta"), "to_empty"),
        (torch.zeros(8).expand(8, 8), "share memory"),
        (np.frombuffer(bytes(256), np.float32).reshape(8, 8), "read-only"),
    ],
)
def test_targets_that_cannot_be_filled(target, words, path):
    with pytest.raises(ValueError, match=words):
        tensorhaul.load_into({"grid": target}, path)


def test_autograd_notices_a_load(path):
    weight = torch.nn.Parameter(torch.ones(8, 8))
    loss = (weight * weight).sum()
    tensorhaul.load_into({"grid": weight}, path)
    with pytest.raises(RuntimeError, match="inplace operation"):
        loss.backward()


def test_errors_are_also_built_ins_and_survive_pickling(tmp_path):
    with pytest.raises(FileNotFoundError) as raised:
        tensorhaul.open(tmp_path / "absent")
    copy = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(copy, tensorhaul.Error) and isinstance(copy, RuntimeError)
    assert (str(copy), raised.value.errno) == (str(raised.value), 2)


def test_loaded_tensors_own_their_memory_and_outlive_a_save(path):
    checkpoint, loaded = tensorhaul.open(path), tensorhaul.load(path)
    tensorhaul.save({"grid": loaded["grid"].T}, path)
    assert_same_tensors(load_file(path), {"grid": GRID.T})
    assert_same_bits(checkpoint["grid"][...], GRID)
    assert_same_bits(loaded["grid"].resize_(9, 8)[:8], GRID)


@pytest.mark.parametrize("change", ["truncated", "has changed"])
def test_a_file_that_changes_under_an_open_checkpoint(change, path):
    lazy = tensorhaul.open(path)["grid"]
    if change == "truncated":
        os.truncate(path, 200)
    else:
        os.utime(path, (0, 0))
    with pytest.raises(tensorhaul.CorruptError, match=change):
        lazy.read()


def test_threads_and_forks_read_the_same_bits(tmp_path):
    values = torch.randn(1500, 1000)
    save_file({"t": values}, tmp_path / "t.safetensors")
    expected = values.numpy().tobytes()

    def reads_right(threads):
        checkpoint = tensorhaul.open(tmp_path / "t.safetensors", threads=threads, framework="numpy")
        return checkpoint["t"].read().tobytes() == expected

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(reads_right, range(1, 9)))
    child = os.fork()
    if child == 0:
        os._exit(0 if reads_right(4) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_other_threads_run_during_a_job_and_ctrl_c_stops_it(tmp_path):
    def interrupt_once_started():
        while not done.is_set() and not list(tmp_path.glob(".*/new")):
            done.wait(0.001)
        if not done.is_set():
            signal.raise_signal(signal.SIGINT)

    done = threading.Event()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    watcher = threading.Thread(target=interrupt_once_started)
    watcher.start()
    try:
        with pytest.raises(KeyboardInterrupt):
            tensorhaul.save(
                {"t": torch.zeros(1024).expand(2**19, 1024)}, tmp_path / "t.safetensors"
            )
    finally:
        done.set()
        watcher.join()
        signal.signal(signal.SIGINT, previous)
    assert not list(tmp_path.iterdir())


def test_numpy_needs_no_torch(path):
    script = f"""
import sys, tensorhaul
arrays = tensorhaul.load({str(path)!r}, "bf16", framework="numpy")
tensorhaul.save(arrays, {str(path)!r})
tensorhaul.load_into(arrays, {str(path)!r})
print(arrays["grid"][7, 7], "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "63 False\n"


def test_a_warning_points_at_the_user_through_other_public_functions(tmp_path):
    torch.save({"by_number": {0: torch.ones(1)}}, tmp_path / "a.pt")
    with pytest.warns(UserWarning, match="become strings") as caught:
        tensorhaul.dcp.torch_save_to_dcp(tmp_path / "a.pt", tmp_path / "b")
    assert [warning.filename for warning in caught] == [__file__]


def test_modules_in_a_dict_are_saved_as_torchs_dcp_saves_them(tmp_path):
    model = torch.nn.Linear(2, 3)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    state = {"model": model, "optim": optimizer}
    with pytest.warns(UserWarning, match="become strings"):
        tensorhaul.save(state, tmp_path / "ours", "dcp")
    dcp.save(state, checkpoint_id=tmp_path / "theirs")
    assert "the same" in cli("diff", tmp_path / "ours", tmp_path / "theirs").stdout
    assert tensorhaul.load_into(state, tmp_path / "ours") == ([], [])
    tensorhaul.save({"model": model}, tmp_path / "m.safetensors")
    expected = {"model.weight": model.weight, "model.bias": model.bias}
    assert_same_tensors(load_file(tmp_path / "m.safetensors"), expected)
