"""Quantized weights as each scheme's own package writes and reads them.

compressed-tensors is in the test environment. The other packages are large, so the tests use small
files that this module writes:

    cd tests/python && python -m support.oracles [NAME ...]
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import types
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors.torch import load_file, save_file

from . import ROOT, write_folder

FIXTURES = ROOT / "tests/data/quantization"
ALL_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@dataclass
class Sample:
    """The weight `m.weight`."""

    tensors: dict  # By their names within the module.
    quantization: dict | None
    dequantize: Callable  # The package's own, from the stored tensors to one of `dtypes`.
    dtypes: tuple = (torch.bfloat16,)

    def stored(self, module="m"):
        return {f"{module}.{k}": v.detach().contiguous().clone() for k, v in self.tensors.items()}

    def write(self, folder):
        config = self.quantization and {"quantization_config": self.quantization}
        return write_folder(folder, self.stored(), config=config)


def install(name, *options, folder=None, env=None):
    """The folder with the packages of requirements/NAME.txt, which the first use installs."""
    requirements = ROOT / f"requirements/{name}.txt"
    default = Path.home() / f".cache/tensorhaul/{name}-{zlib.crc32(requirements.read_bytes())}"
    folder = Path(folder or default)
    if not any(folder.glob("*.dist-info")):
        print(f"Installing {requirements} into {folder}", file=sys.stderr)
        command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", *options]
        subprocess.run([*command, "--target", folder, "-r", requirements], check=True, env=env)
    return folder


@cache
def add_large_packages():
    """Installs them on first use, in $TENSORHAUL_ORACLES or the user's cache."""
    folder = install("oracles", folder=os.environ.get("TENSORHAUL_ORACLES"))
    sys.path.append(str(folder))
    # These packages' __init__ files import data sets and every model; their layers need neither.
    for name in "awq", "awq.models", "awq.modules.linear", "gptqmodel", "gptqmodel.models":
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(folder / name.replace(".", "/"))]
    vars(sys.modules["gptqmodel"]).update(DEBUG_ON=False, DEVICE_THREAD_POOL=None)


def large(name):
    add_large_packages()
    return importlib.import_module(name)


def exporter(name: str) -> types.ModuleType:
    """Imports a package that also wants libraries for data sets and ONNX, but uses neither here."""
    missing = ["datasets", "joblib", "onnx", "onnx.onnx_ml_pb2", "onnxslim", "pandas"]
    for other in missing:
        sys.modules.setdefault(other, mock.MagicMock(__spec__=ModuleSpec(other, None)))
    return large(name)


def random_weight(shape, dtype):
    return (torch.randn(shape) * (torch.rand(shape[0], 1) * 0.05 + 0.002)).to(dtype)


def shuffled_groups(columns, size):
    return (torch.randperm(columns) // size).int()


def compressed_tensors(shape, layout, dtype=torch.bfloat16, **weights):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    args = QuantizationArgs(**weights)
    scheme = QuantizationScheme(targets=["Linear"], weights=args, format=layout)
    weight = ordered = random_weight(shape, dtype)
    state = {"weight": weight}
    if args.actorder == "group":
        state["weight_g_idx"] = shuffled_groups(shape[1], args.group_size)
        ordered = weight[:, state["weight_g_idx"].argsort()]
    if args.strategy == "tensor_group":
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    if args.strategy == "tensor":
        low, high = weight.min().reshape(1), weight.max().reshape(1)
    else:
        block = args.block_structure or (1, args.group_size or shape[1])
        pool = partial(torch.nn.functional.max_pool2d, kernel_size=tuple(block), ceil_mode=True)
        low, high = -pool(-ordered[None])[0], pool(ordered[None])[0]
    state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
        low, high, args, state.get("weight_global_scale")
    )
    compressor = BaseCompressor.get_value_from_registry(layout)
    stored = compressor.compress(state, scheme)

    def decompress(_):
        if args.strategy == "block":  # Without `args` it guesses the block, wrongly if ragged.
            return dequantize(stored["weight"], stored["weight_scale"], args=args)
        return compressor.decompress(stored, scheme)["weight"]

    groups = {"group_0": json.loads(scheme.model_dump_json())}
    config = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return Sample(stored, config | {"version": "0.18.0"}, decompress, (dtype,))


def ct_integers(bits, layout="pack-quantized", **more):
    if "group_size" in more:
        more["strategy"] = "group"
    return partial(compressed_tensors, layout=layout, type="int", num_bits=bits, **more)


def ct_floats(bits, layout="float-quantized", **more):
    return partial(compressed_tensors, layout=layout, type="float", num_bits=bits, **more)


MX = {"strategy": "group", "group_size": 32, "scale_dtype": torch.uint8, "zp_dtype": torch.uint8}
NV = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}

COMPRESSED_TENSORS = {
    "fp8 per tensor": ct_floats(8, strategy="tensor"),
    "fp8 per channel": ct_floats(8, strategy="channel"),
    "fp8 per channel, f16": ct_floats(8, strategy="channel", dtype=torch.float16),
    "fp8 block": ct_floats(8, strategy="block", block_structure=[128, 128]),
    "int8": ct_integers(8, "int-quantized", strategy="channel"),
    "int8 asymmetric": ct_integers(8, "int-quantized", strategy="channel", symmetric=False),
    "int8 per tensor, f32": ct_integers(8, "int-quantized", strategy="tensor", dtype=torch.float32),
    "packed int4": ct_integers(4, group_size=128),
    "packed int4 group 32": ct_integers(4, group_size=32),
    "packed int4 per channel": ct_integers(4, strategy="channel", symmetric=False),
    "packed int4 per tensor": ct_integers(4, strategy="tensor", symmetric=False),
    "packed int4 asymmetric": ct_integers(4, group_size=128, symmetric=False, dtype=torch.float16),
    "packed int4 ordered": ct_integers(4, group_size=128, actorder="group"),
    "packed int4 asymmetric ordered": ct_integers(
        4, group_size=128, symmetric=False, actorder="group"
    ),
    "packed int8": ct_integers(8, group_size=128),
    "packed int8 asymmetric": ct_integers(8, group_size=64, symmetric=False),
    "packed int2": ct_integers(2, group_size=16, symmetric=False),
    "packed int3": ct_integers(3, group_size=64, symmetric=False),
    "packed int6": ct_integers(6, group_size=64, symmetric=False),
    "mxfp4": ct_floats(4, "mxfp4-pack-quantized", **MX),
    "mxfp8": ct_floats(8, "mxfp8-quantized", **MX),
    "nvfp4": ct_floats(4, "nvfp4-pack-quantized", **NV),
}


def modelopt(shape, algorithm):
    qtensor = large("modelopt.torch.quantization.qtensor")
    weight = random_weight(shape, torch.float32)
    if algorithm == "NVFP4":
        codes, scale, second = qtensor.NVFP4QTensor.quantize(weight, 16)
        tensors = {"weight_scale": scale, "weight_scale_2": second}
        more = {"double_scale": second, "block_sizes": {-1: 16}}
    elif algorithm == "MXFP8":
        codes, scale = qtensor.MXFP8QTensor.quantize(weight)
        tensors, more = {"weight_scale": scale}, {}
    elif algorithm == "FP8_PB_WO":
        more = {"block_sizes": {-1: 128, -2: 128}}
        codes, scale = qtensor.FP8QTensor.quantize(weight, **more)
        tensors = {"weight_scale": scale[:, None, :, None]}
    else:
        codes, scale = qtensor.FP8QTensor.quantize(weight, axis=None if algorithm == "FP8" else 0)
        tensors, more = {"weight_scale": scale.squeeze()}, {}
    return Sample(
        tensors | {"weight": codes._quantized_data, "input_scale": torch.tensor(0.5)},
        {"quant_method": "modelopt", "quant_algo": algorithm},
        lambda dtype: codes.dequantize(dtype, scale=scale, **more),
        ALL_FLOATS[: 1 if algorithm == "FP8_PB_WO" else 3],
    )


def comfy(shape, codes=torch.float8_e4m3fn, old=False):
    eager = large("comfy_kitchen.backends.eager.quantization")
    weight = random_weight(shape, torch.float32)
    scale = weight.abs().max() / torch.finfo(codes).max
    stored = eager.quantize_per_tensor_fp8(weight, scale, codes)
    note = json.dumps({"format": str(codes).removeprefix("torch.")}).encode()
    new = {"weight_scale": scale, "comfy_quant": torch.tensor(list(note), dtype=torch.uint8)}
    tensors = {"weight": stored} | ({"scale_weight": scale} if old else new)
    return Sample(
        tensors, None, partial(eager.dequantize_per_tensor_fp8, stored, scale), ALL_FLOATS
    )


def fbgemm(shape):
    """Its package needs a GPU and has no dequantizer, so this is the formula in plain torch."""
    weight = random_weight(shape, torch.float32)
    scale = weight.abs().amax(1, keepdim=True) / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    tensors, config = {"weight": codes, "weight_scale": scale}, {"quant_method": "fbgemm_fp8"}
    return Sample(tensors, config, lambda dtype: codes.float().mul_(scale).to(dtype), ALL_FLOATS)


def integer_layer(shape, bits, group_index):
    """A layer whose weight lies on its grid, with scales and zero points of shape [out, groups]."""
    grid = (shape[0], int(group_index.max()) + 1)
    scales = (torch.rand(grid) * 0.01 + 0.001).half()
    zeros = torch.randint(2**bits, grid).float()
    layer = torch.nn.Linear(shape[1], shape[0], bias=False, device="meta")
    steps = torch.randint(2**bits, shape) - zeros[:, group_index]
    layer.weight = torch.nn.Parameter(steps * scales[:, group_index], requires_grad=False)
    return layer, scales, zeros


def gptq(shape, bits, group_size, desc_act=False, layout="gptq"):
    linear = large("gptqmodel.nn_modules.qlinear.torch").TorchLinear
    convert = large("gptqmodel.utils.model")
    size = group_size if group_size > 0 else shape[1]
    index = shuffled_groups(shape[1], size) if desc_act else (torch.arange(shape[1]) // size).int()
    layer = linear(bits, group_size, False, desc_act, shape[1], shape[0])
    layer.pack_original(*integer_layer(shape, bits, index), index)
    if layout == "gptq":
        settings = types.SimpleNamespace(bits=bits, pack_dtype=torch.int32)
        convert.convert_gptq_v2_to_v1_format_module(layer, settings)
    tensors = {k: getattr(layer, k).clone() for k in ("qweight", "qzeros", "scales", "g_idx")}
    if layout == "gptq":
        convert.convert_gptq_v1_to_v2_format_module(layer, bits, torch.int32)
    layer.eval()
    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "sym": False}
    config |= {"desc_act": desc_act, "checkpoint_format": layout}
    return Sample(tensors, config, lambda _: layer.dequantize_weight().T, (torch.float16,))


def awq(shape, group_size):
    linear = large("awq.modules.linear.gemm").WQLinear_GEMM
    dequantize = large("awq.utils.packing_utils").dequantize_gemm
    source, scales, zeros = integer_layer(shape, 4, torch.arange(shape[1]) // group_size)
    layer = linear.from_linear(source, 4, group_size, False, scales.T, zeros.T)
    tensors = {k: getattr(layer, k).contiguous() for k in ("qweight", "qzeros", "scales")}
    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM"}
    return Sample(
        tensors, config, lambda _: dequantize(*tensors.values(), 4, group_size).T, (torch.float16,)
    )


def bitsandbytes_4bit(shape, kind, dtype=torch.bfloat16, **options):
    functional = large("bitsandbytes.functional")
    codes, state = functional.quantize_4bit(random_weight(shape, dtype), quant_type=kind, **options)
    tensors = {f"weight.{k}": v for k, v in state.as_dict(packed=True).items()} | {"weight": codes}
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    return Sample(tensors, config, lambda _: functional.dequantize_4bit(codes, state), (dtype,))


def bitsandbytes_8bit(shape):
    functional = large("bitsandbytes.functional")
    codes, scales, _ = functional.int8_vectorwise_quant(random_weight(shape, torch.float16))
    return Sample(
        {"weight": codes, "SCB": scales, "weight_format": torch.tensor(0, dtype=torch.uint8)},
        {"load_in_8bit": True},
        lambda dtype: functional.int8_vectorwise_dequant(codes, scales).to(dtype),
        (torch.bfloat16, torch.float32),
    )


def gptqmodel_fp8(shape: tuple[int, int], **options: Any) -> Sample:
    config = large("gptqmodel.quantization.config").FP8Config(offload_to_disk=False, **options)
    quantize = large("gptqmodel.nn_modules.qlinear.fp8").quantize_fp8_weight
    dequantize = large("gptqmodel.quantization.dtype")._dequantize_f8_reference
    codes, scale = quantize(random_weight(shape, torch.float32), **options)
    return Sample(
        {"weight": codes, "weight_scale_inv": scale},
        json.loads(json.dumps(config.to_dict())),
        lambda dtype: dequantize(codes, scale_inv=scale, target_dtype=dtype),
        (torch.float32,),
    )


def mlx(shape: tuple[int, ...], bits: int, dtype: torch.dtype, mode: str = "affine") -> Sample:
    mx = large("mlx.core")
    settings = {"group_size": 32, "bits": bits, "mode": mode}
    weight = mx.array(torch.randn(shape).mul(0.02).numpy())
    parts = mx.quantize(weight.astype(getattr(mx, str(dtype).removeprefix("torch."))), **settings)
    arrays = dict(zip(("weight", "scales", "biases"), parts, strict=False))
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/a.safetensors"
        mx.save_safetensors(path, arrays | {"values": mx.dequantize(*parts, **settings)})
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    values = tensors.pop("values")
    return Sample(tensors, settings, values.to, ALL_FLOATS)


DOWN = "model.layers.0.mlp.down_proj"


def tiny_llama() -> Any:
    import transformers

    sizes = {"vocab_size": 32, "hidden_size": 64, "intermediate_size": 96}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    return transformers.LlamaForCausalLM(config).half().eval()


def exported(folder: Path, values: torch.Tensor) -> Sample:
    """One module of the model that a package has saved, with the config that it wrote."""
    stored = load_file(folder / "model.safetensors")
    tensors = {k[len(DOWN) + 1 :]: v.clone() for k, v in stored.items() if k.startswith(DOWN)}
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    return Sample(tensors, config, lambda _: values, (values.dtype,))


def auto_round(layout: str, **options: Any) -> Sample:
    import transformers

    options |= {"group_size": 32, "iters": 0, "disable_opt_rtn": True, "device_map": "cpu"}
    job = exporter("auto_round").AutoRound(tiny_llama(), tokenizer=mock.MagicMock(), **options)
    with tempfile.TemporaryDirectory() as scratch:
        job.quantize_and_save(scratch, format=layout)
        folder = next(Path(scratch).rglob("config.json")).parent
        if "awq" in (folder / "config.json").read_text():  # Its loader leaves these to others.
            sample = exported(folder, torch.empty(0, dtype=torch.float16))
            parts = [sample.tensors[name] for name in ("qweight", "qzeros", "scales")]
            return exported(
                folder, large("awq.utils.packing_utils").dequantize_gemm(*parts, 4, 32).T
            )
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float16)
        # Its layers have no dequantizer. Their product with the identity is exact, but for the
        # sign of a zero, which is that of its scale.
        layer = model.get_submodule(DOWN)
        values = layer(torch.eye(96).half()).detach()
        zeros = 0 * layer.scales.repeat_interleave(32, 0)
        return exported(folder, values.where(values != 0, zeros).T)


def quark(scheme: str, pack_method: str = "reorder") -> Sample:
    package = exporter("quark.torch")
    quantizer = package.ModelQuantizer(package.LLMTemplate.get("llama").get_config(scheme))
    tokens = torch.utils.data.DataLoader(torch.randint(32, (2, 8)))
    model = quantizer.freeze(quantizer.quantize_model(tiny_llama(), tokens))
    with tempfile.TemporaryDirectory() as folder:
        package.export_safetensors(model, folder, pack_method=pack_method)
        layer = package.import_model_from_safetensors(tiny_llama(), folder).get_submodule(DOWN)
        return exported(Path(folder), layer.weight_quantizer(layer.weight).detach())


def quark_awq(scheme: str, pack_method: str) -> Sample:
    package = exporter("quark.torch")
    quantizer = package.ModelQuantizer(package.LLMTemplate.get("llama").get_config(scheme))
    tokens = torch.utils.data.DataLoader(torch.randint(32, (2, 8)))
    model = quantizer.freeze(quantizer.quantize_model(tiny_llama(), tokens))
    # The export asks for this label. The calibration itself would only change the numbers.
    model.quant_config.algo_config = [large("quark.torch.quantization.config.config").AWQConfig()]
    with tempfile.TemporaryDirectory() as folder:
        package.export_safetensors(model, folder, custom_mode="awq", pack_method=pack_method)
        # Under transformers 5.6 and later, Quark misspells names that its own importer needs.
        path, stored = f"{folder}/model.safetensors", {}
        for name, tensor in load_file(path).items():
            name = name.replace("qweight", "weight") if tensor.is_floating_point() else name
            stored[name.replace("qscales", "scales").replace("qqzeros", "qzeros")] = tensor.clone()
        save_file(stored, path, {"format": "pt"})
        layer = package.import_model_from_safetensors(tiny_llama(), folder).get_submodule(DOWN)
        # Its exact products are rounded to the scales' dtype, as every AWQ loader has them.
        return exported(Path(folder), layer.weight_quantizer(layer.weight).detach().half())


def transformers_fp8(weights):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    quantizer = types.SimpleNamespace(quantization_config=FineGrainedFP8Config())
    return Fp8Quantize(quantizer).convert(weights)


SAVED = {
    "modelopt-fp8": lambda: modelopt((10, 70), "FP8"),
    "modelopt-fp8-channel": lambda: modelopt((10, 70), "FP8_PER_CHANNEL_PER_TOKEN"),
    "modelopt-fp8-block": lambda: modelopt((130, 140), "FP8_PB_WO"),
    "modelopt-mxfp8": lambda: modelopt((10, 96), "MXFP8"),
    "modelopt-nvfp4": lambda: modelopt((10, 80), "NVFP4"),
    "comfy-old": lambda: comfy((10, 70), old=True),
    "comfy-e4m3": lambda: comfy((10, 70)),
    "comfy-e5m2": lambda: comfy((10, 70), torch.float8_e5m2),
    **{
        f"{layout}-{bits}": partial(gptq, (32, 96), bits, 32, layout == "gptq", layout)
        for bits in (2, 3, 4, 8)
        for layout in ("gptq", "gptq_v2")
    },
    "gptq-one-group": lambda: gptq((32, 96), 4, -1),
    "awq": lambda: awq((32, 96), 32),
    "bnb-nf4": lambda: bitsandbytes_4bit((12, 128), "nf4"),
    "bnb-nf4-odd": lambda: bitsandbytes_4bit((13, 71), "nf4", torch.float32),
    "bnb-nf4-nested": lambda: bitsandbytes_4bit((90, 192), "nf4", compress_statistics=True),
    "bnb-nf4-bf16-storage": lambda: bitsandbytes_4bit(
        (12, 128), "nf4", quant_storage=torch.bfloat16
    ),
    "bnb-fp4": lambda: bitsandbytes_4bit((12, 128), "fp4", torch.float32),
    "bnb-fp4-nested": lambda: bitsandbytes_4bit(
        (12, 256), "fp4", torch.float16, blocksize=128, compress_statistics=True
    ),
    "bnb-int8": lambda: bitsandbytes_8bit((10, 70)),
    "gptqmodel-fp8-tensor": lambda: gptqmodel_fp8((10, 70), weight_scale_method="tensor"),
    "gptqmodel-fp8-row": lambda: gptqmodel_fp8((10, 70), weight_scale_method="row"),
    "gptqmodel-fp8-block": lambda: gptqmodel_fp8(
        (16, 96), weight_scale_method="block", weight_block_size=(8, 32)
    ),
    **{f"mlx-{bits}": partial(mlx, (5, 96), bits, torch.bfloat16) for bits in (2, 3, 4, 5, 6, 8)},
    "mlx-4-f16-experts": lambda: mlx((2, 5, 96), 4, torch.float16),
    "mlx-4-f32": lambda: mlx((5, 96), 4, torch.float32),
    "mlx-mxfp4": lambda: mlx((5, 96), 4, torch.bfloat16, "mxfp4"),
    "auto-round-gptq": lambda: auto_round("auto_round", bits=4, sym=True),
    "auto-round-awq": lambda: auto_round("auto_round", bits=4, sym=False),
    "auto-round-own": lambda: auto_round("auto_round", bits=2, sym=False),
    "auto-round-mixed": lambda: auto_round("auto_round", bits=4, layer_config={DOWN: {"bits": 2}}),
    **{
        f"quark-{scheme}": partial(quark, scheme)
        for scheme in ("fp8", "ptpc_fp8", "int8", "mxfp4", "int4_wo_32", "uint4_wo_32")
    },
    "quark-int4-in-order": lambda: quark("int4_wo_32", "order"),
    "quark-awq-signed": lambda: quark_awq("int4_wo_32", "reorder"),
    "quark-awq-in-order": lambda: quark_awq("uint4_wo_32", "order"),
}


def save_configs() -> None:
    """The configs as the packages write them, where the samples above do not have those."""
    import transformers

    gptqmodel = large("gptqmodel.quantization.config")
    kinds = gptqmodel.GPTQConfig, gptqmodel.AWQConfig, gptqmodel.FP8Config
    configs = [kind(offload_to_disk=False).to_dict() for kind in kinds]
    autoawq = large("awq.models._config").AwqConfig()
    configs += [autoawq.to_dict(), autoawq.to_transformers_dict()]
    weight_only = large("torchao.quantization").Float8WeightOnlyConfig()
    configs.append(transformers.TorchAoConfig(weight_only).to_dict())
    convert = large("modelopt.torch.export.convert_hf_config").convert_hf_quant_config_format
    layers = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "NVFP4", "group_size": 16}}
    for settings in (
        {"quant_algo": "NVFP4", "group_size": 16, "kv_cache_quant_algo": "FP8"},
        {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers},
    ):
        own = {"producer": {"name": "modelopt"}, "quantization": settings}
        configs += [own, convert(own)]
    lines = ",\n".join(json.dumps(config) for config in configs)
    (FIXTURES / "configs.json").write_text(f"[\n{lines}\n]\n")


def save_fixtures(names):
    """Each file has the stored tensors, `expected.DTYPE`, and the config as metadata."""
    FIXTURES.mkdir(parents=True, exist_ok=True)
    for name in names:
        torch.manual_seed(zlib.crc32(name.encode()))
        sample = SAVED[name]()
        expected = {f"expected.{t}": sample.dequantize(t).contiguous() for t in sample.dtypes}
        metadata = {"config": json.dumps(sample.quantization)}
        save_file(sample.stored() | expected, FIXTURES / f"{name}.safetensors", metadata)


if __name__ == "__main__":
    save_configs()
    save_fixtures(sys.argv[1:] or SAVED)
