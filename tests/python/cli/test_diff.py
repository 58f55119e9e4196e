import math
import shutil

import pytest
import torch
import transformers

import tensorhaul
from support import cli
from support.architectures import tiny_llama
from support.terminal import on_terminal
from support.trainers import FIXTURES


def saved(tmp_path, a, b):
    torch.save(a, tmp_path / "a.pt")
    torch.save(b, tmp_path / "b.pt")
    return tmp_path / "a.pt", tmp_path / "b.pt"


@pytest.mark.parametrize(
    ("dtype", "size"),
    [(torch.bfloat16, 1), (torch.float32, 1e-30), (torch.float32, 1e30), (torch.float64, 1e200)],
)
def test_the_measures_are_those_of_torch(dtype, size, tmp_path):
    b = {name: (torch.randn(1500, 701).double() * size).to(dtype) for name in "wxyz"}
    a = {"w": b["w"] * 1.01, "x": -b["x"], "y": b["y"].clone(), "z": b["z"].roll(1) * 40}
    a["y"][-1] = 0  # Most of its slabs are equal.
    changed = tensorhaul.diff(*saved(tmp_path, a, b), max_memory="4MB").changed
    assert [tensor.name for tensor in changed] == ["z", "x", "y", "w"]
    for tensor in changed:
        x, y = (side[tensor.name].double().flatten() / size for side in (a, b))
        assert math.isclose(tensor.relative_error, (x - y).norm() / y.norm(), rel_tol=1e-5)
        assert math.isclose(tensor.cosine, x @ y / x.norm() / y.norm(), abs_tol=1e-5)
        assert math.isclose(tensor.norm_a, x.norm().item() * size, rel_tol=1e-5)


def test_what_is_not_finite_comes_first_and_names_its_side(tmp_path):
    nan, inf = torch.nan, torch.inf
    a = {"bias": [1.0, 1], "mask": [-inf, 2], "nan": [1.0, 1], "signs": [inf, 1]}
    b = {"bias": [0.0, 0], "mask": [-inf, 1], "nan": [nan, nan], "signs": [-inf, 1]}
    paths = saved(tmp_path, *({k: torch.tensor(v) for k, v in side.items()} for side in (a, b)))
    report = tensorhaul.diff(*paths)
    found = [(tensor.name, tensor.relative_error, tensor.nans_b) for tensor in report.changed]
    assert found == [("nan", inf, 2), ("signs", inf, 0), ("bias", inf, 0), ("mask", 1, 0)]
    lines = cli("diff", *paths, status=1).stdout.splitlines()
    assert "2 NaNs in B" in lines[0] and "in A" not in lines[0]
    assert "1 infinity in A, 1 infinity in B" in lines[1] and "B is zero" in lines[3]
    with pytest.raises(TypeError, match="same"):
        bool(report)


def test_a_long_list_is_folded(tmp_path):
    a = {f"w{i}": torch.full((2,), 2.0 + i) for i in range(100)}
    paths = saved(
        tmp_path, a | {f"x{i}": a["w0"] for i in range(50)}, dict.fromkeys(a, torch.ones(2))
    )
    lines = cli("diff", *paths, status=1).stdout.splitlines()
    assert len(lines) < 20 and "w99" in lines[0] and "92 more tensors" in lines[8]
    assert len(cli("diff", *paths, "--all", status=1).stdout.splitlines()) == 151


def test_saved_values_are_shown_and_leave_the_status(tmp_path):
    same = {"w": torch.ones(2), "loss": math.nan, "betas": (0.9, 0.99)}
    a = same | {"step": 1, "lr": 0.1, "order": list(range(999)), "gone": None}
    b = same | {"step": 2, "lr": 0.1 + 1e-12, "order": [*range(998), 0], "new": "x"}
    report = tensorhaul.diff(*saved(tmp_path, a, b))
    found = {value.path: (value.a, value.b, value.only_in) for value in report.values}
    both = {key: (a[key], b[key], None) for key in ("step", "lr", "order")}
    assert found == both | {"gone": (None, None, "a"), "new": (None, "x", "b")}
    text = " ".join(cli("diff", tmp_path / "a.pt", tmp_path / "b.pt").stdout.split())
    assert "step: 1 against 2" in text and "0.1 against 0.100000000001" in text
    assert report.same and "5 saved values differ" in text


def test_a_run_compares_with_its_export(tmp_path):
    model = tiny_llama(tie_word_embeddings=True)
    run, export = tmp_path / "run.pt", tmp_path / "hf"
    model.save_pretrained(export)
    wrapped = {f"_orig_mod.{name}": tensor for name, tensor in model.state_dict().items()}
    torch.save({"model": wrapped, "optimizer": {"m": torch.ones(1)}, "step": 3}, run)
    assert "--select" in cli("diff", run, export, status=1).stdout
    for arguments in (
        [run, export, "--select"],
        [export, run, "--select"],
        [run, export, "--select-a"],
    ):
        assert "all 21 tensors are the same" in cli("diff", *arguments, "model").stdout
    cli("diff", run, export, "--rename", "model._orig_mod.*=*", "--exclude", "optimizer.*")
    assert tensorhaul.diff(export, run, select_b="model", rename_b={"_orig_mod.*": "*"}).same
    assert tensorhaul.diff(run, run, select="model", include="*.norm.*").common_tensors == 1
    for misuse in (
        ["--select", "modle"],
        ["--rename-b", "x=y"],
        ["--include", "x"],
        ["--layout", "x"],
    ):
        cli("diff", run, export, *misuse, status=2)


@pytest.mark.parametrize(
    ("fixture", "run", "layout"),
    [("megatron-qwen3moe", "run", "megatron"), ("titan4-llama", "run/step-7", "torchtitan")],
)
def test_a_frameworks_run_compares_with_its_export(fixture, run, layout, tmp_path):
    run, export = FIXTURES / fixture / run, tmp_path / "hf"
    tensorhaul.convert(run, export, config_from=FIXTURES / fixture / "base")
    cli("diff", run, export)
    cli("diff", run, export, "--select", "model")
    cli("diff", run, export, "--layout", layout)
    assert tensorhaul.diff(export, run, layout_b=layout).same
    assert tensorhaul.diff(run, export, layout_a="none").common_tensors <= 1
    tensors = tensorhaul.load(export)
    name = max(name for name in tensors if "q_proj" in name)
    tensors[name] = tensors[name].flip(0)
    tensorhaul.save(tensors, tmp_path / "wrong")
    shutil.copy(export / "config.json", tmp_path / "wrong")
    assert [tensor.name for tensor in tensorhaul.diff(run, tmp_path / "wrong").changed] == [name]


def test_fused_experts_compare_with_split_ones(tmp_path):
    config = transformers.Qwen3MoeConfig(
        vocab_size=31,
        hidden_size=16,
        moe_intermediate_size=6,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_experts=3,
        num_experts_per_tok=2,
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path / "hf")
    model.model.layers[0].mlp.experts.gate_up_proj.data[2, -1] += 1
    tensorhaul.save({"model": model}, tmp_path / "run", format="dcp")
    report = tensorhaul.diff(tmp_path / "run", tmp_path / "hf", select="model")
    assert report.only_in_a == report.only_in_b == []
    assert [t.name for t in report.changed] == ["model.layers.0.mlp.experts.2.up_proj.weight"]


def test_nothing_hides_a_difference_on_a_narrow_terminal(tmp_path):
    names = [
        f"model.{half}.layers.2.self_attn_layer_norm.weight" for half in ("encoder", "decoder")
    ]
    for step, file in enumerate(["b.pt", "a.pt"]):
        tree = {f"h.{i}.bias": torch.full((3,), step * 1e-3) for i in range(12)}
        tree |= {name: torch.full((3,), 1 + step / 10) for name in names}
        tree["w"] = torch.full((2, 3), 100.0**step, dtype=[torch.float32, torch.bfloat16][step])
        tree["job"] = {"data": f"/data/a/long/path/to/the/corpus/part-{step}.bin"}
        torch.save(tree, tmp_path / file)
    sides = tmp_path / "a.pt", tmp_path / "b.pt"
    said = " ".join(" ".join(on_terminal("diff", *sides)).split())
    assert said.startswith("differs: w: error 99")
    assert all(words in said for words in [*names, "part-1", "part-0", "bfloat16 against float32"])
    assert [value.path for value in tensorhaul.diff(*sides, select="job").values] == ["data"]
