"""`convert --quantize fp8` against transformers."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import tensorhaul
from support import assert_same_tensors, cli, peak_memory, read_folder, write_folder
from support.models import tiny
from support.oracles import transformers_fp8
from support.quantized import apply_scales, block_fp8
from support.schemes import gptq

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(not multiples of 128|one file cannot hold|without an FP8 GPU)"
)


def quantized(name, weight):
    """transformers leaves a ragged weight alone, so it gets one that is padded with zeros."""
    rows, columns = weight.shape[-2:]
    padded = torch.nn.functional.pad(weight, (0, -columns % 128, 0, -rows % 128))
    result = transformers_fp8({name: padded})
    return result | {name: result[name][..., :rows, :columns]}


def quantize(folder, tensors, config=None, **options):
    source = write_folder(folder / "source", tensors, config=config or {"model_type": "llama"})
    result = tensorhaul.convert(source, folder / "out", quantize="fp8", force=True, **options)
    settings = json.loads((folder / "out/config.json").read_text())["quantization_config"]
    return read_folder(folder / "out"), settings, result.quantization_errors


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(256, 384), (300, 1100), (1, 1), (3, 130, 70)])
def test_bits_and_errors(shape, dtype, tmp_path):
    name = "m.weight" if len(shape) == 2 else "mlp.experts.down_proj"
    weight = (torch.randn(shape) * torch.exp2(torch.randint(-20, 3, shape))).to(dtype)
    tensors, _, errors = quantize(tmp_path, {name: weight})
    assert_same_tensors(tensors, quantized(name, weight))
    values = apply_scales(tensors[name], tensors[name + "_scale_inv"], (128, 128))
    error = (values - weight.double()).norm() / weight.double().norm()
    assert errors == {name: pytest.approx(error.item(), rel=1e-3, abs=1e-6)}


def test_a_row_wider_than_the_budget(tmp_path):
    weight = torch.randn(140, 5000)
    tensors, _, _ = quantize(tmp_path, {"m.weight": weight}, max_memory="4MB")
    assert_same_tensors(tensors, quantized("m.weight", weight))


def test_memory_stays_within_the_budget(tmp_path):
    source = tmp_path / "source.safetensors"
    save_file({"m.weight": torch.ones(256, 200_000, dtype=torch.bfloat16)}, source)
    idle = peak_memory("inspect", source)
    options = ["--quantize", "fp8", "--max-memory", "16MB"]
    assert peak_memory("convert", source, tmp_path / "out", *options) - idle < 16e6


def test_zero_and_vanishing_blocks_get_the_scale_one(tmp_path):
    weight = torch.zeros(128, 256)
    weight[3, 5], weight[7, 200] = -0.0, 1e-37
    tensors, _, _ = quantize(tmp_path, {"m.weight": weight})
    codes = weight.to(torch.float8_e4m3fn)
    assert_same_tensors(tensors, {"m.weight": codes, "m.weight_scale_inv": torch.ones(1, 2)})


@pytest.mark.parametrize(("value", "word"), [(torch.nan, "NaN"), (-torch.inf, "infinity")])
def test_nan_and_infinity_are_errors(value, word, tmp_path):
    weight = torch.randn(200, 1300).bfloat16()
    weight[150, 1290] = value
    with pytest.raises(tensorhaul.Error, match=rf"'m.weight' has {word} at \[150, 1290\]"):
        quantize(tmp_path, {"m.weight": weight})
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("make", [lambda: gptq((160, 256)), lambda: block_fp8((9, 14), (4, 3))])
@pytest.mark.parametrize("output", ["out.safetensors", "out.pt"])
def test_from_another_scheme_into_one_file(make, output, tmp_path):
    case = make()
    tensorhaul.convert(case.write(tmp_path / "source"), tmp_path / output, quantize="FP8")
    expected = quantized("m.weight", case.values.bfloat16())
    assert_same_tensors(tensorhaul.load(tmp_path / output, dequantize=False), expected)
    values = apply_scales(*expected.values(), (128, 128)).bfloat16()
    assert_same_tensors(tensorhaul.load(tmp_path / output), {"m.weight": values})


def test_shard_cuts_what_it_quantizes_only_between_blocks(tmp_path):
    weight = torch.randn(256, 130)
    source = write_folder(tmp_path / "source", {"m.weight": weight})
    (tmp_path / "plan.json").write_text(json.dumps({"m.weight": {"tp": "Shard(0)"}}))
    options = ["--plan", tmp_path / "plan.json", "--quantize", "fp8", "--mesh"]
    assert "m.weight" in cli("shard", source, tmp_path / "out", *options, "tp=2").stdout
    files = sorted((tmp_path / "out").glob("*.safetensors"))
    for file, half in zip(files, weight.chunk(2), strict=True):
        assert_same_tensors(load_file(file), quantized("m.weight", half))
    refused = cli("shard", source, tmp_path / "other", *options, "tp=4", status=2)
    assert "inside a block of 128" in refused.stderr


KEPT = ["embed_tokens", "layers.0.mlp.gate", "layers.0.q_norm", "layers.0.router", "lm_head"]
LINEAR = ["layers.0.mlp.gate_proj", "layers.0.o_proj"]


@pytest.mark.parametrize(
    ("options", "left"),
    [
        ({}, KEPT),
        ({"keep": "*.o_proj.*"}, [*KEPT, "layers.0.o_proj"]),
        ({"keep": ["lm_head.*"], "default_keep": False}, ["lm_head"]),
    ],
)
def test_what_is_left_alone_and_listed(options, left, tmp_path):
    from transformers.quantizers.quantizers_utils import should_convert_module

    source = {f"{module}.weight": torch.randn(6, 8) for module in KEPT + LINEAR}
    others = {"norm.weight": torch.randn(8), "conv.weight": torch.randn(4, 4, 3)}
    others["table.weight"] = torch.ones(4, 4, dtype=torch.int64)
    tensors, settings, _ = quantize(tmp_path, source | others, **options)
    expected = source | others
    for module in KEPT + LINEAR:
        skip = settings["modules_to_not_convert"]
        assert should_convert_module(module, skip) == (module not in left)
        if module not in left:
            expected |= quantized(f"{module}.weight", source[f"{module}.weight"])
    assert_same_tensors(tensors, expected)
    assert settings["weight_block_size"] == [128, 128]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--quantize", "int4"], "'int4'"),
        (["--keep", "m.*"], "only with quantize"),
        (["--quantize", "fp8", "--keep", "x.*"], "'x.*' matches no tensor"),
        (["--quantize", "fp8", "--keep", "*"], "nothing to quantize"),
        (["--quantize", "fp8", "--dtype", "float8_e5m2"], "dtype must be"),
    ],
)
def test_bad_options(flags, words, tmp_path):
    source = write_folder(tmp_path / "source", {"m.weight": torch.randn(4, 4)})
    assert words in cli("convert", source, tmp_path / "out", *flags, status=2).stderr


def test_conv1d_models_are_refused(tmp_path):
    with pytest.raises(tensorhaul.Error, match="gpt2 model are not linear layers"):
        quantize(tmp_path, {"c_fc.weight": torch.randn(4, 4)}, {"model_type": "gpt2"})


def test_the_run_names_ragged_weights_and_ends_with_the_worst_errors(tmp_path):
    tensors = {"ragged.weight": torch.randn(192, 128), "exact.weight": torch.ones(64, 256)}
    source, output = write_folder(tmp_path / "source", tensors), tmp_path / "out.safetensors"
    result = cli("convert", source, output, "--quantize", "fp8")
    assert "'ragged.weight'" in result.stderr
    assert "exact" not in result.stderr
    assert re.search(r"2\.\d\d%  ragged.weight\n +0.00%  exact.weight\n$", result.stdout)
    assert len(load_file(output)) == 4


def logits(folder, tokens):
    from transformers import AutoModelForCausalLM

    model, info = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not info["missing_keys"]
    with torch.no_grad():
        return model.float()(tokens).logits[0]


def test_transformers_loads_the_result(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 50}
    config = LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "source")
    cli("convert", tmp_path / "source", tmp_path / "fp8", "--quantize", "fp8")
    tokens = torch.arange(20)[None]
    before, after = logits(tmp_path / "source", tokens), logits(tmp_path / "fp8", tokens)
    assert 0 < (after - before).norm() / before.norm() < 0.08


def scaled_on_a_gpu(model, folder):
    """The weights for which transformers makes room for a scale where it keeps FP8."""
    from transformers import FineGrainedFP8Config
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    quantizer = FineGrainedFP8HfQuantizer(FineGrainedFP8Config(**settings), pre_quantized=True)
    quantizer._process_model_before_weight_loading(model)
    return {name for name in model.state_dict() if name.endswith("_scale_inv")}


@pytest.mark.parametrize(
    ("architecture", "words"),
    [
        ("LlamaForCausalLM", ""),
        ("BertForMaskedLM", ""),
        ("T5ForConditionalGeneration", ""),
        ("WhisperForConditionalGeneration", ""),
        ("Gemma3ForConditionalGeneration", ""),
        ("GptOssForCausalLM", "the experts are not quantized"),
        ("MixtralForCausalLM", "without an FP8 GPU, .* ignores the scales of fused experts"),
        ("FalconForCausalLM", "on a GPU, .* ignores the scales in a falcon model"),
    ],
)
def test_no_scale_is_ignored_without_a_word(architecture, words, tmp_path):
    model = tiny(architecture)
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    said = cli("convert", tmp_path, tmp_path / "out", "--quantize", "fp8").stderr
    assert re.search(words, said) if words else said == ""

    loaded = type(model).from_pretrained(tmp_path / "out").state_dict()
    close = [(loaded[k] - v).norm() <= 0.05 * v.norm() for k, v in model.state_dict().items()]
    assert all(close) == ("without an FP8 GPU" not in words)
    written = {name for name in read_folder(tmp_path / "out") if name.endswith("_scale_inv")}
    assert (scaled_on_a_gpu(model, tmp_path / "out") == written) == ("on a GPU" not in words)


def test_split_experts_keep_their_scales(tmp_path):
    model = tiny("MixtralForCausalLM")
    model.save_pretrained(tmp_path / "source")
    assert cli("convert", tmp_path / "source", tmp_path / "fp8", "--quantize", "fp8").stderr == ""
    tokens = torch.arange(20)[None]
    before, after = logits(tmp_path / "source", tokens), logits(tmp_path / "fp8", tokens)
    assert 0 < (after - before).norm() / before.norm() < 0.08


def test_an_adapter_is_left_alone(tmp_path):
    adapter = {"m.lora_A.weight": torch.randn(4, 8), "m.lora_B.weight": torch.randn(6, 4)}
    with pytest.raises(tensorhaul.Error, match="nothing to quantize but a PEFT adapter"):
        quantize(tmp_path, adapter)
    with pytest.warns(UserWarning, match="PEFT adapter that is not merged"):
        tensors, _, errors = quantize(tmp_path, adapter | {"m.weight": torch.randn(6, 8)})
    assert list(errors) == ["m.weight"]
    assert_same_tensors({name: tensors[name] for name in adapter}, adapter)
    source = write_folder(tmp_path / "adapter", adapter, stem="adapter_model")
    with pytest.warns(UserWarning, match="PEFT ignores the scales"):
        tensorhaul.convert(source, tmp_path / "all", quantize="fp8", default_keep=False)


@pytest.mark.full
def test_a_hub_model_stays_close(tmp_path):
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    source = snapshot_download("EleutherAI/pythia-70m", allow_patterns=["*.json", "*.safetensors"])
    assert not cli("convert", source, tmp_path / "fp8", "--quantize", "fp8").stderr
    text = (
        "The river rises in the hills to the north of the town, and flows south for about forty "
        "miles before it reaches the sea. In the spring, when the snow melts, the water is often "
        "too high for boats to pass under the old stone bridge, and the farmers carry their goods "
        "to market by road instead. The bridge was built in the eighteenth century."
    )
    tokens = AutoTokenizer.from_pretrained(tmp_path / "fp8")(text, return_tensors="pt").input_ids
    before, after = logits(source, tokens), logits(tmp_path / "fp8", tokens)
    error = (after - before).norm() / before.norm()
    divergence = (before.softmax(-1) * (before.log_softmax(-1) - after.log_softmax(-1))).sum(-1)
    agreement = (before.argmax(-1) == after.argmax(-1)).float().mean()
    print(f"{tokens.numel()} tokens: {error=:.4f} KL={divergence.mean():.4f} {agreement=:.3f}")
    assert error < 0.05
    assert divergence.mean() < 0.2
