import argparse
import json
import math
import pickle

import numpy as np
import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import tensorhaul
from support import ROOT, cli, peak_memory, random_bits, write_folder
from support.architectures import tiny_llama
from support.trainers import FIXTURES

FLOATS = "float16 bfloat16 float32 float64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e8m0fnu"


def assert_stats(stats, tensor):
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().flatten()
    finite = values[values.isfinite()]
    counts = [int(mask.sum()) for mask in (values.isnan(), values.isinf(), values == 0)]
    assert [stats.nans, stats.infinities, stats.zeros] == counts
    if finite.numel() == 0:
        assert (stats.min, stats.max, stats.rms) == (None, None, None)
        return
    assert (stats.min, stats.max) == (finite.min().item(), finite.max().item())
    largest = finite.abs().max().item() or 1
    rms = largest * (finite / largest).square().mean().sqrt().item()
    assert math.isclose(stats.rms, rms, rel_tol=1e-5)


def test_statistics_are_those_of_torch(tmp_path):
    tensors = {name: random_bits([3, 7001], getattr(torch, name)) for name in FLOATS.split()}
    for name in "bool", "int8", "uint8", "int32", "int64", "complex64":
        tensors[name] = random_bits([5, 611], getattr(torch, name))
    for exponent in -44, -30, -19, 0, 19, 37:
        tensors[f"at {exponent}"] = (torch.randn(9001).double() * 10.0**exponent).float()
    tensors["rising"] = torch.logspace(-40, 38, 50_000).bfloat16()
    tensors["falling"] = tensors["rising"].flip(0)
    tensors["sparse"] = torch.randn(300, 701).relu().half().t()
    tensors["expanded"] = torch.tensor([[1.0], [0], [torch.inf]]).expand(3, 5)
    tensors |= {
        "empty": torch.ones(0, 3),
        "nan": torch.tensor(torch.nan),
        "zero": torch.zeros(5000),
    }
    torch.save(tensors, tmp_path / "a.pt")
    report = tensorhaul.inspect(tmp_path / "a.pt", stats=True, max_memory="4MB")
    assert {tensor.name for tensor in report.tensors} == tensors.keys()
    for tensor in report.tensors:
        assert_stats(tensor.stats, tensors[tensor.name])
    assert pickle.loads(pickle.dumps(report)) == report
    assert tensorhaul.inspect(tmp_path / "a.pt").tensors[0].stats is None


def test_statistics_are_of_dequantized_values():
    sample = ROOT / "samples/tiny-fp8"
    values = tensorhaul.load(sample)
    for tensor in tensorhaul.inspect(sample, stats=True).tensors:
        assert_stats(tensor.stats, values[tensor.name])


def test_statistics_stay_within_the_budget(tmp_path):
    torch.save({"w": torch.rand(4096, 6000).t(), "v": torch.rand(4096, 6000)}, tmp_path / "a.pt")
    assert peak_memory("inspect", tmp_path / "a.pt", "--stats", "--max-memory", "16MB") < 40e6


@pytest.mark.parametrize(
    ("factors", "expected"),
    [
        ([1, 1.5, 0.7, 2], []),
        ([1, 30, 1, 1, 300, 1], [4, 1]),
        ([1, 1, 0.01, 1], [2]),
        ([1, 0, 1], [1]),
        ([0, 0, 0], [0, 1, 2]),
        ([1, 1, 0, 0], [2, 3]),
        ([50, 1], [0]),
        ([1, 3, 9, 27, 81], []),
    ],
)
def test_what_stands_out(factors, expected, tmp_path):
    tensors = {f"h.{i}.weight": factor * torch.randn(30, 20) for i, factor in enumerate(factors)}
    tensors |= {f"optimizer.state.{name}.exp_avg": t.clone() for name, t in tensors.items()}
    outliers = tensorhaul.inspect(write_folder(tmp_path, tensors), stats=True).outliers
    assert [outlier.name for outlier in outliers] == [f"h.{i}.weight" for i in expected]


@pytest.fixture(params=["torch", "dcp"])
def run(request, tmp_path):
    model = tiny_llama()
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, (0.9, 0.95))
    model(torch.ones(1, 3, dtype=torch.long)).logits.sum().backward()
    optimizer.step()
    state = {
        "model": model.state_dict(),
        "model_ema": {name: tensor.clone() for name, tensor in model.state_dict().items()},
        "optimizer": optimizer.state_dict(),
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 5).state_dict(),
        "rng_state": torch.get_rng_state(),
        "step": torch.tensor(1200),
        "args": argparse.Namespace(name="a\x1b[2Jb", dropout=0.1, device=torch.device("cpu")),
        "best": np.float64("inf"),
        "seed": 2**70,
    }
    if request.param == "torch":
        torch.save(state, tmp_path / "run")
    else:
        with pytest.warns(UserWarning, match="single process"):
            dcp.save(state, checkpoint_id=tmp_path / "run")
    return tmp_path / "run", model.num_parameters()


def test_a_run_shows_its_values_and_its_model_apart(run):
    path, parameters = run
    report = tensorhaul.inspect(path)
    expected = {
        "step": 1200,
        "optimizer.param_groups.0.lr": 3e-4,
        "optimizer.param_groups.0.betas": (0.9, 0.95),
        "args.dropout": 0.1,
        "args.device": "device('cpu')",
        "best": math.inf,
        "seed": 2**70,
    }
    assert {name: report.values[name] for name in expected} == expected
    assert report.model_parameters == report.subtrees["model"].parameters == parameters
    assert sum(part.parameters for part in report.subtrees.values()) == report.parameters
    text = cli("inspect", path).stdout
    lines = [line.split() for line in text.splitlines()]
    assert ["step", "1200"] in lines and ["optimizer.param_groups.0.lr", "0.0003"] in lines
    assert f"{parameters:,} in the model" in text and text == str(report)
    assert "args.name" not in text
    assert "'a\\x1b[2Jb'" in cli("inspect", path, "--all").stdout
    assert json.loads(cli("inspect", path, "--json").stdout)["values"]["step"] == 1200


def test_selecting(run):
    path, parameters = run
    report = tensorhaul.inspect(path, select="model")
    assert (report.parameters, report.stored_bytes, report.values) == (
        parameters,
        4 * parameters,
        {},
    )
    assert tensorhaul.inspect(path, select="optimizer").model_parameters == 0
    assert tensorhaul.inspect(path, select="scheduler").values["step_size"] == 5
    said = cli(
        "inspect",
        path,
        "--select",
        "model",
        "--include",
        "*.1.*norm*",
        "--exclude",
        "*post*",
        "--json",
    )
    names = [tensor["name"] for tensor in json.loads(said.stdout)["tensors"]]
    assert names == ["model.layers.1.input_layernorm.weight"]
    assert "'model'" in cli("inspect", path, "--select", "modle", status=2).stderr
    assert "matches no tensor" in cli("inspect", path, "--include", "x", status=2).stderr


def test_tied_weights_count_once(tmp_path):
    model = tiny_llama(tie_word_embeddings=True)
    torch.save(model.state_dict(), tmp_path / "a.pt")
    report = tensorhaul.inspect(tmp_path / "a.pt")
    assert report.model_parameters == model.num_parameters() < report.parameters


def test_an_adapter_and_metadata(tmp_path):
    model = peft.get_peft_model(
        tiny_llama(), peft.LoraConfig(r=3, lora_alpha=12, target_modules=["q_proj"])
    )
    model.peft_config["default"].base_model_name_or_path = "org/base"
    model.save_pretrained(tmp_path, save_embedding_layers=False)
    for path in tmp_path, tmp_path / "adapter_model.safetensors":
        adapter = tensorhaul.inspect(path).adapter
        assert (adapter.type, adapter.base, adapter.rank, adapter.alpha) == (
            "LORA",
            "org/base",
            3,
            12,
        )
    text = cli("inspect", tmp_path).stdout
    assert "rank 3" in text and "org/base" in text and "format = pt" in text


def test_the_steps_of_trainers(tmp_path):
    import transformers

    save_file({"w": torch.ones(2)}, tmp_path / "model.safetensors")
    log = [{"loss": 3.0}, {"loss": 2.5, "learning_rate": 1e-5}, {"eval_loss": 2.0}]
    state = transformers.TrainerState(global_step=500, epoch=1.0, log_history=log)
    state.save_to_json(tmp_path / "trainer_state.json")
    values = tensorhaul.inspect(tmp_path).values
    assert (values["trainer_state.global_step"], values["trainer_state.last_log.loss"]) == (
        500,
        2.5,
    )
    (tmp_path / "trainer_state.json").write_text("{")
    assert "trainer_state.json" in tensorhaul.inspect(tmp_path).warnings[0]
    assert tensorhaul.inspect(FIXTURES / "zero3-bf16/run").values["global_steps"] > 0


def test_a_whole_float_stays_a_float(tmp_path):
    torch.save({"w": torch.ones(2, 3), "clip": 1.0, "step": 1}, tmp_path / "a.pt")
    report = tensorhaul.inspect(tmp_path / "a.pt", stats=True)
    found = report.values["clip"], report.tensors[0].stats.max, report.values["step"]
    assert [type(value) for value in found] == [float, float, int]


def test_a_layer_stands_out_in_another_dtype_and_in_megatrons_stack(tmp_path):
    stack = torch.randn(5, 30, 20)
    stack[3] *= 100
    tensors = {f"h.{i}.weight": layer.clone() for i, layer in enumerate(stack)}
    tensors["h.3.weight"] = tensors["h.3.weight"].bfloat16()
    tensors["decoder.layers.mlp.weight"] = stack
    tensors |= {f"h.{i}.{k}": torch.zeros(3, 2) for i in range(5) for k in ["lora_B.weight"]}
    tensors |= {f"h.{i}.bias": torch.full((3,), float(i == 0)) for i in range(5)}
    report = tensorhaul.inspect(write_folder(tmp_path, tensors), stats=True)
    assert {o.name for o in report.outliers} == {"h.3.weight", "decoder.layers.3.mlp.weight"}
    assert [t.stats.max for t in report.tensors[:5]] == stack.amax((1, 2)).tolist()
    assert sum(tensor.stored_bytes for tensor in report.tensors) == report.stored_bytes
