"""Saves to which every rank gives a part. Each `on_` function runs on every rank."""

import collections
import itertools
import os
import resource
import signal
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from rank_support import assert_gathers_to, blank, run_ranks
from safetensors.torch import load_file
from torch import nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import tensorhaul
from support import ROOT, assert_same_tensors, random_bits, read_folder
from tensorhaul import PerRank, _core


def spread(tensor, mesh, placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def data_sizes(folder):
    return [path.stat().st_size for path in sorted(folder.glob("*.distcp"))]


def on_every_placement(folder):
    warnings.filterwarnings("error", module=__name__)
    # Slabs are then small, so each tensor is sent in several rounds.
    _core.treat_all_jobs_as_large(True)
    warnings.filterwarnings("ignore", ".*infinit")
    line, grid = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    cuts = Replicate(), Shard(0), Shard(1), Shard(2)
    strided = [[_StridedShard(dim, split_factor=2)] for dim in (0, 2)]
    layouts = [(line, one) for one in [*([cut] for cut in cuts), *strided]]
    layouts += [(grid, pair) for pair in itertools.product(cuts, cuts)]
    dtypes = itertools.cycle([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.uint8])
    expected, state = {}, {}
    for number, ((mesh, placements), shape) in enumerate(
        itertools.product(layouts, [(13, 5, 9), (2, 1, 3), (0, 3, 2)])
    ):
        name = f"t{number}"
        expected[name] = random_bits(shape, next(dtypes))
        state[name] = spread(expected[name], mesh, placements)
    expected |= {"single": torch.tensor(2.5), "plain": torch.randn(3, 50).T}
    state |= {"single": spread(expected["single"], line, [Replicate()]), "plain": expected["plain"]}
    expected["half"] = torch.randn(5, 3)
    state["half"] = spread(expected["half"], DeviceMesh("cpu", [3, 1]), [Shard(0)])

    tensorhaul.save(state, folder / "dcp", "dcp")
    whole = {name: torch.empty_like(tensor) for name, tensor in expected.items()}
    dcp.load(whole, checkpoint_id=folder / "dcp")
    assert_same_tensors(whole, expected)
    assert_same_tensors(tensorhaul.load(folder / "dcp"), expected)
    for shares_files in "10":
        os.environ["TENSORHAUL_SHARED_FILES"] = shares_files
        tensorhaul.save(state, folder / shares_files, max_shard_size=20_000)
        assert_same_tensors(read_folder(folder / shares_files), expected)
        tensorhaul.save_async(state, folder / "one.safetensors", dtype="float16").result()
        halves = {n: t.half() if t.is_floating_point() else t for n, t in expected.items()}
        assert_same_tensors(load_file(folder / "one.safetensors"), halves)


def test_every_placement_in_every_format(tmp_path):
    run_ranks(4, on_every_placement, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["0", "1", "dcp", "one.safetensors"]


def on_replicas(folder):
    mesh = init_device_mesh("cpu", (3,))
    state = {f"r{i}": torch.randn(100 + 10 * i, 250) for i in range(12)}
    state["sharded"] = spread(torch.randn(301, 250), mesh, [Shard(0)])
    state["tied"], state["also"] = state["sharded"].detach(), state["r3"].detach()
    tensorhaul.save(state, folder, "dcp")
    loaded = {name: blank(tensor, mesh, [Shard(1)]) for name, tensor in state.items()}
    dcp.load(loaded, checkpoint_id=folder)
    assert_gathers_to(
        loaded, {n: t.full_tensor() if n in ("tied", "sharded") else t for n, t in state.items()}
    )


def test_replicas_and_ties_are_written_once_and_evenly(tmp_path):
    run_ranks(3, on_replicas, tmp_path)
    sizes = data_sizes(tmp_path)
    assert 1 < sum(sizes) / (1000 * (1860 + 301)) < 1.01
    assert len(sizes) == 3
    assert max(sizes) < 1.1 * min(sizes)


def on_disagreeing(folder):
    rank, world = dist.get_rank(), dist.group.WORLD
    mesh = init_device_mesh("cpu", (2,))
    own_mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))["dp"]
    large = torch.zeros(300_000)
    large[123_456] = rank
    tensorhaul.save({"old": {"a", "b", "c"}}, folder, group=world)
    cases = [
        ({"x": rank}, "differ between the ranks: 'x'.*PerRank"),
        ({"x": {"y": (1, [2.0, rank])}}, "differ between the ranks: 'x.y'"),
        ({"x": (large,)}, "differ between the ranks: 'x'"),
        ({"x": large}, "differ between the ranks: 'x'"),
        ({"x": spread(large, own_mesh, [Shard(0)])}, "differ between the ranks: 'x'"),
        ({"x": torch.zeros(2 + rank)}, r"\[2\] on rank 0, but float32 \[3\] on rank 1"),
        ({"x": large if rank else 1}, "different kinds of value as 'x'"),
        ({"x": {"y": 1} if rank else None}, "different kinds of value as 'x'"),
        ({"x": spread(large, mesh, [Shard(0)])} if rank else {}, "'x'.*has a hole"),
        ({"x": spread(large, mesh, [Shard(0)]) if rank else large}, "'x'.*overlap"),
        ({"x": collections.deque([nn.Linear(1, 1)])}, "'x' is a deque that holds modules"),
        ({"x": {"at": {f"shard-{rank}": 1}}}, "other keys or lengths on other ranks: 'x.at'"),
        ({"x": collections.Counter([rank])}, "other keys or lengths on other ranks: 'x'"),
        ({"x": [large] * (1 + rank)}, "other keys or lengths on other ranks: 'x'"),
        ({"x": torch.optim.SGD([torch.zeros(1 + rank)])}, "other keys or lengths"),
        ({"x": DTensor.from_local(large, mesh, [Partial()])}, "'x'.*Partial"),
        ({"x": (lambda: 1) if rank else 1}, "'x'.*no importable name"),
        ({"x": torch.empty(2, device="meta" if rank else "cpu")}, "meta device"),
    ]
    for save in tensorhaul.save, tensorhaul.save_async:
        for state, words in cases:
            with pytest.raises(tensorhaul.Error, match=words):
                save(state, folder, "dcp", group=world)
    with pytest.raises(tensorhaul.InvalidArgumentError, match="different outputs"):
        tensorhaul.save({"x": 1}, f"{folder}{rank}", group=world)
    with pytest.raises(tensorhaul.UnsupportedError, match=r"torch.save file"):
        tensorhaul.save({"x": 1}, folder / "a.pt", group=world)
    alone = [DeviceMesh("cpu", [one]) for one in range(2)][rank]
    with pytest.raises(tensorhaul.InvalidArgumentError, match="group="):
        tensorhaul.save({"x": spread(large, alone, [Shard(0)])}, folder)
    assert tensorhaul.load(folder) == {"old": {"a", "b", "c"}}


def test_ranks_that_disagree_fail_together_and_change_nothing(tmp_path):
    run_ranks(2, on_disagreeing, tmp_path / "run")
    assert os.listdir(tmp_path) == ["run"]


def on_own_values(folder):
    rank = dist.get_rank()
    state = {"data": PerRank({"seen": [rank] * rank, rank: torch.full([rank + 1], rank)})}
    state["stages"] = {rank: torch.tensor(rank)} if rank else {}
    tensorhaul.save(state, folder)
    fresh = {"data": PerRank({}), "stages": {}}
    tensorhaul.restore(fresh, folder)
    value = fresh["data"].value
    assert (value["seen"], value[rank].tolist()) == ([rank] * rank, [rank] * (rank + 1))
    assert fresh["stages"] == {1: 1, 2: 2}
    with pytest.raises(tensorhaul.NoSuchTensorError, match="lacks 'more'"):
        tensorhaul.restore(fresh | ({"more": 1} if rank == 1 else {}), folder)


def test_each_rank_gets_its_own_values_back(tmp_path):
    run_ranks(3, on_own_values, tmp_path)


def on_running_statistics(folder):
    rank, world = dist.get_rank(), dist.group.WORLD
    model = nn.BatchNorm1d(3)
    wrapped = nn.parallel.DistributedDataParallel(model)
    wrapped(torch.randn(4, 3) + rank)
    with warnings.catch_warnings(action="error"):
        tensorhaul.save({"m": wrapped}, folder / "ddp", "dcp", group=world)
    with pytest.warns(UserWarning, match=r"buffers differ.*'m.running_mean'"):
        tensorhaul.save({"m": model}, folder / "bare", "dcp", group=world)
    for name in ("ddp", "bare") if rank == 0 else ():
        assert_same_tensors(tensorhaul.load(folder / name)["m"], model.state_dict())


def test_buffers_are_the_first_ranks(tmp_path):
    run_ranks(2, on_running_statistics, tmp_path)


def on_a_full_disk(folder, failing):
    mesh = init_device_mesh("cpu", (3,))
    old, new = ({"w": spread(torch.randn(900, 300), mesh, [Shard(1)])} for _ in range(2))
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    _core.treat_all_jobs_as_large(True)
    for format in "dcp", "safetensors":
        path = folder / format
        tensorhaul.save(old, path, format)
        if dist.get_rank() == failing:
            resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, resource.RLIM_INFINITY))
        with pytest.raises(tensorhaul.StorageError, match="File too large"):
            tensorhaul.save(new, path, format)
        future = tensorhaul.save_async(new, path, format)
        if dist.get_rank() == 2:
            assert isinstance(future.exception(), tensorhaul.StorageError)
        with pytest.raises(tensorhaul.StorageError, match=r"earlier save to .*File too large"):
            tensorhaul.save_async(new, path, format)
        resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
        assert_gathers_to(old, tensorhaul.load(path))
        dist.barrier()
        tensorhaul.save(new, path, format)
        assert_gathers_to(new, tensorhaul.load(path))


@pytest.mark.parametrize("failing", [0, 1])
def test_a_write_that_fails_on_one_rank_fails_on_all(tmp_path, failing):
    run_ranks(3, on_a_full_disk, tmp_path, failing)
    assert sorted(os.listdir(tmp_path)) == ["dcp", "safetensors"]


def on_a_subgroup(folder):
    group = dist.new_group([1, 2])
    mesh = DeviceMesh("cpu", [1, 2])
    whole = torch.randn(5, 3)
    if dist.get_rank() > 0:
        state = {"w": spread(whole, mesh, [Shard(0)]), "own": PerRank(dist.get_rank())}
        tensorhaul.save(state, folder, group=group)
        fresh = {"w": blank(whole, mesh, [Shard(1)]), "own": PerRank(None)}
        tensorhaul.restore(fresh, folder, group=group)
        assert fresh.pop("own").value == dist.get_rank()
        assert_gathers_to(fresh, {"w": whole})


def test_a_group_saves_without_the_other_ranks(tmp_path):
    run_ranks(3, on_a_subgroup, tmp_path)


def on_damage_that_no_rank_reads_whole(folder):
    mesh = init_device_mesh("cpu", (3,))
    whole = torch.randn(30, 30)
    run = tensorhaul.CheckpointManager(folder)
    for step in 1, 2:
        run.save(step, {"w": spread(whole * step, mesh, [Shard(0)]), "step": step})
    run.wait()
    if dist.get_rank() == 0:
        file = folder / "step-2/__1_0.distcp"
        file.write_bytes(
            file.read_bytes().replace((2 * whole)[15, 25:].numpy().tobytes(), bytes(20))
        )
    dist.barrier()
    state = {"w": blank(whole, mesh, [Shard(1)]), "step": 0}
    with pytest.warns(UserWarning, match=r"step 2 cannot be restored.*checksum"):
        assert run.restore(state) == state.pop("step") == 1
    assert_gathers_to(state, {"w": whole})


def test_all_ranks_fall_back_from_damage_even_after_resharding(tmp_path):
    run_ranks(3, on_damage_that_no_rank_reads_whole, tmp_path)


def on_restoring_the_kept_run():
    model = nn.Linear(2, 3, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    state = {"model": model, "optimizer": optimizer, "own": PerRank(None), "counts": {}}
    assert tensorhaul.CheckpointManager(ROOT / "tests/data/run-v1").restore(state) == 7
    assert torch.equal(model.weight, torch.arange(6.0).view(3, 2) - 0.5)
    assert torch.equal(optimizer.state[model.weight]["momentum_buffer"], torch.ones(3, 2))
    assert (optimizer.param_groups[0]["lr"], state["counts"]) == (0.5, {3: "three"})
    return state["own"].value


def test_a_run_that_the_first_version_saved_is_still_restored():
    assert run_ranks(2, on_restoring_the_kept_run) == [0, 1]
