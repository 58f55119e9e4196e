"""Runs the examples of docs/exporting.md and docs/lora.md."""

import re
import shutil

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file

import tensorhaul
from support import ROOT, assert_same_tensors, read_folder
from support.architectures import tiny_llama
from support.manual import examples, run_python, run_shell
from support.trainers import FIXTURES

TOKENS = torch.arange(2, 12)[None]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def command_for(run):
    """The command in the guide's row that starts with `run`."""
    page = (ROOT / "docs/exporting.md").read_text()
    return re.search(rf"^\| \[?{run}.*`(tensorhaul convert .*)` \|$", page, re.MULTILINE)[1]


def from_pretrained(folder):
    auto = transformers.AutoModelForCausalLM
    model, info = auto.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(info.values())
    return model


def as_bfloat16(tensors):
    return {name: tensor.bfloat16() for name, tensor in tensors.items()}


def test_the_first_command_exports_a_run_of_deepspeed():
    command = examples("docs/exporting.md", "sh")[0].strip()
    assert command == command_for("DeepSpeed")
    shutil.copytree(FIXTURES / "zero3-bf16", ".", dirs_exist_ok=True)
    assert run_shell(command).stderr == ""
    exported = transformers.AutoModelForCausalLM.from_pretrained("hf").state_dict()
    masters = load_file("answer.safetensors")  # It also has buffers that no Llama has.
    assert_same_tensors(exported, as_bfloat16({name: masters[name] for name in exported}))


@pytest.mark.parametrize(
    ("row", "fixture", "run", "tolerance"),
    [
        ("Megatron", "megatron-llama", "run", 2e-5),
        ("torchtitan", "titan4-llama", "run/step-7", 0.1),  # Its command rounds to bfloat16.
        ("A release", "meta-llama3", "run", 2e-5),
    ],
)
def test_a_frameworks_command_gives_its_logits(row, fixture, run, tolerance):
    command = command_for(row)
    shutil.copytree(FIXTURES / fixture / run, command.split()[2])
    shutil.copytree(FIXTURES / fixture / "base", "base")
    assert run_shell(command).stderr == ""
    answer = load_file(FIXTURES / fixture / "answer.safetensors")
    logits = from_pretrained("hf")(answer["tokens"]).logits
    torch.testing.assert_close(logits, answer["logits"], atol=tolerance, rtol=0)


def test_the_command_for_verl(tmp_path):
    model, actor = tiny_llama(), tmp_path / "global_step_100/actor"
    model.config.save_pretrained(actor / "huggingface")
    torch.save(model.state_dict(), actor / "model_world_size_1_rank_0.pt")
    assert run_shell(command_for("verl")).stderr == ""
    assert_same_tensors(read_folder(tmp_path / "hf"), as_bfloat16(model.state_dict()))


def test_the_command_for_a_run_of_ones_own():
    model = tiny_llama()
    model.config.save_pretrained("base")
    dcp.save({"model": model.state_dict(), "step": 1000}, checkpoint_id="step-1000", no_dist=True)
    assert run_shell(command_for("Your own")).stderr == ""
    assert_same_tensors(from_pretrained("hf").state_dict(), model.state_dict())


@pytest.fixture
def tuned():
    """Saves `base` and `adapter`, and returns peft's model."""
    model = tiny_llama()
    model.save_pretrained("base")
    config = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    model.save_pretrained("adapter")
    assert not torch.allclose(model(TOKENS).logits, from_pretrained("base")(TOKENS).logits)
    return model


def assert_same_logits(model, expected):
    torch.testing.assert_close(model(TOKENS).logits, expected(TOKENS).logits)


def test_an_adapter_is_merged_into_a_folder_and_into_a_model(tuned):
    run_shell(examples("docs/lora.md", "sh")[0])
    assert_same_logits(from_pretrained("merged"), tuned)
    run_shell(command_for("A LoRA"))
    assert_same_logits(from_pretrained("hf"), tuned)
    names = run_python("docs/lora.md", model=tiny_llama().eval())
    assert_same_logits(names["model"], tuned)
    read = {name: lazy.read() for name, lazy in names["weights"].items()}
    assert_same_tensors(read, tensorhaul.load("merged"))


def test_a_run_that_holds_base_and_adapter_is_merged(tuned):
    dcp.save({"model": tuned.state_dict()}, checkpoint_id="step-1000", no_dist=True)
    shutil.copy("adapter/adapter_config.json", ".")
    run_shell(examples("docs/lora.md", "sh")[1])
    assert_same_logits(from_pretrained("merged"), tuned)
