"""Block FP8 and MXFP4 against transformers, and what is refused."""

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import tensorhaul
from support import assert_same_bits, assert_same_tensors, bytes_read, cli, write_folder
from support.quantized import Case, block_fp8, deepseek_fp4, fp8_config, mxfp4, scalar_fp8

every_dtype = pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str
)
EVERY_BYTE = torch.arange(256, dtype=torch.uint8)
transformers_fp8 = Fp8Dequantize(None)._dequantize_one


def read(case, folder, dtype=None, **options):
    return tensorhaul.open(case.write(folder), **options)[case.name].read(dtype)


@every_dtype
@pytest.mark.parametrize(
    "make",
    [
        lambda: block_fp8((256, 384)),
        lambda: block_fp8((2, 64, 96), (16, 32), scales=torch.bfloat16),
        lambda: block_fp8((6, 96), (1, 32), scales=torch.uint8),
        lambda: scalar_fp8((5, 7)),
        lambda: deepseek_fp4((6, 96)),
    ],
)
def test_fp8_equals_transformers(make, dtype, tmp_path):
    case = make()
    assert_same_bits(read(case, tmp_path, dtype), transformers_fp8(*case.tensors.values(), dtype))


@every_dtype
@pytest.mark.parametrize("scale_type", [torch.float32, torch.uint8, torch.float8_e8m0fnu], ids=str)
def test_every_fp8_code_under_scales_of_every_size(scale_type, dtype, tmp_path):
    scale = EVERY_BYTE.view(scale_type) if scale_type.itemsize == 1 else None
    if scale is None:
        scale = (EVERY_BYTE.int() << 23 | torch.randint(1 << 23, (256,)).int()).view(torch.float32)
        scale[1::3] *= -1
    # Three rows to a scale: without the NaN codes, and with each of them.
    rows = torch.stack([EVERY_BYTE.clamp(max=126), EVERY_BYTE.clamp(min=128, max=254), EVERY_BYTE])
    codes, scale = rows.repeat(256, 1).view(torch.float8_e4m3fn), scale.view(256, 1)
    case = Case("w", {"w": codes, "w_scale_inv": scale}, None, fp8_config((3, 256)))
    assert_same_bits(read(case, tmp_path, dtype), transformers_fp8(codes, scale, dtype))


@every_dtype
def test_every_mxfp4_byte_under_every_scale(dtype, tmp_path):
    blocks = EVERY_BYTE.view(16, 16).expand(1, 256, 16, 16).contiguous()
    scales = EVERY_BYTE.view(1, 256, 1).expand(1, 256, 16).contiguous()
    case = Case("w", {"w_blocks": blocks, "w_scales": scales}, None)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=dtype)
    assert_same_bits(read(case, tmp_path, dtype), expected)


@pytest.mark.parametrize("lowest, highest", [(0, 3), (2, 6), (3, 252), (249, 253), (252, 255)])
def test_mxfp4_is_the_same_whether_or_not_its_codes_are_transposed_first(lowest, highest, tmp_path):
    blocks = torch.randint(256, (2, 203, 7, 16), dtype=torch.uint8)
    scales = torch.randint(lowest, highest + 1, (2, 203, 7), dtype=torch.uint8)
    case = Case("w", {"w_blocks": blocks, "w_scales": scales}, None)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.bfloat16)
    assert_same_bits(read(case, tmp_path, torch.bfloat16), expected)


def test_flush_to_zero_in_the_caller_changes_nothing(tmp_path):
    codes = torch.ones(2, 2).to(torch.float8_e4m3fn)
    case = Case("w", {"w": codes, "w_scale_inv": torch.tensor(2.0**-130)}, None)
    assert torch.set_flush_denormal(True)
    try:
        values = read(case, tmp_path, torch.float32)
    finally:
        torch.set_flush_denormal(False)
    assert_same_bits(values, torch.full((2, 2), 2.0**-130))


def test_the_block_comes_from_the_config_then_the_caller(tmp_path):
    case = block_fp8((200, 70), (100, 64))
    assert_same_bits(read(case, tmp_path / "a", block_size=128), case.values.bfloat16())
    case.quantization = None
    assert_same_bits(read(case, tmp_path / "b", block_size=(100, 64)), case.values.bfloat16())
    with pytest.raises(tensorhaul.CorruptError, match=r"\[2, 2\].*128x128 needs \[2, 1\].*--block"):
        tensorhaul.open(tmp_path / "b")


def test_the_config_gives_the_dtype_also_one_level_down(tmp_path):
    case = block_fp8((8, 8), (4, 4))
    text = {"torch_dtype": "float16", "quantization_config": fp8_config((4, 4), quant_method="FP8")}
    write_folder(tmp_path, case.tensors, config={"text_config": text})
    for path in (tmp_path, tmp_path / "model.safetensors"):
        assert_same_tensors(tensorhaul.load(path), {case.name: case.values.half()})


def test_a_file_of_any_name_uses_the_config_beside_it(tmp_path):
    case = block_fp8((192, 4), (96, 128))
    write_folder(
        tmp_path, case.tensors, config={"quantization_config": case.quantization}, stem="a"
    )
    save_file({"other": torch.ones(1)}, tmp_path / "b.safetensors")
    assert_same_tensors(
        tensorhaul.load(tmp_path / "a.safetensors"), {case.name: case.values.bfloat16()}
    )


def test_a_borrowed_config_does_not_change_the_block(tmp_path):
    case = block_fp8((192, 4), (96, 128))
    base = write_folder(tmp_path / "base", {"x": torch.ones(1)}, config={"model_type": "x"})
    source = case.write(tmp_path / "in")
    for dequantize in (False, True):
        tensorhaul.convert(
            source, tmp_path / "out", dequantize=dequantize, config_from=base, force=True
        )
        assert_same_tensors(tensorhaul.load(tmp_path / "out"), {case.name: case.values.bfloat16()})


def test_activation_scales_go_and_look_alikes_stay(tmp_path):
    case = block_fp8((8, 8))
    dropped = {name: torch.ones(()) for name in ("m.input_scale", "attn.k_scale")}
    kept = {name: torch.rand(8) for name in ("m.bias", "norm.weight", "norm.scale", "logit_scale")}
    write_folder(tmp_path, case.tensors | dropped | kept)
    assert_same_tensors(tensorhaul.load(tmp_path), kept | {case.name: case.values.bfloat16()})
    assert_same_tensors(tensorhaul.load(tmp_path, dequantize=False), case.tensors | dropped | kept)


def test_codes_are_never_cast_without_their_scale(tmp_path):
    case = block_fp8((8, 8))
    case.write(tmp_path)
    assert_same_tensors(tensorhaul.load(tmp_path, "bf16", dequantize=False), case.tensors)
    with pytest.raises(ValueError, match="without their scale"):
        tensorhaul.load_into({case.name: torch.zeros(8, 8)}, tmp_path, dequantize=False)
    for dtype in (torch.float8_e4m3fn, torch.int8):
        with pytest.raises(ValueError, match="dequantize=False"):
            tensorhaul.load_into({case.name: torch.zeros(8, 8, dtype=dtype)}, tmp_path)


@pytest.mark.parametrize("make", [lambda: block_fp8((300, 200)), lambda: mxfp4((2, 8, 64))])
@pytest.mark.parametrize("fault", ["missing", "misshapen"])
def test_a_bad_scale_is_named_before_any_output_exists(make, fault, tmp_path):
    case = make()
    name, scale = case.tensors.popitem()
    if fault == "misshapen":
        case.tensors[name] = scale[:1].contiguous()
    source = case.write(tmp_path / "in")
    message = cli("convert", source, tmp_path / "out", "--dequantize", status=2).stderr
    assert f"'{name}'" in message
    assert ".safetensors: " in message
    assert list(tmp_path.iterdir()) == [source]
    assert f"'{name}'" in cli("convert", source, tmp_path / "out").stderr
    assert_same_tensors(tensorhaul.load(source, dequantize=False), case.tensors)


def test_one_shard_without_its_scale_is_refused_even_with_no_config(tmp_path):
    case = block_fp8((8, 8))
    case.quantization = None
    with pytest.raises(tensorhaul.CorruptError, match="is missing"):
        tensorhaul.open(case.write(tmp_path) / "model-00001-of-00002.safetensors")


def test_an_unknown_scheme_is_refused_by_name_but_can_be_listed_and_copied(tmp_path):
    tensors = {"m.W_q": torch.ones(2, 2, dtype=torch.uint8), "m.zero": torch.rand(2)}
    config = {"quantization_config": {"quant_method": "hqq"}}
    source = write_folder(tmp_path / "in", tensors, config=config)
    with pytest.raises(tensorhaul.UnsupportedError, match="'hqq'"):
        tensorhaul.open(source)
    assert "'hqq'" in cli("convert", source, tmp_path / "out", "--dtype=bf16", status=2).stderr
    assert_same_tensors(tensorhaul.load(source, "bf16", dequantize=False), tensors)
    assert "hqq" in cli("inspect", source).stdout
    cli("convert", source, tmp_path / "out.safetensors")
    assert_same_tensors(tensorhaul.load(tmp_path / "out.safetensors", dequantize=False), tensors)
    with pytest.raises(tensorhaul.UnsupportedError, match="'hqq'"):
        tensorhaul.open(tmp_path / "out.safetensors")


def test_a_weight_that_is_large_enough_to_be_mapped(tmp_path):
    case = block_fp8((3001, 9001))
    save_file(case.tensors, path := tmp_path / "m.safetensors")
    lazy = tensorhaul.open(path, threads=1)[case.name]
    wanted = case.values.bfloat16()
    assert_same_bits(lazy.read("bf16"), wanted)
    assert_same_bits(lazy.read("bf16", [[(0, 3001)], [(130, 4444)]]), wanted[:, 130:4444])
    assert_same_bits(lazy.read(out=torch.empty(9001, 3001, dtype=torch.bfloat16).T), wanted)


@pytest.mark.parametrize("make", [lambda: block_fp8((2048, 1024)), lambda: mxfp4((8, 512, 1024))])
def test_a_rank_reads_only_its_own_bytes(make, tmp_path):
    case = make()
    save_file(case.tensors, tmp_path / "m.safetensors")
    lazy = tensorhaul.open(tmp_path / "m.safetensors")[case.name]
    shard = tensorhaul.Sharding((8,), [tensorhaul.Shard(0)], rank=5)
    lazy.read(shard=shard)
    before = bytes_read()
    lazy.read(shard=shard)
    needed = sum(tensor.nbytes for tensor in case.tensors.values()) / 8
    assert needed <= bytes_read() - before <= 1.1 * needed
