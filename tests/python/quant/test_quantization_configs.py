"""Where a quantization config may lie, and that none of its keys is ignored unknowingly."""

import json
from pathlib import Path
from typing import Any

import pytest
import torch
import transformers
from safetensors.torch import save_file

import tensorhaul
from support import assert_same_bits, assert_same_tensors, read_folder, write_folder
from support.oracles import FIXTURES
from support.quantized import Case, block_fp8
from support.schemes import SCHEME_CASES, awq, ct_config, gptq, mlx, nf4, nvfp4

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def open_with(config: dict[str, Any], folder: Path) -> list[str]:
    config = {"quantization_config": json.loads(json.dumps(config))}
    return list(tensorhaul.open(write_folder(folder, {"w": torch.ones(1)}, config=config)))


def named(case: Case, module: str) -> dict[str, torch.Tensor]:
    return {module + name[1:]: tensor.clone() for name, tensor in case.tensors.items()}


def config_of(folder: Path, name: str = "config.json") -> Any:
    return json.loads((folder / name).read_text())


@pytest.mark.parametrize(
    "name",
    [
        "ct mxfp4",
        "modelopt nvfp4",
        "comfyui",
        "fbgemm",
        "gptq int2",
        "awq",
        "bitsandbytes int8",
        "mlx int4",
        "auto-round",
        "quark int4",
    ],
)
def test_an_unknown_key_is_named(name: str, tmp_path: Path) -> None:
    config = SCHEME_CASES[name]().quantization or {"quant_method": "fp8"}
    assert open_with(config, tmp_path) == ["w"]
    with pytest.warns(UserWarning, match=r"config\.json: .* keys .*'scale_shift'"):
        open_with(config | {"scale_shift": 3}, tmp_path)


@pytest.mark.parametrize(
    ("config", "path"),
    [
        (ct_config(num_bits=4, group_size=32, codebook="e8"), "group_0.weights.codebook"),
        (gptq((8, 32)).quantization | {"dynamic": {"+:a": {"adapter": 1}}}, "a.adapter"),
        ({"quant_method": "modelopt", "quantization": {"swizzle": True}}, "quantization.swizzle"),
        ({"bits": 4, "group_size": 32, "mode": "affine", "a.b": {"shift": 1}}, "a.b.shift"),
    ],
)
def test_an_unknown_key_deep_inside(config: dict[str, Any], path: str, tmp_path: Path) -> None:
    with pytest.warns(UserWarning, match=f"{path}'"):
        open_with(config, tmp_path)


def test_the_configs_of_transformers_give_no_warning(tmp_path: Path) -> None:
    from compressed_tensors.quantization import preset_name_to_scheme

    groups = {"group_0": preset_name_to_scheme("W4A16", ["Linear"]).model_dump()}
    for config in (
        transformers.GPTQConfig(bits=4),
        transformers.AwqConfig(),
        transformers.AutoRoundConfig(),
        transformers.BitsAndBytesConfig(load_in_4bit=True),
        transformers.FineGrainedFP8Config(),
        transformers.FbgemmFp8Config(),
        transformers.Mxfp4Config(),
        transformers.CompressedTensorsConfig(config_groups=groups),
    ):
        assert open_with(json.loads(json.dumps(config.to_dict(), default=str)), tmp_path) == ["w"]


def test_what_quark_and_auto_round_add_to_other_configs(tmp_path: Path) -> None:
    export = {"kv_cache_group": [], "pack_method": "reorder", "weight_format": "real_quantized"}
    assert open_with({"quant_method": "fp8", "export": export}, tmp_path) == ["w"]
    provided = ct_config(num_bits=4, group_size=32) | {"provider": "auto-round"}
    assert open_with(provided, tmp_path) == ["w"]
    fake = {"quant_method": "quark", "export": export | {"weight_format": "fake_quantized"}}
    with pytest.warns(UserWarning, match="scales are not applied"):
        open_with(fake, tmp_path)


@pytest.mark.parametrize(
    ("module", "shape"), [("mlp.switch_mlp.up_proj", (2, 4, 64)), ("conv.conv", (8, 3, 1))]
)
def test_mlx_layouts_are_named_in_an_export(
    module: str, shape: tuple[int, ...], tmp_path: Path
) -> None:
    case, name = mlx((8, 64), 4, 32, torch.float16), f"model.layers.0.{module}.weight"
    config = {"model_type": "lfm2_moe", "quantization": case.quantization}
    source = write_folder(tmp_path / "a", case.tensors | {name: torch.ones(shape)}, config=config)
    tensorhaul.convert(source, tmp_path / "copy")
    with pytest.warns(UserWarning, match=f"transformers cannot: '{name}'"):
        tensorhaul.convert(source, tmp_path / "b", dequantize=True)


def test_the_configs_of_the_packages_give_no_warning(tmp_path: Path) -> None:
    configs = config_of(FIXTURES, "configs.json")
    assert configs
    for config in configs:
        assert open_with(config, tmp_path) == ["w"]


@pytest.mark.parametrize(
    "config",
    [
        {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"},
        {"quant_method": "modelopt_mixed", "quant_algo": "MIXED_PRECISION"},
    ],
)
def test_modelopt_under_other_names(config: dict[str, str], tmp_path: Path) -> None:
    case = nvfp4((8, 64), modelopt=True)
    case.quantization = config
    assert_same_bits(tensorhaul.load(case.write(tmp_path), "f32")["m.weight"], case.values)


def test_nvfp4_experts_in_an_fp8_model(tmp_path: Path) -> None:
    expert, dense = nvfp4((8, 64), modelopt=True), block_fp8((130, 8))
    config = dense.quantization | {"moe_quant_algo": "NVFP4", "group_size": 16}
    write_folder(
        tmp_path, named(expert, "e") | dense.tensors, config={"quantization_config": config}
    )
    expected = {"e.weight": expert.values, "m.weight": dense.values}
    assert_same_tensors(tensorhaul.load(tmp_path, "f32"), expected)


@pytest.mark.parametrize("nested", [False, True])
def test_compression_config(nested: bool, tmp_path: Path) -> None:
    case = SCHEME_CASES["ct fp8 per channel"]()
    config = {"quantization_config": case.quantization} if nested else case.quantization
    source = write_folder(tmp_path / "in", case.tensors, config={"compression_config": config})
    tensorhaul.convert(source, tmp_path / "out", dequantize="f32")
    assert_same_tensors(read_folder(tmp_path / "out"), {"m.weight": case.values})
    assert config_of(tmp_path / "out") == {}


@pytest.mark.parametrize("key", ["quantization", "quantization_config"])
@pytest.mark.parametrize("own_spelling", [False, True])
def test_mistrals_params_file(key: str, own_spelling: bool, tmp_path: Path) -> None:
    case = SCHEME_CASES["ct fp8 block"]()
    if own_spelling:
        own = {"qformat_weight": "fp8_e4m3", "block_size_out": 96, "block_size_in": 128}
        case = block_fp8((192, 8), (96, 128), scale_name="m.qscale_weight", quantization=own)
    (source := tmp_path / "in").mkdir()
    save_file(case.tensors, source / "consolidated.safetensors")
    (source / "params.json").write_text(json.dumps({"dim": 8, key: case.quantization}))
    tensorhaul.convert(source, tmp_path / "copy.safetensors")
    for path in source, source / "consolidated.safetensors", tmp_path / "copy.safetensors":
        assert_same_tensors(tensorhaul.load(path, "f32"), {"m.weight": case.values})
    tensorhaul.convert(source, tmp_path / "out", dequantize=True)
    assert config_of(tmp_path / "out", "params.json") == {"dim": 8}


def test_the_modules_in_mistrals_params_file_follow_a_rename(tmp_path: Path) -> None:
    case = SCHEME_CASES["ct fp8 block"]()
    (source := tmp_path / "in").mkdir()
    save_file(case.tensors | {"head.weight": torch.ones(2, 3)}, source / "consolidated.safetensors")
    params = {"quantization": case.quantization | {"ignore": ["head"]}}
    (source / "params.json").write_text(json.dumps(params))
    tensorhaul.convert(source, tmp_path / "out", rename="head.*=output.*")
    assert config_of(tmp_path / "out", "params.json")["quantization"]["ignore"] == ["output"]


def test_mlx_settings_for_one_module_follow_a_rename(tmp_path: Path) -> None:
    """The shapes of these two are alike, so only the config tells them apart."""
    a, b = mlx((4, 128), 4, 64, torch.float16), mlx((4, 64), 8, 32, torch.float16)
    settings = {"group_size": 64, "bits": 4, "x.b": {"group_size": 32, "bits": 8}, "x.c": False}
    config = {"quantization": settings, "quantization_config": settings}
    source = write_folder(tmp_path / "in", named(a, "x.a") | named(b, "x.b"), config=config)
    tensorhaul.convert(source, copy := tmp_path / "copy", rename="x.*=y.*")
    assert "y.b" in config_of(copy)["quantization"]
    tensorhaul.convert(copy, tmp_path / "out", dequantize=True)
    expected = {"y.a.weight": a.values.half(), "y.b.weight": b.values.half()}
    assert_same_tensors(read_folder(tmp_path / "out"), expected)
    assert config_of(tmp_path / "out") == {}


def test_a_models_own_key_named_quantization_stays(tmp_path: Path) -> None:
    config = {"quantization": {"codebooks": 8}}
    source = write_folder(tmp_path / "in", {"w": torch.ones(1)}, config=config)
    tensorhaul.convert(source, tmp_path / "out", dtype="bf16")
    assert config_of(tmp_path / "out") == config


@pytest.mark.parametrize("make", [gptq, awq, nf4])
@pytest.mark.filterwarnings("ignore:.*one file cannot hold")
def test_conv1d_keeps_its_orientation(make: Any, tmp_path: Path) -> None:
    case = make((96, 32))
    stored = named(case, "h.0.attn.c_attn") | named(case, "score")
    quantization = case.quantization or {"load_in_4bit": True}
    for model_type, turned in ("gpt2", case.values.T), ("gpt_bigcode", case.values):
        config = {"model_type": model_type, "quantization_config": quantization}
        source = write_folder(tmp_path / model_type, stored, config=config)
        tensorhaul.convert(source, copy := tmp_path / f"{model_type}.safetensors")
        expected = {"h.0.attn.c_attn.weight": turned, "score.weight": case.values}
        for path in source, copy:
            assert_same_tensors(tensorhaul.load(path, "f32"), expected)


def test_awq_activation_scales_go_into_the_next_weight(tmp_path: Path) -> None:
    down, up, scales = awq((1064, 160)), awq((160, 160)), (torch.rand(160) + 0.5).half()
    stored = named(down, "h.mlp.c_proj") | named(up, "h.mlp.c_fc") | {"h.mlp.act.scales": scales}
    config = {"quantization_config": down.quantization}
    source = write_folder(tmp_path / "in", stored, config=config)
    expected = {"h.mlp.c_proj.weight": down.values / scales, "h.mlp.c_fc.weight": up.values}
    assert_same_tensors(tensorhaul.load(source, "f32"), expected)
    part = tensorhaul.open(source)["h.mlp.c_proj.weight"][9:1050, 37:101]
    assert_same_bits(part, expected["h.mlp.c_proj.weight"][9:1050, 37:101].bfloat16())
    tensorhaul.convert(source, tmp_path / "copy")
    assert_same_tensors(read_folder(tmp_path / "copy"), stored)

    write_folder(source, named(up, "h.mlp.c_fc") | {"h.mlp.act.scales": scales}, config=config)
    with pytest.warns(UserWarning, match="no weight takes these scales.*'h.mlp.act.scales'"):
        tensorhaul.open(source)
