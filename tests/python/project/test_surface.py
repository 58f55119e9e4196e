"""What is public must keep working for ever, so a change to it is a change to this file."""

import importlib
import inspect
import io
import pickle
import pkgutil
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

import tensorhaul
from support import ROOT

SAMPLE = ROOT / "samples/tiny-fp8"
NAMES = {
    "": """AmbiguousError Checkpoint CheckpointManager ConvertResult CorruptError DiffReport Error
        ExistsError InspectReport InvalidArgumentError LazyTensor LoadResult NoSuchTensorError
        NotFoundError Opaque PerRank Replicate Shard Sharding StorageError StridedShard
        UnsupportedError VerifyReport convert diff inspect load load_into open restore save
        save_async verify""",
    ".dcp": """BroadcastingTorchSaveReader DynamicMetaLoadPlanner FileSystemReader FileSystemWriter
        HuggingFaceStorageReader QuantizedHuggingFaceStorageReader dcp_to_torch_save
        torch_save_to_dcp""",
    ".ptq_io": """ActivationReader ActivationWriter CallReader CallWriter load_ptq_inps
        load_ptq_kwargs record_calls record_inputs save_ptq_inps save_ptq_kwargs""",
    ".safetensors": "SafetensorError safe_open",
    ".serial_utils": """batch_decode_from batch_encode_into calc_packed_size decode encode pack_into
        unpack_from""",
    ".sharding": "DtensorShardOperation",
    ".transformers": "from_pretrained",
    ".views": "concatenate reshape split stack transpose unstack",
}


def positional(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        p.name if p.default is p.empty else (p.name, p.default)
        for p in parameters
        if p.kind is p.POSITIONAL_OR_KEYWORD and p.name != "self"
    ]


def test_the_public_names_are_these_and_the_manual_has_them():
    modules = [m.name for m in pkgutil.iter_modules(tensorhaul.__path__) if m.name[0] != "_"]
    assert ["", *(f".{name}" for name in sorted(modules))] == list(NAMES)
    manual = "".join(page.read_text() for page in ROOT.glob("docs/**/*.md"))
    for module, names in NAMES.items():
        assert importlib.import_module("tensorhaul" + module).__all__ == names.split()
        assert [name for name in names.split() if name not in manual] == []


def test_the_positional_parameters():
    assert positional(tensorhaul.open) == ["path"]
    assert positional(tensorhaul.load) == ["path", ("dtype", None), ("device", "cpu")]
    options = [("strict", True), ("select", None), ("broadcast", False), ("group", None)]
    assert positional(tensorhaul.load_into) == ["target", "path", *options]
    assert positional(tensorhaul.save) == ["tree", "path", ("format", None)]
    assert positional(tensorhaul.convert) == ["src", "dst"]
    assert positional(tensorhaul.inspect) == ["path", ("stats", False)]
    assert (positional(tensorhaul.diff), positional(tensorhaul.verify)) == (["a", "b"], ["path"])
    assert positional(tensorhaul.Sharding) == ["mesh", "placements", "rank"]
    read = [("dtype", None), ("shard", None), ("out", None)]
    assert positional(tensorhaul.LazyTensor.read) == read


@pytest.mark.parametrize(
    "name",
    [
        "BroadcastingTorchSaveReader",
        "FileSystemReader",
        "FileSystemWriter",
        "HuggingFaceStorageReader",
        "QuantizedHuggingFaceStorageReader",
        "dcp_to_torch_save",
        "torch_save_to_dcp",
    ],
)
def test_the_dcp_drop_ins_take_what_torchs_take(name):
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint import format_utils

    theirs = positional(getattr(checkpoint, name, None) or getattr(format_utils, name))
    assert positional(getattr(tensorhaul.dcp, name))[: len(theirs)] == theirs


def test_modules_come_on_first_use_and_without_torch():
    script = (
        "import sys, tensorhaul as t; t.views, t.sharding, t.serial_utils, t.ptq_io;"
        "t.safetensors.numpy;"
        "print('torch' in sys.modules, hasattr(t, 'nothing'))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False False\n"


def test_pickles_name_no_private_module():
    sharding = tensorhaul.Sharding(2, [tensorhaul.Shard(0)], 1)
    data = pickle.dumps([sharding, tensorhaul.Opaque("a:b"), tensorhaul.CorruptError("x")])
    assert b"tensorhaul._" not in data
    assert pickle.loads(data)[0].intervals([4]) == [[(2, 4)]]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: tensorhaul.load(io.BytesIO()), TypeError, "not a BytesIO"),
        (lambda: tensorhaul.open(None), TypeError, "not a NoneType"),
        (lambda: tensorhaul.save("x.pt", {"a": torch.ones(1)}), TypeError, "second argument"),
        (lambda: tensorhaul.convert(SAMPLE, ""), ValueError, "dst cannot be ''"),
        (lambda: tensorhaul.open(f"{SAMPLE}\0x"), ValueError, "cannot be"),
        (lambda: tensorhaul.load_into({}, SAMPLE, dequantize="f16"), TypeError, "True or False"),
        (lambda: tensorhaul.save(tensorhaul.open(SAMPLE), "x.pt"), TypeError, "use convert"),
        (lambda: pickle.dumps(tensorhaul.open(SAMPLE)), TypeError, "pass its path"),
        (lambda: np.asarray(tensorhaul.open(SAMPLE)["lm_head.weight"]), TypeError, "read"),
        (lambda: tensorhaul.convert(SAMPLE, "x", rename=[("a", "b")]), TypeError, "are strings"),
        (lambda: tensorhaul.load(SAMPLE, "float4_e2m1fn_x2"), ValueError, "floating tensors"),
    ],
)
def test_misuse_gets_one_of_our_errors(call, error, words):
    with pytest.raises(error, match=words) as raised:
        call()
    assert isinstance(raised.value, tensorhaul.Error)


def test_transformers_gets_the_config_that_the_core_found(tmp_path):
    model = tmp_path / "models--org--name"
    (model / "blobs").mkdir(parents=True)
    shutil.copytree(SAMPLE, model / "snapshots/abc123")
    loaded = tensorhaul.transformers.from_pretrained(model)
    assert torch.equal(loaded.lm_head.weight, tensorhaul.load(SAMPLE)["lm_head.weight"])
