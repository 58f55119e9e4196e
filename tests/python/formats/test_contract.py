"""What every format must do, on files from its real writer and checked by its real reader."""

import json
import shutil
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from format_support import assert_same, dcp_load, dcp_save, report, run_ranks
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat

import tensorhaul
from support import cli

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def sample():
    torch.manual_seed(0)
    return {
        "layers.0.weight": torch.randn(37, 11),
        "layers.0.cube": torch.randn(3, 5, 7).bfloat16(),
        "half": torch.randn(5, 2).half(),
        "double": torch.randn(3, 4).double(),
        "fp8": torch.randn(9).to(torch.float8_e5m2),
        "longs": torch.arange(12).reshape(4, 3) << 50,
        "mask": torch.rand(2, 9) > 0.5,
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
        "größe": torch.arange(5, dtype=torch.int8),
    }


def write_deflated(tensors, path):
    torch.save(tensors, f"{path}.plain")
    with zipfile.ZipFile(f"{path}.plain") as old, zipfile.ZipFile(path, "w", 8) as new:
        new.comment = b"zipped again"
        for name in old.namelist():
            new.writestr(name, old.read(name))


def write_bin_folder(tensors, path):
    path.mkdir()
    places = {name: f"pytorch_model-0000{i % 2 + 1}-of-00002.bin" for i, name in enumerate(tensors)}
    for file in set(places.values()):
        torch.save({k: v for k, v in tensors.items() if places[k] == file}, path / file)
    (path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))


WRITERS = {
    "safetensors": safetensors.torch.save_file,
    "torch": torch.save,
    "torch-protocol-5": lambda t, p: torch.save(t, p, pickle_protocol=5),
    "torch-legacy": lambda t, p: torch.save(t, p, _use_new_zipfile_serialization=False),
    "torch-deflated": write_deflated,
    "bin-folder": write_bin_folder,
    "dcp-one-rank": dcp_save,
    "dcp-many-files": lambda t, p: dcp_save(t, p, single_file_per_rank=False),
    "dcp-zstd": lambda t, p: dcp_save(t, p, _extensions=[ZStandard()]),
    "dcp-safetensors": lambda t, p: dcp_save(
        t, p, serialization_format=SerializationFormat.SAFETENSORS
    ),
}
FROM_RANKS = ["dcp", "dcp-rank-local", "hf-pieces", "ranks", "special"]


@pytest.fixture(scope="module", params=[*WRITERS, *FROM_RANKS])
def case(request, tmp_path_factory):
    """A checkpoint's path, and its tensors."""
    if request.param in FROM_RANKS:
        folder = request.getfixturevalue("gloo_run")
        truth = "special.pt" if request.param == "special" else "mixed.pt"
        return folder / request.param, torch.load(folder / truth)
    path = tmp_path_factory.mktemp("contract") / "checkpoint"
    WRITERS[request.param](sample(), path)
    return path, sample()


def test_loads_the_saved_bits(case):
    path, truth = case
    assert_same(tensorhaul.load(path), truth)


def test_slices_equal_those_of_the_whole(case):
    path, truth = case
    checkpoint = tensorhaul.open(path)
    for name, tensor in truth.items():
        assert tuple(checkpoint[name].shape) == tensor.shape
        index = tuple(slice(1, None, 1 + d) for d in range(tensor.dim()))
        assert_same(checkpoint[name][index], tensor[index], name)


def test_load_into_casts(case):
    path, truth = case
    target = {k: torch.zeros_like(v, dtype=torch.float64) for k, v in truth.items()}
    tensorhaul.load_into(target, path)
    assert_same(target, {k: v.double() for k, v in truth.items()})


def test_real_readers_accept_each_conversion(case, tmp_path):
    path, truth = case
    tensorhaul.convert(path, tmp_path / "out.pt")
    for mmap in False, True:
        assert_same(torch.load(tmp_path / "out.pt", weights_only=True, mmap=mmap), truth)
    assert zipfile.ZipFile(tmp_path / "out.pt").testzip() is None
    tensorhaul.convert(path, tmp_path / "out.safetensors")
    assert_same(safetensors.torch.load_file(tmp_path / "out.safetensors"), truth)
    tensorhaul.convert(path, tmp_path / "dcp", to="dcp", max_shard_size=2000)
    assert_same(dcp_load(tmp_path / "dcp"), truth)
    for output in "out.pt", "out.safetensors", "dcp":
        cli("diff", path, tmp_path / output)


def test_verifies_and_inspects(case):
    path, truth = case
    assert report("verify", path)["tensors"] == len(truth)
    listed = {t["name"]: t["shape"] for t in report("inspect", path)["tensors"]}
    assert listed == {k: list(v.shape) for k, v in truth.items()}


def test_a_truncated_file_is_named(case, tmp_path):
    path, _ = case
    copy = Path((shutil.copytree if path.is_dir() else shutil.copy)(path, tmp_path / "copy"))
    files = [f for f in copy.iterdir() if "meta" not in f.name] if path.is_dir() else [copy]
    victim = max(files, key=lambda file: file.stat().st_size)
    victim.write_bytes(victim.read_bytes()[:-20])
    with pytest.raises(tensorhaul.Error, match=victim.name):
        tensorhaul.load(copy)
    assert victim.name in cli("verify", copy, status=1).stdout


def test_folders_reshard_in_both_directions(gloo_run):
    cli("convert", gloo_run / "mixed.pt", gloo_run / "ours", "--to", "dcp")
    run_ranks("read", 3, gloo_run)
    assert dcp.FileSystemReader(gloo_run / "ours").read_metadata().planner_data["rows"] == ("rows",)


@pytest.mark.parametrize("name", ["torch-v1.pt", "dcp-v1"])
def test_files_that_earlier_releases_wrote_still_open(name):
    tree = tensorhaul.load(Path(__file__).parents[2] / "data" / name)
    assert_same(tree, {"model": {"w": torch.arange(6.0).reshape(2, 3)}, "step": 7})
