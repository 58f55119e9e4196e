"""An open file, and its slices."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from .. import _core
from .._api import indexing
from .._api.arguments import Path, checked_path
from .._arrays import frameworks
from .._arrays.frameworks import Array
from .._arrays.transfer import fill, framework_dtype
from .._errors import (
    CorruptError,
    Error,
    InvalidArgumentError,
    NoSuchTensorError,
    StorageError,
    UnsupportedError,
    WrongTypeError,
)

_FRAMEWORKS = {"pt": "torch", "torch": "torch", "pytorch": "torch", "np": "numpy", "numpy": "numpy"}


class SafetensorError(Error):
    """A file is damaged or cannot be written, or it lacks what was asked for."""


@contextlib.contextmanager
def as_safetensor_errors(*others: type[Exception]) -> Iterator[None]:
    kinds: tuple[type[Exception], ...] = (
        CorruptError,
        NoSuchTensorError,
        UnsupportedError,
        *others,
    )
    try:
        yield
    except kinds as error:
        raise SafetensorError(str(error)) from error


def _checked_device(device: Any, framework: str) -> Any:
    if device is None or str(device) == "cpu":
        return "cpu"
    if framework == "torch":
        import torch

        # A number stays one, since only an accelerator can say what it means.
        if isinstance(device, int) and device >= 0:
            return device
        with contextlib.suppress(RuntimeError, TypeError):
            if (found := torch.device(device)).type != "meta":
                return found
    raise SafetensorError(f"{framework} cannot hold tensors on the device {device!r}")


class File:
    """Reads new tensors from a file or from bytes."""

    def __init__(self, core: _core.SafetensorsFile, framework: str, device: Any = "cpu") -> None:
        self.core = core
        self.checkpoint = core.checkpoint
        self._arrays = frameworks.named(framework)
        self._device = device
        self._dtypes: dict[str, Any] = {}

    def info(self, name: str) -> _core.TensorInfo:
        if not isinstance(name, str):
            raise WrongTypeError(f"a tensor's name is a str, unlike {name!r}")
        with as_safetensor_errors():
            return self.checkpoint.info(name)

    def read(
        self, infos: Sequence[_core.TensorInfo], ranges: indexing.Ranges | None = None
    ) -> dict[str, Array]:
        shape = None if ranges is None else indexing.selected_shape(ranges)
        with as_safetensor_errors():
            made = {info.name: self._empty(info, shape) for info in infos}
            fill(self.checkpoint, ((*item, ranges) for item in made.items()), None, fresh=True)
        return made

    def read_all(self) -> dict[str, Array]:
        return self.read(self.checkpoint.tensors())

    def _empty(self, info: _core.TensorInfo, shape: Sequence[int] | None) -> Array:
        if (dtype := self._dtypes.get(name := info.dtype)) is None:
            dtype = framework_dtype(self.checkpoint, info.name, name, self._arrays)
            self._dtypes[name] = dtype
        return self._arrays.empty(info.shape if shape is None else shape, dtype, self._device)


def read_bytes(data: bytes, framework: str) -> dict[str, Array]:
    if not isinstance(data, bytes):
        raise WrongTypeError(f"the data must be bytes, not a {type(data).__name__}")
    with as_safetensor_errors():
        return File(_core.SafetensorsFile.of_bytes(data), framework).read_all()


class Slice:
    """A tensor that is still in its file. Indexing it reads only that part."""

    def __init__(self, file: File, name: str, raises_as_torch: bool) -> None:
        self._file = file
        self._info = file.info(name)
        self._index_errors = () if raises_as_torch else (IndexError, TypeError, ValueError)

    def get_shape(self) -> list[int]:
        return _core.safetensors_entry(self._info)[1]

    def get_dtype(self) -> str:
        """As the header spells it, such as "BF16"."""
        return _core.safetensors_entry(self._info)[0]

    def __getitem__(self, index: Any) -> Array:
        info = self._info
        with as_safetensor_errors(*self._index_errors):
            try:
                ranges, shape = indexing.from_index(index, info.shape, info.name)
            except InvalidArgumentError:
                # The framework knows what a list or a mask selects, and has its own errors.
                return self._file.read([info])[info.name][index]
            return self._file.read([info], ranges)[info.name].reshape(shape)


class safe_open:
    """Opens a file or a URL, reading only its header.

    `framework` is "pt" or "np". `backend` is "mmap" or "pread", and either way the tensors own
    their memory.
    """

    def __init__(
        self, filename: Path, framework: str, device: Any = "cpu", *, backend: str = "mmap"
    ) -> None:
        if not isinstance(framework, str):
            raise WrongTypeError(f"framework is a str, unlike {framework!r}")
        if framework not in _FRAMEWORKS:
            raise SafetensorError(f"framework is 'pt' or 'np', not {framework!r}")
        if backend not in ("mmap", "pread"):
            raise SafetensorError(f"backend is 'mmap' or 'pread', not {backend!r}")
        framework = _FRAMEWORKS[framework]
        device = _checked_device(device, framework)
        self._path = checked_path(filename, "filename")
        if os.path.isdir(self._path):
            raise StorageError(f"{self._path}: is a folder, which tensorhaul.open can read")
        with as_safetensor_errors(InvalidArgumentError):
            core = _core.SafetensorsFile.open(self._path)
        self._open: File | None = File(core, framework, device)
        # Only there does the original leave indexing to torch.
        self._raises_as_torch = (framework, backend) == ("torch", "mmap")

    @property
    def _file(self) -> File:
        if self._open is None:
            raise SafetensorError(f"{_core.shown_path(self._path)}: the file has been closed")
        return self._open

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self.offset_keys())

    def offset_keys(self) -> list[str]:
        """The tensors' names, in the order of their bytes."""
        return self._file.checkpoint.names()

    def metadata(self) -> dict[str, str] | None:
        return self._file.core.metadata

    def get_tensor(self, name: str) -> Array:
        return self._file.read([self._file.info(name)])[name]

    def get_tensors(self) -> dict[str, Array]:
        return self._file.read_all()

    def get_slice(self, name: str) -> Slice:
        return Slice(self._file, name, self._raises_as_torch)

    def __enter__(self) -> safe_open:
        return self

    def __exit__(self, *exception: object) -> None:
        self._open = None
