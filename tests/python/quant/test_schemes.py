"""Each scheme against its own package, and what is dropped, kept and refused."""

import json

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tensorhaul
from support import assert_same_bits, assert_same_tensors, cli, read_folder, write_folder
from support.oracles import ALL_FLOATS, COMPRESSED_TENSORS, FIXTURES, SAVED
from support.schemes import SCHEME_CASES, awq, ct_config, ct_packed, gptq, nf4, nvfp4, text


def write(folder, tensors, config):
    return write_folder(folder, tensors, config=config and {"quantization_config": config})


def renamed(case, module):
    return {module + name[1:]: tensor for name, tensor in case.tensors.items()}


@pytest.mark.parametrize("name", COMPRESSED_TENSORS)
@pytest.mark.filterwarnings("error")
def test_compressed_tensors_against_its_package(name, tmp_path):
    sample = COMPRESSED_TENSORS[name]((150, 384))
    checkpoint = tensorhaul.open(sample.write(tmp_path))
    assert list(checkpoint) == ["m.weight"]
    expected = sample.dequantize(sample.dtypes[0])
    for dtype in ALL_FLOATS:
        assert_same_bits(checkpoint["m.weight"].read(dtype), expected.to(dtype))


@pytest.mark.parametrize("name", SAVED)
@pytest.mark.filterwarnings("error")
def test_against_what_the_package_wrote_and_read(name, tmp_path):
    path = FIXTURES / f"{name}.safetensors"
    tensors = load_file(path)
    expected = [tensors.pop(key) for key in list(tensors) if key.startswith("expected.")]
    with safe_open(path, "pt") as file:
        config = json.loads(file.metadata()["config"])
    checkpoint = tensorhaul.open(write(tmp_path, tensors, config))
    assert list(checkpoint) == ["m.weight"]
    assert expected
    for values in expected:
        assert_same_bits(checkpoint["m.weight"].read(values.dtype), values)


@pytest.mark.filterwarnings("ignore:.*one file cannot hold")
@pytest.mark.parametrize("name", SCHEME_CASES)
def test_convert_keeps_or_dequantizes_and_diff_agrees(name, tmp_path):
    case = SCHEME_CASES[name]()
    source = case.write(tmp_path / "source")
    tensorhaul.convert(source, tmp_path / "plain", dequantize=True)
    assert_same_tensors(read_folder(tmp_path / "plain"), {case.name: case.values.bfloat16()})
    # One file has no config.json, so it must carry the config itself.
    for copy in tmp_path / "copy.safetensors", tmp_path / "copy.pt":
        tensorhaul.convert(source, copy, rename="*=net.*")
        stored = tensorhaul.load(copy, dequantize=False)
        assert_same_tensors(stored, {f"net.{k}": v for k, v in case.tensors.items()})
        target = {f"net.{case.name}": torch.empty(case.values.shape)}
        tensorhaul.load_into(target, copy)
        assert_same_bits(*target.values(), case.values)
    cli("diff", source, tmp_path / "plain")


def test_mixed_config_groups_are_told_apart_per_tensor(tmp_path):
    names = ["fp8 per channel", "packed int4", "packed int4 asymmetric", "packed int8", "nvfp4"]
    tensors, expected, groups = {}, {}, {}
    for number, name in enumerate(names):
        sample = COMPRESSED_TENSORS[name]((24, 256))
        tensors |= sample.stored(f"layers.{number}.proj")
        expected[f"layers.{number}.proj.weight"] = sample.dequantize(None).float()
        target = ["Linear", "re:.*(1|9)\\.proj$", "re:.*\\.2\\.proj$", "layers.3.proj", "Linear"]
        groups[name] = sample.quantization["config_groups"]["group_0"] | {
            "targets": [target[number]]
        }
    expected["head.weight"] = tensors["head.weight"] = torch.randn(5, 256)
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    config["config_groups"] = groups
    folder = write(tmp_path, tensors, config)
    assert_same_tensors(tensorhaul.load(folder, dtype=torch.float32), expected)
    schemes = json.loads(cli("inspect", folder, "--json").stdout)["schemes"]
    assert len(schemes) == 4
    assert schemes["compressed-tensors fp8 per channel"]["bits_per_weight"] == 8 + 16 / 256

    del tensors["layers.2.proj.weight_zero_point"]
    with pytest.raises(tensorhaul.Error, match=r"layers\.2\.proj\.weight_zero_point' is missing"):
        tensorhaul.load(write(tmp_path, tensors, config))


def test_gptq_overrides_for_single_modules(tmp_path):
    a, b = gptq((32, 128), 4, 32), gptq((32, 128), 8, 64, indexed=False)
    config = a.quantization | {"dynamic": {"+:b": {"bits": 8, "group_size": 64}, "-:c": {}}}
    loaded = tensorhaul.load(
        write(tmp_path, renamed(a, "a") | renamed(b, "b"), config), dtype="f32"
    )
    assert_same_tensors(loaded, {"a.weight": a.values, "b.weight": b.values})


def test_a_pattern_that_cannot_be_read_does_not_lose_to_another(tmp_path):
    def group(size, pattern):
        return {"targets": [pattern], "weights": {"num_bits": 8, "group_size": size}}

    tensors = {
        "q_proj.weight": torch.ones(2, 192, dtype=torch.int8),
        "q_proj.weight_scale": torch.ones(2, 2),
    }
    groups = {"a": group(128, "re:.*(q|k)_proj$"), "b": group(96, "re:.*proj$")}
    config = {"quant_method": "compressed-tensors", "config_groups": groups}
    with pytest.raises(tensorhaul.Error, match="fits several of the config_groups"):
        tensorhaul.open(write(tmp_path, tensors, config))


@pytest.mark.parametrize(
    ("dtype", "scales", "config"),
    [
        (torch.int8, [], {"quant_method": "fp8"}),
        (torch.uint8, [], {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
        (torch.float8_e4m3fn, ["_weight_scale"], None),
    ],
)
def test_the_codes_of_stacked_experts_do_not_pass_for_values(tmp_path, dtype, scales, config):
    name = "mlp.experts.gate_up_proj"
    tensors = {name: torch.ones(2, 4, 32).to(dtype)} | {name + s: torch.ones(()) for s in scales}
    with pytest.raises(tensorhaul.Error, match=f"'{name}' .* scale"):
        tensorhaul.open(write(tmp_path, tensors, config))


def test_an_unused_group_index_means_the_natural_order(tmp_path):
    case = ct_packed((8, 96))
    case.tensors["m.weight_g_idx"] = torch.full((96,), -1, dtype=torch.int32)
    assert_same_bits(tensorhaul.open(case.write(tmp_path))["m.weight"].read("f32"), case.values)


@pytest.mark.parametrize(
    ("make", "file", "config"),
    [
        (lambda: gptq((32, 64), v1=True), "quantize_config.json", {"bits": 4, "group_size": 32}),
        (lambda: awq((32, 64)), "quant_config.json", {"w_bit": 4, "q_group_size": 32}),
        (
            lambda: nvfp4((8, 64), modelopt=True),
            "hf_quant_config.json",
            {"quantization": {"quant_algo": "NVFP4", "group_size": 16}},
        ),
    ],
)
def test_configs_in_files_of_their_own(make, file, config, tmp_path):
    case = make()
    source = write_folder(tmp_path / "source", case.tensors, config={"model_type": "llama"})
    (source / file).write_text(json.dumps(config))
    tensorhaul.convert(source, tmp_path / "out", dequantize="f32")
    assert_same_tensors(read_folder(tmp_path / "out"), {"m.weight": case.values})
    assert not (tmp_path / "out" / file).exists()


LOOK_ALIKES = ["m.bias", "act.scales", "norm.scale", "router.per_expert_scale", "attn.q_scale"]


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("ct nvfp4", {"m.input_global_scale": [1], "attn.k_scale": [4, 1, 1], "a.v_scale": [1]}),
        ("modelopt nvfp4", {"m.input_scale": [], "a.k_proj.k_scale": [], "a.k_proj.k_bias": [8]}),
        ("fbgemm", {"m.input_scale_ub": [1]}),
        ("comfyui", {"m.scale_input": [], "model.scaled_fp8": [2]}),
        ("awq", {}),
    ],
)
def test_activation_scales_are_dropped_and_look_alikes_kept(name, dropped, tmp_path):
    case = SCHEME_CASES[name]()
    kept = {key: torch.randn(8) for key in LOOK_ALIKES}
    stored = case.tensors | kept | {key: torch.rand(shape) for key, shape in dropped.items()}
    source = write(tmp_path / "source", stored, case.quantization)
    assert_same_tensors(tensorhaul.load(source), kept | {"m.weight": case.values.bfloat16()})
    tensorhaul.convert(source, tmp_path / "copy")
    assert_same_tensors(read_folder(tmp_path / "copy"), stored)


def test_comfyui_formats_in_the_metadata(tmp_path):
    case = SCHEME_CASES["comfyui"]()
    tensors = {
        "m.weight": case.tensors["m.weight"],
        "m.weight_scale": case.tensors["m.scale_weight"],
    }
    source, output = tmp_path / "source.safetensors", tmp_path / "out.safetensors"

    def save(layout):
        layers = json.dumps({"layers": {"m": {"format": layout}}})
        save_file(tensors, source, {"_quantization_metadata": layers})

    save("float8_e4m3fn")
    tensorhaul.convert(source, output, dequantize="f32")
    assert_same_tensors(load_file(output), {"m.weight": case.values})
    with safe_open(output, "pt") as file:
        assert "_quantization_metadata" not in file.metadata()
    save("nvfp4")
    with pytest.raises(tensorhaul.Error, match="ComfyUI format 'nvfp4'"):
        tensorhaul.open(source)


def zeros(*shape, dtype=torch.int32):
    return torch.zeros(shape, dtype=dtype)


REFUSED = [
    ("ct int4", {"format": "marlin-24"}, {}, "'marlin-24'"),
    ("ct int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24-bitmask"),
    ("ct int4", {"transform_config": {"config_groups": {"u": {}}}}, {}, "transform_config"),
    ("ct int4", ct_config(num_bits=4, strategy="attn_head"), {}, "attn_head"),
    ("ct int3", {}, {"m.weight_packed": zeros(23, 110)}, "before 0.18"),
    ("gptq int8", {"checkpoint_format": "Marlin"}, {}, "'marlin'"),
    ("gptq int8", {"is_marlin_format": True}, {}, "'marlin'"),
    ("gptq int8", {"bits": 5}, {}, "5 bits"),
    ("gptq int8", {}, {"m.qweight": zeros(150, 36, dtype=torch.int16)}, "pack_dtype int16"),
    ("gptq int8", {"rotation": "hadamard"}, {}, "sets 'rotation'"),
    ("gptqmodel fp8", {"weight_scale_semantics": "log"}, {}, "weight_scale_semantics"),
    ("auto-round", {"packing_format": "auto_round:fp8_static"}, {}, "fp8_static"),
    ("auto-round", {"data_type": "mx_fp"}, {}, "mx_fp"),
    ("auto-round", {"rotation_config": {"block_size": 32}}, {}, "rotation_config"),
    ("mlx int4", {"mode": "nvfp4"}, {}, "MLX mode 'nvfp4'"),
    ("quark int4", {"algo_config": [{"name": "rotation"}]}, {}, "rotation"),
    ("quark int4", {"layer_quant_config": {"m*": {"weight": {"dtype": "int3"}}}}, {}, "int3"),
    ("awq", {"version": "GEMV"}, {}, "'gemv'"),
    ("modelopt nvfp4", {"quant_algo": "W4A8_AWQ"}, {}, "W4A8_AWQ"),
    ("modelopt nvfp4", {}, {"m.pre_quant_scale": torch.ones(80)}, "pre_quant_scale"),
    ("modelopt nvfp4", {}, {"m.weight_scale": zeros(1024, dtype=torch.uint8)}, "swizzled"),
    ("comfyui", {}, {"m.comfy_quant": text({"format": "mxfp8"})}, "ComfyUI format 'mxfp8'"),
    ("bitsandbytes int8", {}, {"m.weight_format": torch.tensor(2)}, "tiled layout"),
]


@pytest.mark.parametrize(("name", "settings", "tensors", "words"), REFUSED)
def test_other_layouts_are_refused_by_name_but_copied(name, settings, tensors, words, tmp_path):
    case = SCHEME_CASES[name]()
    stored = case.tensors | tensors
    source = write(tmp_path / "source", stored, case.quantization and case.quantization | settings)
    assert words in cli("convert", source, tmp_path / "out", "--dequantize", status=2).stderr
    tensorhaul.convert(source, tmp_path / "out")
    assert_same_tensors(read_folder(tmp_path / "out"), stored)


@pytest.mark.parametrize("name", SCHEME_CASES)
def test_no_companion_can_go_missing_or_shrink_unnoticed(name, tmp_path):
    case = SCHEME_CASES[name]()
    for key, tensor in list(case.tensors.items())[1:]:
        if key.endswith(".quant_map") or tensor.numel() == 1:
            continue
        changed = [case.tensors | {key: tensor.flatten()[: tensor.numel() // 2].clone()}]
        if not (key.endswith(".g_idx") and not case.quantization["desc_act"]):
            changed.append({k: v for k, v in case.tensors.items() if k != key})
        for tensors in changed:
            with pytest.raises(tensorhaul.Error, match=r"'(m|experts)\."):
                tensorhaul.load(write(tmp_path, tensors, case.quantization))


@pytest.mark.parametrize("group", [-1, 2, 2**31 - 1])
def test_a_group_index_out_of_range_is_an_error(group, tmp_path):
    case = gptq((32, 64))
    case.tensors["m.g_idx"][5] = group
    with pytest.raises(tensorhaul.Error, match=f"'m.g_idx' names group {group}, but there are 2"):
        tensorhaul.load(case.write(tmp_path))


@pytest.mark.parametrize(
    "change", [{"shape": [2**62, 2**62]}, {"shape": [-8, -64]}, {"blocksize": 0}, {"dtype": "int8"}]
)
def test_a_bad_bitsandbytes_state_is_an_error(change, tmp_path):
    case = nf4((8, 64))
    state = {"blocksize": 64, "dtype": "bfloat16", "shape": [8, 64]} | change
    case.tensors["m.weight.quant_state.bitsandbytes__nf4"] = text(state)
    with pytest.raises(tensorhaul.Error, match=f"{next(iter(change))} cannot be"):
        tensorhaul.open(case.write(tmp_path))
