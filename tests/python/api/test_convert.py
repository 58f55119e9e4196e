"""`convert`: what it writes, and what it may replace."""

import json
import os

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tensorhaul
from support import assert_same_tensors, cli, peak_memory, read_folder, write_folder
from support.quantized import block_fp8, fp8_config, mxfp4


@pytest.fixture
def case():
    return block_fp8((100, 70), (64, 32), name="model.proj.weight")


@pytest.fixture
def plain():
    return {"model.gate.weight": torch.randn(5, 3), "steps": torch.arange(3)}


@pytest.fixture
def source(case, plain, tmp_path):
    config = {
        "z": float("inf"),
        "dtype": "bfloat16",
        "quantization_config": fp8_config((64, 32), modules_to_not_convert=["model.gate", "gate"]),
        "a": 1e-05,
    }
    weight, scale = ({name: tensor} for name, tensor in case.tensors.items())
    folder = write_folder(tmp_path / "in", weight | plain, scale, config=config)
    (folder / "tokenizer.json").write_text("tokens")
    (folder / "templates").mkdir()
    (folder / "templates/tool.jinja").write_text("template")
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_by_default_nothing_is_lost(source, out, case, plain):
    (source / "model.gguf").write_text("other weights")
    result = cli("convert", source, out, "--max-shard-size", "1KB")
    assert "model.gguf" in result.stderr
    assert_same_tensors(read_folder(out), case.tensors | plain)
    assert list(config_of(out).items()) == list(config_of(source).items())
    assert (out / "tokenizer.json").read_text() == "tokens"
    assert (out / "templates/tool.jinja").read_text() == "template"
    assert not (out / "model.gguf").exists()
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["metadata"]["total_size"] == sum(t.nbytes for t in (case.tensors | plain).values())
    assert len(set(index["weight_map"].values())) == 3
    assert len({index["weight_map"][name] for name in case.tensors}) == 1


@pytest.mark.parametrize(
    ("flag", "weights", "others"),
    [
        ("--dequantize", torch.bfloat16, torch.float32),
        ("--dequantize=FP16", torch.float16, torch.float32),
        ("--dtype=torch.float16", torch.float16, torch.float16),
    ],
)
def test_dequantize_and_dtype(source, out, case, plain, flag, weights, others):
    cli("convert", flag, source, out)
    plain["model.gate.weight"] = plain["model.gate.weight"].to(others)
    assert_same_tensors(read_folder(out), plain | {case.name: case.values.to(weights)})
    dtype = str(weights).removeprefix("torch.")
    assert list(config_of(out).items()) == [("z", float("inf")), ("dtype", dtype), ("a", 1e-05)]


def test_one_file_carries_the_quantization_config(source, tmp_path, case):
    file = tmp_path / "elsewhere/m.safetensors"
    tensorhaul.convert(source, file, include="*.proj.weight")
    assert_same_tensors(load_file(file), case.tensors)
    tensorhaul.convert(file, tmp_path / "again")
    for path in (file, tmp_path / "again"):
        assert_same_tensors(tensorhaul.load(path), {case.name: case.values.bfloat16()})


def test_a_block_size_from_the_caller_is_kept(case, tmp_path, out):
    case.quantization = None
    cli("convert", case.write(tmp_path / "in"), out, "--block-size", "64x32")
    assert_same_tensors(tensorhaul.load(out), {case.name: case.values.bfloat16()})


def test_scales_and_module_lists_follow_a_rename(source, out, case, plain):
    rules = ["--rename", "model.*=net.*", "--rename", "*.proj.*=*.dense.*"]
    cli("convert", source, out, "--exclude", "steps", *rules)
    expected = {name.replace("model.proj", "net.dense"): t for name, t in case.tensors.items()}
    assert_same_tensors(
        read_folder(out), expected | {"net.gate.weight": plain["model.gate.weight"]}
    )
    assert config_of(out)["quantization_config"]["modules_to_not_convert"] == ["net.gate", "gate"]


@pytest.mark.parametrize(
    ("rule", "before", "after"),
    [
        (
            "*=net.*",
            ["mlp.gate", "Embedding", "mlp", "a"],
            ["mlp.gate", "Embedding", "mlp", "net.a"],
        ),
        ("*.gate.weight=*.router.weight", ["a.mlp.gate$"], ["a.mlp.router$"]),
        ("a.mlp.gate.*=a.router.*", ["mlp.gate"], ["mlp.gate", "a.router"]),
        ("a.*=c.*", ["a.*.gate", "re:a.*"], ["c.*.gate", "re:a.*"]),
    ],
)
def test_a_renamed_module_stays_listed(tmp_path, out, rule, before, after):
    saved = {f"{layer}.mlp.gate.weight": torch.ones(2, 3) for layer in "ab"}
    config = {"quantization_config": fp8_config((4, 4), modules_to_not_convert=before)}
    done = cli(
        "convert", write_folder(tmp_path / "in", saved, config=config), out, "--rename", rule
    )
    assert config_of(out)["quantization_config"]["modules_to_not_convert"] == after
    assert ("regular expressions" in done.stderr) == ("re:a.*" in before)


def test_a_renamed_entry_does_not_come_to_skip_a_quantized_module(source, out):
    (source / "quantize_config.json").write_text("")
    done = cli("convert", source, out, "--rename", "model.gate.*=model.pro.*")
    assert config_of(out)["quantization_config"]["modules_to_not_convert"][0] == "model.pro$"
    assert "copied as it is" in done.stderr
    assert (out / "quantize_config.json").read_text() == ""


def test_modules_in_side_files_and_metadata_follow_a_rename(tmp_path, out):
    def side_file(prefix):
        layers = {f"{prefix}.m": {"quant_algo": "FP8"}}
        listed = {"exclude_modules": [f"{prefix}.head"], "quantized_layers": layers}
        return {"quantization": {"quant_algo": "FP8", **listed}}

    codes = torch.ones(2, 3).to(torch.float8_e4m3fn)
    saved = {"a.m.weight": codes, "a.m.weight_scale": torch.ones(())}
    source = write_folder(tmp_path / "in", saved, config={"model_type": "llama"})
    (source / "hf_quant_config.json").write_text(json.dumps(side_file("a")))
    tensorhaul.convert(source, out, rename="a.*=b.*")
    assert json.loads((out / "hf_quant_config.json").read_text()) == side_file("b")

    layers = {"layers": {"a.m": {"format": "float8_e4m3fn"}}}
    save_file(saved, tmp_path / "a.safetensors", {"_quantization_metadata": json.dumps(layers)})
    tensorhaul.convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors", rename="a.*=b.*")
    metadata = tensorhaul.open(tmp_path / "b.safetensors").metadata
    assert list(json.loads(metadata["_quantization_metadata"])["layers"]) == ["b.m"]


def test_mxfp4_is_renamed_by_its_logical_name(tmp_path, out):
    case = mxfp4((2, 5, 64))
    tensorhaul.convert(case.write(tmp_path / "in"), out, rename={case.name: "w"})
    blocks, scales = case.tensors.values()
    assert_same_tensors(read_folder(out), {"w_blocks": blocks, "w_scales": scales})


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--include", "proj"], "'proj' matches no tensor"),
        (["--exclude", "nothing*"], "'nothing*' matches no tensor"),
        (["--exclude", "*"], "leave no tensor"),
        (["--rename", "x.*=y.*"], "'x.*' matches no tensor"),
        (["--rename", "model.*.weight=w.weight"], "would both be renamed to 'w.weight'"),
        (["--rename", "steps=model.proj.weight_scale_inv"], "model.proj.weight_scale_inv"),
        (["--rename", "steps"], "not a rename rule"),
        (["--dtype", "int8"], "cannot be int8"),
        (["--dtype", "bf17"], "'bf17' is not a dtype"),
        (["--dequantize=e4m3"], "not to float8_e4m3fn"),
        (["--max-shard-size", "big"], "not a size"),
        (["--max-memory", "1KB"], "at least 4MB"),
        (["--frobnicate"], "--frobnicate"),
        (["--dequantize", "bf16"], "--dequantize=bf16"),
        (["--include", "a", "b"], "quote"),
        (["--include", "model.[pg]*"], "only * is special"),
    ],
)
def test_bad_options_are_refused_before_any_output_exists(source, out, flags, words):
    assert words in cli("convert", source, out, *flags, status=2).stderr
    assert list(out.parent.iterdir()) == [source]


def test_replacing_needs_force_and_keeps_other_entries(source, out, case, plain):
    out.mkdir()
    cli("convert", source, out, "--max-shard-size", "1KB")
    (out / ".git").mkdir()
    (out / ".git/HEAD").write_text("head")
    (out / "notes.txt").write_text("notes")
    assert "--force" in cli("convert", source, out, status=2).stderr
    with pytest.raises(FileExistsError):
        tensorhaul.convert(source, out)
    cli("convert", source, out, "--force", "--dequantize")
    assert_same_tensors(read_folder(out), plain | {case.name: case.values.bfloat16()})
    assert [path.name for path in out.glob("*.safetensors")] == ["model.safetensors"]
    assert (out / ".git/HEAD").read_text() + (out / "notes.txt").read_text() == "headnotes"
    assert sorted(out.parent.iterdir()) == [source, out]


@pytest.mark.parametrize("in_place", [False, True])
def test_replacing_merges_subfolders(source, out, in_place):
    cli("convert", source, out)
    (out / "templates/mine.jinja").write_text("mine")
    (out / "templates/tool.jinja").write_text("old")
    (out / "photo.jpg.metadata").write_text("photo")
    cli("convert", source, out, "--force", cwd=out if in_place else None)
    names = ("templates/mine.jinja", "templates/tool.jinja", "photo.jpg.metadata")
    assert [(out / name).read_text() for name in names] == ["mine", "template", "photo"]


def test_saving_over_a_folder_keeps_its_config_true(source, case, plain):
    (source / "quantize_config.json").write_text("{}")
    tensorhaul.save(tensorhaul.load(source, dequantize=False), source)
    assert "quantization_config" in config_of(source)
    assert (source / "quantize_config.json").exists()
    tensorhaul.save(tensorhaul.load(source), source)
    assert list(config_of(source)) == ["z", "dtype", "a"]
    assert not (source / "quantize_config.json").exists()
    assert_same_tensors(read_folder(source), plain | {case.name: case.values.bfloat16()})


@pytest.mark.parametrize("stem", ["diffusion_pytorch_model", "adapter_model"])
def test_saving_over_a_folder_keeps_its_file_names_and_variants(stem, out, plain):
    write_folder(out, {"old": torch.ones(1)}, stem=stem)
    write_folder(out, {"variant": torch.ones(1)}, stem=f"{stem}.fp16")
    with pytest.warns(UserWarning, match="fp16"):
        tensorhaul.save(plain, out)
    assert_same_tensors(read_folder(out, stem), plain)
    assert list(tensorhaul.open(out, variant="fp16")) == ["variant"]


def test_mistrals_params_stop_claiming_quantization(source, out):
    (source / "params.json").write_text(
        '{"dim": 8, "quantization": {"qformat_weight": "fp8_e4m3"}}'
    )
    cli("convert", source, out, "--dequantize")
    assert json.loads((out / "params.json").read_text()) == {"dim": 8}


def test_the_current_folder_is_a_fine_destination(source, out, case, plain):
    out.mkdir()
    inode = out.stat().st_ino
    cli("convert", source, ".", cwd=out)
    assert out.stat().st_ino == inode
    assert_same_tensors(read_folder(out), case.tensors | plain)


def test_force_never_replaces_the_source_or_other_folders(source, tmp_path, case, plain):
    os.symlink(source, tmp_path / "link")
    shard = source / "model-00001-of-00002.safetensors"
    for destination in (source, f"{source}/", tmp_path, tmp_path / "link", shard):
        assert (
            "contains the source" in cli("convert", source, destination, "--force", status=2).stderr
        )
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/site.pth").write_text("a text file, whatever its name")
    assert (
        "no checkpoint" in cli("convert", source, tmp_path / "photos", "--force", status=2).stderr
    )
    assert_same_tensors(read_folder(source), case.tensors | plain)


@pytest.mark.parametrize("make", [lambda: block_fp8((128, 8192)), lambda: mxfp4((1, 128, 8192))])
def test_one_large_tensor_streams_within_the_budget(make, tmp_path, out):
    case = make()
    case.tensors = {
        name: torch.cat([tensor] * 48, dim=0 if tensor.ndim == 2 else 1)
        for name, tensor in case.tensors.items()
    }
    source = case.write(tmp_path / "in")
    assert peak_memory("convert", source, out, "--dequantize", "--max-memory=16MB") < 32e6
    expected = torch.cat([case.values.bfloat16()] * 48, dim=0 if case.values.ndim == 2 else 2)
    assert_same_tensors(read_folder(out), {case.name: expected})


def test_the_result_counts_what_was_written(source, out):
    result = tensorhaul.convert(source, out)
    size = sum(path.stat().st_size for path in out.rglob("*") if path.is_file())
    assert (result.tensors, result.bytes, result.quantization_errors) == (4, size, {})


def test_a_new_config_beside_the_old_tokenizer_gets_a_warning(source, out, plain):
    cli("convert", source, out)
    other = write_folder(out.parent / "other", plain, config={"model_type": "other"})
    assert "new model: 'tokenizer.json'" in cli("convert", other, out, "--force").stderr
    assert (out / "tokenizer.json").read_text() == "tokens"


def test_weights_alone_keep_the_folders_tokenizer_quietly(source, plain, recwarn):
    tensorhaul.save(plain, source)
    assert (source / "tokenizer.json").read_text() == "tokens"
    assert not recwarn


def test_a_folder_named_like_a_file_gets_a_warning(source, tmp_path):
    assert "is a Hugging Face folder" in cli("convert", source, tmp_path / "m.gguf").stderr
    assert cli("convert", source, tmp_path / "Qwen2.5").stderr == ""


@pytest.mark.parametrize("name", ["folder", "m.safetensors", "m.SafeTensors"])
def test_arrays_beside_tensors_are_saved_as_tensors(name, tmp_path):
    tensorhaul.save({"a": np.ones(2, np.float32), "b": torch.ones(3)}, tmp_path / name)
    assert_same_tensors(tensorhaul.load(tmp_path / name), {"a": torch.ones(2), "b": torch.ones(3)})


def test_a_masked_array_keeps_its_mask_or_is_refused(tmp_path):
    tree = {"m": np.ma.masked_array([1.0, 2.0], [False, True])}
    with pytest.raises(tensorhaul.InvalidArgumentError, match="not 'm'"):
        tensorhaul.save(tree, tmp_path / "m.safetensors")
    with pytest.warns(UserWarning, match="weights_only"):
        tensorhaul.save(tree, tmp_path / "m.pt")
    assert torch.load(tmp_path / "m.pt", weights_only=False)["m"].tolist() == [1.0, None]
    with pytest.raises(tensorhaul.UnsupportedError, match="mask"):
        tensorhaul.ptq_io.ActivationWriter(tmp_path, "mlp", 0).append(tree["m"])


@pytest.mark.parametrize("name", ["some-org/some-model", "s3://bucket/model"])
def test_a_source_that_is_not_local_is_told_to_be_downloaded(name, out):
    assert "download" in cli("convert", name, out, status=2).stderr
    assert "download" not in cli("convert", out / "absent", out, status=2).stderr


@pytest.mark.parametrize(
    "url", ["s3://bucket/m", "s3:/bucket/m.pt", "new+x://b/m.pt", "runs/gs:/b/m", "a/hf://o/m"]
)
def test_a_url_is_no_local_folder(url, source, tmp_path, monkeypatch):
    from tensorhaul import ptq_io

    monkeypatch.chdir(tmp_path)
    for write in (
        lambda: tensorhaul.convert(source, url),
        lambda: tensorhaul.save({"w": torch.ones(2)}, url),
        lambda: ptq_io.save_ptq_kwargs(torch.ones(2), None, None, url),
        lambda: ptq_io.ActivationWriter(url, "mlp", 0),
    ):
        with pytest.raises(tensorhaul.UnsupportedError, match="URL"):
            write()
    assert os.listdir() == ["in"]


def test_a_colon_alone_makes_no_url(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "s3:").mkdir()
    for path in ("12:30/m", "s3:/m", "run:"):
        tensorhaul.convert(source, path)
        assert (tmp_path / path / "config.json").exists()


def test_dequantizing_that_finds_nothing_says_so(source, out, plain, tmp_path):
    assert cli("convert", source, out, "--dequantize").stderr == ""
    said = cli("convert", out, tmp_path / "again", "--dequantize=f16").stderr
    assert "nothing to dequantize" in said
    assert "scale" not in said
    assert cli("convert", out, tmp_path / "cast", "--dtype", "f16").stderr == ""
    save_file(
        plain | {"m.weight": torch.ones(2, 3).to(torch.float8_e4m3fn)}, tmp_path / "x.safetensors"
    )
    said = cli("convert", tmp_path / "x.safetensors", tmp_path / "y", "--dequantize").stderr
    assert "no scale was found" in said
    assert said.endswith(": 'm.weight'\n")
