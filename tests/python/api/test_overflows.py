"""A cast that turns finite values into others says how many, and where."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

import tensorhaul
from support import ROOT, assert_same_bits, cli, random_bits
from support.quantized import block_fp8


@pytest.fixture
def file(tmp_path):
    big = torch.zeros(700, 1301)
    big[::100, 5], big[3, 3], big[4, 4], big[-1, -1] = -7e4, torch.inf, torch.nan, 65520
    save_file({"big": big, "fits": torch.tensor([65519.0, -torch.inf])}, tmp_path / "a.safetensors")
    return tmp_path / "a.safetensors"


WORDS = "the cast to float16 overflowed, and these values became infinite: 8 in tensor 'big'"


@pytest.mark.parametrize("output", ["b.safetensors", "b.pt", "folder"])
def test_convert(file, output, tmp_path):
    said = cli("convert", file, tmp_path / output, "--dtype", "f16", "--max-memory", "8MB").stderr
    assert said.endswith(WORDS + "\n")
    assert_same_bits(tensorhaul.load(tmp_path / output)["big"], load_file(file)["big"].half())


def test_shard(file, tmp_path):
    (tmp_path / "plan.json").write_text('{"big": "Shard(1)"}')
    plan = ["--mesh", "tp=3", "--plan", tmp_path / "plan.json"]
    assert cli("shard", file, tmp_path / "out", *plan, "--dtype", "f16").stderr.count(WORDS) == 1


@pytest.mark.full
def test_the_first_rank_reports_what_another_wrote(tmp_path):
    tensors = {"a": torch.zeros(9), "b": torch.full((8,), 1e5)}
    save_file(tensors, tmp_path / "a.safetensors")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    options = ["--dtype", "f16", "--max-shard-size", "20"]
    command = [*launch, "-m", "tensorhaul", "convert", "a.safetensors", "out", *options]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT / "python")}
    done = subprocess.run(command, cwd=tmp_path, env=loopback, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("8 in tensor 'b'") == 1


def test_loads(file):
    transposed = torch.empty(1301, 700, dtype=torch.float16).T
    for load in (
        lambda: tensorhaul.load(file, dtype="f16"),
        lambda: tensorhaul.open(file)["big"].read(torch.float16),
        lambda: tensorhaul.load_into({"big": transposed}, file),
    ):
        with pytest.warns(UserWarning, match=WORDS + "$") as caught:
            load()
        assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        tensorhaul.load(file, dtype="bf16")
        with pytest.raises(UserWarning, match=WORDS):
            tensorhaul.load(file, dtype="f16")


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (torch.float64, torch.float32),
        (torch.float64, torch.bfloat16),
        (torch.float32, torch.bfloat16),
        (torch.int32, torch.float16),
        (torch.bfloat16, torch.float16),
        (torch.float16, torch.float8_e5m2),
        (torch.float16, torch.float8_e5m2fnuz),
        (torch.float16, torch.float8_e4m3fnuz),
        (torch.float16, torch.float8_e4m3fn),
    ],
)
def test_the_count_is_torchs(source, target, tmp_path):
    values = random_bits((200_003,), source)
    save_file({"x": values}, tmp_path / "a.safetensors")
    if target == torch.float8_e4m3fn:
        lost = values.abs() > 464
    else:
        lost = ~values.to(target).double().isfinite()
    count = (lost & values.double().isfinite()).sum()
    with pytest.warns(UserWarning, match=f": {count} in tensor 'x'$"):
        tensorhaul.open(tmp_path / "a.safetensors")["x"].read(target)


def test_dequantizing_to_float16(tmp_path):
    case = block_fp8((9, 14), (4, 3))
    case.tensors[case.name + "_scale_inv"][1, 2] = 1e5
    source = case.write(tmp_path / "in")
    said = cli("convert", source, tmp_path / "out", "--dequantize=f16").stderr
    count = tensorhaul.load(tmp_path / "out")[case.name].isinf().sum()
    assert count > 0
    assert f"{count} in tensor '{case.name}'" in said
