"""Runs the example of docs/training.md."""

import os
import re
import shutil

import transformers
from rank_support import assert_gathers_to, run_ranks

from support import ROOT, read_folder
from support.architectures import tiny_llama


def on_following_the_guide(folder):
    os.chdir(folder)
    page = (ROOT / "docs/training.md").read_text()
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names := {})
    assert_gathers_to(
        read_folder(folder / "final"),
        {n: t.full_tensor() for n, t in names["model"].state_dict().items()},
    )
    return names["done"], names["state"]["losses"].value


def test_the_example_resumes_with_the_same_losses(tmp_path):
    tiny_llama(attention_dropout=0.2).save_pretrained(tmp_path / "base")
    first = run_ranks(2, on_following_the_guide, tmp_path)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step-20", "step-25", "step-30"]
    shutil.rmtree(tmp_path / "checkpoints/step-30")
    assert run_ranks(2, on_following_the_guide, tmp_path) == [(25, losses) for _, losses in first]
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final")
    assert str(exported.dtype) == "torch.bfloat16"
