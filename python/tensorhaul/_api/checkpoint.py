"""An open checkpoint, and its lazy tensors."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

from .. import _core
from .._arrays import frameworks
from .._arrays.frameworks import Array
from .._arrays.transfer import Read, fill, framework_dtype
from .._dist.placements import Sharding
from .._errors import InvalidArgumentError, NoSuchTensorError, WrongTypeError, warn
from . import indexing
from .arguments import (
    BlockSize,
    DTypeLike,
    Path,
    checked_path,
    chosen_device,
    dtype_name,
    source_options,
)
from .indexing import Ranges


class LazyTensor:
    """A tensor that is still on disk. Any number of threads may read it at once."""

    def __init__(
        self,
        checkpoint: _core.Checkpoint,
        name: str,
        framework: str,
        threads: int | None,
        device: Any = "cpu",
    ) -> None:
        self._device = device
        self._index_dtype: DTypeLike | None = None
        self._checkpoint = checkpoint
        self._info = checkpoint.info(name)
        self._framework = framework
        self._threads = threads

    @property
    def name(self) -> str:
        return self._info.name

    @property
    def shape(self) -> tuple[int, ...]:
        return frameworks.named(self._framework).shape(self._info.shape)

    @property
    def ndim(self) -> int:
        return len(self._info.shape)

    @property
    def dtype(self) -> Any:
        """What a read gives unless it asks for a cast."""
        return self._dtype(None)

    @property
    def scheme(self) -> str | None:
        """The quantization that a read undoes, if any."""
        return self._info.scheme or None

    def get_shape(self) -> list[int]:
        return self._info.shape

    def __getitem__(self, index: Any) -> Array:
        ranges, shape = indexing.from_index(index, self._info.shape, self.name)
        return self._read_new(ranges, self._index_dtype).reshape(shape)

    def read(
        self,
        dtype: DTypeLike | None = None,
        shard: Sharding | Sequence[Sequence[tuple[int, int]]] | None = None,
        out: Array | None = None,
    ) -> Array:
        """Reads the tensor, or a part of it, into `out` or into new memory.

        `shard` is a `Sharding`, or for each dimension a list of (start, stop) ranges.
        """
        ranges = None
        if shard is not None:
            ranges = indexing.from_intervals(self._intervals(shard))
        if out is None:
            return self._read_new(ranges, dtype)
        frameworks.of(out, "out")
        if dtype is not None and dtype_name(dtype) != dtype_name(out.dtype):
            raise InvalidArgumentError(
                f"tensor {self.name!r}: dtype is {dtype}, out is {out.dtype}"
            )
        fill(self._checkpoint, [Read(self.name, out, ranges)], self._threads)
        return out

    def _intervals(
        self, shard: Sharding | Sequence[Sequence[tuple[int, int]]]
    ) -> Sequence[Sequence[tuple[int, int]]]:
        try:
            if isinstance(shard, Sharding):
                return shard.intervals(self._info.shape)
            return indexing.checked_intervals(shard, self._info.shape)
        except InvalidArgumentError as error:
            where = f"{self._checkpoint.path}: tensor {self.name!r}"
            raise InvalidArgumentError(f"{where}: {error}") from None

    def _dtype(self, wanted: DTypeLike | None) -> Any:
        name = self._info.dtype if wanted is None else dtype_name(wanted)
        framework = frameworks.named(self._framework)
        return framework_dtype(self._checkpoint, self.name, name, framework)

    def _read_new(self, ranges: Ranges | None, dtype: DTypeLike | None) -> Array:
        shape = self._info.shape if ranges is None else indexing.selected_shape(ranges)
        out = frameworks.named(self._framework).empty(shape, self._dtype(dtype), self._device)
        if str(self._device) != "meta":
            fill(self._checkpoint, [Read(self.name, out, ranges)], self._threads, fresh=True)
        return out

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        # NumPy would otherwise make an array of one object.
        raise WrongTypeError(f"lazy tensor {self.name!r} is not an array; read() it")

    def __reduce__(self) -> NoReturn:
        raise WrongTypeError(
            f"lazy tensor {self.name!r} cannot be pickled; read() it, or use tensorhaul.save"
        )

    def __repr__(self) -> str:
        scheme = f", from {self.scheme}" if self.scheme else ""
        return f"<LazyTensor {self.name!r}: {self._info.dtype} {self._info.shape}{scheme}>"


class Checkpoint(Mapping[str, LazyTensor]):
    """Maps dotted names to lazy tensors. Make one with `tensorhaul.open`."""

    def __init__(
        self, core: _core.Checkpoint, framework: str, threads: int | None, device: Any = "cpu"
    ) -> None:
        self._device = device
        self._open: _core.Checkpoint | None = core
        self._path = core.path
        self._framework = framework
        self._threads = threads

    @property
    def _core(self) -> _core.Checkpoint:
        if self._open is None:
            raise InvalidArgumentError(f"{self._path}: the checkpoint has been closed")
        return self._open

    @property
    def format(self) -> str:
        return self._core.format

    @property
    def metadata(self) -> dict[str, str]:
        """The strings in a safetensors header."""
        return self._core.metadata

    def close(self) -> None:
        """Lets go of the files. They close once no lazy tensor needs them."""
        self._open = None

    def __getitem__(self, name: str) -> LazyTensor:
        if not isinstance(name, str):
            raise NoSuchTensorError(f"{self._path}: there is no tensor {name!r}")
        return LazyTensor(self._core, name, self._framework, self._threads, self._device)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._core

    def __iter__(self) -> Iterator[str]:
        return iter(self._core.names())

    def __len__(self) -> int:
        return len(self._core)

    def __enter__(self) -> Checkpoint:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise WrongTypeError(f"{self._path}: an open checkpoint cannot be pickled; pass its path")

    def __repr__(self) -> str:
        state = "closed" if self._open is None else f"{len(self)} tensors"
        return f"<Checkpoint {str(self._path)!r}: {state}>"


def view_of(tensor: LazyTensor) -> _core.View:
    if not isinstance(tensor, LazyTensor):
        raise WrongTypeError(f"expected a lazy tensor, not a {type(tensor).__name__}")
    return _core.View(tensor._checkpoint, tensor.name)


def core_of(tensors: Mapping[str, LazyTensor]) -> _core.Checkpoint:
    """An open checkpoint's own, or else one that is composed of the lazy tensors."""
    if isinstance(tensors, Checkpoint):
        return tensors._core
    return _core.compose([(name, view_of(lazy)) for name, lazy in tensors.items()])


def open_quietly(
    path: Path,
    source: _core.SourceOptions,
    dequantize: bool,
    threads: int | None,
    merge_lora: Path | None = None,
) -> _core.Checkpoint:
    """Leaves the checkpoint's warnings to the caller."""
    if dequantize not in (True, False):
        raise WrongTypeError(
            f"dequantize is True or False, not {dequantize!r}; pass a dtype when reading"
        )
    adapter = None if merge_lora is None else checked_path(merge_lora, "merge_lora")
    return _core.Checkpoint.open(checked_path(path), source, bool(dequantize), threads, adapter)


def with_adapter(
    core: _core.Checkpoint, merge_lora: Path, dequantize: bool, threads: int | None
) -> _core.Checkpoint:
    """For a checkpoint that is open already. The result's warnings include the earlier ones."""
    if not dequantize:
        raise InvalidArgumentError("merging an adapter dequantizes, so dequantize cannot be false")
    return _core.with_adapter(core, checked_path(merge_lora, "merge_lora"), threads)


def open_core(
    path: Path,
    source: _core.SourceOptions,
    dequantize: bool,
    threads: int | None = None,
    merge_lora: Path | None = None,
    select: str | None = None,
) -> _core.Checkpoint:
    """Also raises the checkpoint's warnings."""
    if not isinstance(select, str | None):
        raise WrongTypeError(f"select is one dotted path, not {select!r}")
    core = open_quietly(path, source, dequantize, threads, None if select else merge_lora)
    if select:
        core = _core.selected(core, select)
    # An adapter has the names of the model, and not those of the run around it.
    if select and merge_lora is not None:
        core = with_adapter(core, merge_lora, dequantize, threads)
    warn(core.warnings)
    return core


def open(
    path: Path,
    *,
    dequantize: bool = True,
    verify: bool = True,
    threads: int | None = None,
    framework: str = "torch",
    weights: Path | None = None,
    variant: str | None = None,
    block_size: BlockSize = None,
    merge_lora: Path | None = None,
    select: str | None = None,
    map_location: Any = None,
) -> Checkpoint:
    """Opens a checkpoint file or folder, reading only its headers.

    With `dequantize`, each quantized weight is one floating tensor, decoded as it is read.
    `weights` and `variant` pick in a folder that holds several checkpoints, and `block_size` is the
    FP8 block where the config gives none. `merge_lora` is the folder of a PEFT LoRA, which is
    merged into the weights as they are read. `select` names the subtree to show, and
    `map_location` the device of the tensors that reads make.
    """
    framework = frameworks.full_name(framework)
    device = chosen_device("cpu", map_location)
    options = source_options(weights, variant, block_size, verify)
    core = open_core(path, options, dequantize, threads, merge_lora, select)
    return Checkpoint(core, framework, threads, device)
