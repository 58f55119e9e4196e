"""Saves the inputs of a model's layers for post-training quantization, and reads them back.

A replacement for `amct_pytorch.common.datasets.ptq_io`. Its files are those of `torch.save`.
`record_calls` goes beyond it, and keeps every argument of every call.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from . import _core
from ._api.arguments import Path, is_url, joined
from ._api.load import load
from ._api.save import save
from ._arrays import frameworks
from ._errors import (
    InvalidArgumentError,
    NoSuchTensorError,
    NotFoundError,
    WrongTypeError,
    listed,
    warn,
)
from ._extras.activations import ActivationReader, ActivationWriter, block_path
from ._extras.calls import CallReader, CallWriter, record_calls

if TYPE_CHECKING:
    import torch

__all__ = [
    "ActivationReader",
    "ActivationWriter",
    "CallReader",
    "CallWriter",
    "load_ptq_inps",
    "load_ptq_kwargs",
    "record_calls",
    "record_inputs",
    "save_ptq_inps",
    "save_ptq_kwargs",
]

_KEYWORDS = ("position_ids", "position_embeddings", "attention_mask")
# The one target whose modules take them.
_ATTENTION = "attn"


def _keyword_path(data_dir: Path, name: str) -> str:
    return joined(data_dir, f"{name}.pkl")


def save_ptq_kwargs(
    position_ids: Any, position_embeddings: Any, attention_mask: Any, data_dir: Path
) -> None:
    """Writes each value that is not None to `data_dir/NAME.pkl`, atomically."""
    values = position_ids, position_embeddings, attention_mask
    for name, value in zip(_KEYWORDS, values, strict=True):
        if value is not None:
            save(value, _keyword_path(data_dir, name), "torch")
    # Last, so that `save` has refused a URL before it becomes a folder.
    if not is_url(data_dir):
        os.makedirs(data_dir, exist_ok=True)


def load_ptq_kwargs(data_dir: Path, *, device: Any = "cpu") -> dict[str, Any]:
    """What `save_ptq_kwargs` wrote, by name."""
    paths = {name: _keyword_path(data_dir, name) for name in _KEYWORDS}
    present = {name: path for name, path in paths.items() if _core.path_exists(path)}
    return {name: load(path, device=device) for name, path in present.items()}


def save_ptq_inps(
    act_stat: Mapping[str, Sequence[torch.Tensor]],
    hook_name: str,
    quant_target: str,
    layer_idx: int,
    data_dir: Path,
) -> None:
    """Writes `torch.cat(act_stat[hook_name + "_out"])`, atomically and without building it."""
    import torch

    key = f"{hook_name}_out"
    if key not in act_stat:
        raise NoSuchTensorError(f"act_stat has no entry {key!r}")
    batches = act_stat[key]
    if frameworks.is_array(batches) or not all(map(frameworks.is_torch, batches)):
        raise WrongTypeError(f"act_stat[{key!r}] must be a list of tensors")
    if not batches:
        raise InvalidArgumentError(f"act_stat[{key!r}] has no batch to save")
    # As torch.cat does, promote the dtypes and ignore tensors of the shape [0].
    dtype = functools.reduce(torch.promote_types, {batch.dtype for batch in batches})
    with ActivationWriter(data_dir, quant_target, layer_idx) as writer:
        for batch in [batch for batch in batches if batch.shape != (0,)] or batches:
            writer.append(batch.detach().to(dtype))


def load_ptq_inps(
    data_dir: Path, quant_target: str, layer_idx: int, *, device: Any = "cpu"
) -> tuple[torch.Tensor | None, dict[str, Any]]:
    """A block's inputs, and for the target "attn" what `save_ptq_kwargs` wrote.

    A missing block file gives None and a warning; a damaged one is an error.
    """
    kwargs = load_ptq_kwargs(data_dir, device=device) if quant_target == _ATTENTION else {}
    path = block_path(data_dir, quant_target, layer_idx)
    try:
        inputs = load(path, device=device)
    except NotFoundError:
        warn([f"{_core.shown_path(path)}: the block file was not found"])
        return None, kwargs
    if not frameworks.is_torch(inputs):
        raise WrongTypeError(
            f"{_core.shown_path(path)}: holds a {type(inputs).__name__}, not a tensor"
        )
    return inputs, kwargs


@contextlib.contextmanager
def record_inputs(
    model: torch.nn.Module,
    targets: Mapping[str, tuple[str, int]],
    data_dir: Path,
    *,
    save_kwargs: bool = False,
) -> Iterator[None]:
    """While it is open, appends the first argument of each call of some modules to a block file.

    `targets` maps a module's dotted name to its `(quant_target, layer_idx)`. The files appear when
    the block ends, and not at all if it raises. With `save_kwargs`, the files of `save_ptq_kwargs`
    are replaced by what the "attn" modules were given, which must be the same in every call. Other
    tensor arguments are dropped, with a warning.
    """
    modules = {name: _find_module(model, name) for name in targets}
    if len({block_path(data_dir, *target) for target in targets.values()}) != len(targets):
        raise InvalidArgumentError("two modules have the same (quant_target, layer_idx)")
    shared = _SharedKeywords()
    recorders = []
    with contextlib.ExitStack() as stack:
        for name, (quant_target, layer_idx) in targets.items():
            writer = ActivationWriter(data_dir, quant_target, layer_idx)
            stack.callback(writer.discard)
            keywords = shared if save_kwargs and quant_target == _ATTENTION else None
            recorders.append(_Recorder(name, modules[name], writer, keywords))
            hook = modules[name].register_forward_pre_hook(recorders[-1], with_kwargs=True)
            stack.callback(hook.remove)
        yield
        for recorder in recorders:
            if recorder.called:
                recorder.writer.close()
        shared.save(data_dir)
    unused = [recorder for recorder in recorders if not recorder.called]
    warn(f"{it.writer.path}: not written, as {it.name!r} was never called" for it in unused)
    droppers: dict[str, list[str]] = {}
    for recorder in recorders:
        for argument in recorder.dropped:
            droppers.setdefault(argument, []).append(recorder.name)
    warn(
        f"{os.fspath(data_dir)}: the argument {argument!r} of {listed(names, 3)} holds a "
        "tensor but was not saved, so a replay will differ; record_calls keeps every argument"
        for argument, names in droppers.items()
    )


def _find_module(model: torch.nn.Module, name: str) -> torch.nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError as error:
        raise InvalidArgumentError(f"the model has no module {name!r}: {error}") from error


class _SharedKeywords:
    """The keyword arguments of attention, of which a folder holds one set."""

    def __init__(self) -> None:
        self._values: dict[str, Any] | None = None

    def note(self, module: str, arguments: Mapping[str, Any]) -> None:
        if self._values is None:
            self._values = {name: _copy(arguments.get(name)) for name in _KEYWORDS}
        for name, first in self._values.items():
            if not _same(first, arguments.get(name)):
                raise InvalidArgumentError(
                    f"module {module!r} was given another {name} than in the first call, but a "
                    "folder holds only one; record_calls keeps those of every call"
                )

    def save(self, data_dir: Path) -> None:
        if self._values is None:
            return
        save_ptq_kwargs(**self._values, data_dir=data_dir)
        # An earlier run's mask would otherwise be read back with this run's inputs.
        for name, value in self._values.items():
            if value is None:
                with contextlib.suppress(FileNotFoundError):
                    os.remove(_keyword_path(data_dir, name))


def _copy(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_copy, value))
    return value.detach().clone() if frameworks.is_torch(value) else value


def _same(first: Any, value: Any) -> bool:
    if isinstance(first, tuple) and isinstance(value, tuple | list):
        return len(first) == len(value) and all(map(_same, first, value))
    if frameworks.is_torch(first) and frameworks.is_torch(value):
        return bool(first.dtype == value.dtype and first.equal(value.to(first.device)))
    return type(first) is type(value) and bool(first == value)


def _holds_tensor(value: Any, depth: int = 5) -> bool:
    """It looks into objects too, such as a KV cache."""
    if frameworks.is_torch(value) or depth == 0:
        return frameworks.is_torch(value)
    if not isinstance(value, tuple | list):
        value = (value if isinstance(value, Mapping) else getattr(value, "__dict__", {})).values()
    return any(_holds_tensor(item, depth - 1) for item in value)


class _Recorder:
    """The hook of one module."""

    def __init__(
        self,
        name: str,
        module: torch.nn.Module,
        writer: ActivationWriter,
        keywords: _SharedKeywords | None,
    ) -> None:
        self.name = name
        self.writer = writer
        self.called = False
        self.dropped: dict[str, None] = {}
        self._keywords = keywords
        parameters = inspect.signature(module.forward).parameters.values()
        self._parameters = [
            one.name
            for one in parameters
            if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)
        ]
        self._first = next((one.name for one in parameters), "")

    def __call__(self, _: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        by_place = [*self._parameters, *map(str, range(len(self._parameters), len(args)))]
        arguments = dict(zip(by_place, args, strict=False)) | kwargs
        # Behind a wrapper that takes **kwargs, the signature does not name the input.
        names = by_place[:1] if args else [self._first, "hidden_states"]
        first = next((name for name in names if name in arguments), "")
        batch: Any = arguments.get(first)
        if not frameworks.is_torch(batch):
            raise WrongTypeError(f"the first argument of module {self.name!r} is not a tensor")
        if self._keywords is not None:
            self._keywords.note(self.name, arguments)
        self.writer.append(batch)
        self.called = True
        kept = (first, *_KEYWORDS) if self._keywords is not None else (first,)
        for name, value in arguments.items():
            if name not in kept and _holds_tensor(value):
                self.dropped[name] = None
