"""Files and paths as people have them."""

import json
import math
import os
import shutil
import tarfile

import pytest
import torch
from safetensors.torch import load_file

import tensorhaul
from support import ROOT, assert_same_tensors, cli, write_folder

SAMPLE = ROOT / "samples/tiny-fp8"
FOREIGN = ROOT / "tests/data/foreign"
TENSORS = {"a": torch.arange(12.0).view(4, 3), "b": torch.arange(10).view(5, 2)}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16"]


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_config_with_a_bom_crlf_other_case_and_infinity(encoding, tmp_path):
    model = shutil.copytree(SAMPLE, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["quantization_config"] |= {"quant_method": "FP8", "fmt": "E4M3"}
    config |= {"dtype": "Float16", "time_step_limit": [0.0, math.inf], "author": "Zoë"}
    text = json.dumps(config, indent=2, ensure_ascii=False)
    (model / "config.json").write_text(text, encoding=encoding, newline="\r\n")
    name = "model.layers.0.mlp.up_proj.weight"
    expected = {name: tensorhaul.open(SAMPLE)[name].read(torch.float16)}
    cli("convert", model, tmp_path / "out", "--dequantize", "--include", name)
    assert_same_tensors(load_file(tmp_path / "out/model.safetensors"), expected)
    del config["quantization_config"]
    assert json.loads((tmp_path / "out/config.json").read_text(encoding="utf-8")) == config


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_plan_with_a_bom_crlf_and_other_case(encoding, tmp_path):
    text = json.dumps({"a": {"tp": "SHARD( 0 )"}, "*": "replicate"}, indent=2)
    (tmp_path / "plan.json").write_text(text, encoding=encoding, newline="\r\n")
    plan = ["--mesh", "tp=2", "--plan", tmp_path / "plan.json"]
    cli("shard", FOREIGN / "zip.pt", tmp_path / "out", *plan)
    second = load_file(tmp_path / "out/rank-00001-of-00002.safetensors")
    assert_same_tensors(second, {"a": TENSORS["a"][2:], "b": TENSORS["b"]})


@pytest.mark.parametrize("parent", ["mon modèle [1] {x} 模型", os.fsdecode(b"mod\xe8le")])
@pytest.mark.parametrize(
    ("name", "format", "entrance"),
    [
        ("é 1.safetensors", "safetensors", ""),
        ("É 1.PT", "torch", ""),
        ("é 1/", "safetensors", ""),
        ("é 1/", "safetensors", "model.safetensors.index.json"),
        ("é 1/", "dcp", ""),
        ("é 1/", "dcp", ".metadata"),
    ],
)
def test_spaces_accents_and_trailing_slashes(parent, name, format, entrance, tmp_path):
    path = f"{tmp_path}/{parent}/{name}"
    tensorhaul.save({"old": torch.ones(1)}, path, format)
    cli("convert", f"{FOREIGN}/dcp/", path, "--to", format, "--force")
    assert_same_tensors(tensorhaul.load(path + entrance), TENSORS)
    cli("diff", path + entrance, FOREIGN / "zip.pt")
    assert os.listdir(tmp_path / parent) == [name.rstrip("/")]


@pytest.mark.parametrize("stray", [None, "args.pt"])
@pytest.mark.parametrize(
    ("fixture", "step"),
    [("dcp", "step-{}"), ("ranks", "global_step_{}/actor"), ("pieces", "checkpoint-{}")],
)
def test_a_run_folder_lists_its_steps(fixture, step, stray, tmp_path):
    for number in (10, 9):
        shutil.copytree(FOREIGN / fixture, tmp_path / step.format(number))
    if stray:
        torch.save({"lr": 0.1}, tmp_path / stray)
    listed = f"'{step.format(9)}', '{step.format(10)}'"
    assert listed in cli("inspect", tmp_path, status=2).stderr
    with pytest.raises(tensorhaul.AmbiguousError, match=listed):
        tensorhaul.load(tmp_path)
    assert_same_tensors(tensorhaul.load(tmp_path / step.format(9)), TENSORS)


def test_a_copied_hub_cache_follows_its_ref(tmp_path):
    write_folder(tmp_path / "snapshots/aaa", {"stale": torch.ones(1)})
    write_folder(tmp_path / "snapshots/bbb", TENSORS)
    (tmp_path / "refs").mkdir()
    with pytest.raises(tensorhaul.AmbiguousError, match="'aaa', 'bbb'"):
        tensorhaul.load(tmp_path)
    (tmp_path / "refs/main").write_bytes(b"bbb\r\n")
    assert_same_tensors(tensorhaul.load(tmp_path), TENSORS)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("model-Q4_K_M.gguf", b"GGUF\3\0\0\0" + bytes(16), "GGUF"),
        ("model.onnx", b"\x08\x07\x12\x07pytorch", "ONNX"),
        ("model.safetensors", b"<!-- proxy --><html></html>", "HTML page"),
        ("pytorch_model.bin", b"<HEAD><TITLE>302</TITLE></HEAD>", "HTML page"),
    ],
)
def test_a_file_given_by_mistake_is_named_for_what_it_is(name, content, words, tmp_path):
    (tmp_path / name).write_bytes(content)
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(tensorhaul.Error, match=words) as raised:
            tensorhaul.open(path)
        assert name in str(raised.value)


def test_a_tar_archive_is_named_for_what_it_is(tmp_path):
    with tarfile.open(tmp_path / "model.nemo", "w") as archive:
        archive.add(FOREIGN / "dcp", "model")
    assert "tar archive" in cli("inspect", tmp_path / "model.nemo", status=2).stderr


def test_a_new_tokenizer_is_not_mixed_with_the_old_one(tmp_path):
    old, new = (write_folder(tmp_path / name, TENSORS, config={}) for name in ("old", "new"))
    for name in ("tokenizer.json", "added_tokens.json", "chat_template.jinja"):
        (old / name).write_text("{}")
    tensorhaul.save(TENSORS, old)
    assert (old / "tokenizer.json").exists()
    (new / "tokenizer.model").write_text("new")
    said = cli("convert", new, old, "--force").stderr
    assert "apply to the new model: 'chat_template.jinja'" in said
    assert "replaces them: 'added_tokens.json', 'tokenizer.json'" in said
    others = {path.name for path in old.iterdir() if "safetensors" not in path.name}
    assert others == {"config.json", "tokenizer.model", "chat_template.jinja"}


def test_shards_win_over_the_per_rank_files_that_they_replace(tmp_path):
    out = shutil.copytree(FOREIGN / "ranks", tmp_path / "out")
    (tmp_path / "plan.json").write_text('{"a": "Shard(0)"}')
    plan = ["--mesh", "tp=2", "--plan", tmp_path / "plan.json"]
    cli("shard", FOREIGN / "zip.pt", out, *plan, "--include", "a", "--force")
    assert_same_tensors(tensorhaul.load(out), {"a": TENSORS["a"]})
