"""Frameworks' names and forms, judged by the logits of those frameworks' own models."""

import argparse
import json
import re
import shutil

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import tensorhaul
from support import ROOT, assert_same_bits, assert_same_tensors, cli, read_folder, write_folder
from support.trainers import FIXTURES

pytestmark = pytest.mark.filterwarnings("error:.*(tensor|layout|run has|renamed):UserWarning")

LAYOUTS = {"megatron": "megatron", "titan2": "torchtitan-0.2", "titan4": "torchtitan-0.4"}
LAYOUTS |= {"meta": "meta", "mistral": "mistral"}
CASES = sorted(path.name for path in FIXTURES.glob("[mt]*"))


def run_of(name):
    return FIXTURES / name / ("run/step-7" if name.startswith("titan") else "run")


def base_of(name, folder=None, **changes):
    if folder is None:
        return FIXTURES / name / "base"
    folder.mkdir()
    config = json.loads((base_of(name) / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def blank(name):
    config = transformers.AutoConfig.from_pretrained(base_of(name))
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def assert_logits(model, name):
    answer = load_file(FIXTURES / name / "answer.safetensors")
    torch.testing.assert_close(model(answer["tokens"]).logits, answer["logits"], atol=2e-5, rtol=0)


def assert_folder_gives_logits(folder, name):
    auto = transformers.AutoModelForCausalLM
    model, info = auto.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert_logits(model, name)


def model_tensors(name):
    lazy = tensorhaul.open(run_of(name))
    return {key: t.read() for key, t in lazy.items() if not key.startswith(("optim", "train"))}


def saved_with(name, folder, extra):
    dcp.save(model_tensors(name) | extra, checkpoint_id=folder, no_dist=True)
    return folder


@pytest.mark.parametrize("name", CASES)
def test_one_command_gives_the_frameworks_logits(name, tmp_path):
    printed = cli("convert", run_of(name), tmp_path / "hf", "--config-from", base_of(name))
    assert printed.stderr == ""
    assert f"Applied the layout {LAYOUTS[name.split('-')[0]]}\n" in printed.stdout
    assert_folder_gives_logits(tmp_path / "hf", name)
    answer = load_file(FIXTURES / name / "answer.safetensors")
    if to_hf := {key[3:]: tensor for key, tensor in answer.items() if key.startswith("hf.")}:
        assert_same_tensors(read_folder(tmp_path / "hf"), to_hf)


@pytest.mark.parametrize("name", CASES)
def test_a_run_fills_a_transformers_model(name):
    model = blank(name)
    assert tensorhaul.load_into(model, run_of(name)) == ([], [])
    assert_logits(model, name)


@pytest.mark.parametrize("experts", ["split", "fused"])
@pytest.mark.parametrize("name", [name for name in CASES if not name.startswith("megatron")])
def test_a_folder_fills_the_frameworks_model(name, experts, tmp_path):
    options = {"experts": experts} if "moe" in name else {}
    tensorhaul.convert(run_of(name), tmp_path / "hf", config_from=base_of(name), **options)
    expected = model_tensors(name)
    state = {key: torch.full_like(tensor, torch.nan) for key, tensor in expected.items()}
    assert tensorhaul.load_into(state, tmp_path / "hf") == ([], [])
    assert_same_tensors(state, expected)
    # Its own run needs no layout.
    tensorhaul.load_into(state, run_of(name))
    assert_same_tensors(state, expected)


def test_the_optimizer_is_not_read(tmp_path):
    moment = torch.randn(64)
    run = saved_with("titan2-llama", tmp_path / "run", {"optimizer.state.a.exp_avg": moment})
    file = run / "__0_0.distcp"
    file.write_bytes(file.read_bytes().replace(moment.numpy().tobytes(), bytes(256)))
    tensorhaul.convert(run, tmp_path / "hf", config_from=base_of("titan2-llama"))
    assert "checksum" in cli("convert", run, tmp_path / "all", status=2).stderr


def test_a_layout_is_chosen_or_turned_off(tmp_path):
    run, base = run_of("titan4-llama"), base_of("titan4-llama")
    result = tensorhaul.convert(run, tmp_path / "a", config_from=base, layout="TorchTitan")
    assert result.layout == "torchtitan-0.4"
    with pytest.warns(UserWarning, match="may not be the model|not tensors|left out"):
        assert (
            tensorhaul.convert(run, tmp_path / "b", config_from=base, layout="none").layout is None
        )
    assert "tok_embeddings.weight" in read_folder(tmp_path / "b")
    assert "Applied" not in cli("convert", run, tmp_path / "c").stdout
    for options, cause in [
        (["--layout", "torchtitan"], "needs the model's config"),
        (["--layout", "titan", "--config-from", base], "one of 'megatron', .* not 'titan'"),
        (["--layout", "megatron", "--config-from", base], "nothing gives '\\*.q_proj.weight'"),
    ]:
        assert re.search(cause, cli("convert", run, tmp_path / "d", *options, status=2).stderr)
    with pytest.raises(tensorhaul.NoSuchTensorError):
        tensorhaul.load_into(blank("titan4-llama"), run, layout="none")


def test_select_comes_before_and_the_filters_after(tmp_path):
    name = "titan2-qwen3"
    state = {f"_orig_mod.{key}": tensor for key, tensor in model_tensors(name).items()}
    torch.save({"model": state, "ema": {"a": torch.ones(1)}}, tmp_path / "run.pt")
    options = {"config_from": base_of(name), "select": "model"}
    tensorhaul.convert(tmp_path / "run.pt", tmp_path / "hf", **options)
    assert_folder_gives_logits(tmp_path / "hf", name)
    options |= {"include": "model.layers.1.mlp.*", "rename": "model.layers.1.mlp.*=*"}
    with pytest.warns(UserWarning, match="one file cannot hold"):
        tensorhaul.convert(tmp_path / "run.pt", tmp_path / "mlp.pt", **options)
    assert list(torch.load(tmp_path / "mlp.pt")) == [
        f"{k}_proj.weight" for k in ("down", "gate", "up")
    ]


@pytest.mark.parametrize(
    ("name", "changes", "cause"),
    [
        ("titan2-llama", {"model_type": "gemma"}, "no table for the model_type 'gemma'"),
        ("titan2-llama", {"model_type": "qwen2"}, "no table for the model_type 'qwen2'"),
        ("titan2-llama", {"model_type": "qwen3"}, "nothing gives '*.q_norm.weight'"),
        ("titan2-qwen3", {"model_type": "llama"}, "no place for 'layers.0.attention.q_norm"),
        ("titan2-llama", {"head_dim": 4}, "half_head_dim = 2; is the config this model's?"),
        ("titan4-qwen3", {"num_attention_heads": 4}, "its rows are to be cut into [2, 1, 1]"),
        ("megatron-llama", {"vocab_size": 49}, "where vocab_size is 49"),
        ("megatron-qwen2", {"model_type": "llama"}, "no place for 'decoder.layers.0.self_att"),
        # The fused tensor would have the same shape.
        (
            "megatron-llama",
            {"num_attention_heads": 12, "num_key_value_heads": 4, "head_dim": 4},
            "the run has heads = 6",
        ),
        (
            "meta-llama3",
            {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 12},
            "the run has heads = 6",
        ),
        (
            "mistral",
            {"num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 16},
            "the run has heads = 6",
        ),
    ],
)
def test_another_models_config_is_refused(name, changes, cause, tmp_path):
    base = base_of(name, tmp_path / "base", **changes)
    printed = cli("convert", run_of(name), tmp_path / "hf", "--config-from", base, status=2)
    assert cause in printed.stderr
    assert not (tmp_path / "hf").exists()


def megatron_with(tmp_path, **changes):
    run = shutil.copytree(run_of("megatron-llama"), tmp_path / "run")
    file = run / "iter_0000007/common.pt"
    state = torch.load(file, weights_only=False)
    vars(state["args"]).update(changes)
    torch.save(state, file)
    return run


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"apply_layernorm_1p": True}, 2),
        ({"layernorm_zero_centered_gamma": True}, 2),
        ({"attention_output_gate": True}, 2),
        ({"swiglu": False}, 2),
        ({"rotary_base": 123}, 0),
        ({"rotary_percent": 0.5}, 0),
        ({"vocab_size": 40}, 0),
        ({"padded_vocab_size": 128}, 0),
    ],
)
def test_megatrons_arguments_are_heeded(changes, status, tmp_path):
    run, base = megatron_with(tmp_path, **changes), base_of("megatron-llama")
    printed = cli("convert", run, tmp_path / "hf", "--config-from", base, status=status)
    assert f"common.pt: the run has {next(iter(changes))} = " in printed.stderr


@pytest.mark.parametrize("text", ['{"n_heads": 6,}', "", "[]"])
def test_settings_that_cannot_be_read_stop_only_the_layout(text, tmp_path):
    run = shutil.copytree(run_of("meta-llama3"), tmp_path / "run")
    (run / "params.json").write_text(text)
    cli("inspect", run)
    options = "--config-from", base_of("meta-llama3")
    assert "params.json: " in cli("convert", run, tmp_path / "hf", *options, status=2).stderr


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("titan4-qwen3moe", {"num_local_experts": 5}, "mlp.gate.weight"),
        ("titan4-qwen3moe", {"moe_intermediate_size": 8}, "experts.0.up_proj.weight"),
        ("titan4-qwen3", {"attention_bias": True}, "q_proj.bias"),
    ],
)
def test_other_sizes_in_the_config_are_reported(name, changes, named, tmp_path):
    base = base_of(name, tmp_path / "base", **changes)
    assert named in cli("convert", run_of(name), tmp_path / "hf", "--config-from", base).stderr


def test_an_adapter_is_merged_after_the_layout(tmp_path):
    name = "megatron-interleaved"
    tensorhaul.load_into(model := blank(name), run_of(name))
    model = peft.get_peft_model(
        model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    model.save_pretrained(tmp_path / "lora")
    tensorhaul.convert(
        run_of(name), tmp_path / "hf", config_from=base_of(name), merge_lora=tmp_path / "lora"
    )
    merged, tokens = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "hf"),
        torch.arange(9)[None],
    )
    torch.testing.assert_close(merged(tokens).logits, model(tokens).logits, atol=1e-4, rtol=0)


def test_megatrons_arguments_may_be_an_item_or_missing(tmp_path):
    name, arguments = "megatron-interleaved", argparse.Namespace(rotary_interleaved=True)
    state = model_tensors(name) | {"common_state/shard_0_1": [{"args": arguments}]}
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    dcp.save(state, checkpoint_id=tmp_path / "new", planner=planner, no_dist=True)
    tensorhaul.convert(tmp_path / "new", tmp_path / "hf", config_from=base_of(name))
    assert_folder_gives_logits(tmp_path / "hf", name)
    with pytest.warns(UserWarning, match="assumed that the run had neither rotary_interleaved"):
        tensorhaul.load_into(blank(name), saved_with(name, tmp_path / "bare", {}))


def test_no_tensor_is_lost_without_a_word(tmp_path):
    name = "titan2-qwen3moe"
    run = saved_with(name, tmp_path / "run", {"layers.0.sinks": torch.ones(6)})
    with pytest.raises(tensorhaul.UnsupportedError, match=r"no place for 'layers\.0\.sinks'"):
        tensorhaul.convert(run, tmp_path / "hf", config_from=base_of(name))
    tensorhaul.convert(run, tmp_path / "hf", config_from=base_of(name), exclude="*.sinks")
    with pytest.warns(UserWarning, match=r"no place for 'layers\.0\.sinks'"):
        assert tensorhaul.load_into(blank(name), run) == ([], ["layers.0.sinks"])
    run = saved_with(name, tmp_path / "balanced", {"layers.0.moe.expert_bias": torch.eye(4)[2]})
    with pytest.warns(UserWarning, match="expert_bias' is not zero"):
        tensorhaul.convert(run, tmp_path / "hf", config_from=base_of(name), force=True)


@pytest.mark.parametrize(("name", "warns"), [("titan2-llama", True), ("titan2-qwen3", False)])
def test_renaming_by_hand_gets_a_warning_where_rows_differ(name, warns, tmp_path):
    rule = "layers.*.attention.wq.weight=model.layers.*.self_attn.q_proj.weight"
    options = "--config-from", base_of(name), "--rename", rule
    printed = cli("convert", run_of(name), tmp_path / "hf", *options)
    assert "Applied" not in printed.stdout
    assert ("rows may be in another order" in printed.stderr) == warns
    if warns:
        with pytest.warns(UserWarning, match="rows may be in another order"):
            tensorhaul.load_into(blank(name), run_of(name), strict=False, rename=rule)


def test_shards_are_cut_from_the_permuted_tensors(tmp_path):
    name = "megatron-interleaved"
    (tmp_path / "plan.json").write_text('{"*_proj.weight": "Shard(0)"}')
    plan = "--mesh", "tp=5", "--plan", tmp_path / "plan.json"
    cli("shard", run_of(name), tmp_path / "tp", *plan, "--config-from", base_of(name))
    tensorhaul.convert(tmp_path / "tp", tmp_path / "hf")
    assert_folder_gives_logits(tmp_path / "hf", name)


def test_quantized_weights_are_dequantized_first(tmp_path):
    run = shutil.copytree(run_of("mistral"), tmp_path / "run")
    state, key = load_file(run / "consolidated.safetensors"), "layers.0.attention.wq.weight"
    codes = state[key].to(torch.float8_e4m3fn)
    scale = {key: codes, f"{key}_scale_inv": torch.full((1, 1), 2.0)}
    save_file(state | scale, run / "consolidated.safetensors")
    tensorhaul.convert(run, tmp_path / "hf", config_from=base_of("mistral"))
    expected = (codes.float() * 2).view(6, 4, 2, 12).transpose(1, 2).reshape(48, 12)
    assert_same_bits(
        read_folder(tmp_path / "hf")["model.layers.0.self_attn.q_proj.weight"], expected
    )


def manuals_table(path):
    page = (ROOT / "docs/exporting.md").read_text()
    path.write_text(re.search(r"```json\n(.*?)```", page, re.DOTALL)[1])
    return path


def test_the_manuals_table_works_in_both_directions(tmp_path):
    table, model = manuals_table(tmp_path / "mine.json"), blank("mistral")
    tensorhaul.load_into(model, run_of("mistral"))
    native = model_tensors("mistral")
    own = {"embed.weight": torch.cat([native["tok_embeddings.weight"], torch.zeros(3, 12)])}
    own |= {"final_norm.weight": native["norm.weight"], "head.weight": native["output.weight"]}
    for layer in range(2):
        part = {k.split(".")[-2]: t for k, t in native.items() if k.startswith(f"layers.{layer}.")}
        joined = {"qkv": "wq wk wv", "out": "wo", "gate_up": "w1 w3", "down": "w2"}
        for key, names in (joined | {"norm1": "attention_norm", "norm2": "ffn_norm"}).items():
            own[f"blocks.{layer}.{key}.weight"] = torch.cat([part[one] for one in names.split()])
    torch.save(own | {"optimizer.m": torch.ones(1)}, tmp_path / "own.pt")
    options = "--config-from", base_of("mistral"), "--layout", table
    assert cli("convert", tmp_path / "own.pt", tmp_path / "hf", *options).stderr == ""
    assert_folder_gives_logits(tmp_path / "hf", "mistral")
    tensorhaul.load_into(model := blank("mistral"), tmp_path / "own.pt", layout=table)
    assert_logits(model, "mistral")
    own["embed.weight"] = own["embed.weight"][:37]
    state = {key: torch.zeros_like(tensor) for key, tensor in own.items()}
    assert tensorhaul.load_into(state, tmp_path / "hf", layout=table) == ([], [])
    assert_same_tensors(state, own)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({"from": "a", "too": "b"}, "rule 1: it has the key 'too'"),
        ({"from": "a"}, '"to" must be a string'),
        ({"from": "{n}.a", "to": "b"}, "lacks the word 'n'"),
        ({"from": "a", "to": "{b"}, "lacks a '}'"),
        ({"from": "a", "to": "b", "view": "x y"}, "has no '->'"),
        ({"from": "a", "to": "b", "view": "(x y -> x y"}, "lacks a ')'"),
        ({"from": "a", "to": "b", "view": "x y -> x"}, "each axis once"),
        ({"from": "a", "to": "b", "view": "(x y) z -> x y z"}, "two axes of one dimension"),
        ({"from": "a", "to": "b", "view": "(x 4) z -> x 4 z"}, "has shape [6, 5], which does not"),
        ({"from": "a", "to": ["b", "c", "d", "e"]}, "cut into [1, 1, 1, 1]"),
        ({"from": "a", "to": ["b", "b"]}, "two tensors would be named 'b'"),
        ({"from": "a", "to": "b", "rows": "width"}, "'width' is no positive number"),
        ({"from": "a", "to": "b.{i}.{j}.{k}"}, "unstacked by 'k'"),
    ],
)
def test_a_wrong_table_is_explained(rule, cause, tmp_path):
    source = write_folder(tmp_path / "in", {"a": torch.ones(6, 5)})
    (tmp_path / "t.json").write_text(json.dumps({"rules": [rule]}))
    printed = cli("convert", source, tmp_path / "out", "--layout", tmp_path / "t.json", status=2)
    assert cause in printed.stderr
    assert "t.json" in printed.stderr
