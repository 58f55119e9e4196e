"""Lazy tensors are saved and converted without being read into memory first."""

import json
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tensorhaul
from support import ROOT, assert_same_tensors, cli, peak_memory, random_bits
from tensorhaul import views

SAMPLE = ROOT / "samples/tiny-fp8"
UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def composed(tmp_path):
    """Views of two checkpoints, and their values."""
    stored = {"a": random_bits((5, 128), torch.bfloat16), "b": random_bits((7, 3), torch.int16)}
    torch.save(stored, tmp_path / "source.pt")
    source, up = tensorhaul.open(tmp_path / "source.pt"), tensorhaul.open(SAMPLE)[UP]
    lazy = {"joined": views.concatenate([up, source["a"]]), "turned": views.transpose(source["b"])}
    return lazy, {"joined": torch.cat([up.read(), stored["a"]]), "turned": stored["b"].T}


def test_save_takes_them_among_other_values(composed, tmp_path):
    lazy, values = composed
    tensorhaul.save({"model": lazy, "own": torch.arange(3), "step": 7}, tmp_path / "a.pt")
    saved = torch.load(tmp_path / "a.pt")
    assert_same_tensors(saved["model"], values)
    assert (saved["own"].tolist(), saved["step"]) == ([0, 1, 2], 7)
    tensorhaul.save(lazy | {"own": np.ones(2, np.float32)}, tmp_path / "a.safetensors")
    assert_same_tensors(load_file(tmp_path / "a.safetensors"), values | {"own": torch.ones(2)})


def test_save_may_replace_the_file_that_they_come_from(tmp_path):
    path, tensor = tmp_path / "a.safetensors", torch.randn(9, 4)
    save_file({"old": tensor}, path)
    tensorhaul.save({"new": views.transpose(tensorhaul.open(path)["old"])}, path)
    assert_same_tensors(load_file(path), {"new": tensor.T})


def test_convert_applies_its_options_to_them(composed, tmp_path):
    lazy, values = composed
    tensorhaul.convert(lazy, tmp_path / "a.safetensors", dtype="f32", rename="t*=T*")
    expected = {"joined": lazy["joined"].read("f32"), "Turned": values["turned"]}
    assert_same_tensors(load_file(tmp_path / "a.safetensors"), expected)
    with pytest.raises(tensorhaul.ExistsError, match="contains the source"):
        tensorhaul.convert(lazy, tmp_path / "source.pt", force=True)
    with pytest.raises(ValueError, match="open already"):
        tensorhaul.convert(lazy, tmp_path / "b.pt", verify=False)


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_open_checkpoint_converts_as_its_path_does(tmp_path):
    tensorhaul.convert(SAMPLE, tmp_path / "by path")
    tensorhaul.convert(tensorhaul.open(SAMPLE), tmp_path / "open")
    assert files(tmp_path / "open") == files(tmp_path / "by path")


def test_views_of_a_quantized_model_get_a_config_without_quantization(tmp_path):
    tensorhaul.convert(dict(tensorhaul.open(SAMPLE)), tmp_path / "out", config_from=SAMPLE)
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    assert_same_tensors(load_file(tmp_path / "out/model.safetensors"), tensorhaul.load(SAMPLE))
    with pytest.raises(ValueError, match="holds codes"):
        tensorhaul.convert(dict(tensorhaul.open(SAMPLE, dequantize=False)), tmp_path / "raw")


@pytest.mark.parametrize("write", [tensorhaul.save, tensorhaul.convert])
def test_their_checksums_are_checked(tmp_path, write):
    tensor = torch.randn(50, 50)
    torch.save({"a": tensor}, tmp_path / "a.pt")
    data = (tmp_path / "a.pt").read_bytes()
    (tmp_path / "a.pt").write_bytes(data.replace(tensor[9].numpy().tobytes(), bytes(200)))
    with pytest.raises(tensorhaul.CorruptError, match="checksum"):
        write(dict(tensorhaul.open(tmp_path / "a.pt")), tmp_path / "b.safetensors")
    assert not (tmp_path / "b.safetensors").exists()


@pytest.mark.parametrize("join", [views.stack, views.concatenate])
def test_a_joined_view_is_checked_if_any_of_its_inputs_is(tmp_path, join):
    tensor = torch.randn(50, 30)
    torch.save({"a": tensor}, tmp_path / "sound.pt")
    data = (tmp_path / "sound.pt").read_bytes()
    (tmp_path / "damaged.pt").write_bytes(data.replace(tensor[9].numpy().tobytes(), bytes(120)))
    unchecked = tensorhaul.open(tmp_path / "sound.pt", verify=False)["a"]
    with pytest.raises(tensorhaul.CorruptError, match="checksum"):
        join([unchecked, tensorhaul.open(tmp_path / "damaged.pt")["a"]]).read()


# Each row is a part, and meets every rank's chunk: a million copies, whose list would take 400 MB.
SHUFFLED_ROWS = """
import sys, tensorhaul
from tensorhaul import views
rows = views.unstack(tensorhaul.open(sys.argv[1], framework="numpy")["w"])
tensorhaul.save({"w": views.stack(rows[1::2] + rows[::2])}, sys.argv[2])
"""


def test_many_parts_over_many_chunks_are_planned_in_pieces(tmp_path):
    tensor = random_bits((8001, 250), torch.int16)
    save_file({"w": tensor}, source := tmp_path / "w.safetensors")
    (plan := tmp_path / "plan.json").write_text(json.dumps({"w": ["Shard(1)"]}))
    cli("shard", source, tmp_path / "ranks", "--mesh", "tp=125", "--plan", plan)
    output = tmp_path / "out.safetensors"
    size = peak_memory("-c", SHUFFLED_ROWS, tmp_path / "ranks", output, program=sys.executable)
    assert size < 150 << 20
    assert_same_tensors(load_file(output), {"w": torch.cat([tensor[1::2], tensor[::2]])})
