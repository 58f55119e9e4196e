"""What the tests of packed buffers share."""

import struct

import numpy as np
import torch
from tensordict import TensorDict

from support import raw_bytes
from tensorhaul import serial_utils


def bytearrays(sizes):
    return [bytearray(size) for size in sizes]


def slices_of_one_tensor(sizes):
    return list(torch.empty(sum(sizes), dtype=torch.uint8).split(sizes))


def packed(value, module=serial_utils):
    return module.batch_encode_into([value], bytearrays)[0][0]


def unpacked(buffer, **options):
    return serial_utils.batch_decode_from([buffer], **options)[0]


def table(buffer):
    """The (offset, size) of each frame."""
    return [struct.unpack_from("<II", buffer, 4 + 8 * i) for i in range(buffer[0])]


def assert_same(actual, expected):
    """Equal in type and in bits, at every level."""
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.layout) == (expected.dtype, expected.layout)
        assert actual.is_nested == expected.is_nested
        if expected.is_nested:
            assert_same(list(actual.unbind()), list(expected.unbind()))
        else:
            assert actual.shape == expected.shape
            assert actual.numel() == 0 or torch.equal(raw_bytes(actual), raw_bytes(expected))
    elif isinstance(expected, np.ndarray | np.generic):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        assert actual.tobytes() == expected.tobytes()
    elif isinstance(expected, TensorDict):
        assert actual.batch_size == expected.batch_size
        assert_same(dict(actual.items()), dict(expected.items()))
    elif isinstance(expected, dict):
        assert_same(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for mine, theirs in zip(actual, expected, strict=True):
            assert_same(mine, theirs)
    elif isinstance(expected, float):
        assert struct.pack("d", actual) == struct.pack("d", expected)
    else:
        assert actual == expected
