"""Meta's consolidated.NN.pth. test_layouts.py judges the joined tensors by logits."""

import shutil

import pytest
import torch

import tensorhaul
from support import assert_same_tensors
from support.trainers import FIXTURES


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURES / "meta-llama3/run", tmp_path / "run")


def edit(run, number, changes):
    path = run / f"consolidated.0{number}.pth"
    torch.save(torch.load(path) | changes, path)


def test_the_earlier_models_cut_the_embedding_by_columns(run):
    expected = tensorhaul.load(run)
    for number, half in enumerate(expected["tok_embeddings.weight"].chunk(2, 1)):
        edit(run, number, {"tok_embeddings.weight": half.clone()})
    (run / "params.json").unlink()
    assert_same_tensors(tensorhaul.load(run), expected)


@pytest.mark.parametrize("name", ["consolidated.00.pth", "consolidated.01.pth"])
def test_a_missing_file_is_named(run, name):
    (run / name).unlink()
    with pytest.raises(tensorhaul.NotFoundError, match=f"{name} (is )?missing"):
        tensorhaul.open(run)


def test_one_whole_file_opens_as_it_was_saved(run):
    expected = tensorhaul.load(run)
    (run / "consolidated.01.pth").unlink()
    torch.save(expected, run / "consolidated.00.pth")
    assert tensorhaul.open(run).format == "torch"
    assert_same_tensors(tensorhaul.load(run), expected)


def test_an_unknown_cut_is_not_guessed(run):
    for number in range(2):
        edit(run, number, {"layers.0.experts.w_in": torch.randn(4, 3)})
    with pytest.raises(tensorhaul.Error, match=r"w_in.*different values"):
        tensorhaul.load(run)
    edit(run, 1, {"more": torch.ones(1)})
    with pytest.raises(tensorhaul.CorruptError, match="only 1 of its 2 files have tensor 'more'"):
        tensorhaul.open(run)
