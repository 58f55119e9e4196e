"""Single files, against the real writer and reader."""

import json
import struct

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file

import tensorhaul
from support import ROOT, assert_same_bits, assert_same_tensors, cli, random_bits, raw_bytes

DTYPES = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "uint32",
    "int32",
    "uint64",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "float8_e4m3fn",
    "float8_e5m2",
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "complex64",
]


@pytest.fixture
def tensors():
    made = {name: random_bits((3, 5), getattr(torch, name)) for name in DTYPES}
    return made | {
        "scalar": torch.tensor(2.5),
        "empty": torch.empty(4, 0),
        'b10 é "quoted"\n': torch.arange(3),
        "b2": torch.arange(2),
    }


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.safetensors"


def write_raw(path, header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def entry(dtype="U8", shape=(4,), offsets=(0, 4)):
    return {"dtype": dtype, "shape": shape, "data_offsets": offsets}


def test_reads_every_dtype(tensors, path):
    save_file(tensors, path, {"note": "hello"})
    assert_same_tensors(tensorhaul.load(path), tensors)
    checkpoint = tensorhaul.open(path)
    assert (checkpoint.format, checkpoint.metadata) == ("safetensors", {"note": "hello"})
    assert_same_tensors({name: lazy[...] for name, lazy in checkpoint.items()}, tensors)


def test_writes_the_same_bytes_as_the_real_writer(tensors, path, tmp_path):
    tensors["fp4"] = random_bits((2, 3), torch.float4_e2m1fn_x2)
    save_file(tensors, tmp_path / "theirs", {"format": "pt"})
    tensorhaul.save(tensors, path)
    assert path.read_bytes() == (tmp_path / "theirs").read_bytes()
    assert_same_bits(tensorhaul.open(path)["fp4"][...], tensors["fp4"])


def test_numpy_reads_and_writes_every_dtype(tensors, path):
    save_file(tensors, path)
    arrays = tensorhaul.load(path, framework="numpy")
    assert arrays["bfloat16"].dtype == ml_dtypes.bfloat16
    for name, tensor in tensors.items():
        assert arrays[name].shape == tensor.shape
        assert arrays[name].tobytes() == raw_bytes(tensor).numpy().tobytes()
    tensorhaul.save(arrays, path)
    assert_same_tensors(load_file(path), tensors)


def test_saves_views_by_value(path):
    base = torch.randn(70, 90)
    complex_base = torch.randn(4, dtype=torch.complex64)
    views = {
        "transposed": base.T,
        "stepped": base[1::3, ::2],
        "expanded": base[0].expand(5, 90),
        "permuted": base.view(7, 10, 90).permute(2, 0, 1),
        "conjugate": complex_base.conj(),
        "negated": complex_base.conj().imag,
        "parameter": torch.nn.Parameter(base),
    }
    arrays = {"reversed": np.arange(6)[::-1], "big-endian": np.arange(3, dtype=">f4")}
    tensorhaul.save({"views": views, **arrays}, path, metadata={"step": "7"})
    expected = {f"views.{name}": view for name, view in views.items()}
    expected |= {name: torch.tensor(array.tolist()) for name, array in arrays.items()}
    assert_same_tensors(load_file(path), expected)
    with safe_open(path, "pt") as file:
        assert file.metadata() == {"step": "7", "format": "pt"}


def test_bit_packed_dtypes_are_listed_and_copied(path, tmp_path):
    header = {"a": entry("F6_E2M3", (2, 2), (0, 3)), "b": entry("F4", (2, 3), (3, 6))}
    write_raw(path, header, b"abcdef")
    assert tensorhaul.open(path)["b"].shape == (2, 3)
    with pytest.raises(tensorhaul.UnsupportedError, match="'a' is float6_e2m3fn"):
        tensorhaul.open(path)["a"].read()
    cli("convert", path, tmp_path / "copy.safetensors", "--dtype", "bf16")
    with safe_open(tmp_path / "copy.safetensors", "pt") as file:
        copied = file.get_slice("a")
        assert (copied.get_dtype(), copied.get_shape()) == ("F6_E2M3", [2, 2])
    assert (tmp_path / "copy.safetensors").read_bytes().endswith(b"abcdef")


@pytest.mark.parametrize(
    "header",
    [
        b' \n{"a":{"data_offsets":[0,4],"extra":1,"shape":[4],"dtype":"U8"},"__metadata__":null}',
        b'{"a":{"dtype":"I8","shape":[2,2],"data_offsets":[0,4]},'
        b'"a":{"dtype":"U8","shape":[4],"data_offsets":[0,4]}}',
        {"a": entry("U8", (2,), (0, 2)), "b": entry("I16", (1,), (2, 4))},
    ],
)
def test_accepts_what_the_real_reader_accepts(header, path):
    write_raw(path, header, b"wxyz")
    assert_same_tensors(tensorhaul.load(path), load_file(path))


@pytest.mark.parametrize(
    ("header", "words"),
    [
        ({"a": entry(shape=(3,))}, "'a' is U8 of shape"),
        ({"a": entry(shape=(4.0,))}, "'a' needs a dtype"),
        ({"a": entry(shape=(-4,))}, "'a' needs a dtype"),
        ({"a": entry(shape=(2**40, 2**40))}, "does not fit"),
        ({"a": entry(offsets=(4, 0))}, "does not fit"),
        ({"a": entry("F4", (7,))}, "does not fit"),
        ({"a": entry("F128")}, "unknown dtype 'F128'"),
        ({"a": entry(), "b": entry()}, "overlaps"),
        ({"a": entry(shape=(3,), offsets=(1, 4))}, "belong to no tensor"),
        ({"a": entry(shape=(3,), offsets=(0, 3))}, "follow the last tensor"),
        ({"a": entry(shape=(9,), offsets=(0, 9))}, "truncated: tensor 'a'"),
        ({"a": entry(), "__metadata__": {"k": 1}}, "not a string"),
        ({"a": 3}, "'a' needs a dtype"),
        (b'{"a\xff":1}', "not a valid JSON"),
        (b"{}\0\0", "not a valid JSON"),
    ],
)
def test_refuses_what_the_real_reader_refuses(header, words, path):
    write_raw(path, header, b"wxyz")
    with pytest.raises(SafetensorError):
        load_file(path)
    with pytest.raises(tensorhaul.Error, match=f"t.safetensors: .*{words}"):
        tensorhaul.open(path)


def test_every_truncation_is_refused(path):
    save_file({"a": torch.ones(3), "b": torch.ones(2)}, path)
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(tensorhaul.CorruptError, match="truncated"):
            tensorhaul.open(path)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "HTML page"),
        (b"GGUF\3\0\0\0" + bytes(16), "GGUF"),
        (b"\x08\x07\x12\x07pytorch", "ONNX"),
        (b'{"model_type": "llama"}', "JSON file"),
        (struct.pack("<Q", 2**31) + b"{}", "the limit is"),
    ],
)
def test_says_what_a_wrong_file_is(content, words, path):
    path.write_bytes(content)
    assert words in cli("inspect", path, status=2).stderr


@pytest.mark.parametrize(
    ("tree", "words"),
    [
        ({"z": torch.zeros(2, dtype=torch.complex128)}, "'z'.*complex128"),
        ({"__metadata__": torch.zeros(2)}, "__metadata__"),
        ({"a.b": torch.zeros(2), "a": {"b": torch.zeros(2)}}, "'a.b'"),
        ({"m": torch.zeros(2, device="meta")}, "meta"),
        ({"s": torch.zeros(2).to_sparse()}, "'s'"),
    ],
)
def test_refuses_what_the_format_cannot_hold(tree, words, path):
    with pytest.raises(tensorhaul.Error, match=words):
        tensorhaul.save(tree, path)
    assert not list(path.parent.iterdir())


@pytest.mark.parametrize("name", ["folder", "quantized.safetensors"])
def test_what_released_versions_wrote_still_opens(name):
    loaded = tensorhaul.load(ROOT / "tests/data/safetensors-v1" / name)
    scales = torch.tensor([[0.5, 2.0]]).repeat_interleave(2, dim=1)[:, :3]
    expected = {
        "m.weight": (torch.arange(6.0).view(2, 3) * scales).half(),
        "m.bias": torch.tensor([1, 2]),
    }
    assert_same_tensors(loaded, expected)
