"""Codes never pass for values, and a weight that is refused stops only its own reads."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import tensorhaul
from support import assert_same_bits, assert_same_tensors, cli, read_folder, write_folder
from support.quantized import block_fp8, fp8_config
from support.schemes import BARE_CASES, SCHEME_CASES

FP8, INT8, BYTE, WORD = torch.float8_e4m3fn, torch.int8, torch.uint8, torch.int32


def ones(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    return torch.ones(shape or (4, 6)).to(dtype)


@pytest.mark.parametrize(
    ("codes", "dtype", "scale", "weight"),
    [
        ("m.weight", INT8, "m.weight_scales", "m.weight"),
        ("m.weight", INT8, "m.weight_scaler", "m.weight"),
        ("m.weight", FP8, "m.weight_s", "m.weight"),
        ("m.weight", FP8, "m.w_scale", "m.weight"),
        ("m.weight", FP8, "m.weight_quantizer._amax", "m.weight"),
        ("m.weight", BYTE, "m.scales_and_zeros", "m.weight"),
        ("m.weight", torch.uint32, "m.scales", "m.weight"),
        ("m.weight._data", INT8, "m.weight._scale", "m.weight"),
        ("m.weight._data._data", BYTE, "m.weight._scale", "m.weight"),
        ("m.weight.0", BYTE, "m.weight.2", "m.weight"),
        ("m.weight.q", INT8, "m.weight.s", "m.weight"),
        ("m.W_q", BYTE, "m.scale", "m.W_q"),
        ("m.packed_weight", WORD, "m.block_scales", "m.packed_weight"),
        ("dense.kernel", INT8, "dense.qscale", "dense.kernel"),
        ("experts.w13", FP8, "experts.w13_scales", "experts.w13"),
        ("weight", FP8, "scale", "weight"),
        ("m.weight", FP8, "m_scale", "m.weight"),
        ("m.weight", FP8, "m.fp8_meta.scale_inv", "m.weight"),
        ("m.w_fp8", FP8, "m.scale", "m.w_fp8"),
        ("m/kernel", INT8, "m/scale", "m/kernel"),
        ("model.m.weight", FP8, "scales.m.weight", "model.m.weight"),
    ],
    ids=str,
)
def test_a_scale_of_any_name(
    codes: str, dtype: torch.dtype, scale: str, weight: str, tmp_path: Path
) -> None:
    stored = {codes: ones(dtype), scale: torch.rand(4, 2), "norm.weight": torch.rand(3)}
    save_file(stored, path := tmp_path / "a.safetensors")
    for action in (
        lambda: tensorhaul.convert(path, tmp_path / "b.safetensors", dequantize=True),
        lambda: tensorhaul.convert(path, tmp_path / "b.safetensors", dtype="bf16"),
        lambda: tensorhaul.load_into({weight: torch.zeros(4, 12)}, path),
    ):
        with pytest.raises(tensorhaul.UnsupportedError, match=f"with the scale '{scale}'"):
            action()
    with pytest.raises(ValueError, match="without their scale"):
        tensorhaul.load_into({codes: torch.zeros(4, 6)}, path, dequantize=False)
    assert_same_tensors(tensorhaul.load(path, dequantize=False), stored)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "stored",
    [
        {"input_ids": ones(WORD), "input_ids_scale_factor": ones(torch.float32, 1)},
        {"image": ones(BYTE), "image_rescale": ones(torch.float32, 1), "scale": torch.ones(1)},
        {"m.weight.state1": ones(BYTE), "m.weight.absmax1": torch.ones(1)},
        {"m.weight": ones(FP8), "m.input_scale": torch.ones(()), "m.norm.scale": torch.ones(4)},
        {"attn.in_proj_weight": ones(FP8), "attn.logit_scale": torch.ones(())},
        {"fc.weight": ones(FP8), "fc.bias": torch.ones(4), "fc.table": torch.ones(4, 6)},
        {"a.lora_down.weight": ones(FP8), "a.lora_up.weight": ones(FP8), "a.alpha": torch.ones(())},
        {"m.weight": ones(FP8), "m.scale_shift_table": ones(FP8)},
        {"state.m.weight.sign": ones(INT8), "state.m.weight.v": torch.ones(4, 6)},
        {"state.m.weight.exp_avg": ones(INT8), "state.m.weight.exp_avg_scales": torch.ones(4)},
        {"w": ones(WORD, 5), "h": ones(WORD, 5), "scale": torch.ones(5)},
        {"edge_weight": ones(WORD, 5), "feature_scale": torch.ones(5)},
        {"board": ones(INT8), "board_rescaled": torch.ones(4, 6)},
        {"m.weight_mask": ones(BYTE), "m.weight": torch.ones(4, 6), "m.scale": torch.ones(4)},
    ],
    ids=lambda stored: next(iter(stored)),
)
def test_other_small_types_are_left_alone(stored: dict[str, torch.Tensor], tmp_path: Path) -> None:
    save_file(stored, tmp_path / "a.safetensors")
    assert_same_tensors(tensorhaul.load(tmp_path / "a.safetensors"), stored)


@pytest.mark.parametrize(
    ("name", "shape"), [("alpha", ()), ("delta", (4,)), ("s", (6,)), ("d", (2, 3))], ids=str
)
def test_a_stranger_with_the_shape_of_a_scale(
    name: str, shape: tuple[int, ...], tmp_path: Path
) -> None:
    stored = {"m.weight": ones(FP8), f"m.{name}": torch.rand(shape), "n.weight": ones(FP8)}
    save_file(stored, path := tmp_path / "a.safetensors")
    said = f"such as 'm.{name}' is their scale: 'm.weight'$"
    with pytest.warns(UserWarning, match=said):
        tensorhaul.load_into({"m.weight": torch.zeros(4, 6)}, path)
    with pytest.warns(UserWarning, match=said):
        tensorhaul.convert(path, tmp_path / "b.safetensors", dtype="bf16")


@pytest.mark.parametrize("name", BARE_CASES)
def test_one_file_with_a_bare_weight_scale(name: str, tmp_path: Path) -> None:
    case = BARE_CASES[name]()
    save_file(case.tensors | {"m.input_scale": torch.ones(())}, path := tmp_path / "a.safetensors")
    assert_same_tensors(tensorhaul.load(path, "f32"), {"m.weight": case.values})
    assert_same_bits(tensorhaul.open(path)["m.weight"][2:5, 1:4], case.values[2:5, 1:4].bfloat16())


@pytest.mark.parametrize(
    ("more", "config"),
    [
        ({"m.weight_zero_point": torch.ones(30)}, None),
        ({"m.weight_offset": torch.ones(30)}, None),
        ({"m.weight_scale": torch.ones(70)}, None),
        ({"m.weight_zp": ones(INT8, 30)}, None),
        ({"m.weight_offset": ones(INT8, 30)}, None),
        ({"m.offset": torch.ones(30)}, None),
        ({}, {"quantization_bit": 4}),
        ({}, {"quantization": "int4"}),
        ({}, {"llm_config": {"quantization_config": {"quant_method": "novel"}}}),
    ],
)
def test_a_bare_scale_that_is_not_the_whole_story(
    more: dict[str, torch.Tensor], config: dict[str, int] | None, tmp_path: Path
) -> None:
    stored = BARE_CASES["bare int8 per row"]().tensors | more
    with pytest.raises(tensorhaul.UnsupportedError, match=r"with the scale 'm\.(weight_|offset)"):
        tensorhaul.load(write_folder(tmp_path, stored, config=config))


@pytest.mark.parametrize(
    ("extra", "error", "words"),
    [
        ({"bad.weight_scale_inv": torch.ones(4, 1)}, tensorhaul.CorruptError, "needs [3, 1]"),
        ({}, tensorhaul.CorruptError, "is missing"),
        (
            {"bad.weight_scale_inv": torch.ones(3, 1), "bad.pre_quant_scale": torch.ones(8)},
            tensorhaul.UnsupportedError,
            "pre_quant_scale",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:copied as stored")
def test_one_bad_weight_stops_only_its_own_reads(
    extra: dict[str, torch.Tensor], error: type[Exception], words: str, tmp_path: Path
) -> None:
    good = block_fp8((130, 8))
    stored = good.tensors | {"bad.weight": ones(FP8, 384, 8), "bad.bias": torch.rand(384)} | extra
    source = write_folder(tmp_path / "in", stored, config={"quantization_config": fp8_config()})
    sound = {"m.weight": good.values.bfloat16(), "bad.bias": stored["bad.bias"]}

    checkpoint = tensorhaul.open(source)
    assert set(checkpoint) == {*sound, "bad.weight"}
    assert_same_bits(checkpoint["m.weight"].read(), sound["m.weight"])
    for action in (
        checkpoint["bad.weight"].read,
        lambda: tensorhaul.load(source),
        lambda: tensorhaul.convert(source, tmp_path / "plain", dequantize=True),
    ):
        with pytest.raises(error) as caught:
            action()
        assert words in str(caught.value)
    tensorhaul.convert(source, tmp_path / "plain", dequantize=True, exclude="bad.weight")
    assert_same_tensors(read_folder(tmp_path / "plain"), sound)

    report = json.loads(cli("inspect", source, "--json").stdout)
    assert list(report["schemes"]) == ["fp8 block 128x128"]
    assert words in report["warnings"][0]
    assert words in cli("verify", source, status=int(error is tensorhaul.CorruptError)).stdout
    tensorhaul.convert(source, tmp_path / "copy")
    assert_same_tensors(read_folder(tmp_path / "copy"), stored)
    cli("diff", source, tmp_path / "copy", status=2 * (error is tensorhaul.CorruptError))


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        (BYTE, torch.float32),
        (BYTE, torch.float8_e8m0fnu),
        (torch.float8_e8m0fnu, BYTE),
        (torch.float32, BYTE),
    ],
    ids=str,
)
def test_a_scales_byte_is_not_cast_as_a_number(
    stored: torch.dtype, wanted: torch.dtype, tmp_path: Path
) -> None:
    source = block_fp8((8, 8), scales=stored).write(tmp_path)
    target = {"m.weight_scale_inv": torch.empty(1, 1, dtype=wanted)}
    with pytest.raises(ValueError, match="would mean something else"):
        tensorhaul.load_into(target, source, dequantize=False)


def test_an_exponent_that_is_stored_as_a_float_still_widens(tmp_path: Path) -> None:
    case = block_fp8((8, 8), scales=torch.float8_e8m0fnu)
    target = {"m.weight_scale_inv": torch.empty(1, 1)}
    tensorhaul.load_into(target, case.write(tmp_path), dequantize=False)
    assert_same_bits(*target.values(), case.tensors["m.weight_scale_inv"].float())


@pytest.mark.parametrize("key", ["m.weight_scale", "m.weight_scale_inv", "m.scale"])
def test_a_scale_that_is_a_python_number(key: str, tmp_path: Path) -> None:
    torch.save({"m.weight": ones(FP8), key: 0.25, "loss_scale": 8.0}, path := tmp_path / "a.pt")
    with pytest.raises(tensorhaul.UnsupportedError, match=r"'m\.weight' .* scale '0\.25'"):
        tensorhaul.load(path, "f32")


@pytest.mark.parametrize(
    "saved",
    [
        {"m.weight": ones(FP8), "m.weight_scale": np.float32(0.25)},
        {"m.weight": ones(FP8), "m.w_scale": [0.25] * 4},
        {"m.weight": ones(FP8), "m.weight.scale": 2},
        {"m.weight": ones(INT8), "m.weight_scale": torch.ones(()), "m.weight_zero_point": 5},
        {"m.weight": (ones(FP8), 0.25)},
        {"m.weight": {"q": ones(FP8), "scale": 0.25}},
    ],
)
def test_other_numbers_beside_or_inside_a_weight(saved: dict[str, object], tmp_path: Path) -> None:
    torch.save(saved, path := tmp_path / "a.pt")
    with pytest.raises(tensorhaul.UnsupportedError, match="with the scale"):
        tensorhaul.load(path, "f32")


@pytest.mark.filterwarnings("error")
def test_a_floating_model_may_say_anything_under_quantization(tmp_path: Path) -> None:
    stored = {"m.weight": torch.rand(4, 6)}
    write_folder(tmp_path, stored, config={"quantization": {"quant_method": "none"}})
    assert_same_tensors(tensorhaul.load(tmp_path), stored)


@pytest.mark.filterwarnings("ignore:safetensors holds only")
def test_a_weight_format_that_is_a_string(tmp_path: Path) -> None:
    """bitsandbytes wrote it so up to 0.43.0."""
    case, path = SCHEME_CASES["bitsandbytes int8"](), tmp_path / "a.pt"
    torch.save({"model": case.tensors | {"m.weight_format": "row"}}, path)
    assert_same_bits(tensorhaul.open(path)["model.m.weight"].read("f32"), case.values)
    torch.save({"model": case.tensors | {"m.weight_format": "col_ampere"}}, path)
    tensorhaul.convert(path, copy := tmp_path / "b.safetensors", select="model")
    assert_same_tensors(load_file(copy), case.tensors)
    for file in path, copy:
        with pytest.raises(tensorhaul.UnsupportedError, match="tiled layout 'col_ampere'"):
            tensorhaul.load(file)


def test_a_scale_that_is_a_number_is_seen_in_the_files_of_ranks(tmp_path):
    for rank in range(2):
        state = {"m.weight": ones(FP8), "m.weight_scale": 0.5}
        torch.save(state, tmp_path / f"model_world_size_2_rank_{rank}.pt")
    with pytest.raises(tensorhaul.UnsupportedError, match=r"m\.weight.*outside the tensors"):
        tensorhaul.open(tmp_path)["m.weight"].read()
