"""Sharding against torch's own, and DtensorShardOperation. Ranks are simulated, one at a time."""

import math
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from rank_support import blank, fuse, split_experts
from safetensors import safe_open
from safetensors.torch import save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.testing._internal.distributed.fake_pg import FakeStore

import tensorhaul
import tensorhaul.dcp
from support import assert_same_bits, bytes_read, write_folder
from tensorhaul.sharding import DtensorShardOperation


def strided(dim, factor=2):
    return _StridedShard(dim, split_factor=factor)


@contextmanager
def as_rank(rank, shape, names=None):
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=math.prod(shape))
    try:
        yield init_device_mesh("cpu", tuple(shape), mesh_dim_names=names)
    finally:
        dist.destroy_process_group()


def counting(*shape):
    return torch.arange(math.prod(shape), dtype=torch.float32).reshape(shape)


def take(tensor, intervals):
    for dim, pairs in enumerate(intervals):
        indices = [i for pair in pairs for i in range(*pair)]
        tensor = tensor.index_select(dim, torch.tensor(indices, dtype=torch.long))
    return tensor


def is_fsdp_over_tp(mesh, placements, dim):
    cuts = [(p, n) for p, n in zip(placements, mesh, strict=True) if getattr(p, "dim", -1) == dim]
    kinds = [type(placement) for placement, _ in cuts]
    return kinds == [_StridedShard, Shard] and cuts[0][0].split_factor == cuts[1][1]


@settings(max_examples=400)
@given(data=st.data())
def test_intervals_equal_distribute_tensor(data):
    mesh = data.draw(st.lists(st.integers(1, 4), min_size=1, max_size=3))
    shape = data.draw(st.lists(st.integers(1, 29), min_size=1, max_size=3))
    dims = st.integers(0, len(shape) - 1)
    kinds = st.just(Replicate()) | dims.map(Shard) | st.builds(strided, dims, st.integers(1, 4))
    placements = [data.draw(kinds) for _ in mesh]
    assume(not any(is_fsdp_over_tp(mesh, placements, d) for d in range(len(shape))))
    rank = data.draw(st.integers(0, math.prod(mesh) - 1))
    whole = counting(*shape)
    with as_rank(rank, mesh) as devices:
        local = distribute_tensor(whole, devices, placements, src_data_rank=None).to_local()
    intervals = tensorhaul.Sharding(mesh, placements, rank).intervals(shape)
    assert_same_bits(take(whole, intervals), local)


@settings(max_examples=150)
@given(
    mesh=st.tuples(st.integers(1, 2), st.integers(1, 4), st.integers(1, 4)),
    rows=st.integers(1, 40),
    tp_dim=st.integers(0, 1),
    rank=st.integers(0, 31),
)
@example(mesh=(1, 3, 2), rows=13, tp_dim=0, rank=4)
@example(mesh=(1, 3, 2), rows=13, tp_dim=0, rank=5)
def test_intervals_equal_fully_shard_over_tensor_parallelism(mesh, rows, tp_dim, rank):
    rank %= math.prod(mesh)
    whole = counting(rows, 5)
    with as_rank(rank, mesh, ("replica", "dp", "tp")) as devices:
        module = torch.nn.Module()
        cut = distribute_tensor(whole, devices["tp"], [Shard(tp_dim)], src_data_rank=None)
        module.weight = torch.nn.Parameter(cut)
        fully_shard(module, mesh=devices["replica", "dp"] if mesh[0] > 1 else devices["dp"])
        weight = module.weight
        sharding = tensorhaul.Sharding(weight.device_mesh.shape, weight.placements, rank)
        expected = take(whole, sharding.intervals(whole.shape))
        assert expected.flatten().tolist() == weight.to_local().flatten().tolist()


def operation(mesh, rank, placements, shape):
    coordinate = [int(i) for i in torch.unravel_index(torch.tensor(rank), mesh)]
    devices = SimpleNamespace(shape=mesh, get_coordinate=lambda: coordinate)
    parameter = SimpleNamespace(device_mesh=devices, placements=placements, shape=shape)
    return DtensorShardOperation(parameter)


@pytest.fixture(params=["tensor", "slice", "lazy"])
def as_source(request, tmp_path):
    def make(tensor):
        path = tmp_path / "a.safetensors"
        save_file({"t": tensor}, path)
        if request.param == "slice":
            return safe_open(path, "pt").get_slice("t")
        return tensorhaul.open(path)["t"] if request.param == "lazy" else tensor

    return make


ALL = slice(None)
LOW, HIGH, EVEN, ODD = slice(0, 2), slice(2, 4), [0, 2], [1, 3]
HALVES = slice(0, 4), slice(4, 8)
# A mesh, its placements, a shape, and the rows and columns of each rank.
DENSE = [
    ((2,), [Replicate()], (4, 4), [(ALL, ALL)] * 2),
    ((2,), [Shard(0)], (4, 4), [(LOW, ALL), (HIGH, ALL)]),
    ((2,), [strided(0)], (4, 4), [(EVEN, ALL), (ODD, ALL)]),
    ((2, 2), [Shard(0), Shard(1)], (8, 8), [(r, c) for r in HALVES for c in HALVES]),
    ((2, 2), [Shard(0), Shard(0)], (8, 8), [([i, i + 1], ALL) for i in (0, 2, 4, 6)]),
    ((2, 2), [strided(0), Shard(0)], (4, 4), [([i], ALL) for i in (0, 2, 1, 3)]),
    ((2, 2), [Shard(0), strided(1)], (4, 4), [(r, c) for r in (LOW, HIGH) for c in (EVEN, ODD)]),
    ((2, 2), [strided(0), strided(1)], (4, 4), [(r, c) for r in (EVEN, ODD) for c in (EVEN, ODD)]),
    ((2,), [strided(0)], (8, 1), [([0, 1, 4, 5], ALL), ([2, 3, 6, 7], ALL)]),
    ((2,), [strided(0)], (7, 1), [([0, 1, 4, 5], ALL), ([2, 3, 6], ALL)]),
    ((2,), [strided(0, 1)], (4, 1), [(LOW, ALL), (HIGH, ALL)]),
    ((2,), [strided(0, 4)], (2, 3), [(ALL, ALL), ([], ALL)]),
    ((2,), [Shard(0)], (5, 1), [([0, 1, 2], ALL), ([3, 4], ALL)]),
    ((4,), [Shard(0)], (3, 2), [([0], ALL), ([1], ALL), ([2], ALL), ([], ALL)]),
]


@pytest.mark.parametrize(("mesh", "placements", "shape", "parts"), DENSE)
def test_shard_tensor(as_source, mesh, placements, shape, parts):
    whole = counting(*shape)
    source = as_source(whole)
    for rank, (rows, columns) in enumerate(parts):
        cutter = operation(mesh, rank, placements, shape)
        assert_same_bits(cutter.shard_tensor(source), whole[rows][:, columns])
        cast = cutter.shard_tensor(source, None, "cpu", torch.float16)
        assert_same_bits(cast, whole[rows][:, columns].half())


# As above, with the parameter's shape and an expert. The source has 4 rows and 2 columns.
EXPERTS = [
    *(((2,), [Shard(0)], (4, 4, 2), e, [(ALL, ALL), None]) for e in (0, 1)),
    *(((2,), [Shard(0)], (4, 4, 2), e, [None, (ALL, ALL)]) for e in (2, 3)),
    ((2,), [strided(1)], (8, 8, 2), 0, [(LOW, ALL), (HIGH, ALL)]),
    ((2,), [strided(1)], (8, 4, 2), 0, [(EVEN, ALL), (ODD, ALL)]),
    ((2,), [strided(0)], (4, 4, 2), 1, [None, (ALL, ALL)]),
    ((2,), [strided(0)], (4, 4, 2), 2, [(ALL, ALL), None]),
    ((3,), [Shard(2)], (4, 4, 2), 2, [(ALL, [0]), (ALL, [1]), (ALL, [])]),
    ((2, 2), [Shard(0), Shard(1)], (4, 4, 2), 1, [(LOW, ALL), (HIGH, ALL), None, None]),
    ((2, 2), [Shard(-3), Shard(-1)], (4, 4, 2), 1, [(ALL, [0]), (ALL, [1]), None, None]),
]


@pytest.mark.parametrize(("mesh", "placements", "shape", "expert", "parts"), EXPERTS)
def test_shard_tensor_of_one_expert(as_source, mesh, placements, shape, expert, parts):
    whole = counting(4, 2)
    source = as_source(whole)
    for rank, part in enumerate(parts):
        shard = operation(mesh, rank, placements, shape).shard_tensor(source, tensor_idx=expert)
        if part is None:
            assert shard is None
        else:
            assert_same_bits(shard, whole[part[0]][:, part[1]])


def test_shard_tensor_refuses_what_has_no_right_answer():
    half = counting(4, 2)
    with pytest.raises(tensorhaul.UnsupportedError, match="which group"):
        operation((2, 2), 0, [strided(1), Shard(1)], (2, 8, 2)).shard_tensor(half, 0)
    with pytest.raises(ValueError, match="neither all"):
        operation((2,), 0, [strided(1)], (2, 12, 2)).shard_tensor(half, 0)
    with pytest.raises(ValueError, match="no expert 2"):
        operation((2,), 0, [Shard(0)], (2, 4, 2)).shard_tensor(half, 2)
    with pytest.raises(tensorhaul.UnsupportedError, match="Partial"):
        operation((2,), 0, [Partial()], (4, 2))


def test_a_rank_reads_only_its_own_experts(tmp_path):
    split = split_experts(16, 64, 256)
    folder = write_folder(tmp_path, split)
    with as_rank(5, (8,)) as mesh:
        target = {name: blank(t, mesh, [Shard(0)]) for name, t in fuse(split).items()}
        tensorhaul.load_into(target, folder)
        before = bytes_read()
        tensorhaul.load_into(target, folder)
        assert bytes_read() - before < sum(t.nbytes for t in split.values()) / 8 + 80_000
    for name, whole in fuse(split).items():
        assert_same_bits(target[name].to_local(), whole[10:12])


def test_dtensors_that_cannot_be_filled_are_all_listed(tmp_path):
    folder = write_folder(tmp_path, {name: counting(6, 2) for name in "abc"})
    with as_rank(0, (2,)) as mesh:
        lying = {"shape": torch.Size([6, 2]), "stride": (2, 1)}
        target = {
            "a": DTensor.from_local(torch.zeros(6, 2), mesh, [Partial()]),
            "b": DTensor.from_local(torch.zeros(2, 2), mesh, [Shard(0)], **lying),
            "c": blank(counting(6, 2), mesh, [Shard(0)]).to("meta"),
        }
        with pytest.raises(tensorhaul.Error, match=r"(?s)'a'.*Partial.*'b'.*local shape.*to_empty"):
            tensorhaul.load_into(target, folder)
        # This rank's three rows would fit.
        with pytest.raises(ValueError, match=r"\[6, 2\].*\[5, 2\]"):
            tensorhaul.load_into({"a": blank(counting(5, 2), mesh, [Shard(0)])}, folder)


@pytest.mark.parametrize("rows", [3, 5, 8, 13])
def test_dcp_load_takes_strided_shards_from_their_placements(tmp_path, rows):
    whole = counting(rows, 2)
    reader = tensorhaul.dcp.HuggingFaceStorageReader(write_folder(tmp_path, {"a": whole}))
    for rank in range(6):
        for placements in [strided(0), Shard(0)], [strided(0), Replicate()]:
            with as_rank(rank, (3, 2)) as mesh:
                expected = take(
                    whole, tensorhaul.Sharding((3, 2), placements, rank).intervals(whole.shape)
                )
                local = torch.zeros_like(expected)
                target = DTensor.from_local(
                    local, mesh, placements, shape=whole.shape, stride=(2, 1)
                )
                dcp.load({"a": target}, storage_reader=reader, no_dist=True)
            assert_same_bits(local, expected)
