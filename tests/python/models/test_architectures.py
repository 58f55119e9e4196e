"""What `save_pretrained` wrote loads into its model, whatever transformers did to the tensors."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file

import tensorhaul
from support import assert_same_bits, assert_same_tensors, read_folder, write_folder
from support.architectures import classes, everything, on_meta, saved, scrambled, table, tiny_config
from support.quantized import block_fp8, fp8_config

pytestmark = pytest.mark.filterwarnings("error::UserWarning:test_architectures")

# Each kind of rule, with a class that has it.
USUAL = {
    "prefixes of sub-models": "LlavaForConditionalGeneration",
    "renamed layers": "ViTForImageClassification",
    "a renamed head": "GPTNeoXForCausalLM",
    "an added prefix": "Qwen2_5_VLForConditionalGeneration",
    "a removed prefix": "CLIPTextModel",
    "chunks": "NomicBertModel",
    "stacked experts": "MixtralForCausalLM",
    "concatenation": "KimiLinearForCausalLM",
    "rotary permutation, and renames that depend on each other": "Kimi_K25Model",
    "interleaving": "InklingModel",
    "transposes, and experts of two kinds": "Ernie4_5_VLMoeModel",
    "numbered pieces": "Qwen4ExpTextModel",
}
# The first needs the timm package. The others name no model that transformers exports.
NOT_BUILT = {
    "timm_wrapper",
    "MaskFormerDetrDecoder",
    "MtpModel",
    "PPChart2TableModel",
    "mlcd_vision",
    "step3p5_vision",
    "xCLIPTextModel",
    "xCLIPVisionModel",
}


def assert_loads(kind, folder):
    model, config = saved(kind, folder)
    for target, device in (kind(copy.deepcopy(config)), None), (on_meta(kind, config), "cpu"):
        assert tensorhaul.load_into(target, folder, device=device) == ([], [])
        assert_same_tensors(everything(target), everything(model))
    tensorhaul.save(model, folder / "ours", dtype="float32")
    assert_same_tensors(read_folder(folder / "ours"), load_file(folder / "model.safetensors"))
    return model


@pytest.mark.parametrize("name", USUAL.values(), ids=USUAL)
def test_each_kind_of_rule(tmp_path, name):
    model = assert_loads(getattr(transformers, name), tmp_path)
    if name != "CLIPTextModel":
        assert set(tensorhaul.open(tmp_path)) - set(model.state_dict())


@pytest.mark.full
@pytest.mark.parametrize("key", sorted(set(table()) - NOT_BUILT))
def test_every_architecture(tmp_path, key):
    assert classes(key)
    for kind in classes(key):
        assert_loads(kind, tmp_path / kind.__name__)


def test_rules_apply_to_any_format_and_within_any_container(tmp_path):
    kind = transformers.NomicBertModel
    model, config = saved(kind, tmp_path / "hf")
    state = {f"module.{k}": v for k, v in load_file(tmp_path / "hf/model.safetensors").items()}
    torch.save({"run": {"net": state}}, tmp_path / "a.pt")
    dcp.save({"run": {"net": state}}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    for path in tmp_path / "a.pt", tmp_path / "dcp":
        for wrap, select in [
            (lambda net: net, "run.net"),
            (lambda net: {"run": {"net": torch.compile(net)}}, None),
            (lambda net: torch.nn.ModuleDict({"net": net}), "run"),
        ]:
            target = kind(config)
            assert tensorhaul.load_into(wrap(target), path, select=select) == ([], [])
            assert_same_tensors(target.state_dict(), model.state_dict())


def test_names_that_match_already_are_not_renamed(tmp_path):
    """These rules turn norm0 into norm1, and norm1 into norm2."""
    kind = transformers.Kimi_K25Model
    config = tiny_config(kind)
    model = scrambled(kind(config))
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    del state[lacking := next(iter(state))]
    save_file(state | {"extra": torch.ones(1)}, tmp_path / "a.safetensors")
    target = kind(config)
    result = tensorhaul.load_into(target, tmp_path / "a.safetensors", strict=False)
    assert result == ([lacking], ["extra"])
    assert_same_tensors({name: target.state_dict()[name] for name in state}, state)


def test_a_base_model_and_one_with_a_head_load_each_other(tmp_path):
    config = tiny_config(transformers.GPT2Model)
    base, whole = transformers.GPT2Model(config), transformers.GPT2LMHeadModel(config)
    base.save_pretrained(tmp_path / "base")
    assert tensorhaul.load_into(whole, tmp_path / "base") == ([], [])
    assert_same_tensors(whole.transformer.state_dict(), base.state_dict())
    scrambled(whole).save_pretrained(tmp_path / "whole")
    assert tensorhaul.load_into(base, tmp_path / "whole") == ([], [])
    assert_same_tensors(whole.transformer.state_dict(), base.state_dict())


def test_quantized_tensors_are_dequantized_before_the_rules(tmp_path):
    kind = transformers.Kimi_K25Model
    _, config = saved(kind, tmp_path / "plain")
    state = load_file(tmp_path / "plain/model.safetensors")
    names = [n for n in state if n.endswith("wqkv.weight") or ".experts." in n]
    cases = [block_fp8(tuple(state[name].shape), (5, 7), name=name) for name in names]
    codes = {name: tensor for case in cases for name, tensor in case.tensors.items()}
    write_folder(
        tmp_path / "fp8", state | codes, config={"quantization_config": fp8_config((5, 7))}
    )
    values = state | {case.name: case.values for case in cases}
    expected = kind.from_pretrained(None, config=copy.deepcopy(config), state_dict=values)
    target = kind(config)
    assert tensorhaul.load_into(target, tmp_path / "fp8") == ([], [])
    assert_same_tensors(target.state_dict(), expected.state_dict())
    with pytest.raises(tensorhaul.InvalidArgumentError, match=r"wqkv.*cannot be rearranged"):
        tensorhaul.load_into(target, tmp_path / "fp8", dequantize=False)


def test_a_gap_in_renamed_experts_is_an_error(tmp_path):
    model, _ = saved(transformers.MixtralForCausalLM, tmp_path / "whole")
    state = load_file(tmp_path / "whole/model.safetensors")
    # As many experts remain, so no shape shows the gap.
    state = {name.replace(".experts.3.", ".experts.12."): tensor for name, tensor in state.items()}
    with pytest.raises(tensorhaul.Error, match=r"expert 3 is missing.*experts\.3\.w1"):
        tensorhaul.load_into(model.model, write_folder(tmp_path / "gap", state), strict=False)


def test_square_transposed_experts_are_transposed_under_another_prefix(tmp_path):
    kind = transformers.Qwen3VLMoeModel
    config = tiny_config(kind)
    config.text_config.moe_intermediate_size = config.text_config.hidden_size // 2
    model = scrambled(kind(config))
    state = {
        f"model.{name}": (tensor.mT if ".experts." in name else tensor).contiguous()
        for name, tensor in model.state_dict().items()
    }
    target = kind(config)
    assert tensorhaul.load_into(target, write_folder(tmp_path, state)) == ([], [])
    assert_same_tensors(target.state_dict(), model.state_dict())


def test_what_a_model_ignores_is_not_reported(tmp_path):
    kind = transformers.BartForConditionalGeneration
    model, config = saved(kind, tmp_path / "whole")
    state = load_file(tmp_path / "whole/model.safetensors")
    del state["final_logits_bias"]
    target = on_meta(kind, config)
    assert tensorhaul.load_into(target, write_folder(tmp_path / "a", state), device="cpu") == (
        [],
        [],
    )
    assert_same_bits(target.final_logits_bias, torch.zeros_like(model.final_logits_bias))

    model._keys_to_ignore_on_load_missing.add("encoder.layernorm_embedding.bias")
    del state["model.encoder.layernorm_embedding.bias"]
    with pytest.warns(UserWarning, match="lacks 'model.encoder.layernorm_embedding.bias'"):
        tensorhaul.load_into(model, write_folder(tmp_path / "b", state))


def test_a_transformers_whose_internals_differ_leaves_the_other_ways(tmp_path, monkeypatch):
    model, _ = saved(transformers.MixtralForCausalLM, tmp_path / "whole")
    state = load_file(tmp_path / "whole/model.safetensors")
    state["extra"] = state.pop("model.norm.weight")
    monkeypatch.delattr("transformers.core_model_loading.rename_source_key")
    with pytest.warns(UserWarning, match="could not be applied"):
        result = tensorhaul.load_into(model, write_folder(tmp_path / "a", state), strict=False)
    assert result == (["model.norm.weight"], ["extra"])
