"""Gives memory to a model that was built on the meta device."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import torch

from .. import _core
from .._arrays.frameworks import is_dtensor, is_torch, local_part
from .._arrays.state_walk import Tree
from .._arrays.targets import identity, local_ranges
from .._errors import InvalidArgumentError, UnsupportedError, listed
from . import pretrained
from .initial_values import Slot, initial_values


def checked_device(device: Any) -> torch.device:
    try:
        found = torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InvalidArgumentError(f"device={device!r} cannot be used: {error}") from None
    if found.type == "meta":
        raise InvalidArgumentError("device must be one that has memory, not 'meta'")
    return found


def _is_meta(array: Any) -> bool:
    return is_torch(array) and bool(array.is_meta)


def _identity(tensor: Any) -> Hashable:
    if not tensor.is_meta:
        return id(tensor)
    return identity(local_part(tensor)), tensor.shape


def _is_recomputed(module: torch.nn.Module, attribute: str) -> bool:
    """Weight norm and its kin make such an attribute anew for each forward pass."""
    return any(f"{attribute}_{end}" in module._parameters for end in ("v", "orig"))


def _slots(path: str, root: torch.nn.Module) -> Iterator[Slot]:
    for inner, module in root.named_modules(remove_duplicate=False):
        prefix = f"{path}{inner}." if inner else path
        stores: list[Any] = [module._parameters, module._buffers, vars(module)]
        for store in stores:
            for key, tensor in store.items():
                if is_torch(tensor) and not (store is vars(module) and _is_recomputed(module, key)):
                    yield Slot(prefix + key, module, store, key, tensor, _identity(tensor))


def _is_hidden(slot: Slot, in_state: set[Hashable]) -> bool:
    """Whether it would be saved, but a hook keeps it out of the state dict or puts a copy there."""
    unsaved = slot.store is vars(slot.module) or slot.key in slot.module._non_persistent_buffers_set
    return not unsaved and slot.identity not in in_state


def _start_values(
    tree: Tree, slots: Mapping[str, list[Slot]], unfilled: set[str], warnings: list[str]
) -> dict[Hashable, torch.Tensor]:
    """The values of the meta tensors that the checkpoint does not fill."""
    state = {name: _identity(array) for name, array in tree.arrays.items() if _is_meta(array)}
    in_state = set(state.values())
    filled = {name: key for name, key in state.items() if name not in unfilled}
    names, identities = set(map(_core.unwrapped_name, filled)), set(filled.values())
    values: dict[Hashable, torch.Tensor] = {}
    for path, root in tree.modules:
        rest = [
            slot
            for slot in slots[path]
            if slot.tensor.is_meta and slot.identity not in identities
            if not (_is_hidden(slot, in_state) and _core.unwrapped_name(slot.name) in names)
        ]
        made, failure = initial_values(root, slots[path], {slot.identity for slot in rest})
        values |= made
        required = []
        for slot in rest:
            if slot.identity in values or slot.store is vars(slot.module):
                continue
            built = pretrained.built_class(slot.module)
            if slot.store is slot.module._parameters and built.__module__.startswith(
                "transformers."
            ):
                # from_pretrained accepts such a parameter too, and leaves it unset.
                values[slot.identity] = torch.zeros((), device="cpu").expand(slot.tensor.shape)
            else:
                required.append(slot.name)
        if required:
            raise UnsupportedError(
                "these tensors are on the meta device, the checkpoint does not fill them, and "
                f"neither reset_parameters() nor transformers sets them: {listed(required, 32)}"
                + (f" (an initialiser failed with {failure!r})" if failure else "")
                + "; give them real values before the load"
            )
        if hidden := [slot.name for slot in rest if _is_hidden(slot, in_state)]:
            warnings.append(f"state_dict() leaves these out, so they are new: {listed(hidden)}")
    return values


def _meta_attributes(path: str, root: torch.nn.Module) -> Iterator[str]:
    for inner, module in root.named_modules():
        for key, value in vars(module).items():
            held = value.values() if isinstance(value, dict) else value
            items = held if isinstance(value, dict | list | tuple) else [held]
            if any(map(_is_meta, items)) and not _is_recomputed(module, key):
                yield f"{path}{inner}.{key}" if inner else path + key


def _let_go_of_parameters(root: torch.nn.Module) -> None:
    """torch swaps no tensor that is referred to. These modules make their references anew."""
    for module in root.modules():
        if isinstance(module, torch.nn.RNNBase):
            module._flat_weight_refs = []
        for key, value in vars(module).items():
            if _is_meta(value) and _is_recomputed(module, key):
                vars(module)[key] = value.detach()


def _allocate(like: Any, device: torch.device, value: torch.Tensor | None) -> torch.Tensor:
    memory: Any = torch.empty_like(like.detach(), device=device)
    if value is None:
        return memory  # type: ignore[no-any-return]
    if not is_dtensor(memory):
        memory.copy_(value)
    elif (ranges := local_ranges(memory)) is not None:
        for dim, triples in enumerate(ranges):
            indices = [index for triple in triples for index in range(*triple)]
            value = value.index_select(dim, torch.tensor(indices, dtype=torch.long, device="cpu"))
        memory._local_tensor.copy_(value)
    return memory  # type: ignore[no-any-return]


def _put_in_place(old: Any, memory: torch.Tensor) -> torch.Tensor:
    """Returns `old` with that memory, so that an optimizer keeps it; else an object like it."""
    if is_dtensor(old):
        new = memory.detach().requires_grad_(old.requires_grad)
    else:
        new = torch.Tensor._make_subclass(type(old), memory, old.requires_grad)
    vars(new).update(vars(old))
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:
        # torch refuses while a view or a weak reference points at the old one.
        return new
    return old  # type: ignore[no-any-return]


def materialize(tree: Tree, device: torch.device, unfilled: Sequence[str]) -> list[str]:
    """Puts the tree's modules and meta tensors on the device. Returns warnings.

    Tensors that are not `unfilled` get memory with no values yet. If another has no initialiser,
    this raises before anything has changed.
    """
    warnings: list[str] = []
    slots = {path: list(_slots(path, root)) for path, root in tree.modules}
    absent = set(unfilled)
    values = _start_values(tree, slots, absent, warnings)
    for _, root in tree.modules:
        _let_go_of_parameters(root)
    on_meta = [
        slot
        for listed_slots in slots.values()
        for slot in listed_slots
        if slot.tensor.is_meta and (slot.identity in values or slot.store is not vars(slot.module))
    ]
    loose = [
        array
        for name, array in tree.arrays.items()
        if _is_meta(array) and name not in absent and not name.startswith(tuple(slots))
    ]
    memories: dict[Hashable, torch.Tensor] = {}
    tensors = [(slot.tensor, slot.identity) for slot in on_meta] + [
        (t, _identity(t)) for t in loose
    ]
    for tensor, key in tensors:
        if key not in memories:
            memories[key] = _allocate(tensor, device, values.get(key))
    distinct = {id(tensor): (tensor, key) for tensor, key in tensors}
    placed = {at: _put_in_place(tensor, memories[key]) for at, (tensor, key) in distinct.items()}
    for slot in on_meta:
        slot.store[slot.key] = placed[id(slot.tensor)]
    trained = (slot for slot in on_meta if slot.tensor.requires_grad)
    if replaced := [slot.name for slot in trained if slot.store[slot.key] is not slot.tensor]:
        warnings.append(
            "something refers to these parameters, so they are new objects; make any optimizer "
            f"after the load: {listed(replaced)}"
        )
    for path, root in tree.modules:
        # This moves what had memory already, and lets FSDP2 see the new shards.
        root.to(device)
        if attributes := list(_meta_attributes(path, root)):
            warnings.append(
                "these tensors are neither parameters nor buffers, and stay on the meta device: "
                + listed(attributes)
            )
    return warnings


def check_materialized(tree: Tree, unfilled: Sequence[str]) -> None:
    """`tree` is taken anew, since an object may have handed out mere copies of its tensors."""
    absent = set(unfilled)
    if stuck := [n for n, array in tree.arrays.items() if _is_meta(array) and n not in absent]:
        raise UnsupportedError(
            f"these tensors stay on the meta device, since their owner is not known: "
            f"{listed(stuck)}; pass the module itself"
        )
