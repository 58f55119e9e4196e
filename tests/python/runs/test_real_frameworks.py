"""A published model goes through the real frameworks, which these tests install."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import HUB_MODEL, cli
from support.trainers import real_model, titan
from support.trainers.common import TOKENS, launch

pytestmark = pytest.mark.full


def logits_of(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(
        TOKENS
    ).logits


def assert_exports_what_was_trained(folder, run):
    assert (
        cli("convert", folder / run, folder / "hf", "--config-from", folder / "base").stderr == ""
    )
    trained = load_file(folder / "answer.safetensors")["logits"]
    torch.testing.assert_close(logits_of(folder / "hf"), trained, atol=1e-3, rtol=0)
    assert (logits_of(folder / "base") - trained).abs().max() > 0.1


def test_zero3(tmp_path):
    transformers.AutoModelForCausalLM.from_pretrained(HUB_MODEL).save_pretrained(tmp_path / "base")
    launch(real_model.by_deepspeed, tmp_path, ranks=2)
    assert_exports_what_was_trained(tmp_path, "run")


def test_into_torchtitan_and_back(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(HUB_MODEL)
    # These are the settings that the fixtures' torchtitan models are built with.
    model.config.update({"rope_parameters": titan.LLAMA3_ROPE, "max_position_embeddings": 131072})
    model.save_pretrained(tmp_path / "base")
    launch(real_model.by_torchtitan, tmp_path, requirements="trainers-titan4")
    before = load_file(tmp_path / "answer.safetensors")["before"]
    torch.testing.assert_close(before, logits_of(tmp_path / "base"), atol=1e-3, rtol=0)
    assert_exports_what_was_trained(tmp_path, f"run/step-{titan.STEP}")
