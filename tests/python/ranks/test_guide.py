"""Runs the examples of docs/distributed.md."""

import re
import subprocess

import pytest
import torch
from rank_support import run_ranks, small_llama

from support import ROOT


def examples(language):
    page = (ROOT / "docs/distributed.md").read_text()
    return "".join(re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL))


@pytest.fixture
def folder(tmp_path):
    model = small_llama()
    model.save_pretrained(tmp_path / "model")
    torch.save(model.state_dict(), tmp_path / "model.pt")
    return tmp_path


def on_following_the_guide(folder):
    names = {"path": folder / "model", "pickled_path": folder / "model.pt"}
    exec(examples("python"), names)
    return type(names["model"]).__name__


def test_the_python_examples(folder):
    assert run_ranks(2, on_following_the_guide, folder) == ["LlamaForCausalLM"] * 2


def test_the_shell_examples(folder):
    subprocess.run(["sh", "-ec", examples("sh")], cwd=folder, check=True)
    assert len(list(folder.glob("model-sharded/rank-*"))) == 4
