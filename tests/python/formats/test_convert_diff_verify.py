import json

import pytest
import safetensors.torch
import torch
from format_support import assert_same, report

import tensorhaul
from support import cli, peak_memory, random_bits


@pytest.fixture
def run(tmp_path):
    model = {"net.a": torch.randn(3, 2), "net.b": torch.randn(4)}
    tree = {"model": model, "optim": {"state": {0: {"m": torch.ones(2)}}, "lr": 0.1}, "step": 7}
    torch.save(tree, tmp_path / "run.pt")
    return tmp_path / "run.pt", tree


@pytest.fixture
def fp8_folder(tmp_path):
    folder = tmp_path / "fp8"
    folder.mkdir()
    codes, scales = torch.randn(7, 9).to(torch.float8_e4m3fn), torch.rand(2, 3)
    tensors = {"l.weight": codes, "l.weight_scale_inv": scales}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = {"quant_method": "fp8", "weight_block_size": [4, 4]}
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    values = codes.float() * scales.repeat_interleave(4, 0).repeat_interleave(4, 1)[:7, :9]
    return folder, {"l.weight": values}


def test_select_filter_and_rename_keep_the_tree(run, tmp_path):
    path, tree = run

    def converted(*options):
        cli("convert", path, tmp_path / "out.pt", "--force", *options)
        return torch.load(tmp_path / "out.pt", weights_only=True)

    a, b = tree["model"].values()
    assert_same(converted("--select", "optim"), tree["optim"])
    assert_same(converted("--select", "model.net"), {"a": a, "b": b})
    assert_same(converted("--select", "model", "--include", "net.b"), {"net.b": b})
    assert_same(converted("--rename", "model.net.*=model.*"), {**tree, "model": {"a": a, "b": b}})
    assert_same(converted("--exclude", "optim.*"), {**tree, "optim": {"lr": 0.1}})
    assert "'optim'" in cli("convert", path, tmp_path / "x", "--select", "mode", status=2).stderr


W, V = torch.ones(2), torch.zeros(3)
OPTIM = {"state": {0: {"m": W}}, "param_groups": [{"lr": 0.1, "params": [0]}]}


@pytest.mark.parametrize(
    ("tree", "options", "expected"),
    [
        ({"optim": OPTIM}, {"rename": "optim.*=opt.*"}, {"opt": OPTIM}),
        ({"optim": OPTIM}, {"rename": "optim.*=*"}, OPTIM),
        ({"a": {"optim": OPTIM}}, {"select": "a", "rename": "optim.*=o.*"}, {"o": OPTIM}),
        ({"w": W, "step": 7}, {"rename": "step=global_step"}, {"w": W, "global_step": 7}),
        ({"w": W, "s": {"n": 7}}, {"rename": "s.*=sched.*"}, {"w": W, "sched": {"n": 7}}),
        ({"l": [W, 1], "n": 2}, {"rename": "l.*=k.*"}, {"n": 2, "k": [W, 1]}),
        (
            {"m": {"_orig_mod.w": W, "_orig_mod.extra": 5}},
            {"rename": "m._orig_mod.*=m.*"},
            {"m": {"extra": 5, "w": W}},
        ),
        (
            {"a": {"w": W, "n": 1}, "b": {"w": V, "n": 2}},
            {"rename": ["a.*=t.*", "b.*=a.*", "t.*=b.*"]},
            {"b": {"w": W, "n": 1}, "a": {"w": V, "n": 2}},
        ),
        (
            {"model": {"l.w": W, "n": 1}, "ema": {"l": {"w": V}, "decay": 0.9}},
            {"exclude": "model.*", "rename": "ema.*=model.*"},
            {"model": {"n": 1, "l": {"w": V}, "decay": 0.9}},
        ),
        (
            {"a": {"w": W}, "b": {"w": V}},
            {"rename": ["a.w=a.v", "b.*=a.*"]},
            {"a": {"w": V, "v": W}},
        ),
        (
            {"o": {"state": {1: {"m": W, "step": 3}}}},
            {"rename": "o.state.1.*=o.state.0.*"},
            {"o": {"state": {0: {"m": W, "step": 3}}}},
        ),
        (
            {"model": {"encoder": {"w": W}}},
            {"rename": "model.encoder.*=model.enc.*"},
            {"model": {"enc": {"w": W}}},
        ),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_rename_moves_the_other_values_too(tree, options, expected, tmp_path):
    torch.save(tree, tmp_path / "in.pt")
    tensorhaul.convert(tmp_path / "in.pt", tmp_path / "out.pt", **options)
    assert_same(torch.load(tmp_path / "out.pt", weights_only=True), expected)


def test_a_rename_may_not_put_two_values_in_one_place(tmp_path):
    torch.save({"a": {"w": W, "n": 1}, "b": {"v": V, "n": 2}}, tmp_path / "in.pt")
    with pytest.raises(tensorhaul.InvalidArgumentError, match=r"two values at 'b\.n'"):
        tensorhaul.convert(tmp_path / "in.pt", tmp_path / "out.pt", rename="a.*=b.*")


def test_diff_takes_the_options_that_its_errors_point_to(fp8_folder, tmp_path):
    folder, values = fp8_folder
    (folder / "config.json").unlink()
    (folder / "model.safetensors").rename(folder / "a.safetensors")
    safetensors.torch.save_file({"other": W}, folder / "b.safetensors")
    torch.save(values, tmp_path / "values.pt")
    command = ["diff", folder, tmp_path / "values.pt"]
    for option, value in ("--weights", "a.safetensors"), ("--block-size", 4):
        assert option in cli(*command, status=2).stderr
        command += [option, value]
    assert "the same" in cli(*command).stdout


def test_what_the_target_cannot_hold_is_reported(run, fp8_folder, tmp_path):
    path, tree = run
    said = cli("convert", path, tmp_path / "out.safetensors").stderr
    assert "'step'" in said and "'optim.lr'" in said
    assert (
        cli("convert", path, tmp_path / "hf.safetensors", "--select", "model").stderr.count("step")
        == 0
    )
    assert "config.json" in cli("convert", fp8_folder[0], tmp_path / "fp8.pt").stderr
    with pytest.raises(tensorhaul.Error, match="'step'"):
        tensorhaul.save(tree, tmp_path / "saved.safetensors")


def test_the_format_option_beats_the_name(run, tmp_path):
    path, tree = run
    cli("convert", path, tmp_path / "last.ckpt", "--to", "torch")
    assert_same(torch.load(tmp_path / "last.ckpt"), tree)
    cli("convert", path, tmp_path / "x", "--to", "onnx", status=2)


def test_quantized_weights_survive_every_format(fp8_folder, tmp_path):
    folder, values = fp8_folder
    cli("convert", folder, tmp_path / "a.pt")
    cli("convert", tmp_path / "a.pt", tmp_path / "dcp", "--to", "dcp")
    assert set(torch.load(tmp_path / "a.pt")) == {"l.weight", "l.weight_scale_inv"}
    torch.save(values, tmp_path / "values.pt")
    for path in tmp_path / "a.pt", tmp_path / "dcp":
        assert_same(tensorhaul.load(path, dtype=torch.float32), values)
        cli("diff", path, tmp_path / "values.pt")


def test_diff_reports_each_kind_of_difference(tmp_path):
    shared = {"same": torch.tensor([float("nan"), float("inf")])}
    a = {"gone": torch.ones(1), "shape": torch.ones(2, 3), "dtype": torch.ones(2)}
    b = {"new": torch.ones(1), "shape": torch.ones(3, 2), "dtype": torch.ones(2).half()}
    a |= {"values": torch.tensor([1.0, 104.0, 3.0]), "long": torch.tensor([2**62 + 1])}
    b |= {"values": torch.tensor([2.0, 100.0, 3.0]), "long": torch.tensor([2**62])}
    torch.save(shared | a, tmp_path / "a.pt")
    safetensors.torch.save_file(shared | b, tmp_path / "b.safetensors")
    found = report("diff", tmp_path / "a.pt", tmp_path / "b.safetensors", status=1)
    changed = {entry["name"]: entry for entry in found["changed"]}
    assert (found["only_in_a"], found["only_in_b"]) == (["gone"], ["new"])
    assert set(changed) == {"shape", "dtype", "values", "long"}
    assert changed["values"]["max_absolute_error"] == 4
    assert changed["values"]["max_relative_error"] == 0.5
    assert changed["values"]["elements_beyond_tolerance"] == 2
    assert changed["long"]["max_absolute_error"] == 1
    cli("diff", tmp_path / "a.pt", tmp_path / "nowhere", status=2)


def test_diff_ends_with_what_differs(tmp_path):
    torch.save({"a": V, "b": V, "gone": V}, tmp_path / "a.pt")
    torch.save({"a": V + 2, "b": V + 0.5}, tmp_path / "b.pt")
    lines = cli("diff", tmp_path / "a.pt", tmp_path / "b.pt", "--atol", 1, status=1).stdout
    starts = [line.split(": ")[:2] for line in lines.splitlines()[:-1]]
    assert starts == [["within tolerance", "b"], ["differs", "a"], ["only in A", "gone"]]


def test_diff_tolerances(tmp_path):
    values = torch.rand(700, 900) + 1
    torch.save({"w": values}, tmp_path / "a.pt")
    cli("convert", tmp_path / "a.pt", tmp_path / "b.pt", "--dtype", "bf16")
    pair = tmp_path / "a.pt", tmp_path / "b.pt"
    error = (values - values.bfloat16()).abs().max().item()
    assert report("diff", *pair, status=1)["max_absolute_error"] == error
    cli("diff", *pair, "--atol", error)
    cli("diff", *pair, "--atol", error / 2, status=1)
    cli("diff", *pair, "--rtol", 2**-8)
    values[-1, -1] = float("nan")
    torch.save({"w": values}, tmp_path / "a.pt")
    cli("diff", *pair, "--atol", 1e30, status=1)


def test_verify_counts_the_nans_of_every_dtype(tmp_path):
    names = ["float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"]
    names += ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
    tree = {name: random_bits([30_000], getattr(torch, name)) for name in names}
    torch.save({**tree, "fine": torch.tensor([float("inf")])}, tmp_path / "a.pt")
    found = report("verify", tmp_path / "a.pt", status=1)
    assert found["nans"] == {k: v.double().isnan().sum().item() for k, v in tree.items()}
    assert not found["problems"]
    cli("verify", tmp_path / "nowhere", status=2)


def test_a_transposed_tensor_streams_within_the_budget(tmp_path):
    torch.save({"w": torch.rand(4096, 6000).t()}, tmp_path / "a.pt")
    source, output, budget = tmp_path / "a.pt", tmp_path / "dcp", ("--max-memory", "16MB")
    assert peak_memory("convert", source, output, "--to", "dcp", *budget) < 40e6
    assert peak_memory("diff", source, output, *budget) < 40e6
    assert peak_memory("verify", source, *budget) < 40e6
