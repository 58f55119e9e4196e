"""A torch tensor whose values stay in the checkpoint until someone else's code uses them.

A view of it reads nothing, and copying one into a tensor reads just that view, straight into its
place. Any other use gets real values first, so that each result is that of a plain tensor.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import _core
from .._errors import UnsupportedError
from . import frameworks
from .strided_parts import Part, part_of
from .transfer import fill, framework_dtype

_WIDE_FLOATS = torch.float16, torch.bfloat16, torch.float32, torch.float64


class PartRead(NamedTuple):
    name: str
    part: Part | None  # None for all of the tensor.
    out: torch.Tensor


class PartReader:
    """Makes a checkpoint's deferred tensors, and reads for them."""

    def __init__(
        self,
        checkpoint: _core.Checkpoint,
        threads: int | None = None,
        dequantized_dtype: torch.dtype | None = None,
    ) -> None:
        self.checkpoint = checkpoint
        self._threads = threads
        self._dequantized_dtype = dequantized_dtype

    def tensor(self, name: str) -> DeferredTensor:
        info = self.checkpoint.info(name)
        dtype = framework_dtype(self.checkpoint, name, info.dtype, frameworks.named("torch"))
        if info.scheme:
            dtype = self._dequantized_dtype or dtype
        meta = torch.empty(size=info.shape, dtype=dtype, device="meta")
        return DeferredTensor(_Stored(self, info, meta), meta)

    def read(self, read: PartRead) -> None:
        self.read_all([read])

    def read_all(self, reads: Sequence[PartRead]) -> None:
        """They must be of different tensors."""
        views = []
        for name, part, _ in reads:
            view = _core.View(self.checkpoint, name)
            if part is not None and list(part.shape) != view.info().shape:
                view = view.reshape(part.shape)
            views.append((name, view))
        wanted = [(name, out, None if part is None else part.ranges) for name, part, out in reads]
        fill(_core.compose(views), wanted, self._threads)


class _Stored:
    """What the views of one tensor share."""

    def __init__(self, reader: PartReader, info: _core.TensorInfo, meta: torch.Tensor) -> None:
        self.reader = reader
        self.name = info.name
        self.shape = tuple(meta.shape)
        self.dtype = meta.dtype
        # The core's casts of these have torch's bits. Dequantizing to another dtype would not.
        self.casts = info.follows_dtype and not info.scheme and meta.dtype in _WIDE_FLOATS
        # Once all has been read, this is the memory of every view, so each sees the others' writes.
        self.whole: torch.Tensor | None = None

    def storage(self) -> torch.UntypedStorage:
        if self.whole is None:
            whole = torch.empty(size=self.shape, dtype=self.dtype, device="cpu")
            self.reader.read(PartRead(self.name, None, whole))
            self.whole = whole
        return self.whole.untyped_storage()


def _needs_memory(name: str) -> Callable[..., Any]:
    def method(self: DeferredTensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.plain(), name)(*args, **kwargs)

    return method


class DeferredTensor(torch.Tensor):
    """To its users, a tensor on the CPU."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    _stored: _Stored
    _meta: torch.Tensor
    _own_values: torch.Tensor | None
    _has_memory: bool

    @staticmethod
    def __new__(cls: type[DeferredTensor], stored: _Stored, meta: torch.Tensor) -> DeferredTensor:
        self: DeferredTensor = torch.Tensor._make_wrapper_subclass(
            cls,
            meta.shape,
            strides=meta.stride(),
            storage_offset=meta.storage_offset(),
            dtype=meta.dtype,
            device=torch.device("cpu"),
        )
        self._stored, self._meta, self._own_values, self._has_memory = stored, meta, None, False
        return self

    # These reach for the memory without an operator that could be intercepted.
    data_ptr = _needs_memory("data_ptr")
    untyped_storage = _needs_memory("untyped_storage")
    storage = _needs_memory("storage")
    share_memory_ = _needs_memory("share_memory_")
    numpy = _needs_memory("numpy")
    tolist = _needs_memory("tolist")
    __dlpack__ = _needs_memory("__dlpack__")
    __deepcopy__ = _needs_memory("__deepcopy__")
    __reduce_ex__ = _needs_memory("__reduce_ex__")
    __repr__ = _needs_memory("__repr__")  # type: ignore[assignment]

    def plain(self) -> torch.Tensor:
        """A plain tensor that shares its memory with all views. The whole tensor is read for it."""
        self._take_memory()
        with torch._C._DisableTorchDispatch():
            memory = torch.Tensor.untyped_storage(self)
        empty = torch.empty(0, dtype=self.dtype, device="cpu")
        return empty.set_(memory, self.storage_offset(), self.shape, self.stride())

    def _take_memory(self) -> None:
        if self._has_memory:
            return
        memory = self._stored.storage()
        with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowADInplaceOrView():
            self.set_(memory, self.storage_offset(), self.shape, self.stride())
        self._own_values, self._has_memory = None, True

    def _is_unread(self) -> bool:
        return self._stored.whole is None

    def _read_into(self, out: torch.Tensor) -> bool:
        """False if the core cannot do it. `out` has this view's shape."""
        stored = self._stored
        part = part_of(stored.shape, self.shape, self.stride(), int(self.storage_offset()))
        if part is None or self.dtype.itemsize != stored.dtype.itemsize:
            return False
        if out.dtype == self.dtype:
            out = out.view(stored.dtype)
        elif not (stored.casts and self.dtype == stored.dtype and out.dtype in _WIDE_FLOATS):
            return False
        strides = [1 if axis is None else out.stride(axis) for axis in part.axes]
        try:
            stored.reader.read(PartRead(stored.name, part, out.as_strided(part.sizes, strides)))
        except UnsupportedError:
            # If it is the tensor that is refused, and not this view, reading all will say so.
            return False
        return True

    def _values(self) -> torch.Tensor:
        """For reading only."""
        if self._is_unread() and self._own_values is None:
            out = torch.empty_like(self._meta, device="cpu")
            if out.numel() == 0 or self._read_into(out):
                self._own_values = out
        own = self._own_values
        return own if own is not None and self._is_unread() else self.plain()

    def _copy_into(self, out: torch.Tensor) -> bool:
        """False if the values must be read first."""
        if isinstance(out, DeferredTensor) or out.shape != self.shape:
            return False
        if out.is_meta:
            return True
        is_plain = frameworks.is_plain_dense(out) and not (out.is_conj() or out.is_neg())
        can_read = self._is_unread() and self._own_values is None
        return can_read and is_plain and 0 not in out.stride() and self._read_into(out.detach())

    def _view(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        made = operator(self._meta, *args, **kwargs) if self._is_unread() else None
        if made is None or any(one.is_conj() or one.is_neg() for one in tree_leaves(made)):
            return operator(self.plain(), *args, **kwargs)
        if isinstance(made, torch.Tensor):
            return DeferredTensor(self._stored, made)
        return [DeferredTensor(self._stored, one) for one in made]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_copy = operator is torch.ops.aten.copy_.default and isinstance(args[1], cls)
        if is_copy and args[1]._copy_into(args[0]):
            return args[0]
        # In inference mode, `narrow` and its like arrive whole.
        if (decomposed := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return decomposed
        if operator.is_view and isinstance(args[0], cls):
            return args[0]._view(operator, args[1:], kwargs)
        written = _written_by(operator, args, kwargs)
        for tensor in written:
            tensor._take_memory()

        def unwrapped(tensor: DeferredTensor) -> torch.Tensor:
            return tensor if any(tensor is one for one in written) else tensor._values()

        if operator.overloadpacket is torch.ops.aten.set_:
            args = [args[0], *tree_map_only(cls, cls.plain, list(args[1:]))]
        args, kwargs = tree_map_only(cls, unwrapped, (args, kwargs))
        with torch._C._DisableTorchDispatch() if written else contextlib.nullcontext():
            return operator(*args, **kwargs)


def _written_by(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[DeferredTensor]:
    parameters = operator._schema.arguments
    given = dict(zip((one.name for one in parameters), args, strict=False)) | kwargs
    written = [given.get(one.name) for one in parameters if one.alias_info and one.is_write]
    return [tensor for tensor in tree_leaves(written) if isinstance(tensor, DeferredTensor)]


class _Assignments(torch.overrides.TorchFunctionMode):
    """`tensor.data = other` takes the other's memory, and only a mode is told."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") == "__set__":
            args = tree_map_only(DeferredTensor, DeferredTensor.plain, args)
        return function(*args, **(kwargs or {}))


def _settled(tensor: DeferredTensor) -> torch.Tensor:
    values = tensor._values()
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    kept = torch.nn.Parameter(values, tensor.requires_grad) if is_parameter else values
    vars(kept).update((key, value) for key, value in vars(tensor).items() if key[0] != "_")
    return kept


@contextlib.contextmanager
def filling(model: torch.nn.Module) -> Iterator[None]:
    """Hand a model deferred tensors only within this. Those that it keeps then become plain."""
    with _Assignments():
        yield
    settled: dict[int, tuple[DeferredTensor, torch.Tensor]] = {}
    for module in model.modules():
        holders: list[dict[str, Any]] = [module._parameters, module._buffers, vars(module)]
        for holder in holders:
            for key, value in holder.items():
                if isinstance(value, DeferredTensor):
                    if id(value) not in settled:
                        settled[id(value)] = value, _settled(value)
                    holder[key] = settled[id(value)][1]
