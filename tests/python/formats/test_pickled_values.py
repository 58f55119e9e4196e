"""Keys, shared objects and other values that lie beside a checkpoint's tensors."""

import argparse
import collections
import struct
import types
import zipfile

import numpy as np
import pytest
import torch
from format_support import assert_same, dcp_load, report

import tensorhaul
from support import cli
from tensorhaul._pickled.values import describe_tree


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.pt"


def unpickled(path):
    return torch.load(path, weights_only=False)


def write_pickle(path, opcodes):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("a/data.pkl", b"\x80\x02" + opcodes + b".")
        archive.writestr("a/version", "3\n")


def string(text):
    return b"X" + struct.pack("<I", len(text)) + text.encode()


def test_bytes_in_a_python_2_string_are_latin_1(path):
    write_pickle(path, b"U\x03a\xe9\xff")
    cli("convert", path, path.with_name("converted.pt"))
    wanted = torch.load(path, weights_only=False, encoding="latin1")
    assert tensorhaul.load(path) == unpickled(path.with_name("converted.pt")) == wanted


def test_keys_are_spelled_as_in_python_or_marked_as_positions(path):
    floats = [0.5, 2.0, -3.0, 1e15, 1e16, 1e-4, 1e-5, float("inf")]
    odd = {np.int64(7): torch.ones(1), np.int64(0): torch.zeros(1)}
    torch.save({"f": {key: torch.ones(1) for key in floats}, "n": odd}, path)
    assert set(tensorhaul.open(path).keys()) == {"n.#0", "n.#1", *(f"f.{key}" for key in floats)}
    refused = cli("convert", path, path.with_name("dcp"), "--to", "dcp", status=2)
    assert "key #0 of 'n'" in refused.stderr.replace('"', "'")


def test_dcp_warns_of_keys_that_become_strings(path):
    torch.save({"optim": {"state": {0: torch.ones(2)}}}, path)
    done = cli("convert", path, path.with_name("dcp"), "--to", "dcp")
    assert "optim.state" in done.stdout + done.stderr
    assert_same(dcp_load(path.with_name("dcp")), {"optim": {"state": {"0": torch.ones(2)}}})


@pytest.mark.filterwarnings("ignore:.*weights_only")
def test_a_parameter_stays_one_object(path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    tagged = torch.nn.Parameter(model[0].weight.data)
    tagged.tag = 3
    tree = {"model": model, "optimizer": optimizer, "tagged": tagged}
    torch.save(tree, path)
    cli("convert", path, path.with_name("converted.pt"))
    tensorhaul.save(tree, path.with_name("saved.pt"))
    for name in "converted.pt", "saved.pt":
        got = unpickled(path.with_name(name))
        weight = got["model"][0].weight
        assert weight is got["model"][1].weight is got["optimizer"].param_groups[0]["params"][0]
        assert weight in got["optimizer"].state
        assert got["tagged"].tag == 3
    tensorhaul.save([tagged, tagged], path)
    first, second = torch.load(path, weights_only=True)
    assert first is second


@pytest.mark.parametrize("differ", [False, True])
def test_replicas_with_other_strides_are_compared(tmp_path, differ):
    first = torch.randn(70, 90)
    second = first.t().contiguous().t()
    second[69, 88] += differ
    for rank, tensor in enumerate([first, second]):
        torch.save({"w": tensor}, tmp_path / f"model_world_size_2_rank_{rank}.pt")
    assert ("different values" in cli("verify", tmp_path, status=int(differ)).stdout) == differ


def test_tensors_nested_over_and_over_are_refused(path):
    def sharded(shards):
        return (
            b"ctorch._tensor\n_rebuild_from_type_v2\n(N"
            b"ctorch.distributed._shard.sharded_tensor.api\nShardedTensor\n"
            b"(Nctorch\nfloat32\n(K\x01tt(" + shards + b"ttR"
        )

    place = b"}(" + string("shard_offsets") + b"(K\x00t" + string("shard_sizes") + b"(K\x01tu"
    opcodes = sharded(b"]")
    for level in range(7):
        shard = b"}(" + string("tensor") + opcodes + string("metadata") + place + b"u"
        opcodes = sharded(b"](" + shard + b"q%c" % level + b"h%c" % level * 60 + b"e")
    write_pickle(path, opcodes)
    assert "expands" in cli("inspect", path, status=2).stderr


class Reduces:
    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


def test_a_range_is_no_state_and_no_shape(path):
    rebuild, arguments, state = np.zeros(2).__reduce__()
    array = Reduces(rebuild, arguments, (1, range(1, 3), *state[2:]))
    torch.save([Reduces(argparse.Namespace, (), [range(2)]), array], path)
    assert [type(value) for value in tensorhaul.load(path)] == [tensorhaul.Opaque] * 2


def test_tensors_beside_a_web_of_objects_are_read(path):
    peers = [types.SimpleNamespace(w=torch.ones(1)) for _ in range(10)]
    for peer in peers:
        peer.peers = [other for other in peers if other is not peer]
    model = {"w": torch.randn(2, 3)}
    torch.save({"model": model, "peers": peers}, path)
    with pytest.warns(Warning, match="tensorhaul:omitted"):
        got = tensorhaul.load(path)
    assert_same(got["model"], model)
    assert_same([peer.w for peer in got["peers"]], [peer.w for peer in peers])
    assert "only in part" in cli("convert", path, path.with_name("b.pt"), status=2).stderr
    cli("convert", path, path.with_name("b.pt"), "--select", "model")
    assert_same(unpickled(path.with_name("b.pt")), model)


@pytest.mark.parametrize(
    ("tree", "rename", "named"),
    [
        ([{"a": torch.ones(1), "note": 7}], "0.a=0.b", "0.note"),
        ({"opt": {"m": torch.ones(1), "lr": 0.1}, "step": 3}, "opt.m=optimizer.m", "opt.lr"),
    ],
)
def test_renaming_names_the_values_that_it_strands(path, tree, rename, named):
    torch.save(tree, path)
    done = cli("convert", path, path.with_name("b.pt"), "--rename", rename)
    assert named in done.stdout + done.stderr
    assert "step" not in done.stdout + done.stderr


@pytest.mark.filterwarnings("ignore:.*weights_only")
def test_functions_and_classes_are_saved_by_names_that_resolve(path):
    values = [torch.tanh, type(None), torch.nn.functional.gelu, len, np.add, np.float32, ...]
    values += [torch.Tensor.relu, torch.contiguous_format, torch.bfloat16]
    tensorhaul.save(values, path)
    assert unpickled(path) == values
    with pytest.raises(TypeError, match="no importable name"):
        tensorhaul.save([type("Unlisted", (), {})], path)


@pytest.mark.filterwarnings("ignore:.*weights_only")
def test_which_arrays_become_tensors(path):
    labels, numbers = np.array(["a", "bc"]), np.arange(3)
    held = collections.defaultdict(list, x=numbers)
    tensorhaul.save({"labels": labels, "rng": np.random.RandomState(5), "held": held}, path)
    got = unpickled(path)
    assert_same([got["labels"], got["held"]["x"]], [labels, torch.arange(3)])
    assert got["rng"].rand() == np.random.RandomState(5).rand()
    mixed = {"a": numbers, "t": torch.ones(1)}
    assert [name for name, _ in describe_tree(mixed)[1]] == ["t"]
    assert [name for name, _ in describe_tree(mixed, arrays_are_tensors=True)[1]] == ["a", "t"]


def test_verify_reads_an_expanded_tensor_once(path):
    torch.save({"x": torch.tensor([0, float("nan"), 1]).expand(2**42, 3)}, path)
    assert report("verify", path, status=1)["nans"] == {"x": 2**42}
