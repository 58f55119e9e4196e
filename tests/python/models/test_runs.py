"""A trainer's folder leads to its model, and never to anything that would pass for it."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import tensorhaul
from support import ROOT, assert_same_tensors, cli, write_folder
from support.models import assert_loads_as, tiny

RANKS = ROOT / "tests/data/foreign/ranks"
WEIGHTS = {"w": torch.arange(6.0).view(2, 3)}


def add_training_state(folder):
    folder.mkdir(parents=True, exist_ok=True)
    for rank in range(2):
        torch.save({"cpu": torch.get_rng_state()}, folder / f"rng_state_{rank}.pth")
    torch.save({"last_epoch": 5}, folder / "scheduler.pt")
    torch.save({"scale": 2.0}, folder / "scaler.pt")


def test_a_trainers_sharded_step(tmp_path):
    model, step = tiny(), tmp_path / "run/checkpoint-5"
    add_training_state(step)
    model.config.save_pretrained(step)
    dcp.save({"model": model.state_dict()}, checkpoint_id=step / "pytorch_model_fsdp_0")
    dcp.save({"optimizer": WEIGHTS}, checkpoint_id=step / "optimizer_0")
    assert_same_tensors(tensorhaul.load(step), model.state_dict())
    assert cli("convert", step, tmp_path / "out").stderr == ""
    assert_loads_as(tmp_path / "out", model)
    assert cli("inspect", tmp_path / "run", status=2).stderr.endswith(": 'checkpoint-5'\n")

    shutil.copytree(step / "pytorch_model_fsdp_0", step / "pytorch_model_fsdp_1")
    listed = ": 'pytorch_model_fsdp_0', 'pytorch_model_fsdp_1'$"
    with pytest.raises(tensorhaul.AmbiguousError, match=listed):
        tensorhaul.open(step)


@pytest.mark.parametrize(
    "name", ["pytorch_model_fsdp.bin", "model.pt", "mp_rank_00_model_states.pt"]
)
def test_the_one_model_among_training_state(name, tmp_path):
    add_training_state(tmp_path)
    for other in ("optimizer.pt", "zero_pp_rank_0_mp_rank_00_optim_states.pt"):
        torch.save({"exp_avg": torch.ones(2)}, tmp_path / other)
    with pytest.raises(tensorhaul.NotFoundError, match="no model here"):
        tensorhaul.open(tmp_path)
    torch.save(WEIGHTS, tmp_path / name)
    assert_same_tensors(tensorhaul.load(tmp_path), WEIGHTS)
    assert list(tensorhaul.open(tmp_path, weights="optimizer.pt")) == ["exp_avg"]
    torch.save(WEIGHTS, tmp_path / "ema.pt")
    with pytest.raises(tensorhaul.AmbiguousError, match=f"holds 'ema.pt', '{name}'; pick one"):
        tensorhaul.open(tmp_path)


def test_a_verl_run_and_its_steps(tmp_path):
    for number in (9, 10):
        step = tmp_path / f"global_step_{number}"
        (step / "critic").mkdir(parents=True)
        torch.save(WEIGHTS, step / "critic/model_world_size_1_rank_0.pt")
        torch.save({"seed": torch.ones(1)}, step / "data.pt")
    shutil.copytree(RANKS, tmp_path / "global_step_9/actor")
    shutil.copytree(step / "critic", step / "actor")
    expected = tensorhaul.load(RANKS)
    assert_same_tensors(tensorhaul.load(tmp_path / "global_step_9"), expected)
    with pytest.raises(tensorhaul.AmbiguousError, match="'global_step_9', 'global_step_10'"):
        tensorhaul.open(tmp_path)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("9")
    assert_same_tensors(tensorhaul.load(tmp_path), expected)
    assert (
        "source"
        in cli("convert", tmp_path, tmp_path / "global_step_9/actor", "--force", status=2).stderr
    )


def test_a_verl_step_without_an_actor_or_without_the_models_shards(tmp_path):
    step = tmp_path / "global_step_3"
    write_folder(step / "huggingface", WEIGHTS)
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("3")
    for stem in "model", "optim", "extra_state":
        torch.save(WEIGHTS, step / f"{stem}_world_size_1_rank_0.pt")
    assert tensorhaul.open(tmp_path).keys() == WEIGHTS.keys()
    (step / "model_world_size_1_rank_0.pt").unlink()
    with pytest.raises(tensorhaul.NotFoundError, match="it is in 'huggingface'"):
        tensorhaul.open(tmp_path)


@pytest.mark.parametrize(
    ("pattern", "advice"),
    [
        ("consolidated.0{}.pth", "consolidate them"),
        ("zero_pp_rank_{}_mp_rank_00_model_states.pt", "zero_to_fp32"),
        ("mp_rank_0{}_model_states.pt", "consolidate them"),
        ("layer_0{}-model_00-model_states.pt", "consolidate them"),
        ("pytorch_model_fsdp_0_rank{}.bin", "consolidate them"),
        ("mp_rank_0{}/model_optim_rng.pt", "consolidate them"),
        ("model{}-mp2.pt", "consolidate them"),
        ("model_tp{}.pt", "consolidate them"),
        ("model_part_{}.pt", "a glob"),
    ],
)
def test_parts_are_no_alternatives(pattern, advice, tmp_path):
    add_training_state(tmp_path)
    for number in range(2):
        (tmp_path / pattern.format(number)).parent.mkdir(exist_ok=True)
        torch.save(WEIGHTS, tmp_path / pattern.format(number))
    with pytest.raises(tensorhaul.UnsupportedError, match=f"stored in parts.*{advice}") as raised:
        tensorhaul.open(tmp_path)
    assert "pick" not in str(raised.value)
    assert "rng_state" not in str(raised.value)


@pytest.mark.parametrize("names", [("epoch_0", "epoch_1"), ("lora_rank8", "lora_rank16")])
def test_numbered_alternatives_are_still_offered(names, tmp_path):
    for name in names:
        save_file(WEIGHTS, tmp_path / f"{name}.safetensors")
    with pytest.raises(tensorhaul.AmbiguousError, match="pick one"):
        tensorhaul.open(tmp_path)
