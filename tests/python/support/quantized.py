"""Quantized fixtures, each with the values that the scheme's formula gives in plain torch."""

from dataclasses import dataclass, field

import torch

from . import random_bits, write_folder

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


@dataclass
class Case:
    name: str  # The logical one.
    tensors: dict
    values: torch.Tensor  # In float32, before the last rounding.
    quantization: dict | None = None
    model: dict = field(default_factory=dict)

    def write(self, folder):
        """Each tensor goes in a file of its own."""
        config = self.model | {"quantization_config": self.quantization}
        shards = [{name: tensor} for name, tensor in self.tensors.items()]
        return write_folder(folder, *shards, config=config if self.quantization else None)


def fp8_config(block=(128, 128), **more):
    return {"quant_method": "fp8", "weight_block_size": list(block), **more}


def scale_values(scale):
    return torch.exp2(scale.float() - 127) if scale.dtype == torch.uint8 else scale.float()


def apply_scales(values, scale, block):
    rows = torch.arange(values.shape[-2]) // block[0]
    columns = torch.arange(values.shape[-1]) // block[1]
    return values.float() * scale_values(scale)[..., rows, :][..., columns]


def random_scales(shape, block, dtype=torch.float32):
    grid = (*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1]))
    if dtype.itemsize == 1:
        return torch.randint(110, 135, grid, dtype=torch.uint8).view(dtype)
    return (torch.rand(grid) * 0.01 + 1e-4).to(dtype)


def unpack_e2m1(packed):
    octets = packed.view(torch.uint8).long()
    return E2M1[torch.stack([octets & 15, octets >> 4], dim=-1).flatten(-2)]


def block_fp8(
    shape,
    block=(128, 128),
    codes=torch.float8_e4m3fn,
    scales=torch.float32,
    name="m.weight",
    scale_name=None,
    quantization=None,
):
    weight = random_bits(shape, codes) if codes.itemsize == 1 else torch.randn(shape).to(codes)
    if codes == torch.float8_e4m3fn:
        # Rows with a NaN take a slower path, so most have none.
        octets = weight.view(torch.uint8)
        octets[((octets & 127) == 127) & (torch.rand(shape) < 0.99)] = 126
    scale = random_scales(shape, block, scales)
    tensors = {name: weight, scale_name or name + "_scale_inv": scale}
    return Case(
        name, tensors, apply_scales(weight, scale, block), quantization or fp8_config(block)
    )


def scalar_fp8(shape, scale_shape=(), scale_name="m.weight_scale_inv"):
    weight, scale = random_bits(shape, torch.float8_e4m3fn), torch.rand(scale_shape) + 0.01
    tensors = {"m.weight": weight, scale_name: scale}
    return Case("m.weight", tensors, weight.float() * scale, {"quant_method": "fp8"})


def deepseek_fp4(shape, scales=torch.float8_e8m0fnu):
    packed = random_bits((shape[0], shape[1] // 2), torch.int8)
    scale = random_scales(shape, (1, 32), scales)
    values = apply_scales(unpack_e2m1(packed), scale, (1, 32))
    tensors = {"m.weight": packed, "m.scale": scale}
    return Case("m.weight", tensors, values, fp8_config(), {"expert_dtype": "fp4"})


def mxfp4(shape, original=False, name="experts.down_proj"):
    """`shape` is the stored orientation: [experts, out, in]."""
    blocks = random_bits((*shape[:-1], shape[-1] // 32, 16), torch.uint8)
    scale = random_scales(shape, (1, 32), torch.uint8)
    values = apply_scales(unpack_e2m1(blocks.flatten(-2)), scale, (1, 32))
    if original:
        return Case(name, {name + ".blocks": blocks, name + ".scales": scale}, values)
    tensors = {name + "_blocks": blocks, name + "_scales": scale}
    return Case(name, tensors, values.transpose(-1, -2), {"quant_method": "mxfp4"})


CASES = {
    "fp8 ragged": lambda: block_fp8((300, 200)),
    "fp8 many tiles": lambda: block_fp8((576, 700)),
    "fp8 non-square blocks": lambda: block_fp8((70, 150), (16, 48)),
    "fp8 tiny blocks": lambda: block_fp8((9, 14), (4, 3)),
    "fp8 stacked": lambda: block_fp8((3, 130, 70), (64, 64), name="experts.gate_up_proj"),
    "fp8 bf16 scales": lambda: block_fp8((140, 260), scales=torch.bfloat16),
    "fp8 e8m0 scales": lambda: block_fp8(
        (140, 260), scales=torch.float8_e8m0fnu, scale_name="m.scale"
    ),
    "fp8 e5m2": lambda: block_fp8((130, 50), codes=torch.float8_e5m2),
    "fp8 fnuz": lambda: block_fp8((50, 130), codes=torch.float8_e4m3fnuz),
    "fp8 scalar": lambda: scalar_fp8((33, 170)),
    "fp8 mistral": lambda: scalar_fp8((33, 17), (1,), "m.qscale_weight"),
    "fp8 scalar per expert": lambda: scalar_fp8((3, 133, 17), (3, 1, 1)),
    "scaled float32": lambda: block_fp8((10, 7), (4, 4), codes=torch.float32),
    "scaled bfloat16": lambda: block_fp8((10, 7), (4, 4), codes=torch.bfloat16),
    "mxfp8": lambda: block_fp8(
        (21, 170), (1, 32), scales=torch.uint8, quantization={"quant_method": "mxfp8"}
    ),
    "mxfp8 table among blocks": lambda: block_fp8(
        (40, 256), (1, 32), scales=torch.float8_e8m0fnu, quantization=fp8_config((32, 32))
    ),
    "deepseek fp4": lambda: deepseek_fp4((19, 1130)),
    "deepseek fp4 float scales": lambda: deepseek_fp4((19, 96), torch.float32),
    "mxfp4": lambda: mxfp4((3, 150, 96)),
    "mxfp4 many tiles": lambda: mxfp4((2, 140, 4320)),
    "mxfp4 original": lambda: mxfp4((2, 11, 64), original=True),
}
