import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import tensorhaul
from support import ROOT, cli, random_bits
from support.architectures import tiny_llama


def edit(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def plant_infinity(folder):
    edit(folder, lambda tensors: tensors | {"model.norm.weight": torch.full((16,), -torch.inf)})


def drop_layer(folder):
    edit(folder, lambda tensors: {k: v for k, v in tensors.items() if ".layers.1." not in k})


def add_files(folder):
    (folder / "original").mkdir()
    torch.save({"w": torch.ones(1)}, folder / "original/consolidated.00.pth")
    torch.save({"w": torch.ones(1)}, folder / "optimizer.pt")


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (plant_infinity, "'model.norm.weight' holds 16 infinite values"),
        (drop_layer, "lacks 1 of those layers"),
        (add_files, "'optimizer.pt', 'original/consolidated.00.pth'"),
    ],
)
def test_a_doubt_is_a_warning_and_with_strict_a_finding(damage, words, tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    assert cli("verify", tmp_path, "--strict").stdout.startswith("ok: 21 tensors")
    damage(tmp_path)
    lenient = json.loads(cli("verify", tmp_path, "--json").stdout)
    assert (lenient["ok"], lenient["problems"]) == (True, [])
    assert [words in warning for warning in lenient["warnings"]] == [True]
    assert words in cli("verify", tmp_path, "--strict", status=1).stdout
    strict = tensorhaul.verify(tmp_path, strict=True)
    assert not strict and (strict.problems, strict.warnings) == (lenient["warnings"], [])


def test_infinities_of_every_dtype_are_counted(tmp_path):
    names = ["float16", "bfloat16", "float32", "float64", "float8_e5m2"]
    tree = {name: random_bits([30_000], getattr(torch, name)) for name in names}
    for tensor in tree.values():
        tensor[[0, 4097, -1]] = torch.tensor(-torch.inf).to(tensor.dtype)
    torch.save(tree, tmp_path / "a.pt")
    expected = {name: tensor.double().isinf().sum().item() for name, tensor in tree.items()}
    assert tensorhaul.verify(tmp_path / "a.pt").infinities == expected


def test_the_usual_checkpoints_raise_no_doubt(tmp_path):
    model = tiny_llama(tie_word_embeddings=True)
    model.save_pretrained(tmp_path / "hf", max_shard_size="4kB")
    tensorhaul.save({"model": model, "step": 1}, tmp_path / "dcp", format="dcp")
    kept = [ROOT / "tests/data" / f"{name}-v1" for name in ("dcp", "sharded")]
    kept += [ROOT / "tests/data" / f"{name}-v1/folder" for name in ("fp8", "safetensors")]
    shard = min((tmp_path / "hf").glob("model-0*"))
    for path in (
        tmp_path / "hf",
        f"{tmp_path}/hf/",
        shard,
        tmp_path / "dcp",
        ROOT / "samples/tiny-fp8",
        *kept,
    ):
        assert tensorhaul.verify(path, strict=True).problems == []


RUNS = ROOT / "tests/data/trainers"


@pytest.mark.parametrize("name", ["zero2-bf16", "universal2", "universal3", "megatron-llama"])
def test_a_healthy_run_raises_no_doubt(name):
    assert tensorhaul.verify(RUNS / name / "run", strict=True).problems == []


def test_the_moments_of_a_deepspeed_run_are_checked(tmp_path):
    run = shutil.copytree(RUNS / "zero2-bf16/run", tmp_path / "run")
    [file] = run.glob("*/*rank_1_*optim_states.pt")
    name = next(name for name in tensorhaul.open(file) if name.endswith("exp_avg_sq"))
    moments = tensorhaul.open(file)[name].read().numpy().tobytes()
    file.write_bytes(file.read_bytes().replace(moments, b"\xff" * len(moments)))
    report = tensorhaul.verify(run)
    assert file.name in report.problems[0] and list(report.nans) == [f"{file.name}:{name}"]


def test_megatrons_common_file_is_checked(tmp_path):
    run = shutil.copytree(RUNS / "megatron-llama/run", tmp_path / "run")
    [file] = run.glob("*/common.pt")
    file.write_bytes(file.read_bytes()[:100])
    assert "common.pt" in tensorhaul.verify(run).problems[0]
    assert "common.pt" in tensorhaul.inspect(run).warnings[0]
