"""Codes and scales that are expanded where the destination lies, against the host's bits."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from rank_support import split_experts, write_fp8

import tensorhaul
from support import assert_same_bits, raw_bytes, write_folder
from support.quantized import CASES, block_fp8, fp8_config, mxfp4
from tensorhaul._arrays import device_copy, transfer, unpacking

GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]


class Device:
    """Fills tensors by the path for devices, and notes what was expanded there."""

    def __init__(self, name):
        self.name = name
        self.expanded = self.sent = 0

    def fill(self, out, read, batch_bytes=4096, setting="1"):
        dequantize, move = unpacking._dequantize, device_copy.BatchPump._move

        def expanding(*arguments):
            self.expanded += arguments[-1].numel()
            dequantize(*arguments)

        def moving(pump, step, *arguments):
            assert step.size <= batch_bytes
            self.sent += step.size
            move(pump, step, *arguments)

        self.expanded = self.sent = 0
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TENSORHAUL_DEVICE_UNPACK", setting)
            patch.setattr(device_copy, "BATCH_BYTES", batch_bytes)
            patch.setattr(transfer, "is_staged", lambda _: True)
            patch.setattr(unpacking, "_dequantize", expanding)
            patch.setattr(device_copy.BatchPump, "_move", moving)
            read(out)

    def check(self, lazy, dtype, shard=None, **options):
        """Returns the share of the elements that were expanded on the device."""
        expected = lazy.read(shard=shard, dtype=dtype)
        out = torch.full_like(expected, 7, device=self.name)
        self.fill(out, lambda out: lazy.read(shard=shard, out=out), **options)
        # Even the NaNs must be the same ones.
        assert torch.equal(raw_bytes(out.cpu()), raw_bytes(expected))
        return self.expanded / out.numel()


@pytest.fixture(params=["cpu", GPU])
def device(request):
    return Device(request.param)


ON_THE_HOST = "scaled float32", "scaled bfloat16", "deepseek fp4", "deepseek fp4 float scales"


@pytest.mark.parametrize("name", CASES)
def test_each_layout_gives_the_bits_of_the_host(tmp_path, device, name):
    case = CASES[name]()
    lazy = tensorhaul.open(case.write(tmp_path))[case.name]
    size = max(case.values.numel() // 80 * 16, 96)
    for dtype in DTYPES:
        assert device.check(lazy, dtype, batch_bytes=size) == (name not in ON_THE_HOST)
    assert device.check(lazy, torch.float64, batch_bytes=size) == 0


def every_byte(*shape):
    return torch.arange(256, dtype=torch.uint8).expand(*shape, 256).contiguous()


@pytest.mark.parametrize("codes", FP8)
@pytest.mark.parametrize("scales", [torch.float32, torch.uint8, torch.float8_e8m0fnu])
def test_every_fp8_code_with_every_kind_of_scale(tmp_path, device, codes, scales):
    scale = every_byte().view(scales)
    if scales == torch.float32:
        edges = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1e-45, 1e-39, 3e38])
        bits = torch.randint(-(2**31), 2**31, (4000,), dtype=torch.int32)
        scale = torch.cat([edges, bits.view(scales), torch.rand(4000)])
    stored = {"m.weight": every_byte(len(scale)).view(codes), "m.weight_scale_inv": scale[:, None]}
    folder = write_folder(tmp_path, stored, config={"quantization_config": fp8_config((1, 256))})
    for dtype in DTYPES:
        assert device.check(tensorhaul.open(folder)["m.weight"], dtype, batch_bytes=1 << 18) == 1


@pytest.mark.parametrize("scales", [torch.uint8, torch.float8_e8m0fnu])
def test_every_pair_of_nibbles_with_every_exponent(tmp_path, device, scales):
    exponents = every_byte(16).T.contiguous().view(scales)
    stored = {"w_blocks": every_byte(256).view(1, 256, 16, 16), "w_scales": exponents[None]}
    folder = write_folder(tmp_path, stored)
    for dtype in DTYPES:
        assert device.check(tensorhaul.open(folder)["w"], dtype, batch_bytes=1 << 16) == 1


def test_any_box_of_a_weight(tmp_path, device):
    case = block_fp8((3, 70, 150), (16, 48), name="experts.gate_up_proj")
    lazy = tensorhaul.open(case.write(tmp_path))[case.name]

    @settings(max_examples=40)
    @given(st.data(), st.sampled_from([96, 1024, 8192]), st.booleans())
    def check(data, batch_bytes, is_turned):
        tensor = tensorhaul.views.transpose(lazy, 1, 2) if is_turned else lazy
        shard = []
        for size in tensor.shape:
            cuts = st.lists(st.integers(0, size), min_size=2, max_size=4, unique=True)
            ends = sorted(data.draw(cuts))
            shard.append(list(zip(ends[::2], ends[1::2], strict=False)))
        shares.append(device.check(tensor, torch.bfloat16, shard, batch_bytes=batch_bytes))

    shares = []
    check()
    assert shares.count(1) > len(shares) / 3


def test_a_cut_within_a_group_of_nibbles_is_left_to_the_host(tmp_path, device):
    case = mxfp4((2, 50, 128))
    lazy = tensorhaul.open(case.write(tmp_path))[case.name]
    assert device.check(lazy, torch.bfloat16, [[(1, 2)], [(32, 96)], [(3, 44)]]) == 1
    assert device.check(lazy, torch.bfloat16, [[(1, 2)], [(33, 97)], [(3, 44)]]) == 0


def test_experts_are_fused_on_the_device_beside_plain_tensors(tmp_path, device):
    folder = tmp_path / "fp8"
    write_fp8(folder, split_experts(3, 40, 50) | {"small.weight": torch.empty(5, 3)}, (16, 16))
    shapes = {"mlp.experts.gate_up_proj": (3, 80, 50), "mlp.experts.down_proj": (3, 50, 40)}
    shapes["small.weight"] = 5, 3
    expected = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    tensorhaul.load_into(expected, folder)
    target = {name: torch.zeros_like(one, device=device.name) for name, one in expected.items()}
    device.fill(target, lambda out: tensorhaul.load_into(out, folder), batch_bytes=16384)
    assert device.expanded == 3 * 3 * 40 * 50
    for name, tensor in expected.items():
        assert_same_bits(target[name].cpu(), tensor, name)


@pytest.mark.parametrize(
    ("make", "share"),
    [(lambda: block_fp8((512, 640)), 0.501), (lambda: mxfp4((2, 200, 640)), 0.282)],
)
def test_only_codes_and_scales_cross_the_bus(tmp_path, device, make, share):
    case = make()
    lazy = tensorhaul.open(case.write(tmp_path))[case.name]
    device.check(lazy, torch.bfloat16, batch_bytes=1 << 17)
    assert device.sent <= share * 2 * case.values.numel()
    assert device.check(lazy, torch.bfloat16, batch_bytes=1 << 17, setting="0") == 0


def test_the_checksum_of_codes_is_checked(tmp_path, device):
    case = block_fp8((256, 256))
    torch.save(case.tensors, tmp_path / "a.pt")
    row = case.tensors["m.weight"][200].view(torch.uint8).numpy().tobytes()
    (tmp_path / "a.pt").write_bytes((tmp_path / "a.pt").read_bytes().replace(row, bytes(256)))
    lazy = tensorhaul.open(tmp_path / "a.pt")["m.weight"]
    out = torch.empty(256, 256, dtype=torch.bfloat16, device=device.name)
    with pytest.raises(tensorhaul.CorruptError, match="checksum"):
        device.fill(out, lambda out: lazy.read(out=out))
    assert device.expanded == out.numel()
