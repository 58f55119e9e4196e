"""`select`, `map_location` and the short names of frameworks, for `open` and `load`."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import tensorhaul
from support import ROOT, assert_same_bits, assert_same_tensors


@pytest.fixture(params=["torch", "dcp"])
def run(request, tmp_path):
    weight = torch.randn(5, 3)
    state = {
        "model": {"embed.weight": weight, "head.weight": weight, "norm": torch.randn(3)},
        "optimizer": {"moment": torch.randn(5, 3), "lr": 0.5},
        "scheduler": {"last_epoch": 7},
    }
    if request.param == "torch":
        torch.save(state, tmp_path / "run")
    else:
        dcp.save(state, checkpoint_id=tmp_path / "run")
    return tmp_path / "run", state


def test_load_returns_the_selected_subtree_with_its_values(run):
    path, state = run
    assert_same_tensors(tensorhaul.load(path, select="model"), state["model"])
    optimizer = tensorhaul.load(path, select="optimizer")
    assert optimizer.pop("lr") == 0.5
    assert_same_tensors(optimizer, {"moment": state["optimizer"]["moment"]})
    assert tensorhaul.load(path, select="scheduler") == {"last_epoch": 7}
    assert list(tensorhaul.load(path, select="model.head")) == ["weight"]
    with pytest.raises(tensorhaul.Error, match="modle"):
        tensorhaul.load(path, select="modle")


def test_open_shows_the_selected_subtree_and_converts_it_whole(run, tmp_path):
    path, state = run
    checkpoint = tensorhaul.open(path, select="optimizer")
    assert list(checkpoint) == ["moment"]
    assert_same_bits(checkpoint["moment"][1:], state["optimizer"]["moment"][1:])
    tensorhaul.convert(checkpoint, tmp_path / "optimizer.pt")
    assert torch.load(tmp_path / "optimizer.pt")["lr"] == 0.5


def test_a_selected_part_of_a_quantized_model_is_dequantized():
    whole = tensorhaul.load(ROOT / "samples/tiny-fp8")
    part = tensorhaul.load(ROOT / "samples/tiny-fp8", select="model.layers.0.mlp")
    assert_same_bits(part["up_proj.weight"], whole["model.layers.0.mlp.up_proj.weight"])


def test_map_location_is_the_device(run):
    path, state = run
    loaded = tensorhaul.load(path, map_location=torch.device("cpu"))
    assert_same_tensors(loaded["model"], state["model"])
    assert tensorhaul.load(path, map_location="meta")["model"]["head.weight"].is_meta
    lazy = tensorhaul.open(path, map_location="meta")["model.norm"]
    assert lazy[1:].is_meta
    assert tensorhaul.views.reshape(lazy, (3, 1)).read().is_meta
    with pytest.raises(ValueError, match="but map_location is"):
        tensorhaul.load(path, device="meta", map_location="cpu")
    with pytest.raises(TypeError, match="one device"):
        tensorhaul.load(path, map_location={"cuda:0": "cuda:1"})


def test_safetensors_names_for_the_frameworks(run):
    path, _ = run
    for name, kind in ("pt", torch.Tensor), ("np", np.ndarray):
        assert type(tensorhaul.load(path, framework=name)["model"]["norm"]) is kind
        assert type(tensorhaul.open(path, framework=name)["model.norm"].read()) is kind
