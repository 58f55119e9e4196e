import json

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
