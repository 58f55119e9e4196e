"""Packed buffers against the real TransferQueue, in both directions."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import uuid

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from tensordict import TensorDict

import tensorhaul
from support import ROOT, random_bits
from support.packing import assert_same, bytearrays, packed, table, unpacked
from support.transfer_queue import original
from tensorhaul import serial_utils

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DTYPES = [
    getattr(torch, name)
    for name in (  # noqa: SIM905
        "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 "
        "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu "
        "float4_e2m1fn_x2 complex32 complex64 complex128 bits8 bits16 uint4 int4"
    ).split()
]
# The original cannot gather the others, or leaves them where torch would fault on them.
PORTABLE = [dtype for dtype in DTYPES[:18] if dtype.itemsize < 16]


@st.composite
def tensors(draw, dtypes):
    shape = draw(st.lists(st.integers(0, 5), max_size=4))
    tensor = random_bits(shape, draw(st.sampled_from(dtypes)))
    tensor = tensor.permute(draw(st.permutations(range(len(shape)))))
    if shape and tensor.shape[0] > 2 and draw(st.booleans()):
        tensor = tensor[::2]
    return tensor.expand(3, *tensor.shape) if draw(st.booleans()) else tensor


@st.composite
def nested_tensors(draw):
    dtype = draw(st.sampled_from([torch.int64, torch.bfloat16, torch.float32]))
    trailing = draw(st.lists(st.integers(1, 3), max_size=2))
    rows = draw(st.lists(st.integers(1, 4), min_size=1, max_size=4))
    layout = draw(st.sampled_from([torch.strided, torch.jagged]))
    parts = [random_bits([count, *trailing], dtype) for count in rows]
    return torch.nested.nested_tensor(parts, layout=layout)


def values(dtypes):
    integers = st.integers(-(2**63), 2**64 - 1)
    text = st.text(max_size=40)
    arrays = hnp.arrays(
        hnp.scalar_dtypes() | hnp.unicode_string_dtypes() | hnp.byte_string_dtypes(),
        hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
    )
    leaves = st.one_of(
        st.none() | st.booleans() | integers | st.floats() | text | st.binary(max_size=40),
        tensors(dtypes),
        nested_tensors(),
        arrays,
        arrays.map(lambda array: array.T[::-1] if array.ndim else array[()]),
    )
    keys = text | integers | st.none() | st.tuples(integers, text)
    return st.recursive(
        leaves,
        lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner, max_size=4),
        max_leaves=6,
    )


@given(values(DTYPES))
@settings(max_examples=200)
def test_we_read_what_we_write(value):
    assert_same(unpacked(packed(value)), value)
    assert_same(serial_utils.decode(serial_utils.encode(value)), value)


@given(values(DTYPES))
@settings(max_examples=200)
def test_the_original_reads_what_we_write(value):
    assert_same(original.batch_decode_from([packed(value)])[0], value)
    assert_same(original.decode(serial_utils.encode(value)), value)


@given(values(PORTABLE))
@settings(max_examples=200)
def test_we_read_what_the_original_writes(value):
    frames = original.encode(value)
    assert_same(serial_utils.decode(frames), value)
    assert_same(unpacked(packed(value, original)), value)


@given(st.lists(st.binary(max_size=300), max_size=9))
def test_items_are_packed_to_the_same_bytes(items):
    size = serial_utils.calc_packed_size(items)
    assert size == original.calc_packed_size(items)
    ours, theirs = bytearray(b"\xaa" * (size + 9)), bytearray(b"\xaa" * (size + 9))
    serial_utils.pack_into(memoryview(ours)[4:], items)
    original.pack_into(memoryview(theirs)[4:], items)
    assert ours == theirs
    assert serial_utils.unpack_from(memoryview(theirs)[4:]) == items


@given(values(PORTABLE), st.sampled_from([serial_utils, original]))
@settings(max_examples=40)
def test_every_truncation_is_refused(value, writer):
    buffer = bytes(packed(value, writer))
    for length in range(len(buffer)):
        with pytest.raises(tensorhaul.CorruptError, match="buffer 0: truncated"):
            unpacked(buffer[:length])
    frames = [bytes(frame) for frame in writer.encode(value)]
    for i, frame in enumerate(frames):
        for length in range(len(frame)):
            with pytest.raises(tensorhaul.CorruptError):
                serial_utils.decode([*frames[:i], frame[:length], *frames[i + 1 :]])


@given(st.lists(tensors(DTYPES), min_size=1, max_size=5))
def test_tensors_are_aligned_and_gaps_are_zero(value):
    dirty = lambda sizes: [bytearray(b"\xff" * size) for size in sizes]  # noqa: E731
    (buffer,), (size,) = serial_utils.batch_encode_into([value], dirty)
    end = 4 + 8 * (len(value) + 1)
    widths = [1] + [tensor.itemsize if tensor.numel() else 1 for tensor in value]
    for (offset, length), width in zip(table(buffer), widths, strict=True):
        assert offset % width == 0
        assert not any(buffer[end:offset])
        end = offset + length
    assert end == size
    assert size % max(widths) == 0


class Colour(enum.Enum):
    RED = "red"


@dataclasses.dataclass
class Sample:
    reward: float
    colour: Colour


def test_an_ordered_dict_keeps_its_order():
    entries = collections.OrderedDict(a=1, b=2)
    entries.move_to_end("a")
    assert list(unpacked(packed(entries))) == ["b", "a"]


@pytest.mark.parametrize(
    "value",
    [
        [2.0, -0.0, 2**64 - 1, -(2**63), "é" * 70000, list(range(70000))],
        [(1, 2), {3}, frozenset([4]), torch.Size([2, 3]), bytearray(b"ab"), memoryview(b"cd")],
        [Sample(0.5, Colour.RED), collections.OrderedDict(a=1), {(1, (2, 3)): 4, 1.5: 6, b"k": 7}],
        [uuid.UUID(int=5), decimal.Decimal("1.50"), datetime.date(2020, 1, 2)],
        [
            datetime.datetime(2020, 1, 2, 3, 4, 5, 6000),
            datetime.time(1, 2, tzinfo=datetime.timezone.utc),
        ],
        [datetime.timedelta(*parts) for parts in [(), (2,), (1, 20, 3), (0, -1.5), (0, 100)]],
    ],
)
def test_values_without_tensors_have_the_same_bytes(value):
    assert packed(value) == packed(value, original)
    assert_same(unpacked(packed(value)), original.decode(original.encode(value)))


@pytest.mark.parametrize("year", [1, 1969, 2020, 2200, 9999])
@pytest.mark.parametrize("microsecond", [0, 999_999])
def test_aware_datetimes(year, microsecond):
    zone = datetime.timezone(datetime.timedelta(hours=2))
    value = datetime.datetime(year, 6, 5, 4, 3, 2, microsecond, zone)
    assert unpacked(packed(value, original)) == value
    assert original.batch_decode_from([packed(value)]) == [value]


@pytest.mark.parametrize("writer", [serial_utils, original])
def test_numpy_values_need_no_pickle(writer):
    value = [
        np.float64(1.5),
        np.bool_(True),
        np.str_(""),
        np.str_("né"),
        np.bytes_(b""),
        np.datetime64("2020-01-02", "10s"),
        np.array(3, ">i4"),
        np.array(np.timedelta64(4, "ms")),
        ml_dtypes.bfloat16(3),
        np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3),
    ]
    assert_same(unpacked(packed(value, writer)), value)


def test_structured_arrays():
    value = np.array([(1, 2.5), (3, 4.5)], [("a", "<i4"), ("b", "<f8")])
    assert_same(unpacked(packed(value, original)), value)
    assert_same(original.batch_decode_from([packed(value)])[0], value)


def test_tensordict():
    ragged = torch.nested.nested_tensor([torch.arange(2), torch.arange(5)], layout=torch.jagged)
    inner = TensorDict({"mask": torch.rand(2, 3) < 0.5}, batch_size=[2, 3])
    value = [TensorDict({"x": torch.randn(2, 5), "ids": ragged, "inner": inner}, batch_size=[2])]
    assert_same(unpacked(packed(value)), value)
    assert_same(unpacked(packed(value, original)), value)
    assert_same(original.batch_decode_from([packed(value)])[0], value)


def test_tensordict_entries_that_are_no_tensors():
    from tensordict import NonTensorStack

    value = TensorDict({"x": torch.ones(2), "task": "sum"}, batch_size=[2])
    assert unpacked(packed(value))["task"] == unpacked(packed(value, original))["task"] == "sum"
    value["prompts"] = NonTensorStack("one", "two")
    ours = unpacked(packed(value), allow_pickle=True)
    for decoded in ours, original.batch_decode_from([packed(value)])[0]:
        assert (decoded["task"], list(decoded["prompts"])) == ("sum", ["one", "two"])


@pytest.mark.parametrize("writer", [serial_utils, original])
@pytest.mark.parametrize(
    ("value", "name"),
    [
        (argparse.Namespace(a=1), "argparse.Namespace"),
        (1 + 2j, "complex"),
        (torch.bfloat16, "torch.bfloat16"),
        (2**70, "int"),
        ("\ud800", "str"),
        (np.array([None], object), "numpy.ndarray"),
    ],
)
def test_other_objects_are_pickled(value, name, writer):
    buffer = packed(value, writer)
    with pytest.raises(tensorhaul.InvalidArgumentError, match=f"{name},.*allow_pickle=True"):
        unpacked(buffer)
    assert unpacked(buffer, allow_pickle=True) == value
    assert original.batch_decode_from([buffer])[0] == value


@pytest.mark.parametrize("writer", [serial_utils, original])
def test_callables_and_cycles(writer):
    cycle = [1]
    cycle.append(cycle)
    buffers, _ = writer.batch_encode_into([lambda x: x + 1, cycle], bytearrays)
    for buffer, name in zip(buffers, ["callable", "list"], strict=True):
        with pytest.raises(tensorhaul.InvalidArgumentError, match=f"pickled {name}"):
            unpacked(buffer)
    ours = serial_utils.batch_decode_from(buffers, allow_pickle=True)
    for function, loop in ours, original.batch_decode_from(buffers):
        assert function(1) == 2
        assert loop[1] is loop


def test_the_kept_buffer_opens():
    expected = {"ids": torch.arange(6).reshape(2, 3), "mask": np.ones(3, bool), "reward": 2.0}
    assert_same(unpacked((ROOT / "tests/data/packed-v1.bin").read_bytes()), expected)
