"""Works out what restoring a state reads and changes, without changing anything yet."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple, NoReturn

from .. import _core
from .._arrays import frameworks
from .._arrays.frameworks import Array
from .._arrays.state_walk import hand_back_to_module
from .._arrays.targets import local_identity
from .._errors import InvalidArgumentError, WrongTypeError
from .._pickled.opaque import Opaque
from .._pickled.values import SCALARS
from .optimizer_state import OptimizerState
from .records import (
    fields_of,
    holds,
    is_filled_in_place,
    is_named_tuple,
    is_part_of_run,
    is_record,
    saved_fields,
)
from .saved import Saved, SavedTensor, refilled
from .stateful import PerRank, is_optimizer, is_stateful, per_rank_key, state_setter
from .survey import Survey

_ABSENT = object()


class Surplus(NamedTuple):
    """What the checkpoint has and this rank's state lacks. It may be another pipeline stage's."""

    path: str
    adopt: Callable[[], None] | None  # None if the state has no place for it.


def _is_hollow(node: Any) -> bool:
    """torch's `dcp.save` leaves out such dicts."""
    return isinstance(node, dict) and all(map(_is_hollow, node.values()))


def _entry(saved: Mapping[Any, Any], key: Any) -> tuple[Any, list[Any]]:
    """What is saved under a key, and the saved keys that this uses up."""
    for spelling in key, str(key):
        if spelling in saved:
            return saved[spelling], [spelling]
    # safetensors has only dotted names.
    inside = [name for name in saved if isinstance(name, str) and name.startswith(f"{key}.")]
    return {name[len(f"{key}.") :]: saved[name] for name in inside} or _ABSENT, inside


def _by_unwrapped_name(names: Mapping[str, Any]) -> dict[str, str]:
    """Only the names that stay apart."""
    groups = collections.defaultdict(list)
    for name in names:
        groups[_core.unwrapped_name(name)].append(name)
    return {plain: group[0] for plain, group in groups.items() if len(group) == 1}


def _without_absent_state(live: Mapping[Any, Any], saved: Mapping[Any, Any]) -> Mapping[Any, Any]:
    """`get_state_dict` gives a new optimizer a state for every parameter, even an unused one."""
    groups = saved.get("param_groups")
    if not isinstance(groups, list) or not isinstance(live.get("state"), dict):
        return live
    members = {str(key) for group in groups for key in group.get("params", ())}
    absent = members - {str(key) for key in saved.get("state", ())}
    return {**live, "state": {k: v for k, v in live["state"].items() if str(k) not in absent}}


class RestorePlan:
    """The tensors to fill are left in `saved.destinations`, and all other changes in `changes`."""

    def __init__(
        self, saved: Saved, survey: Survey, rank: int, ranks: int, strict_ranks: bool
    ) -> None:
        self.changes: list[Callable[[], None]] = []
        self.missing: list[str] = []
        self.surplus: list[Surplus] = []
        self.claimed: set[str] = set()
        self._saved = saved
        self._survey = survey
        self._rank, self._ranks, self._strict_ranks = rank, ranks, strict_ranks
        # Within an object's state, containers are copied, and the object is handed the copy.
        self._within_object = False

    def add(self, state: Any) -> None:
        if is_part_of_run(state) or (is_record(state) and not is_named_tuple(state)):
            self.restored(state, self._saved.tree, "")
        elif isinstance(state, Mapping) and isinstance(self._saved.tree, Mapping):
            self._mapping(state, self._saved.tree, "", grows=False)
        elif isinstance(state, Mapping):
            self._fail_kind(state, self._saved.tree, "")
        else:
            raise WrongTypeError(f"expected a dict or a module, not a {type(state).__name__}")

    def restored(self, live: Any, saved: Any, path: str) -> Any:
        """What is to stand in the place of `live`: itself, if it is restored in place."""
        if type(live) in SCALARS:
            return self._saved.new(saved, path)
        if frameworks.is_array(live):
            return self._array(live, saved, path)
        if isinstance(live, PerRank):
            return self._per_rank(live, saved, path)
        if is_stateful(live):
            return self._stateful(live, saved, path)
        if isinstance(live, dict) and isinstance(saved, Opaque) and isinstance(saved.state, dict):
            # An object was pickled whole, and its state dict is usually some of its attributes.
            saved = {key: value for key, value in saved.state.items() if key in live} or saved
        if isinstance(live, Mapping) and isinstance(saved, Mapping):
            return self._mapping(live, saved, path)
        if type(live) in (list, tuple) and type(saved) in (list, tuple):
            return self._sequence(live, saved, path)
        if is_record(live) and (fields := saved_fields(saved, live)) is not None:
            return self._enter(False, self._record, live, fields, path)
        is_container = type(live) in (dict, list, tuple)
        if holds(live, is_filled_in_place if is_container else is_part_of_run):
            self._fail_kind(live, saved, path)
        return self._saved.new(saved, path, like=live)

    def _fail_kind(self, live: Any, saved: Any, path: str) -> NoReturn:
        cause = "another kind of value is saved for it"
        if isinstance(saved, Opaque):
            cause = f"a {saved.maker} was pickled whole for it; save its state, as save_async does"
        raise InvalidArgumentError(
            f"{self._saved.checkpoint.path}: {path[:-1] or 'the state'!r} is a "
            f"{type(live).__name__}, but {cause}"
        )

    def _record(self, live: Any, saved: Mapping[str, Any], path: str) -> Any:
        fields = fields_of(live)
        if is_named_tuple(live):
            self.missing += [path + name for name in fields if name not in saved]
            shared = [name for name in fields if name in saved]
            return live._replace(
                **{k: self.restored(fields[k], saved[k], f"{path}{k}.") for k in shared}
            )
        self._mapping(fields, saved, path)
        self.changes.append(partial(_set_fields, live, fields))
        return live

    def _enter(self, within_object: bool, step: Callable[..., Any], *arguments: Any) -> Any:
        outside, self._within_object = self._within_object, within_object
        result = step(*arguments)
        self._within_object = outside
        return result

    def _array(self, live: Array, saved: Any, path: str) -> Any:
        # An object decides for itself what to do with a tensor of another size.
        is_fixed = not self._within_object or frameworks.is_dtensor(live)
        if isinstance(saved, SavedTensor):
            fits = self._saved.shape_of(saved) == tuple(live.shape)
            if is_fixed or (fits and self._has_dtype(live, saved)):
                return self._saved.into(live, saved)
        elif frameworks.is_instance(saved, "numpy", "ndarray") and not frameworks.is_torch(live):
            if is_fixed and saved.shape == live.shape and saved.dtype == live.dtype:
                self.changes.append(partial(live.__setitem__, ..., saved))
                return live
        elif is_fixed and live.ndim == 0 and type(saved) in (bool, int, float):
            number = live.detach() if frameworks.is_torch(live) else live
            self.changes.append(partial(number.__setitem__, ..., saved))
            return live
        elif is_fixed:
            self._fail_kind(live, saved, path)
        return self._saved.new(saved, path, like=live)

    def _has_dtype(self, live: Array, saved: SavedTensor) -> bool:
        framework = "torch" if frameworks.is_torch(live) else "numpy"
        return bool(live.dtype == self._saved.dtype_of(saved, framework))

    def _mapping(
        self, live: Mapping[Any, Any], saved: Mapping[Any, Any], path: str, grows: bool = True
    ) -> Any:
        entries = {}
        unused = dict.fromkeys(saved)
        for key, child in _without_absent_state(live, saved).items():
            found, used = _entry(saved, key)
            for spelling in used:
                unused.pop(spelling, None)
                self.claimed.add(f"{path}{spelling}")
            if found is not _ABSENT:
                entries[key] = self.restored(child, found, f"{path}{key}.")
            elif _is_hollow(self._survey.state_of(child) if is_stateful(child) else child):
                entries[key] = child
            # Numbers as keys are data, which a dict may have gained since it was saved.
            elif isinstance(key, str) or not grows or holds(child, is_filled_in_place):
                self.missing.append(f"{path}{key}")
        result = refilled(live, entries)
        has_int_keys = bool(live) and all(type(key) is int for key in live)

        def adopt(key: Any) -> None:
            own = int(key) if has_int_keys and str(key).removeprefix("-").isdecimal() else key
            result[self._saved.new(own, path, live)] = self._saved.new(
                saved[key], f"{path}{key}.", live
            )

        if grows:
            self.surplus += [Surplus(f"{path}{key}", partial(adopt, key)) for key in unused]
        if self._within_object:
            return result
        if isinstance(live, MutableMapping):
            self.changes.append(partial(_update, live, result))
        elif any(result.get(key) is not child for key, child in live.items()):
            raise WrongTypeError(f"{path[:-1] or 'the state'!r} cannot be changed; make it a dict")
        return live

    def _sequence(self, live: Any, saved: Any, path: str) -> Any:
        items = [
            self.restored(live[i], item, f"{path}{i}.")
            if i < len(live)
            else self._saved.new(item, f"{path}{i}.", live)
            for i, item in enumerate(saved)
        ]
        for i in range(len(saved), len(live)):
            if holds(live[i], is_filled_in_place) and not self._within_object:
                self.missing.append(f"{path}{i}")
        if self._within_object or isinstance(live, tuple):
            return type(live)(items)
        self.changes.append(partial(live.__setitem__, slice(None), items))
        return live

    def _per_rank(self, live: PerRank, saved: Any, path: str) -> PerRank:
        key = per_rank_key(self._rank, self._ranks)
        keys = [str(one) for one in saved] if isinstance(saved, Mapping) else []
        counts = {one.rpartition("_of_")[2] for one in keys if one.startswith("rank_")}
        if key in keys:
            value = self._enter(False, self.restored, live.value, saved[key], f"{path}{key}.")
            self.changes.append(partial(setattr, live, "value", value))
        elif counts == {str(self._ranks)}:
            self.missing.append(f"{path}{key}")
        elif not counts:
            self._fail_kind(live, saved, path)
        elif self._strict_ranks:
            raise InvalidArgumentError(
                f"{self._saved.checkpoint.path}: {path[:-1]!r} was saved for each of "
                f"{counts.pop()} ranks, and now there are {self._ranks}; pass strict_ranks=False "
                "to leave such values as they are"
            )
        return live

    def _stateful(self, live: Any, saved: Any, path: str) -> Any:
        state = self._survey.state_of(live)
        load = state_setter(live)
        if load is None:
            raise WrongTypeError(f"{path[:-1]!r} has state_dict(), but no load_state_dict()")
        if frameworks.is_module(live) and isinstance(state, Mapping):
            self._module(live, state, saved, path)
        elif is_optimizer(live, state):
            names = self._survey.parameter_names(live)
            restored = partial(self._enter, True, self.restored)
            plan = OptimizerState(live, state, names, self._saved, saved, path, restored)
            self.missing += plan.missing
            self.claimed.update(plan.claimed)
            self.surplus += [Surplus(name, None) for name in plan.unused]
            self.changes.append(plan.load)
        else:
            if isinstance(saved, Opaque) and not isinstance(state, dict):
                self._fail_kind(live, saved, path)
            self.changes.append(partial(load, self._enter(True, self.restored, state, saved, path)))
        return live

    def _module(self, module: Any, state: Mapping[str, Any], saved: Any, path: str) -> None:
        entries: dict[str, Any] = dict(self._saved.tensors_under(path))
        for key, value in saved.items() if isinstance(saved, Mapping) else ():
            if str(key).endswith("_extra_state"):
                entries = {k: v for k, v in entries.items() if not k.startswith(f"{key}.")}
                entries[key] = value
        spellings = {key: key for key in state if key in entries}
        if len(spellings) < len(state):
            plain = _by_unwrapped_name(entries)
            for name, key in _by_unwrapped_name(state).items():
                if name in plain:
                    spellings.setdefault(key, plain[name])
        filled = refilled(state, state)
        replaced = []
        for key, spelling in spellings.items():
            is_extra = key.endswith("_extra_state") or not frameworks.is_torch(state[key])
            filled[key] = self._enter(
                is_extra, self.restored, state[key], entries.pop(spelling), f"{path}{spelling}."
            )
            self.claimed.add(path + spelling)
            if is_extra or filled[key] is not state[key]:
                replaced.append(key)
        if lacking := [key for key in state if key not in spellings and not _is_hollow(state[key])]:
            tied = {
                local_identity(state[key]) for key in spellings if frameworks.is_torch(state[key])
            }
            self.missing += [
                path + key
                for key in lacking
                if not frameworks.is_torch(state[key]) or local_identity(state[key]) not in tied
            ]
        self.surplus += [Surplus(path + key, None) for key in entries]
        self.changes.append(partial(hand_back_to_module, module, filled, replaced))


def _set_fields(record: Any, fields: Mapping[str, Any]) -> None:
    for name, value in fields.items():
        # A frozen dataclass takes them only so.
        object.__setattr__(record, name, value)


def _update(live: MutableMapping[Any, Any], entries: Mapping[Any, Any]) -> None:
    for key in [key for key in live if key not in entries]:
        del live[key]
    for key, value in entries.items():
        if live.get(key, _ABSENT) is not value:
            live[key] = value
