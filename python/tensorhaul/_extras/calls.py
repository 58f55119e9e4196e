"""Records every argument of modules' calls, and gives them back to be replayed."""

from __future__ import annotations

import contextlib
import copy
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeAlias, overload

from .. import _core
from .._api.arguments import Path, anchored, checked_path, pattern_list
from .._arrays import frameworks
from .._errors import (
    CorruptError,
    InvalidArgumentError,
    OutOfRangeError,
    UnsupportedError,
    WrongTypeError,
    listed,
    warn,
)
from .._pickled.values import build_plain, describe_plain
from . import call_arguments
from .activations import row_numbers, tensor_of
from .appending import AppendingWriter

if TYPE_CHECKING:
    import torch

Call: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]


def _checked_name(module_name: Any) -> str:
    if not isinstance(module_name, str):
        raise WrongTypeError(f"module_name is a dotted name, not a {type(module_name).__name__}")
    return module_name


class CallWriter(AppendingWriter):
    """Writes calls as they are appended. Any number of threads may append.

    They appear only on `close`, and replace the earlier calls of the same modules. A `with` block
    closes the writer, or discards its calls if the block raises.
    """

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = anchored(checked_path(folder, "folder"))
        self._writer: _core.CallWriter = _core.CallWriter(self._folder)

    def append(
        self, module_name: str, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> None:
        """Keeps no reference to the arguments. If one cannot be stored, nothing is."""
        if not isinstance(args, tuple | list):
            raise WrongTypeError(f"args is a tuple of arguments, not a {type(args).__name__}")
        splitter = call_arguments.Splitter(f"{self._folder}: module {_checked_name(module_name)!r}")
        try:
            positional = tuple(splitter.split(arg, f"argument {i}") for i, arg in enumerate(args))
            keywords = {k: splitter.split(v, f"argument {k!r}") for k, v in (kwargs or {}).items()}
            described = describe_plain((positional, keywords))
        except RecursionError:
            raise UnsupportedError(f"the arguments of {module_name!r} nest too deeply") from None
        arrays = frameworks.named("torch")
        on_cpu = [
            one if one.is_cpu else call_arguments.moved(one, "cpu") for one in splitter.tensors
        ]
        tensors = [arrays.readable(tensor, module_name) for tensor in on_cpu]
        with self._lock:
            self._writer.append(module_name, described, tensors)


def _modules_named(model: torch.nn.Module, patterns: list[str]) -> dict[str, torch.nn.Module]:
    import torch

    # A list of layers is never called itself.
    modules = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if type(module).forward is not torch.nn.Module.forward or "forward" in vars(module)
    }
    if not patterns:
        raise InvalidArgumentError("there is no pattern, so nothing would be recorded")
    chosen: dict[str, torch.nn.Module] = {}
    for pattern in patterns:
        names = _core.outermost_matches(pattern, list(modules))
        if not names:
            others = listed([name for name in modules if name])
            raise InvalidArgumentError(
                f"{pattern!r} matches no module that can be called; the model has {others}"
            )
        chosen |= {name: modules[name] for name in names}
    return chosen


@contextlib.contextmanager
def record_calls(
    model: torch.nn.Module, patterns: str | Iterable[str], folder: Path
) -> Iterator[None]:
    """While it is open, records all arguments of each call of the modules that the globs name.

    A `*` takes any characters, and a glob does not look inside a module that it has matched. The
    calls appear when the block ends, and not at all if it raises.
    """
    modules = _modules_named(model, pattern_list(patterns))
    idle = dict.fromkeys(modules)
    with CallWriter(folder) as writer, contextlib.ExitStack() as hooks:
        for name, module in modules.items():

            def record(_: object, args: tuple[Any, ...], kwargs: Any, name: str = name) -> None:
                # A copy of the model keeps its hooks after the block.
                if not writer._finished:
                    writer.append(name, args, kwargs)
                    idle.pop(name, None)

            writer._writer.add_module(name)
            # It comes first, since a replay runs the module's other hooks again.
            hook = module.register_forward_pre_hook(record, prepend=True, with_kwargs=True)
            hooks.callback(hook.remove)
        yield
        if len(idle) == len(modules):
            raise InvalidArgumentError(
                f"{os.fspath(folder)}: left as it was, since no call reached {listed(list(idle))}"
            )
    if idle:
        names = listed(list(idle))
        warn([f"{os.fspath(folder)}: these now have no calls, as they were never called: {names}"])


class CallReader(Sequence[Call]):
    """A module's calls, each as `(args, kwargs)` with new tensors on `device`.

    A slice or a list of positions gives a reader of those calls. With `read_ahead`, iterating reads
    the next call while the caller works on this one. It can be pickled, for a DataLoader's workers.
    """

    def __init__(
        self,
        folder: Path,
        module_name: str,
        *,
        device: Any = "cpu",
        read_ahead: bool = True,
        threads: int | None = None,
    ) -> None:
        self._folder = anchored(checked_path(folder, "folder"))
        self._module_name = _checked_name(module_name)
        self._reader = _core.CallReader(self._folder, module_name)
        self._positions: Sequence[int] = range(len(self._reader))
        self._device = device
        self._read_ahead = read_ahead
        self._threads = threads

    def __len__(self) -> int:
        return len(self._positions)

    @overload
    def __getitem__(self, index: int) -> Call: ...

    @overload
    def __getitem__(self, index: slice | Sequence[int] | torch.Tensor) -> CallReader: ...

    def __getitem__(self, index: Any) -> Call | CallReader:
        if hasattr(index, "__index__") and getattr(index, "ndim", 0) == 0:
            return self._assembled(self._read(self._position(operator.index(index))))
        part = copy.copy(self)
        if isinstance(index, slice):
            part._positions = self._positions[index]
        else:
            part._positions = [self._position(number) for number in row_numbers(index)]
        return part

    def __iter__(self) -> Iterator[Call]:
        positions = self._positions
        if not (self._read_ahead and positions):
            yield from (self._assembled(self._read(position)) for position in positions)
            return
        process = os.getpid()
        with ThreadPoolExecutor(1) as thread:
            reading = [thread.submit(self._read, positions[0])]
            for position in positions[1:]:
                # Waiting first keeps the calls in memory to this one and the next.
                reading[0].result()
                reading.append(thread.submit(self._read, position))
                yield self._assembled(reading.pop(0).result())
                if os.getpid() != process:
                    raise InvalidArgumentError(
                        "this pass was started by another process; start one in this process"
                    )
            yield self._assembled(reading.pop().result())

    def __copy__(self) -> CallReader:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_reader": self._reader.data_path}

    def __setstate__(self, state: dict[str, Any]) -> None:
        reader = _core.CallReader(state["_folder"], state["_module_name"])
        if reader.data_path != state["_reader"]:
            raise CorruptError(
                f"{_core.shown_path(state['_folder'])}: the calls of {state['_module_name']!r} "
                "have been recorded anew since this reader was made; make another"
            )
        vars(self).update(state, _reader=reader)

    def _position(self, number: int) -> int:
        if not -len(self) <= number < len(self):
            raise OutOfRangeError(
                f"{self._module_name!r} has {len(self)} calls, so no call {number}"
            )
        return self._positions[number]

    def _read(self, position: int) -> Any:
        return self._reader.read(position, self._threads)

    def _assembled(self, read: Any) -> Call:
        """It runs on the caller's thread, whose modes and streams must apply."""
        import torch

        described, stored = read
        tensors = []
        for octets, name, shape, strides in stored:
            if (dtype := frameworks.named("torch").dtype(name)) is None:
                raise UnsupportedError(f"{self._reader.data_path}: torch has no dtype {name}")
            tensor = tensor_of(octets, dtype).as_strided(shape, strides)
            is_there = str(self._device) == "cpu"
            tensors.append(tensor if is_there else call_arguments.moved(tensor, self._device))
        try:
            args, kwargs = build_plain(described, torch)
            keywords = {key: call_arguments.joined(value, tensors) for key, value in kwargs.items()}
            return call_arguments.joined(args, tensors), keywords
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            raise CorruptError(f"{self._reader.data_path}: a call is malformed: {error}") from error
