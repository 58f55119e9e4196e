"""torch.save(pickle_protocol=1), whose pickles have no header and spell much as text."""

import argparse
import collections
import pickle
import zipfile

import pytest
import torch

import tensorhaul
from support import assert_same_tensors, cli

BOTH_CONTAINERS = pytest.mark.parametrize("zipped", [True, False])
Point = collections.namedtuple("Point", "x y")


class Table(dict):
    pass


class Row(list):
    pass


def save(value, path, zipped=True, protocol=1):
    torch.save(value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    return path


@BOTH_CONTAINERS
def test_tensors_and_plain_values(zipped, tmp_path):
    base = torch.randn(7, 5)
    tensors = {"t": base.T, "view": base[2:, 1], "p": torch.nn.Parameter(base.bfloat16())}
    powers = [sign * 2**bits for bits in (31, 63, 64, 71, 72, 1000) for sign in (1, -1)]
    plain = {
        "flags": (True, False, None, 0, 1),
        "integers": [power + step for power in powers for step in (-1, 0, 1)],
        "others": [0.1, "é\n", b"\xff\0", {1, 2}, collections.OrderedDict(a=())],
    }
    path = save(tensors | plain, tmp_path / "a.pt", zipped)
    tensorhaul.convert(path, tmp_path / "b.pt")
    for loaded in (tensorhaul.load(path), torch.load(tmp_path / "b.pt", weights_only=False)):
        assert repr({key: loaded.pop(key) for key in plain}) == repr(plain)
        assert_same_tensors(loaded, tensors)
        assert (loaded["p"].requires_grad, loaded["t"].requires_grad) == (True, False)
    cli("verify", path)


@BOTH_CONTAINERS
def test_objects_give_the_names_that_later_protocols_do(zipped, tmp_path):
    saved = {
        "net": torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)),
        "args": argparse.Namespace(mean=torch.randn(3)),
        "table": Table(w=torch.randn(2, 3)),
        "row": Row([torch.randn(4)]),
        "point": Point(1, 2),
    }
    old = save(saved, tmp_path / "1.pt", zipped)
    new = save(saved, tmp_path / "2.pt", zipped, 2)
    assert list(tensorhaul.open(old)) == list(tensorhaul.open(new))
    cli("diff", old, new)
    cli("convert", old, tmp_path / "again.pt")
    again = torch.load(tmp_path / "again.pt", weights_only=False)
    assert list(map(type, again.values())) == list(map(type, saved.values()))
    assert_same_tensors(again["net"].state_dict(), saved["net"].state_dict())
    assert_same_tensors(again["table"], saved["table"])


def test_the_version_of_torch(tmp_path):
    loaded = tensorhaul.load(save({"version": torch.__version__}, tmp_path / "a.pt"))["version"]
    assert (type(loaded), loaded) == (type(torch.__version__), torch.__version__)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (pickle.dumps({"a": 1}, 0), "not a pickle of protocol 1 to 5"),
        (b"L" + b"9" * 5000 + b"L\n.", "limit of 4300 digits"),
        (b"L12x\n.", "a bad integer"),
    ],
)
def test_what_is_refused(content, words, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pt", "w") as archive:
        archive.writestr("a/data.pkl", content)
    assert words in cli("inspect", tmp_path / "a.pt", status=2).stderr
