"""The contracts of tensorhaul.serial_utils: buffers, views and refusals."""

import gc
import os
import pickle
import struct
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from msgspec import msgpack
from tensordict import TensorDict, lazy_stack

import tensorhaul
from support import ROOT, random_bits
from support.packing import assert_same, bytearrays, packed, slices_of_one_tensor, table, unpacked
from tensorhaul import serial_utils

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ALLOCATORS = {
    "tensor slices": slices_of_one_tensor,
    "bytearrays": bytearrays,
    "padded memoryviews": lambda sizes: [memoryview(bytearray(size + 32)) for size in sizes],
    "padded arrays": lambda sizes: [np.zeros((size // 8 + 1, 2), np.float32) for size in sizes],
}


def batch():
    ragged = [torch.randn(3, dtype=torch.bfloat16), torch.randn(0, dtype=torch.bfloat16)]
    return [
        *(42, 3.14, "hello", b"bytes", None),
        {"a": [1, {"b": torch.randn(2, 3, 4, 5, 6).bfloat16()}], "c": np.ones((3, 2), np.int32)},
        [torch.tensor(7), torch.empty(0, 3), np.empty((2, 0)), torch.randn(5, 3).T],
        torch.nested.nested_tensor(ragged, layout=torch.strided),
        torch.nested.nested_tensor(ragged, layout=torch.jagged),
    ]


@pytest.mark.parametrize("allocate", ALLOCATORS.values(), ids=ALLOCATORS)
def test_a_batch_comes_back_from_any_buffers(allocate):
    values = batch()
    calls = []

    def noted(sizes):
        calls.append((list(sizes), allocate(sizes)))
        return calls[-1][1]

    buffers, sizes = serial_utils.batch_encode_into(values, noted)
    assert len(calls) == 1
    assert (calls[0][0], calls[0][1] is buffers) == (sizes, True)
    assert sizes == [len(packed(value)) for value in values]
    assert_same(serial_utils.batch_decode_from(buffers), values)


def test_an_empty_batch_still_allocates():
    calls = []
    assert serial_utils.batch_encode_into([], lambda sizes: calls.append(sizes) or []) == ([], [])
    assert calls == [[]]
    assert serial_utils.batch_decode_from([]) == []


def test_the_bytes_do_not_depend_on_the_workers():
    large = random_bits((1501, 1777), torch.int32)
    values = [*batch(), large, large.T, {"odd": large.view(torch.uint8).view(-1)[3:]}]
    serial, _ = serial_utils.batch_encode_into(values, bytearrays)
    assert_same(serial_utils.batch_decode_from(serial), values)
    for workers in 0, 2, 8:
        assert serial_utils.batch_encode_into(values, bytearrays, num_workers=workers)[0] == serial


def test_decoded_values_are_views_that_keep_the_buffer_alive():
    (buffer,), _ = serial_utils.batch_encode_into(
        [[torch.arange(4), np.arange(3)]], lambda sizes: [np.empty(sizes[0], np.uint8)]
    )
    tensor, array = unpacked(buffer)
    offsets = [offset for offset, _ in table(buffer.tobytes())[1:]]
    assert [tensor.data_ptr(), array.ctypes.data] == [buffer.ctypes.data + at for at in offsets]
    alive = weakref.ref(buffer)
    part = tensor[1:]
    del buffer, tensor, array
    gc.collect()
    assert alive() is not None
    assert part.tolist() == [1, 2, 3]
    del part
    assert alive() is None


def test_frames_are_views():
    tensor = torch.zeros(4, dtype=torch.uint8)
    frames = serial_utils.encode({"x": tensor})
    buffer = bytearray(serial_utils.calc_packed_size(frames))
    tensor += 1
    serial_utils.pack_into(buffer, frames)
    items = serial_utils.unpack_from(buffer)
    buffer[-1] = 9
    assert isinstance(items[1], memoryview)
    assert serial_utils.decode(items)["x"].tolist() == [1, 1, 1, 9]
    serial_utils.pack_into(buffer, items)
    assert serial_utils.unpack_from(bytes(buffer))[1].readonly
    assert serial_utils.decode(serial_utils.encode([1])[0]) == [1]


def test_lazy_views_and_subclasses_give_their_values():
    class Tagged(torch.Tensor):
        pass

    z = torch.randn(3, dtype=torch.complex64)
    x = torch.randn(4, 3)
    values = [z.conj(), z.conj().imag, torch.nn.Parameter(x), x.as_subclass(Tagged), x[:1, 1]]
    expected = [z.conj().resolve_conj(), -z.imag, x, x, x[:1, 1]]
    assert_same(unpacked(packed(values)), expected)


def test_sparse_and_masked_values_keep_all_they_have():
    values = [torch.eye(3).to_sparse(), np.ma.masked_array([1, 2], [True, False])]
    sparse, masked = unpacked(packed(values), allow_pickle=True)
    assert torch.equal(sparse.to_dense(), torch.eye(3))
    assert masked.tolist() == [None, 2]


def test_complex128_is_usable_at_any_address():
    value = torch.randn(33, dtype=torch.complex128)
    for shift in range(16):
        tensor = unpacked(memoryview(bytearray(shift) + packed(value))[shift:])
        assert tensor.data_ptr() % 16 == 0
        assert_same(tensor * 2, value * 2)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda first, second: [first, second[:-1]], "buffer 1 is too short"),
        (lambda first, second: [first, second.toreadonly()], "buffer 1 is read-only"),
        (lambda first, second: [first, np.zeros(400, np.uint8)[::2]], "buffer 1 is not contig"),
        (lambda first, second: [first, torch.zeros(400)[::2]], "buffer 1 is not contig"),
        (lambda first, second: [first, torch.zeros(400, device="meta")], "buffer 1 is a Tensor"),
        (lambda first, second: [first, None], "buffer 1 is a NoneType"),
        (lambda first, second: [first], "2 values but 1 buffers"),
        (lambda first, second: [first, first], "buffers . and . overlap"),
    ],
)
def test_a_bad_destination_is_refused_before_anything_is_written(spoil, message):
    made = []

    def allocate(sizes):
        made.extend(map(memoryview, bytearrays(sizes)))
        return spoil(*made)

    with pytest.raises(tensorhaul.InvalidArgumentError, match=message):
        serial_utils.batch_encode_into([torch.ones(5), torch.ones(5)], allocate)
    assert not any(made[0]) and not any(made[1])


def test_a_value_is_not_packed_over_itself():
    buffer = packed(torch.arange(50)) + bytearray(100)
    before = bytes(buffer)
    with pytest.raises(tensorhaul.InvalidArgumentError, match="overlaps frame 1 of value 0"):
        serial_utils.batch_encode_into([{"moved along": unpacked(buffer)}], lambda _: [buffer])
    assert buffer == before


def test_pack_into_refuses_a_short_or_read_only_buffer():
    for items, size in ([b"abc"], 14), ([], 3):
        short = bytearray(size)
        with pytest.raises(ValueError, match="too short"):
            serial_utils.pack_into(short, items)
        assert not any(short)
    with pytest.raises(ValueError, match="read-only"):
        serial_utils.pack_into(bytes(99), [b"abc"])


def test_values_past_4_gib_are_refused_before_allocating():
    def spread(size):
        return torch.zeros(1, dtype=torch.uint8).expand(size)

    for value in spread(2**32), [spread(2**31), spread(2**31), torch.ones(1)]:
        with pytest.raises(tensorhaul.UnsupportedError, match=r"value 1: .* 4 GiB"):
            serial_utils.batch_encode_into([1, value], pytest.fail)


def test_values_that_cannot_be_encoded():
    with pytest.raises(tensorhaul.InvalidArgumentError, match="meta device"):
        packed(torch.empty(2, device="meta"))
    with pytest.raises(TypeError, match="generator cannot be pickled"):
        packed(x for x in ())


def described(code, description):
    return msgpack.encode(msgpack.Ext(code, pickle.dumps(description)))


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (described(3, ("float32", (3,), 1)), "cannot have 8 bytes"),
        (described(3, ("float32", (-2,), 1)), "cannot have 8 bytes"),
        (described(3, ("float32", (2**40, 2**40), 1)), "cannot have 8 bytes"),
        (described(3, ("bits16", (2,), 1)), "cannot have 8 bytes"),
        (described(5, ("<U3", (2,), 1)), "cannot have 8 bytes"),
        (described(3, ("float32", (2,), 0)), "frame 0"),
        (described(3, ("float32", (2,), 2)), "frame 2"),
        (described(3, ("float32", (2,))), "not described"),
        (described(3, ("load", (2,), 1)), "dtype 'load'"),
        (described(5, ("object", (1,), 1)), "bytes cannot hold"),
        (described(5, ("nonsense", (1,), 1)), "NumPy lacks"),
        (b"\x92" + described(3, ("float32", (2,), 1)) * 2, "two arrays claim"),
        (described(4, {"layout": "jagged", "tensors": []}), "nested tensor"),
        (described(4, {"layout": "other"}), "lacks its layout"),
        (described(9, None), "extension 9"),
        (b"\x01\x02", "1 bytes after"),
        (b"\xc1", "not msgpack"),
        (b"\xdd\xff\xff\xff\xff", "truncated"),
        (b"\xa1\xff", "not UTF-8"),
        (b"\x81\x80\x01", "a key"),
        (b"\x91" * 100_000 + b"\x01", "deeper"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_inconsistent_frames_are_refused(head, message):
    with pytest.raises(tensorhaul.Error, match=message):
        serial_utils.decode([head, bytes(8)])


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ((2, 20, 4, 22, 4), "overlap"),
        ((2, 20, 4, 8, 4), "inside the table"),
        ((2, 20, 4, 2**32 - 1, 2), "truncated"),
        ((2**32 - 1, 0, 0, 0, 0), "truncated"),
    ],
)
def test_inconsistent_tables_are_refused(fields, message):
    with pytest.raises(tensorhaul.CorruptError, match=message):
        serial_utils.unpack_from(struct.pack("<5I", *fields) + bytes(8))


def test_a_changed_byte_gives_a_value_or_one_of_our_errors():
    buffer = packed([*batch()[:5], torch.ones(2), np.float32(1), np.ones(1, "U1"), *batch()[-2:]])
    refused = 0
    for at in range(len(buffer)):
        for flip in 1, 0x80, 0xFF:
            changed = bytearray(buffer)
            changed[at] ^= flip
            try:
                unpacked(changed)
            except tensorhaul.Error:
                refused += 1
    assert refused > len(buffer)


def test_no_pickle_is_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    heads = [[described(code, MakesFolder())] for code in range(1, 6)]
    for frames in [*heads, [b"\xc1\xfe\xed", pickle.dumps(MakesFolder())]]:
        with pytest.raises(tensorhaul.Error):
            serial_utils.decode(frames)
    assert not (tmp_path / "made").exists()


def test_numpy_values_need_no_torch():
    program = """
import sys, numpy
from tensorhaul.serial_utils import decode, encode
assert decode(encode({"x": numpy.arange(3), "y": {1}}))["x"].tolist() == [0, 1, 2]
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_shared_memory_example():
    example = ROOT / "examples/shared_memory_batch.py"
    result = subprocess.run([sys.executable, example], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    assert "256 samples" in result.stdout


def test_a_lazy_stack_keeps_the_keys_that_only_some_members_have():
    members = [TensorDict(a=torch.ones(2), b=torch.arange(3)), TensorDict(a=torch.zeros(2))]
    decoded = serial_utils.decode(serial_utils.encode(lazy_stack(members)), allow_pickle=True)
    assert decoded[0]["b"].tolist() == [0, 1, 2]
