"""`tensorhaul shard`, and `convert` under torchrun."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time

import pytest
import torch
from rank_support import fuse, split_experts, write_fp8
from safetensors.torch import load_file, save_file

import tensorhaul
from support import ROOT, assert_same_bits, assert_same_tensors, bytes_read, cli, write_folder
from support.mock_server import free_port
from support.quantized import CASES, mxfp4
from tensorhaul import Replicate, Shard, StridedShard


def shard(source, destination, mesh, plan, *more, **options):
    path = destination.parent / "plan.json"
    path.write_text(json.dumps(plan))
    return cli("shard", source, destination, "--mesh", mesh, "--plan", path, *more, **options)


def rank_file(folder, rank, ranks):
    return folder / f"rank-{rank:05}-of-{ranks:05}.safetensors"


def part(tensor, mesh, placements, rank):
    for dim, pairs in enumerate(
        tensorhaul.Sharding(mesh, placements, rank).intervals(tensor.shape)
    ):
        indices = [i for pair in pairs for i in range(*pair)]
        tensor = tensor.index_select(dim, torch.tensor(indices, dtype=torch.long))
    return tensor


# A shape, a rule as people write it, and what that means.
RULES = {
    "rows": ((13, 5), ["Shard(0)", "R"], [Shard(0), Replicate()]),
    "columns": ((1500, 1001), {"tp": "shard(dim=-1)"}, [Replicate(), Shard(1)]),
    "both": ((5, 700, 900), ["S(2)", "StridedShard(1, 2)"], [Shard(2), StridedShard(1, 2)]),
    "fsdp": ((13, 2), ["_StridedShard(dim=0, sf=2)", "Shard(0)"], [StridedShard(0, 2), Shard(0)]),
    "few": ((2, 3), {"dp": "Shard(0)"}, [Shard(0), Replicate()]),
    "empty": ((0, 4), {"tp": "Shard(1)"}, [Replicate(), Shard(1)]),
    "scalar": ((), "Replicate()", [Replicate(), Replicate()]),
}


@pytest.fixture
def source(tmp_path):
    saved = {name: torch.randn(rule[0]) for name, rule in RULES.items()} | {"other": torch.ones(3)}
    write_folder(tmp_path / "in", saved, config={"model_type": "x"})
    (tmp_path / "in/tokenizer.json").write_text("{}")
    return tmp_path / "in", saved


def test_each_rank_gets_its_part_and_the_folder_opens_whole(source, tmp_path):
    folder, saved = source
    out, plan = tmp_path / "out", {name: rule[1] for name, rule in RULES.items()}
    before = bytes_read()
    shard(folder, out, "dp=3, tp=2", plan, "--dtype", "bf16", "--max-memory", "4MB")
    # A child's reads count as its parent's once it has ended.
    assert bytes_read() - before < 1.1 * sum(tensor.nbytes for tensor in saved.values())
    saved = {name: tensor.bfloat16() for name, tensor in saved.items()}
    for rank in range(6):
        expected = {name: part(saved[name], (3, 2), r[2], rank) for name, r in RULES.items()}
        assert_same_tensors(load_file(rank_file(out, rank, 6)), saved | expected)
    assert_same_tensors(tensorhaul.load(out), saved)
    assert (out / "tokenizer.json").exists()
    with pytest.warns(UserWarning, match="one rank's parts"):
        assert tensorhaul.open(rank_file(out, 0, 6))["rows"].shape == (5, 5)

    shard(out, tmp_path / "again", "tp=2", {"rows": "Shard(1)"})
    assert_same_tensors(tensorhaul.load(tmp_path / "again"), saved)
    rank_file(out, 4, 6).replace(rank_file(out, 5, 6))
    with pytest.raises(FileNotFoundError, match="rank 4 of 6 is missing"):
        tensorhaul.open(out)
    rank_file(out, 4, 6).symlink_to(rank_file(out, 3, 6))
    with pytest.raises(tensorhaul.CorruptError, match="is not rank 4"):
        tensorhaul.open(out)
    shard(folder, out, "2", {"rows": ["Shard(0)"], "*": "Replicate"}, "--force")
    assert len(list(out.glob("*.safetensors"))) == 2


def test_more_ranks_than_open_files(tmp_path):
    saved = {"a": torch.randn(100, 3)}
    folder = write_folder(tmp_path / "in", saved)
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))}
    shard(folder, tmp_path / "out", "dp=40", {"a": "Shard(0)"}, **limit)
    assert_same_tensors(tensorhaul.load(tmp_path / "out"), saved)


@pytest.mark.parametrize(
    ("mesh", "plan", "words"),
    [
        ("tp=0", {}, "not a mesh"),
        ("tp=2,tp=2", {}, "not a mesh"),
        ("a=1000,b=1000", {}, "from 1 to"),
        ("tp=2", [], "a plan is an object"),
        ("tp=2", {"row": "Shard(0)"}, "matches no tensor; "),
        ("tp=2", {"r*": "R", "rows": "Shard(0)"}, "narrower pattern first"),
        ("tp=2", {"rows": "Partial()"}, "which is not"),
        ("tp=2", {"rows": "Shard(2)"}, "'rows': cannot shard dimension 2"),
        ("tp=2", {"rows": {"dp": "Shard(0)"}}, "the mesh has 'tp'"),
        ("dp=2,tp=2", {"rows": ["Shard(0)"]}, "one placement for each"),
    ],
)
def test_a_bad_plan_writes_nothing(tmp_path, mesh, plan, words):
    folder = write_folder(tmp_path / "in", {"rows": torch.ones(4, 2)})
    assert words in shard(folder, tmp_path / "out", mesh, plan, status=2).stderr
    assert sorted(os.listdir(tmp_path)) == ["in", "plan.json"]


@pytest.mark.parametrize(
    "place",
    [
        {"shape": [4], "intervals": [[[1, 3]]]},
        {"shape": [4], "intervals": [[[3, 5]]]},
        {"shape": [5], "intervals": [[[2, 4]]]},
        {"shape": [4], "intervals": [[[2, 3]]]},
        {"shape": [-4], "intervals": []},
        7,
    ],
)
def test_a_false_place_is_refused(tmp_path, place):
    for rank, entry in enumerate([{"shape": [4], "intervals": [[[0, 2]]]}, place]):
        record = {"version": 1, "mesh": [2], "rank": rank, "tensors": {"a": entry}}
        metadata = {"tensorhaul.shard": json.dumps(record)}
        save_file({"a": torch.ones(2)}, rank_file(tmp_path, rank, 2), metadata)
    with pytest.raises(tensorhaul.CorruptError, match="'a'"):
        tensorhaul.open(tmp_path)


def test_replicas_are_compared_when_they_are_read_and_not_on_opening(tmp_path):
    write_folder(tmp_path / "in", {"w": torch.randn(1000, 1000)})
    shard(tmp_path / "in", tmp_path / "out", "dp=2", {"w": "Replicate()"})
    with rank_file(tmp_path / "out", 1, 2).open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\xff" * 4)
    before = bytes_read()
    checkpoint = tensorhaul.open(tmp_path / "out")
    assert bytes_read() - before < 100_000
    with pytest.raises(tensorhaul.CorruptError, match=r"'w'.*different values"):
        checkpoint["w"].read()
    assert "different values" in cli("verify", tmp_path / "out", status=1).stdout


def test_the_first_version_still_opens():
    expected = {"a": torch.arange(12.0).reshape(4, 3), "b": torch.arange(3)}
    assert_same_tensors(tensorhaul.load(ROOT / "tests/data/sharded-v1"), expected)


@pytest.mark.filterwarnings("ignore:.*one rank's parts")
@pytest.mark.parametrize("name", [*CASES, "even mxfp4"])
def test_a_quantized_weight_is_cut_rightly_or_refused(tmp_path, name):
    case = CASES.get(name, lambda: mxfp4((4, 6, 128)))()
    folder = case.write(tmp_path / "in")
    whole = tensorhaul.load(folder, dtype="f32")[case.name]
    for dim in range(whole.ndim):
        out = tmp_path / str(dim)
        (tmp_path / "plan.json").write_text(json.dumps({case.name: f"Shard({dim})"}))
        command = ["tensorhaul", "shard", folder, out, "--mesh=2", "--plan", tmp_path / "plan.json"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode != 0:
            assert "--dequantize" in result.stderr
            assert name not in ("even mxfp4", "fp8 scalar")
            continue
        assert_same_bits(tensorhaul.load(out, dtype="f32")[case.name], whole)
        for rank in range(2):
            own = tensorhaul.load(rank_file(out, rank, 2), dtype="f32")[case.name]
            assert_same_bits(own, part(whole, 2, [Shard(dim)], rank))


@pytest.mark.filterwarnings("ignore:.*one rank's parts")
def test_quantized_experts_are_fused_and_sharded_at_once(tmp_path):
    fused = fuse(write_fp8(tmp_path / "in", split_experts(3, 8, 7), (4, 3)))
    plan = {"*gate_up_proj": ["Shard(0)", "StridedShard(1, 2)"]}
    shard(tmp_path / "in", tmp_path / "out", "ep=2,tp=2", plan, "--experts", "fused")
    assert_same_tensors(tensorhaul.load(tmp_path / "out", dtype="f32"), fused)
    name = "mlp.experts.gate_up_proj"
    own = tensorhaul.open(rank_file(tmp_path / "out", 1, 4))[name].read("f32")
    assert_same_bits(own, part(fused[name], (2, 2), [Shard(0), StridedShard(1, 2)], 1))
    result = shard(tmp_path / "in", tmp_path / "no", "2,3", plan, "--experts", "fused", status=2)
    assert "inside a block" in result.stderr


ENVIRONMENT = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT / "python")}


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_torchrun_writes_the_same_files(source, tmp_path):
    options = ["--dtype", "f16", "--max-shard-size", "1kB"]
    cli("convert", source[0], tmp_path / "alone", *options)
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [*launch, "-m", "tensorhaul", "convert", source[0], tmp_path / "together", *options]
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *command],
        env=ENVIRONMENT,
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stdout.count("Wrote")) == (0, 1), result.stderr
    assert files_of(tmp_path / "together") == files_of(tmp_path / "alone")
    assert sorted(os.listdir(tmp_path)) == ["alone", "in", "together"]


class Rank:
    """The native program, with this test as its relay."""

    def __init__(self, rank, size, *arguments):
        self.channel, theirs = socket.socketpair()
        self.channel.settimeout(60)
        with theirs:
            self.process = subprocess.Popen(
                ["tensorhaul", "convert", *arguments],
                env=os.environ | {"TENSORHAUL_TEAM": f"{rank} {size} {theirs.fileno()}"},
                pass_fds=[theirs.fileno()],
                stderr=subprocess.PIPE,
                text=True,
            )

    def end(self):
        self.channel.close()
        return self.process.communicate(timeout=60)[1]


def exchange(ranks):
    words = b"".join(rank.channel.recv(4096) for rank in ranks)
    for rank in ranks:
        rank.channel.sendall(words)


def test_files_are_balanced_and_published_only_when_all_are_written(tmp_path):
    saved = {f"t{i}": torch.ones(size << 10) for i, size in enumerate([9, 1, 4, 4, 5, 4])}
    folder = write_folder(tmp_path / "in", saved)
    ranks = [Rank(rank, 3, folder, tmp_path / "out", "--max-shard-size=1") for rank in range(3)]
    exchange(ranks)
    exchange(ranks)
    for rank in ranks:
        assert rank.channel.recv(4096) == b"written\0"
        with open(f"/proc/{rank.process.pid}/io") as counters:
            assert 36 << 10 < int(counters.read().split()[3]) < 38 << 10
    assert not (tmp_path / "out").exists()
    assert all("another rank failed or died" in rank.end() for rank in ranks)
    assert os.listdir(tmp_path) == ["in"]


def test_ranks_with_different_options_are_refused(source, tmp_path):
    ranks = [
        Rank(i, 2, source[0], tmp_path / "out", f"--dtype={d}")
        for i, d in enumerate(["f16", "bf16"])
    ]
    exchange(ranks)
    assert all("different outputs" in rank.end() for rank in ranks)
    assert os.listdir(tmp_path) == ["in"]


def test_nothing_is_published_if_a_rank_is_killed(tmp_path):
    # Sparse, and large enough that the kill comes first.
    size = 1 << 29
    entries = {
        name: {"dtype": "U8", "shape": [size], "data_offsets": [i * size, (i + 1) * size]}
        for i, name in enumerate("ab")
    }
    header = json.dumps(entries).encode()
    with (tmp_path / "in.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + 2 * size)
    command = ["convert", tmp_path / "in.safetensors", tmp_path / "out", "--max-shard-size=1"]
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    first, second = (
        subprocess.Popen(
            [sys.executable, "-m", "tensorhaul", *command], env=ENVIRONMENT | world | {"RANK": rank}
        )
        for rank in "01"
    )
    try:
        while not list(tmp_path.glob(".tensorhaul-tmp-*/new/model-00002*")):
            assert second.poll() is None
            time.sleep(0.002)
        second.send_signal(signal.SIGKILL)
        assert first.wait(timeout=120) == 2
    finally:
        for process in first, second:
            process.kill()
            process.wait()
    assert os.listdir(tmp_path) == ["in.safetensors"]
