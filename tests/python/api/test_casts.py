"""Casts against torch's."""

import pytest
import torch
from safetensors.torch import save_file

import tensorhaul
from support import assert_same_bits, assert_same_tensors, random_bits

pytestmark = pytest.mark.filterwarnings("ignore:the cast to .* overflowed")

FLOATS = [
    torch.float64,
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
]


def telling_values(dtype):
    """Every code of a small type; for the wide ones, each tie and its neighbours."""
    if dtype.itemsize <= 2:
        return torch.arange(-32768, 32768, dtype=torch.int16).view(dtype)
    lows = torch.tensor([0, 1, 0xFFF, 0x1000, 0x1001, 0x3000, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    values = (torch.arange(-32768, 32768)[:, None] << 16 | lows).int().view(torch.float32).flatten()
    if dtype == torch.float32:
        return values
    return torch.cat([values.double() * (1 + 2.0**-40), random_bits((10_000,), dtype)])


def opened(tensor, folder):
    save_file({"t": tensor}, folder / "t.safetensors")
    return tensorhaul.open(folder / "t.safetensors")["t"]


@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_between_all_floating_dtypes(source, tmp_path):
    values = telling_values(source)
    lazy = opened(values, tmp_path)
    for dtype in FLOATS:
        assert_same_bits(lazy.read(dtype), values.to(dtype), str(dtype))


@pytest.mark.parametrize("source", [torch.bool, torch.int8, torch.int64, torch.bfloat16], ids=str)
def test_integers_booleans_and_complex(source, tmp_path):
    values = torch.tensor([0, 1, 3, 100]).to(source)
    lazy = opened(values, tmp_path)
    for dtype in (torch.bool, torch.uint8, torch.int32, torch.float16, torch.complex128):
        assert_same_bits(lazy.read(dtype), values.to(dtype), str(dtype))


@pytest.mark.parametrize(
    "value", [torch.tensor(2**31), torch.tensor(0.4), torch.tensor(float("nan")), torch.tensor(1j)]
)
def test_a_value_that_would_be_lost_is_an_error(value, tmp_path):
    with pytest.raises(tensorhaul.InvalidArgumentError, match="'t'"):
        opened(value, tmp_path).read(torch.int32)


def test_load_casts_only_the_floating_tensors(tmp_path):
    tensors = {"w": torch.randn(3, 2), "ids": torch.arange(3)}
    save_file(tensors, tmp_path / "t.safetensors")
    loaded = tensorhaul.load(tmp_path / "t.safetensors", dtype="Torch.Half")
    assert_same_tensors(loaded, tensors | {"w": tensors["w"].half()})
