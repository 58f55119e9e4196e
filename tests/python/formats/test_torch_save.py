import argparse
import collections
import datetime
import os
import pathlib
import pickle
import sys
import zipfile

import numpy as np
import pytest
import torch
from format_support import assert_same, flip_bit, report
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorhaul
from support import cli, random_bits

DTYPES = [
    getattr(torch, name)
    for name in (
        *("bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
        *("float16", "bfloat16", "float32", "float64", "complex64", "complex128"),
        *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e8m0fnu"),
    )
]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "file.pt"


@st.composite
def views_of_one_storage(draw):
    shape = draw(st.lists(st.integers(0, 5), max_size=4))
    base = random_bits(shape, draw(st.sampled_from(DTYPES)))
    if base.is_complex():
        # The sign that torch gives a negated complex zero depends on its place in the tensor.
        base = base.nan_to_num(nan=1.0)
    views = []
    for _ in range(draw(st.integers(1, 3))):
        view = base.permute(draw(st.permutations(range(base.dim()))))
        steps = [draw(st.tuples(st.integers(0, 1), st.integers(1, 2))) for _ in shape]
        view = view[tuple(slice(start, None, step) for start, step in steps)]
        if draw(st.booleans()):
            view = view.expand(draw(st.integers(1, 3)), *view.shape)
        if view.is_complex():
            view = draw(st.sampled_from([view, view.conj(), view._neg_view()]))
        views.append(view)
    return [base, *views] if draw(st.booleans()) else views


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
TREES = st.recursive(
    views_of_one_storage() | SCALARS | st.binary(min_size=1),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text("ab.0", max_size=3) | st.integers(0, 2), inner, max_size=3)
    ),
    max_leaves=6,
)


@pytest.mark.filterwarnings("ignore:.*two tensors have the path")
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(tree=TREES, zipped=st.booleans())
def test_trees_of_views_keep_their_bits(tmp_path_factory, tree, zipped):
    path = tmp_path_factory.getbasetemp() / "views.pt"
    torch.save(tree, path, _use_new_zipfile_serialization=zipped)
    assert_same(tensorhaul.load(path), tree)
    tensorhaul.convert(path, path.with_name("converted.pt"), force=True)
    assert_same(torch.load(path.with_name("converted.pt"), weights_only=True), tree)
    tensorhaul.save(tree, path)
    assert_same(torch.load(path, weights_only=True, mmap=True), tree)


def everyday_values():
    return {
        "args": argparse.Namespace(lr=0.1, out=pathlib.Path("/runs/a"), w=[1, 2]),
        "numpy": [np.arange(6.0).reshape(2, 3).T, np.float32(2), np.array(["é"]), np.dtype(">i2")],
        "rng": np.random.RandomState(0).get_state(),
        "torch": [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda", 1), torch.strided],
        "builtin": [{1, 2}, frozenset("a"), bytearray(b"\xff"), b"", 1j, range(3), -(2**70)],
        "collections": [collections.Counter("aab"), collections.defaultdict(list, a=[1])],
        "more": [collections.deque([1], 3), collections.deque(), datetime.timedelta(1, 2)],
        "version": torch.__version__,
        (1, "key"): torch.ones(2),
    }


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_everyday_values_come_back(path, protocol):
    torch.save(everyday_values(), path, pickle_protocol=protocol)
    assert_same(tensorhaul.load(path), everyday_values())


def test_everyday_values_are_saved_and_converted(path, tmp_path):
    with pytest.warns(UserWarning, match="argparse:Namespace"):
        tensorhaul.save(everyday_values(), path)
    assert "weights_only" in cli("convert", path, tmp_path / "copy.pt").stderr
    for file in path, tmp_path / "copy.pt":
        assert_same(torch.load(file, weights_only=False), everyday_values())


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),), {"inside": torch.ones(2)}


def test_a_function_that_a_pickle_names_does_not_run(path, tmp_path):
    torch.save({"trap": Touches(tmp_path / "ran"), "beside": torch.zeros(3)}, path)
    tree = tensorhaul.load(path)
    cli("convert", path, tmp_path / "out.safetensors")
    assert not (tmp_path / "ran").exists()
    assert (tree["trap"].maker, tree["trap"].args) == ("posix:mkdir", (str(tmp_path / "ran"),))
    assert_same(tree["trap"].inside, torch.ones(2))
    assert set(tensorhaul.open(path)) == {"trap.inside", "beside"}


def test_a_module_that_a_pickle_names_is_not_imported(path):
    path.write_bytes(b"\x80\x02cthis\ns\n.")
    assert tensorhaul.load(path).maker == "this:s"
    assert "this" not in sys.modules


def test_a_pickled_module_has_the_names_of_its_state_dict(path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    model[0].owner = [model]
    torch.save(model, path)
    assert_same({k: v[...] for k, v in tensorhaul.open(path).items()}, dict(model.state_dict()))
    with pytest.warns(UserWarning, match="weights_only"):
        tensorhaul.save(tensorhaul.load(path), path)
    again = torch.load(path, weights_only=False)
    assert again[0].owner[0] is again
    assert_same(again.state_dict(), model.state_dict())


class Tagged(torch.Tensor):
    pass


def test_parameters_subclasses_and_state_dict_metadata(path):
    state = torch.nn.Linear(2, 3).state_dict(keep_vars=True)
    state["bias"].note = "kept"
    state["tagged"] = torch.ones(2).as_subclass(Tagged)
    state["negated"] = torch.tensor([1 + 2j]).conj().imag
    torch.save(state, path)
    tree = tensorhaul.load(path)
    assert_same(tree, collections.OrderedDict(state, tagged=torch.ones(2)))
    tensorhaul.save(tree, path)
    for loaded in tree, torch.load(path, weights_only=True):
        assert loaded._metadata == state._metadata
        assert loaded["weight"].requires_grad and loaded["bias"].note == "kept"


def test_tied_tensors_stay_tied(path, tmp_path):
    weight = torch.randn(64, 65)
    torch.save({"t": weight.t(), "a": weight, "b": weight.detach(), "row": weight[2]}, path)
    tree = tensorhaul.load(path, dtype=torch.float64)
    tree["a"][2, 1] = 7
    assert tree["b"][2, 1] == tree["t"][1, 2] == tree["row"][1] == 7
    tensorhaul.save(tree, tmp_path / "saved.pt")
    cli("convert", path, tmp_path / "dcp", "--to", "dcp")
    cli("convert", tmp_path / "dcp", tmp_path / "converted.pt")
    for name in "saved.pt", "converted.pt":
        again = torch.load(tmp_path / name)
        assert again["a"].data_ptr() == again["b"].data_ptr()


def test_big_endian_files(path, tmp_path):
    tree = {"a": torch.randn(3, 5), "z": torch.randn(2, dtype=torch.complex64)}
    torch.save(tree, tmp_path / "little.pt")
    with zipfile.ZipFile(tmp_path / "little.pt") as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            data = b"big" if name.endswith("byteorder") else old.read(name)
            swapped = "/data/" in name
            new.writestr(name, np.frombuffer(data, "u4").byteswap().tobytes() if swapped else data)
    assert_same(torch.load(path), tree)
    assert_same(tensorhaul.load(path), tree)


def test_deflated_records_beyond_memory(path, tmp_path):
    tree = {"big": torch.arange(3_000_000, dtype=torch.int32) // 999, "small": torch.ones(3)}
    torch.save(tree, tmp_path / "plain.pt")
    with zipfile.ZipFile(tmp_path / "plain.pt") as old, zipfile.ZipFile(path, "w", 8) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert_same(tensorhaul.load(path), tree)


def test_plain_pickles_and_lone_tensors(path):
    path.write_bytes(pickle.dumps({"a": torch.arange(6).reshape(2, 3).t()}))
    assert_same(tensorhaul.load(path), {"a": torch.arange(6).reshape(2, 3).t()})
    torch.save(torch.ones(2), path)
    assert_same(tensorhaul.load(path), torch.ones(2))
    np.testing.assert_array_equal(tensorhaul.load(path, framework="numpy"), np.ones(2))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_kinds_that_are_not_read_are_listed_and_named(path, tmp_path):
    kinds = {
        "coo": torch.eye(3).to_sparse(),
        "csr": torch.eye(3).to_sparse_csr(),
        "quantized": torch.quantize_per_tensor(torch.eye(3), 0.1, 0, torch.qint8),
        "meta": torch.empty(3, 3, device="meta"),
    }
    torch.save({**kinds, "plain": torch.ones(2)}, path)
    listed = {
        t["name"]: t["shape"] for t in report("inspect", path)["tensors"] if "unreadable" in t
    }
    assert listed == {name: [3, 3] for name in kinds}
    checkpoint = tensorhaul.open(path)
    assert_same(checkpoint["plain"][...], torch.ones(2))
    for name in kinds:
        with pytest.raises(tensorhaul.Error, match=name):
            checkpoint[name][...]
    assert "sparse" in cli("convert", path, tmp_path / "out.pt", status=2).stderr
    cli("convert", path, tmp_path / "out.pt", "--include", "plain")


def test_a_sparse_tensor_too_large_to_allocate_is_named(path):
    huge = torch.sparse_coo_tensor([[0], [0]], [1.0], (10**8, 10**8), check_invariants=True)
    torch.save({"graph": huge}, path)
    with pytest.raises(tensorhaul.Error, match=r"'graph'.*sparse"):
        tensorhaul.load(path)


def test_paths_that_are_spelled_alike_stay_apart(path):
    torch.save({"a": {"b": torch.ones(1)}, "a.b": torch.zeros(1)}, path)
    assert "a.b#2" in report("inspect", path)["warnings"][0]


@pytest.mark.parametrize("write", [torch.save, tensorhaul.save])
def test_one_flipped_bit_fails_load_and_verify(path, tmp_path, write):
    tree = {"sound": torch.ones(9), "hit": torch.arange(300.0)}
    write(tree, path)
    flip_bit(path, tree["hit"])
    with pytest.raises(tensorhaul.Error, match=r"'hit'.*checksum"):
        tensorhaul.load(path)
    assert ["'hit'" in problem for problem in report("verify", path, status=1)["problems"]] == [
        True
    ]
    cli("convert", path, tmp_path / "out.safetensors", status=2)
    assert not (tmp_path / "out.safetensors").exists()
    assert not torch.equal(tensorhaul.load(path, verify=False)["hit"], tree["hit"])


def test_no_flipped_bit_anywhere_changes_what_is_loaded(path):
    flat = torch.arange(20.0)
    tree = {"a": torch.arange(3), "part": flat[2:5], "step": 5}
    torch.save(tree, path)
    sound = path.read_bytes()
    for at in range(len(sound)):
        path.write_bytes(sound[:at] + bytes([sound[at] ^ (1 << at % 8)]) + sound[at + 1 :])
        try:
            loaded = tensorhaul.load(path)
        except tensorhaul.Error:
            continue
        assert_same(loaded, tree)


def test_save_over_the_file_just_loaded(path):
    tree = {"w": torch.randn(300, 301), "step": 1}
    torch.save(tree, path)
    for loaded in tensorhaul.load(path), torch.load(path, mmap=True):
        tensorhaul.save(loaded, path)
        assert_same(loaded, tree)
        assert_same(torch.load(path, weights_only=True), tree)


def test_a_pickle_that_explodes_is_refused(path):
    tree = [0]
    for _ in range(60):
        tree = [tree, tree]
    torch.save(tree, path)
    assert "expands" in cli("inspect", path, status=2).stderr


@pytest.mark.full
def test_files_past_4_gib(path):
    tree = {"big": torch.arange(251, dtype=torch.uint8).expand(17_200_000, 251), "z": torch.ones(3)}
    tensorhaul.save(tree, path)
    mapped = torch.load(path, weights_only=True, mmap=True)
    assert_same([mapped["big"][-2:], mapped["z"]], [tree["big"][-2:], tree["z"]])
    torch.save(mapped, path.with_name("theirs.pt"))
    cli("diff", path, path.with_name("theirs.pt"))
    path.unlink()
    path.with_name("theirs.pt").unlink()
