"""torchao's tensor subclasses, pickled and flattened, against the values that torchao gives."""

import json
import shutil
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import tensorhaul
from support import assert_same_bits, assert_same_tensors, cli
from support.torchao_files import FOLDER

every_file = pytest.mark.parametrize("file", ["current.pt", "current.safetensors", "early.pt"])


def values_of(file: str) -> dict[str, torch.Tensor]:
    return load_file(FOLDER / f"{Path(file).stem}-values.safetensors")


class Wrapper(torch.Tensor):
    """A subclass with no data of its own, which pickles as those of torchao and quanto do."""

    @staticmethod
    def __new__(cls, **inside: Any) -> "Wrapper":
        self = torch.Tensor._make_wrapper_subclass(cls, (4, 6), dtype=torch.bfloat16)
        vars(self).update(inside)
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise NotImplementedError(func)


class Int8Tensor(Wrapper):
    pass


class OptimState8bit(Wrapper):
    pass


CODES, SCALE = torch.arange(24, dtype=torch.int8).view(4, 6), torch.rand(4, 1)


@every_file
@pytest.mark.filterwarnings("error")
def test_whole_weights_and_slices(file: str) -> None:
    values = values_of(file)
    assert_same_tensors(dict(tensorhaul.load(FOLDER / file)), values)
    checkpoint = tensorhaul.open(FOLDER / file)
    for name in values.keys() - {"fp8_row.bias"}:
        assert_same_bits(checkpoint[name][1:3, ..., 33:39], values[name][1:3, ..., 33:39])
    cli("verify", FOLDER / file)


@every_file
@pytest.mark.parametrize("output", ["out.safetensors", "out.pt"])
@pytest.mark.filterwarnings("error")
def test_dequantizing_leaves_no_trace(file: str, output: str, tmp_path: Path) -> None:
    tensorhaul.convert(FOLDER / file, tmp_path / output, dequantize=True, rename="*=net.*")
    read = load_file if output.endswith("tensors") else torch.load
    expected = {f"net.{name}": tensor for name, tensor in values_of(file).items()}
    assert_same_tensors(read(tmp_path / output), expected)
    assert tensorhaul.open(tmp_path / output).metadata.keys() <= {"format"}


@every_file
@pytest.mark.parametrize("output", ["out.safetensors", "out.pt"])
@pytest.mark.filterwarnings("ignore:.*(weights_only|left out)")
def test_a_renamed_copy_can_still_be_dequantized(file: str, output: str, tmp_path: Path) -> None:
    tensorhaul.convert(FOLDER / file, tmp_path / output, rename="*=net.*")
    expected = {f"net.{name}": tensor for name, tensor in values_of(file).items()}
    assert_same_tensors(dict(tensorhaul.load(tmp_path / output)), expected)


def test_pickles_as_the_shards_of_a_model(tmp_path: Path) -> None:
    files = ["pytorch_model-00001-of-00002.bin", "pytorch_model-00002-of-00002.bin"]
    shutil.copy(FOLDER / "current.pt", tmp_path / files[0])
    torch.save({"norm.weight": torch.ones(3)}, tmp_path / files[1])
    values = values_of("current.pt")
    index = {"weight_map": dict.fromkeys(values, files[0]) | {"norm.weight": files[1]}}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps(index))
    config = {"quantization_config": {"quant_method": "torchao", "quant_type": {}}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_tensors(tensorhaul.load(tmp_path), values | {"norm.weight": torch.ones(3)})


def test_subclasses_anywhere_in_a_tree(tmp_path: Path) -> None:
    weight = Int8Tensor(qdata=CODES, scale=SCALE, block_size=[1, 6])
    values = (CODES * SCALE).bfloat16()
    torch.save({"models": [{"w": weight}], "step": 3}, path := tmp_path / "a.pt")
    tree = tensorhaul.load(path)
    assert tree["step"] == 3
    assert_same_bits(tree["models"][0]["w"], values)
    assert isinstance(tensorhaul.load(path, dequantize=False)["models"][0]["w"], tensorhaul.Opaque)
    torch.save(weight, path)
    assert_same_bits(tensorhaul.load(path), values)


@pytest.mark.parametrize(
    ("weight", "words"),
    [
        (Wrapper(_data=CODES, _scale=SCALE), "subclass 'Wrapper'"),
        (Wrapper(bits=CODES, scale=0.5), "subclass 'Wrapper'"),
        (Wrapper(inner=Wrapper(bits=CODES), absmax=SCALE), "subclass 'Wrapper'"),
        (Int8Tensor(qdata=CODES, scale=SCALE, block_size=[1, 3]), r"shape \[4, 2\]"),
        (Int8Tensor(qdata=CODES, scale=SCALE, block_size=[0, 6]), "block_size"),
        (
            Int8Tensor(qdata=CODES, scale=SCALE, block_size=[1, 6], act_pre_scale=torch.ones(6)),
            "act_pre_scale",
        ),
    ],
    ids=range(6),
)
def test_other_subclasses_are_refused(weight: Wrapper, words: str, tmp_path: Path) -> None:
    torch.save({"m.weight": weight, "m.bias": SCALE}, path := tmp_path / "a.pt")
    assert_same_bits(tensorhaul.open(path)["m.bias"].read(), SCALE)
    with pytest.raises(tensorhaul.Error, match=f"'m.weight'.*{words}"):
        tensorhaul.convert(path, tmp_path / "b.safetensors", dtype="f32")


def test_an_optimizers_state_is_no_weight(tmp_path: Path) -> None:
    torch.save({"exp_avg": OptimState8bit(codes=CODES, scale=SCALE)}, tmp_path / "a.pt")
    assert isinstance(tensorhaul.load(tmp_path / "a.pt")["exp_avg"], tensorhaul.Opaque)


@pytest.mark.parametrize("lost", ["the metadata", "int8_row._weight_zero_point"])
def test_a_flattened_weight_needs_all_its_parts(lost: str, tmp_path: Path) -> None:
    tensors = load_file(FOLDER / "current.safetensors")
    with safe_open(FOLDER / "current.safetensors", "pt") as file:
        metadata = file.metadata() if tensors.pop(lost, None) is not None else None
    save_file(tensors, tmp_path / "a.safetensors", metadata)
    with pytest.raises(tensorhaul.Error, match=r"int8_row\.weight.*missing"):
        tensorhaul.open(tmp_path / "a.safetensors")["int8_row.weight"].read()
