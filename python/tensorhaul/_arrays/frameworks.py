"""Hands torch tensors and NumPy arrays to the core, and makes new ones."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from .._errors import InvalidArgumentError, UnsupportedError, WrongTypeError

if TYPE_CHECKING:
    import torch

# A torch tensor or a NumPy array.
Array: TypeAlias = Any
# What the core takes for one: its memory, and the name of its dtype.
Exported: TypeAlias = tuple[Any, str]


class Framework(Protocol):
    def dtype(self, name: str) -> Any:
        """The framework's dtype, or None if it has no such type."""

    def shape(self, sizes: Sequence[int]) -> tuple[int, ...]: ...

    def empty(self, shape: Sequence[int], dtype: Any, device: Any = "cpu") -> Array: ...

    def check_writable(self, array: Array, name: str) -> str:
        """Raises unless the array can be filled, wherever it lies. Returns its dtype's name."""

    def writable(self, array: Array, name: str, fresh: bool = False) -> Exported:
        """The array's own memory, which must be on the CPU. Errors name the tensor.

        `fresh` says that it comes straight from `empty`, which saves most checks.
        """

    def readable(self, array: Array, name: str) -> Exported:
        """The array's values, copied only if the core cannot read them where they are."""


@cache
def _torch_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Torch:
    def __init__(self) -> None:
        import torch

        self._torch = torch
        self._to_dlpack = torch.utils.dlpack.to_dlpack  # type: ignore[attr-defined]
        # Older releases export only these, so the others travel as integers.
        self._exported = {torch.float32, torch.bfloat16, torch.float16, torch.complex128}
        self._integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

    def dtype(self, name: str) -> Any:
        return getattr(self._torch, name, None)

    def shape(self, sizes: Sequence[int]) -> tuple[int, ...]:
        return self._torch.Size(sizes)

    def empty(self, shape: Sequence[int], dtype: Any, device: Any = "cpu") -> Array:
        # torch parses the size faster by its keyword.
        return self._torch.empty(size=shape, dtype=dtype, device=device)

    def check_writable(self, array: torch.Tensor, name: str) -> str:
        self._check_dense(array, name, "fill it with load_into")
        if array.is_conj() or array.is_neg():
            raise InvalidArgumentError(f"tensor {name!r} is a lazily conjugated or negated view")
        strides = array.stride()
        if 0 in strides and array.numel():
            repeats = (size for size, step in zip(array.shape, strides, strict=True) if not step)
            if max(repeats) > 1:
                raise InvalidArgumentError(f"tensor {name!r} has elements that share memory")
        return _torch_dtype_name(array.dtype)

    def writable(self, array: torch.Tensor, name: str, fresh: bool = False) -> Exported:
        # Under a mode such as FakeTensorMode, even `empty` gives a subclass.
        if not fresh or type(array) is not self._torch.Tensor:
            self.check_writable(array, name)
        return self.export(array)

    def readable(self, array: torch.Tensor, name: str) -> Exported:
        return self.export(self.resolved(array, name).cpu())

    def resolved(self, tensor: torch.Tensor, name: str) -> torch.Tensor:
        """A tensor on the same device, whose values are just its strided memory."""
        self._check_dense(tensor, name, 'all its ranks must save it, as "dcp" or "safetensors"')
        is_lazy = tensor.is_conj() or tensor.is_neg()
        return tensor.resolve_conj().resolve_neg() if is_lazy else tensor

    def _check_dense(self, tensor: torch.Tensor, name: str, for_dtensor: str) -> None:
        if tensor.is_meta:
            raise InvalidArgumentError(
                f"tensor {name!r} is on the meta device, so it has no memory; "
                "pass device= to load_into, which does more than to_empty()"
            )
        if is_dtensor(tensor):
            raise UnsupportedError(f"tensor {name!r} is a DTensor; {for_dtensor}")
        if not is_plain_dense(tensor):
            raise UnsupportedError(f"tensor {name!r} is not a plain dense tensor")

    def export(self, tensor: torch.Tensor) -> Exported:
        """For a tensor on the CPU that has been checked."""
        dtype = tensor.dtype
        if dtype not in self._exported:
            tensor = tensor.detach().view(self._integers[dtype.itemsize])
        return self._to_dlpack(tensor), _torch_dtype_name(dtype)


class NumPy:
    def __init__(self) -> None:
        import ml_dtypes
        import numpy as np

        self._np = np
        self._ml_dtypes = ml_dtypes

    def dtype(self, name: str) -> Any:
        # ml_dtypes gives its 4- and 6-bit types a byte each, which is not how files hold them.
        if name.startswith(("float4_", "float6_")):
            return None
        scalar = getattr(self._np, "bool_" if name == "bool" else name, None)
        scalar = scalar or getattr(self._ml_dtypes, name, None)
        return None if scalar is None else self._np.dtype(scalar)

    def shape(self, sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(sizes)

    def empty(self, shape: Sequence[int], dtype: Any, device: Any = "cpu") -> Array:
        if str(device) != "cpu":
            raise InvalidArgumentError(f"NumPy arrays live on the CPU, not on {device!r}")
        return self._np.empty(shape, dtype)

    def check_writable(self, array: Array, name: str) -> str:
        return self.writable(array, name)[1]

    def writable(self, array: Array, name: str, fresh: bool = False) -> Exported:
        if not array.flags.writeable:
            raise InvalidArgumentError(f"the array for tensor {name!r} is read-only")
        if not array.dtype.isnative or any(step % array.itemsize for step in array.strides):
            raise UnsupportedError(f"the array for tensor {name!r} is byte-swapped or interleaved")
        return self._export(array, name)

    def readable(self, array: Array, name: str) -> Exported:
        if _is_masked(array):
            raise UnsupportedError(f"tensor {name!r} is a masked array, and would lose its mask")
        array = self._np.asarray(array)
        width = max(array.itemsize, 1)
        if not array.dtype.isnative or any(step < 0 or step % width for step in array.strides):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        return self._export(array, name)

    def _export(self, array: Array, name: str) -> Exported:
        dtype = array.dtype
        if not _is_storable(dtype):
            raise UnsupportedError(f"tensor {name!r} has the dtype {dtype}, which no format holds")
        return (array if dtype.itemsize > 8 else array.view(f"u{dtype.itemsize}")), dtype.name


def full_name(framework: str) -> str:
    """Takes safetensors' short names too."""
    if framework not in ("torch", "pt", "numpy", "np"):
        raise InvalidArgumentError(f"framework must be 'torch' or 'numpy', not {framework!r}")
    return "torch" if framework in ("torch", "pt") else "numpy"


@cache
def named(framework: str) -> Framework:
    if full_name(framework) == "numpy":
        return NumPy()
    try:
        return Torch()
    except ImportError as error:
        raise UnsupportedError("torch is not installed; pass framework='numpy'") from error


def is_instance(value: object, module: str, name: str) -> bool:
    # No object can be of a class whose module was never imported.
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, getattr(loaded, name, ()))


def is_torch(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


@lru_cache(maxsize=256)
def _is_dtensor_class(kind: type) -> bool:
    # The class lived in the second module before torch 2.5.
    homes = "torch.distributed.tensor", "torch.distributed._tensor.api"
    return any(issubclass(kind, getattr(sys.modules.get(home), "DTensor", ())) for home in homes)


def is_dtensor(value: object) -> bool:
    kind: type = type(value)
    return _is_dtensor_class(kind)


def local_part(tensor: Any) -> Any:
    """What this rank holds of a DTensor; any other tensor itself."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def extent_of(tensor: torch.Tensor) -> int:
    """The elements of memory from a tensor's first to its last. It must not be empty."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps)


def is_module(value: object) -> bool:
    return is_instance(value, "torch.nn", "Module")


def is_array(value: object) -> bool:
    return is_torch(value) or is_instance(value, "numpy", "ndarray")


def is_plain_dense(tensor: torch.Tensor) -> bool:
    """Whether a torch tensor's values are just its strided memory."""
    torch = sys.modules["torch"]
    # A subclass that dispatches by itself keeps its values somewhere else.
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    dense = tensor.layout is torch.strided
    return dense and not (wrapper or tensor.is_nested or tensor.is_quantized)


def _is_masked(array: Array) -> bool:
    return is_instance(array, "numpy.ma", "MaskedArray")


def _is_storable(dtype: Any) -> bool:
    if dtype.kind in "OSUMm" or dtype.name in ("float128", "complex256"):
        return False
    return named("numpy").dtype(dtype.name) is not None


def is_numeric_numpy(value: object) -> bool:
    """Whether this is a NumPy array that the formats can hold as a tensor."""
    array: Any = value
    is_numpy = is_instance(array, "numpy", "ndarray")
    return is_numpy and not _is_masked(array) and _is_storable(array.dtype)


def check_writable(array: Array, name: str) -> str:
    """Raises unless the array can be filled. Returns the name of its dtype."""
    return of(array, name).check_writable(array, name)


def of(array: Array, name: str) -> Framework:
    """The framework that an array belongs to. An error names the tensor."""
    if is_torch(array):
        return named("torch")
    if not is_array(array):
        raise WrongTypeError(f"{name!r} is a {type(array).__name__}, not a tensor or an array")
    return named("numpy")
