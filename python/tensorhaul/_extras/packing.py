"""The hooks of the native packer, for the objects that it does not take or make by itself."""

from __future__ import annotations

import ast
import dataclasses
import datetime
import decimal
import enum
import io
import math
import pickle
import sys
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._arrays.frameworks import is_plain_dense, is_torch
from .._errors import CorruptError, InvalidArgumentError, UnsupportedError, WrongTypeError
from .._pickled.values import build_plain
from . import anchors, jagged, tensordicts

if TYPE_CHECKING:
    import torch

_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone.utc)

# Every release of torch has these in DLPack. The others cross it as integers.
_COMMON = ("float32", "int64", "bool", "uint8", "int32", "float16", "float64", "int8", "int16")
_COMMON_COMPLEX = ("complex64", "complex128")
_UNSIGNED = ("uint16", "uint32", "uint64")
_FP8 = ("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu")
_DIRECT = (*_COMMON, "bfloat16", *_COMMON_COMPLEX)
_CARRIED = (*_UNSIGNED, *_FP8, "float4_e2m1fn_x2", "complex32")


class Form(enum.IntEnum):
    """The first item of what `adapt` returns. The comments list the others."""

    SUBSTITUTE = 0  # the value to encode instead
    TENSOR = 1  # a plain tensor on the CPU
    ARRAY = 2  # row-major bytes, dtype name, shape, whether it is torch's
    NESTED = 3  # plain tensors on the CPU, the ragged dimension or None if it is strided
    PICKLE = 4  # bytes, whether the object is callable
    TIMESTAMP = 5  # seconds, nanoseconds
    JAGGED = 6  # plain values on the CPU, offsets, the ragged dimension


_Adapted = tuple[Any, ...]
# A dtype, its name, and the integer dtype that carries it, if any.
DTypeRow = tuple[Any, str, Any]


def numpy_dtypes() -> list[DTypeRow]:
    return [(np.dtype(name), name, None) for name in (*_COMMON, *_COMMON_COMPLEX, *_UNSIGNED)]


def torch_interface(required: bool) -> tuple[Any, ...] | None:
    if not required and "torch" not in sys.modules:
        return None
    try:
        import torch
    except ImportError as error:
        raise UnsupportedError("the value holds a tensor, but torch is not installed") from error
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    rows: list[DTypeRow] = [(getattr(torch, name), name, None) for name in _DIRECT]
    for name in _CARRIED:
        if (dtype := getattr(torch, name, None)) is not None:
            rows.append((dtype, name, integers[dtype.itemsize]))
    dlpack: Any = torch.utils.dlpack
    # The public from_dlpack is this behind a slow test for the kind of its argument.
    from_capsule = getattr(torch._C, "_from_dlpack", dlpack.from_dlpack)
    return torch.Tensor, torch.nn.Parameter, dlpack.to_dlpack, from_capsule, rows


def as_bytes(buffer: Any, role: str, index: int) -> memoryview:
    """A buffer's own memory, or an error that says why it has none to use."""
    try:
        view = memoryview(buffer.numpy() if hasattr(buffer, "numpy") else buffer)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise WrongTypeError(
            f"{role} {index} is a {type(buffer).__name__} with no bytes on the CPU: {error}"
        ) from error
    if not view.c_contiguous:
        raise InvalidArgumentError(f"{role} {index} is not contiguous")
    return view


def dumps(value: object) -> bytes:
    try:
        return pickle.dumps(value, protocol=5)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError) as error:
        raise WrongTypeError(f"a {type(value).__name__} cannot be pickled: {error}") from error


loads = pickle.loads
make_tensordict = tensordicts.make_tensordict
Anchor = anchors.Anchor
Offsets = jagged.Offsets


def adapt(value: Any) -> _Adapted:
    """How to encode a value, by the rules of msgspec and TransferQueue."""
    if is_torch(value):
        return _adapt_tensor(value)
    if isinstance(value, np.ndarray):
        return _adapt_array(value)
    tensordict = sys.modules.get("tensordict")
    if tensordict is not None and tensordict.is_tensor_collection(value):
        form = tensordicts.wire_form(value, tensordict)
        return _pickled(value) if form is None else (Form.SUBSTITUTE, form)
    if isinstance(value, tensordicts.Call):
        return _pickled_flat(value) if value.is_plain() else _pickled(value)
    if isinstance(value, tensordicts.Rows):
        return Form.NESTED, [_resolved(row) for row in value.tensors], value.ragged_dim
    if isinstance(value, datetime.datetime) and value.utcoffset() is not None:
        seconds, rest = divmod(value - _EPOCH, datetime.timedelta(seconds=1))
        return Form.TIMESTAMP, seconds, rest.microseconds * 1000
    if (plain := _plain(value)) is not value:
        return Form.SUBSTITUTE, plain
    if callable(value):
        try:
            import cloudpickle  # type: ignore[import-untyped, import-not-found, unused-ignore]
        except ImportError:
            return Form.PICKLE, dumps(value), True
        return Form.PICKLE, cloudpickle.dumps(value), True
    return _pickled(value)


def _pickled_flat(value: object) -> _Adapted:
    """Writes a repeated prompt out each time, since the parser limits how far a pickle expands."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, protocol=5)
    pickler.fast = True
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, RecursionError, ValueError):
        return _pickled(value)
    return Form.PICKLE, file.getvalue(), False


def _pickled(value: object) -> _Adapted:
    return Form.PICKLE, dumps(value), False


def _plain(value: Any) -> Any:
    """The built-in value that stands for this one on the wire, or the value itself."""
    if isinstance(value, dict):
        return dict(value.items())
    if isinstance(value, set | frozenset):
        return list(value)
    if isinstance(value, bytearray | memoryview):
        return bytes(value)
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat().replace("+00:00", "Z")
    if isinstance(value, datetime.timedelta):
        return _duration(value)
    if isinstance(value, uuid.UUID | decimal.Decimal):
        return str(value)
    return value


def _duration(value: datetime.timedelta) -> str:
    """ISO 8601, in days and seconds."""
    size = abs(value)
    seconds = f"{size.seconds}.{size.microseconds:06}".rstrip("0").rstrip(".")
    days = f"{size.days}D" if size.days or not size else ""
    return ("-P" if value.days < 0 else "P") + days + (f"T{seconds}S" if seconds != "0" else "")


def _resolved(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg()


def _adapt_nested(tensor: Any) -> _Adapted:
    import torch

    if tensor.layout is torch.strided:
        return Form.NESTED, [_resolved(part) for part in tensor.detach().unbind()], None
    if tensor.size(0) == 0:
        # The wire format gives the dtype only with each component.
        return _pickled(tensor)
    dim = jagged.ragged_dim_of(tensor)
    if tensor.lengths() is not None:
        return Form.NESTED, [_resolved(part) for part in tensor.detach().unbind()], dim
    return Form.JAGGED, _resolved(tensor._values), tensor.offsets().tolist(), dim


def _adapt_tensor(tensor: torch.Tensor) -> _Adapted:
    import torch

    if tensor.is_meta:
        raise InvalidArgumentError("a tensor is on the meta device, so it has no values to encode")
    name = str(tensor.dtype).removeprefix("torch.")
    known = name in _DIRECT or name in _CARRIED
    if tensor.is_nested and known:
        return _adapt_nested(tensor)
    if not is_plain_dense(tensor):
        return _pickled(tensor)
    plain = tensor.detach().as_subclass(torch.Tensor).resolve_conj().resolve_neg()
    if known:
        return Form.TENSOR, plain.cpu()
    integers = plain.view(getattr(torch, f"int{8 * tensor.dtype.itemsize}"))
    return Form.ARRAY, integers.cpu().contiguous(), name, tuple(tensor.shape), True


def _adapt_array(array: np.ndarray[Any, Any]) -> _Adapted:
    if tensordicts.is_plain_object_array(array):
        return _pickled_flat(array)
    dtype = array.dtype
    name = str(dtype)
    try:
        named = not dtype.hasobject and np.dtype(name) == dtype
    except (TypeError, ValueError, SyntaxError):
        named = False
    if not named or dtype.itemsize == 0 or isinstance(array, np.ma.MaskedArray):
        return _pickled(array)
    octets = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return Form.ARRAY, octets, name, array.shape, False


def _check_size(frame: memoryview, dtype: str, width: int, shape: Sequence[int]) -> None:
    if len(frame) != width * math.prod(shape):
        raise CorruptError(
            f"an array of {dtype!r} with the shape {list(shape)} cannot have {len(frame)} bytes"
        )


def _torch_dtype(name: str) -> torch.dtype:
    import torch

    # Not getattr, with which torch imports some of its modules.
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype) or str(dtype).startswith(("torch.qint", "torch.quint")):
        raise UnsupportedError(f"a tensor has the dtype {name!r}, which torch has no plain form of")
    return dtype


def make_tensor(frame: memoryview, name: str, shape: Sequence[int]) -> torch.Tensor:
    """For the empty tensors, the rare dtypes, and misaligned complex128."""
    import torch

    dtype = _torch_dtype(name)
    _check_size(frame, name, dtype.itemsize, shape)
    if not frame:
        return torch.empty(shape, dtype=dtype, device="cpu")
    octets = torch.frombuffer(frame, dtype=torch.uint8)
    # torch moves these with instructions that fault on an unaligned address.
    if dtype is torch.complex128:
        octets = octets.clone()
    return octets.view(dtype).view(tuple(shape))


def _numpy_dtype(name: str) -> np.dtype[Any]:
    if name.startswith(("bfloat", "float8", "float6", "float4", "int4", "uint4", "int2", "uint2")):
        import ml_dtypes  # noqa: F401  (It registers these names.)
    try:
        dtype: np.dtype[Any] = np.dtype(ast.literal_eval(name) if name[:1] in "[{" else name)
    except (TypeError, ValueError, SyntaxError, RecursionError, OverflowError) as error:
        raise CorruptError(f"an array has the dtype {name[:100]!r}, which NumPy lacks") from error
    if dtype.hasobject or dtype.subdtype is not None:
        raise CorruptError(f"an array has the dtype {name[:100]!r}, which bytes cannot hold")
    return dtype


def make_array(frame: memoryview, name: str, shape: Sequence[int], scalar: bool) -> Any:
    dtype = _numpy_dtype(name)
    # An empty string scalar is pickled with one character of padding.
    if scalar and dtype.itemsize == 0 and dtype.kind in "SU":
        return dtype.type()
    _check_size(frame, name, dtype.itemsize, shape)
    if not frame:
        return np.empty(shape, dtype)
    array = np.frombuffer(frame, dtype).reshape(shape)
    return array[()] if scalar else array


def make_strided(components: list[torch.Tensor]) -> torch.Tensor:
    import torch

    try:
        return torch.nested.as_nested_tensor(components, layout=torch.strided)
    except RuntimeError as error:
        raise CorruptError(f"the components do not make a nested tensor: {error}") from error


def empty_values(name: str, shape: Sequence[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """The values of a jagged tensor, and their bytes."""
    import torch

    values = torch.empty(size=shape, dtype=_torch_dtype(name), device="cpu")
    return values, values.view(-1).view(torch.uint8)


def make_datetime(seconds: int, nanoseconds: int) -> datetime.datetime:
    try:
        return _EPOCH + datetime.timedelta(seconds=seconds, microseconds=round(nanoseconds / 1000))
    except OverflowError as error:
        raise CorruptError(f"a timestamp of {seconds} seconds is out of range") from error


def make_inert(described: Any) -> Any:
    """What a pickle of a known form describes; None for any other."""
    try:
        return tensordicts.make_non_tensor(build_plain(described, None))
    except (TypeError, RecursionError):
        return None
