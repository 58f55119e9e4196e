"""What a rank wants filled: its own part of each tensor."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

from .. import _core
from .._api.arguments import dtype_name
from .._api.indexing import Ranges, from_intervals, selected_shape
from .._dist.placements import shard_order, sharding_of
from .._errors import Error, InvalidArgumentError
from . import frameworks
from .frameworks import Array, check_writable
from .state_walk import Tree
from .transfer import Read


class Parameter(NamedTuple):
    """What the core matches against a checkpoint."""

    name: str
    dtype: str
    shape: tuple[int, ...]  # Of the whole.
    tie: int = -1  # Tied tensors share a number.
    is_embedding: bool = False
    tied_to: str = ""  # By a config. The name is unwrapped.
    separable: bool = False


class TensorToFill(NamedTuple):
    parameter: Parameter
    read: Read


def local_ranges(dtensor: Any) -> Ranges | None:
    """What this rank holds of a DTensor; None if it is outside the mesh."""
    sharding = sharding_of(dtensor)
    return None if sharding is None else from_intervals(sharding.intervals(dtensor.shape))


def identity(array: Array) -> Hashable:
    """Equal for tied tensors, also for empty shards, which have no address."""
    if not frameworks.is_torch(array):
        return id(array)
    device = array.device
    if not array.is_cpu and device.type in ("lazy", "xla"):
        return id(array)
    # On the meta device the address is a mere offset.
    address = 0 if array.is_meta else array.data_ptr()
    place = address or (array.untyped_storage()._cdata, array.storage_offset())
    return device, place, array.dtype, array.shape, array.stride()


def local_identity(tensor: Any) -> Hashable:
    """The same for a parameter and for its entry in a state dict."""
    local = frameworks.local_part(tensor)
    return identity(local) if frameworks.is_plain_dense(local) else id(tensor)


class Shards:
    """Finds DTensors' local parts. A model has many tensors but few layouts."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Ranges, tuple[int, ...]] | None] = {}

    def read(self, name: str, dtensor: Any) -> Read | None:
        key = id(dtensor.device_mesh), dtensor.placements, shard_order(dtensor), dtensor.shape
        if key not in self._known:
            try:
                held = local_ranges(dtensor)
            except Error as error:
                raise type(error)(f"tensor {name!r}: {error}") from None
            self._known[key] = None if held is None else (held, tuple(selected_shape(held)))
        known = self._known[key]
        if known is None:
            return None
        # to_local() costs more than planning the read.
        local = dtensor._local_tensor
        if local.shape != known[1]:
            raise InvalidArgumentError(
                f"tensor {name!r} has the local shape {list(local.shape)}, but "
                f"{dtensor.placements} of {list(dtensor.shape)} give this rank {list(known[1])}"
            )
        return Read(name, local, known[0])


def _mark_embeddings(targets: list[TensorToFill], tree: Tree) -> list[TensorToFill]:
    embeddings = {
        _core.unwrapped_name(f"{path}{inner}.weight".lstrip("."))
        for path, root in tree.modules
        for inner, module in root.named_modules(remove_duplicate=False)
        if frameworks.is_instance(module, "torch.nn", "Embedding")
    }
    return [
        TensorToFill(parameter._replace(is_embedding=True), read)
        if _core.unwrapped_name(parameter.name) in embeddings
        else TensorToFill(parameter, read)
        for parameter, read in targets
    ]


def describe(tree: Tree, allow_meta: bool) -> tuple[list[TensorToFill], list[str]]:
    """The targets, and the names of the DTensors whose mesh this rank is not in."""
    targets = []
    elsewhere = []
    problems: list[Error] = []
    shards = Shards()
    ties: dict[Hashable, int] = {}
    for name, array in tree.arrays.items():
        try:
            read = shards.read(name, array) if frameworks.is_dtensor(array) else Read(name, array)
            if read is None:
                elsewhere.append(name)
                continue
            if allow_meta and getattr(array, "is_meta", False):
                dtype = dtype_name(array.dtype)
            else:
                dtype = check_writable(read.destination, name)
        except Error as problem:
            problems.append(problem)
            continue
        shape = tuple(array.shape)
        tie = ties.setdefault((identity(read.destination), shape), len(ties))
        targets.append(TensorToFill(Parameter(name, dtype, shape, tie), read))
    if len(problems) > 1:
        listed = "".join(f"\n  {problem}" for problem in problems)
        raise type(problems[0])(f"{len(problems)} tensors cannot be filled:{listed}")
    if problems:
        raise problems[0]
    return (_mark_embeddings(targets, tree) if len(ties) < len(targets) else targets), elsewhere
