"""Whole models, with transformers as the judge."""

import json

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GptOssConfig, Qwen3MoeConfig

import tensorhaul
from support import HUB_MODEL, ROOT, assert_same_bits, assert_same_tensors, cli, write_folder
from support.quantized import apply_scales, fp8_config, mxfp4

TINY = {
    "vocab_size": 50,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def from_pretrained(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def saved(config, folder):
    """The tensors and config as `save_pretrained` writes them."""
    AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)
    return load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())


def quantize_projections(tensors):
    """Block FP8 with ragged edges. Returns the stored tensors and their values."""
    stored, values = dict(tensors), dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        weight = tensors[name].float()
        scale = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / 448
        codes = apply_scales(weight, 1 / scale, (128, 128)).to(torch.float8_e4m3fn)
        stored |= {name: codes, name + "_scale_inv": scale}
        values[name] = apply_scales(codes, scale, (128, 128)).bfloat16()
    return stored, values


def check_dequantized(stored, values, config, quantization, folder):
    write_folder(
        folder / "quantized", stored, config=config | {"quantization_config": quantization}
    )
    write_folder(folder / "expected", values, config=config)
    cli("convert", folder / "quantized", folder / "out", "--dequantize", "--max-shard-size=100MB")
    state = from_pretrained(folder / "out").state_dict()
    assert_same_tensors(state, from_pretrained(folder / "expected").state_dict())
    return state


def test_qwen3_moe_in_fp8(tmp_path):
    config = Qwen3MoeConfig(
        hidden_size=192, moe_intermediate_size=136, num_experts=3, num_experts_per_tok=2, **TINY
    )
    tensors, settings = saved(config, tmp_path / "original")
    stored, values = quantize_projections(tensors)
    state = check_dequantized(stored, values, settings, fp8_config(), tmp_path)
    experts = "model.layers.1.mlp.experts"
    assert_same_bits(state[f"{experts}.down_proj"][2], values[f"{experts}.2.down_proj.weight"])


def test_gpt_oss_in_mxfp4(tmp_path):
    config = GptOssConfig(
        hidden_size=64, intermediate_size=96, head_dim=16, num_local_experts=4, **TINY
    )
    stored, settings = saved(config, tmp_path / "original")
    values = dict(stored)
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        case = mxfp4(stored.pop(name).transpose(1, 2).shape, name=name)
        stored |= case.tensors
        values[name] = case.values.bfloat16().contiguous()
    state = check_dequantized(stored, values, settings, {"quant_method": "mxfp4"}, tmp_path)
    assert_same_tensors(state, values)


def test_the_sample_equals_what_transformers_makes_of_it(tmp_path):
    cli("convert", ROOT / "samples/tiny-fp8", tmp_path, "--dequantize")
    theirs = AutoModelForCausalLM.from_pretrained(ROOT / "samples/tiny-fp8")
    assert_same_tensors(from_pretrained(tmp_path).state_dict(), theirs.state_dict())


@pytest.fixture(scope="module")
def hub_folder():
    return snapshot_download(HUB_MODEL, allow_patterns=["model.safetensors", "*.json", "*.txt"])


@pytest.mark.full
def test_a_hub_model_loads_and_reshards(hub_folder, tmp_path):
    assert_same_tensors(tensorhaul.load(hub_folder), load_file(f"{hub_folder}/model.safetensors"))
    cli("convert", hub_folder, tmp_path, "--max-shard-size", "70MB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    prompt = AutoTokenizer.from_pretrained(tmp_path)(
        "The capital of France is", return_tensors="pt"
    )
    original = from_pretrained(hub_folder)
    expected = original(**prompt).logits
    assert_same_bits(from_pretrained(tmp_path)(**prompt).logits, expected)

    for parameter in original.parameters():
        parameter.data.zero_()
    assert tensorhaul.load_into(original, tmp_path) == ([], [])
    assert_same_bits(original(**prompt).logits, expected)


@pytest.mark.full
def test_a_hub_model_in_fp8(hub_folder, tmp_path):
    stored, values = quantize_projections(load_file(f"{hub_folder}/model.safetensors"))
    with open(f"{hub_folder}/config.json") as file:
        state = check_dequantized(stored, values, json.load(file), fp8_config(), tmp_path)
    assert_same_tensors({name: state[name] for name in values}, values)
