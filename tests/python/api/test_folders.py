"""Which files of a Hugging Face folder are its checkpoint."""

import json
import os

import pytest
import torch
from safetensors.torch import save_file

import tensorhaul
from support import assert_same_tensors, cli, read_folder, write_folder

A, B = {"a": torch.arange(3.0)}, {"b": torch.arange(4)}
STALE = {"a": -torch.ones(3), "b": -torch.ones(4, dtype=torch.int64)}
INDEX = "model.safetensors.index.json"
SECOND = "model-00002-of-00002.safetensors"


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "modèle one", A, B, config={"model_type": "x"})


def set_index(folder, **weight_map):
    (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))


def test_the_index_decides_tensor_by_tensor(folder):
    save_file(B | {"a": STALE["a"], "extra": torch.ones(1)}, folder / SECOND)
    save_file(STALE, folder / "consolidated.safetensors")
    save_file(STALE, folder / "model-00001-of-00001.safetensors")
    save_file(STALE, folder / "model.fp16.safetensors")
    with pytest.warns(UserWarning, match="not in the index.*'extra'"):
        assert_same_tensors(tensorhaul.load(folder), A | B)


@pytest.mark.parametrize("ending", ["/", "/" + INDEX, "/../modèle one"])
def test_other_spellings_of_the_path(folder, ending):
    assert_same_tensors(tensorhaul.load(f"{folder}{ending}"), A | B)


def test_a_single_file_beside_an_index_is_ambiguous(folder):
    save_file(STALE, folder / "model.safetensors")
    with pytest.raises(tensorhaul.AmbiguousError, match=f"'model.safetensors', '{INDEX}'"):
        tensorhaul.open(folder)
    assert_same_tensors(tensorhaul.load(folder, weights=INDEX), A | B)
    assert_same_tensors(tensorhaul.load(folder, weights="model.safetensors"), STALE)
    set_index(folder, a="model.safetensors", b="model.safetensors")
    assert_same_tensors(tensorhaul.load(folder), STALE)


def test_a_stale_index_names_the_candidates(folder, tmp_path):
    (folder / SECOND).unlink()
    save_file(STALE, folder / "consolidated.safetensors")
    message = cli("convert", folder, tmp_path / "out", status=2).stderr
    for words in (SECOND, "missing", "'b'", "--weights", "consolidated.safetensors"):
        assert words in message
    assert not (tmp_path / "out").exists()
    cli("convert", folder, tmp_path / "out", "--weights", "consolidated.safetensors")
    assert_same_tensors(read_folder(tmp_path / "out", "consolidated"), STALE)


def test_a_shard_that_the_index_omits_is_reported(folder):
    set_index(folder, b=SECOND)
    with pytest.warns(UserWarning, match="not in the index.*model-00001-of-00002"):
        assert_same_tensors(tensorhaul.load(folder), B)
    set_index(folder)
    with pytest.raises(tensorhaul.CorruptError, match="lists no tensor"):
        tensorhaul.open(folder)


def test_an_index_that_lists_a_tensor_in_the_wrong_file(folder):
    set_index(folder, a=SECOND, b=SECOND)
    with pytest.raises(tensorhaul.CorruptError, match=f"'a' in '{SECOND}'"):
        tensorhaul.open(folder)


@pytest.mark.parametrize("absolute", [False, True])
def test_an_index_cannot_lead_out_of_its_folder(folder, absolute):
    save_file(A, folder.parent / "outside.safetensors")
    set_index(folder, a=f"{folder.parent if absolute else '..'}/outside.safetensors")
    with pytest.raises(tensorhaul.CorruptError, match="not inside its folder"):
        tensorhaul.open(folder)


def test_shards_without_an_index_must_be_complete(folder):
    (folder / INDEX).unlink()
    assert_same_tensors(tensorhaul.load(folder), A | B)
    (folder / SECOND).unlink()
    with pytest.raises(FileNotFoundError, match="a shard is missing"):
        tensorhaul.open(folder)
    save_file({"extra": torch.ones(1)}, folder / "mtp.safetensors")
    with pytest.raises(FileNotFoundError, match="a shard is missing"):
        tensorhaul.open(folder, weights="*.safetensors")


@pytest.mark.parametrize("index", ["index.fp16.json", "fp16.index.json"])
@pytest.mark.parametrize("stem", ["model", "diffusion_pytorch_model"])
def test_variants(tmp_path, stem, index):
    write_folder(tmp_path, A, B, stem=f"{stem}.fp16")
    (tmp_path / f"{stem}.fp16.safetensors.index.json").rename(
        tmp_path / f"{stem}.safetensors.{index}"
    )
    assert_same_tensors(tensorhaul.load(tmp_path), A | B)
    save_file(B, tmp_path / f"{stem}.bf16.safetensors")
    with pytest.raises(tensorhaul.AmbiguousError, match="--variant"):
        tensorhaul.open(tmp_path)
    save_file(STALE, tmp_path / f"{stem}.safetensors")
    assert_same_tensors(tensorhaul.load(tmp_path), STALE)
    assert_same_tensors(tensorhaul.load(tmp_path, variant="fp16"), A | B)
    with pytest.raises(FileNotFoundError, match="no variant 'int4'"):
        tensorhaul.open(tmp_path, variant="int4")


def test_a_diffusers_component_keeps_its_file_names(tmp_path):
    write_folder(tmp_path / "pipeline/unet", A, B, stem="diffusion_pytorch_model")
    write_folder(tmp_path / "pipeline/vae", A, stem="diffusion_pytorch_model")
    assert "'unet', 'vae'" in cli("inspect", tmp_path / "pipeline", status=2).stderr
    cli("convert", tmp_path / "pipeline/unet", tmp_path / "out")
    assert_same_tensors(read_folder(tmp_path / "out", "diffusion_pytorch_model"), A | B)


def test_loose_files_are_merged_only_on_request(tmp_path):
    save_file(A, tmp_path / "x.safetensors")
    assert_same_tensors(tensorhaul.load(tmp_path), A)
    save_file(B, tmp_path / "y.safetensors")
    with pytest.raises(tensorhaul.AmbiguousError, match=r"'x\.safetensors', 'y\.safetensors'"):
        tensorhaul.open(tmp_path)
    assert_same_tensors(tensorhaul.load(tmp_path, weights="*.safetensors"), A | B)
    save_file(STALE, tmp_path / "z.safetensors")
    with pytest.raises(tensorhaul.AmbiguousError, match="is in both"):
        tensorhaul.open(tmp_path, weights="*.safetensors")


def test_the_config_may_name_the_weights(folder):
    save_file(STALE, folder / "chosen.safetensors")
    (folder / "config.json").write_text('{"transformers_weights": "chosen.safetensors"}')
    assert_same_tensors(tensorhaul.load(folder), STALE)


def test_the_hub_cache(folder, tmp_path):
    model = tmp_path / "models--org--name"
    snapshot = model / "snapshots/abc123"
    for path in (snapshot, model / "blobs", model / "refs"):
        path.mkdir(parents=True)
    (model / "refs/main").write_text("abc123")
    (folder / "tokenizer.json").write_text("{}")
    for number, file in enumerate(list(folder.iterdir())):
        file.rename(model / f"blobs/{number}")
        os.symlink(f"../../blobs/{number}", snapshot / file.name)
    for path in (model, snapshot, snapshot / INDEX):
        assert_same_tensors(tensorhaul.load(path), A | B)
    cli("convert", model, tmp_path / "out")
    assert not (tmp_path / "out/tokenizer.json").is_symlink()
    assert (tmp_path / "out/tokenizer.json").read_text() == "{}"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(folder, encoding):
    for name in (INDEX, "config.json"):
        text = json.dumps(json.loads((folder / name).read_text()), indent=2)
        (folder / name).write_text(text, encoding=encoding, newline="\r\n")
    assert_same_tensors(tensorhaul.load(folder), A | B)


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (SECOND, "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (INDEX, "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("tokenizer.json", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (SECOND, "", "truncated"),
        (INDEX, "{}", "weight_map"),
        ("config.json", '{\n"a": 1,\n}', "not valid JSON"),
    ],
)
def test_a_broken_file_is_named_before_any_output_exists(folder, name, content, words):
    (folder / name).write_text(content)
    message = cli("convert", folder, folder.parent / "out", status=2).stderr
    assert name in message
    assert words in message
    assert list(folder.parent.iterdir()) == [folder]
