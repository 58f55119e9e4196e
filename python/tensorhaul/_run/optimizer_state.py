"""Builds an optimizer's state from a checkpoint, in the sharding that its parameters have now."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from .. import _core
from .._arrays import frameworks
from .._errors import InvalidArgumentError, listed
from .._pickled.opaque import Opaque
from .saved import MOMENTS, Saved, SavedTensor
from .survey import parameters_of

_LISTS = ("params", "param_names")


def _as_state_dict(pickled: dict[str, Any], source: Saved) -> dict[str, Any]:
    """An optimizer that was pickled whole has its parameters themselves as keys."""
    indices: dict[Any, int] = {}

    def index(parameter: SavedTensor) -> int:
        return indices.setdefault(source.identity(parameter), len(indices))

    groups = [g | {"params": list(map(index, g["params"]))} for g in pickled["param_groups"]]
    return {"state": {index(p): own for p, own in pickled["state"].items()}, "param_groups": groups}


class OptimizerState:
    """No step is taken, so a parameter with no saved state gets none.

    `restored(live, saved, path)` gives the new value for one that is not the optimizer's own kind.
    """

    def __init__(
        self,
        optimizer: Any,
        live: dict[str, Any],
        names: list[str] | None,
        source: Saved,
        saved: Any,
        path: str,
        restored: Callable[[Any, Any, str], Any],
    ) -> None:
        self.missing: list[str] = []
        self._optimizer = optimizer
        self._source = source
        self._path = path
        if isinstance(saved, Opaque) and "param_groups" in (saved.state or ()):
            saved = _as_state_dict(saved.state, source)
        if not isinstance(saved, Mapping) or not isinstance(saved.get("param_groups"), list):
            raise self._misfit("what is saved for it is no optimizer's state")
        self._check_kind(saved["param_groups"])
        keys = self._saved_keys(live["param_groups"], saved["param_groups"], names)
        states = {str(key): own for key, own in saved.get("state", {}).items()}
        indices = [index for group in live["param_groups"] for index in group["params"]]
        self._parameters = dict(zip(indices, parameters_of(optimizer), strict=True))
        own_state = {
            index: self._state_of(self._parameters[index], states.pop(key), f"{path}state.{key}.")
            for index, key in zip(indices, keys, strict=True)
            if key in states
        }
        self.claimed = [f"{path}state.{key}" for key in keys]
        members = {str(key) for group in saved["param_groups"] for key in group["params"]}
        self.unused = [f"{path}state.{key}" for key in states if key in members]
        for key, own in states.items():
            if key not in members:
                if key.isdecimal():
                    raise self._misfit(f"its saved state {key} belongs to none of its parameters")
                own_state[key] = source.new(own, f"{path}state.{key}.")
        groups = [
            group
            | {
                key: restored(group.get(key), value, f"{path}param_groups.{number}.{key}.")
                for key, value in theirs.items()
                if key not in _LISTS
            }
            for number, (group, theirs) in enumerate(
                zip(live["param_groups"], saved["param_groups"], strict=True)
            )
        ]
        self._state: dict[str, Any] = {"state": own_state, "param_groups": groups}
        for key in (live.keys() | saved.keys()) - self._state.keys():
            if key in saved:
                self._state[key] = restored(live.get(key), saved[key], f"{path}{key}.")
            else:
                self.missing.append(f"{path}{key}")

    def _misfit(self, cause: str) -> Exception:
        who = f"the optimizer {self._path[:-1]!r}" if self._path else "the optimizer"
        return InvalidArgumentError(f"{self._source.checkpoint.path}: {who} does not fit: {cause}")

    def _check_kind(self, groups: list[Any]) -> None:
        """Each release of torch adds switches, so only the other settings tell the kind."""
        defaults = self._optimizer.defaults
        settings = {key for key in defaults if not isinstance(defaults[key], bool | None)}
        if lacking := sorted({key for group in groups for key in settings - group.keys()}):
            kind = type(self._optimizer).__name__
            raise self._misfit(f"it is a {kind}, and the saved one has no {listed(lacking)}")

    def _saved_keys(
        self, groups: list[Any], saved: list[Any], names: list[str] | None
    ) -> list[str]:
        """Each parameter's key: by its name if both sides have names, and else by its position."""
        if len(groups) != len(saved):
            raise self._misfit(f"it has {len(groups)} parameter groups, and {len(saved)} are saved")
        keys: list[str] = []
        for number, (group, theirs) in enumerate(zip(groups, saved, strict=True)):
            members, count = theirs["params"], len(group["params"])
            if names is None or not all(isinstance(key, str) for key in members):
                if len(members) != count:
                    raise self._misfit(
                        f"its group {number} has {count} parameters, and {len(members)} are saved"
                    )
                keys += map(str, members)
                continue
            spellings = {_core.unwrapped_name(key): key for key in members} | {
                k: k for k in members
            }
            for name in names[len(keys) : len(keys) + count]:
                found = spellings.get(name) or spellings.get(_core.unwrapped_name(name))
                if found is None:
                    self.missing.append(f"{self._path}param_groups.{number}.params.{name}")
                keys.append(found or name)
        return keys

    def _state_of(self, parameter: Any, saved: Any, path: str) -> Any:
        if not isinstance(saved, Mapping):
            return self._source.new(saved, path)
        live = self._optimizer.state.get(parameter, {})
        return {
            key: self._source.into(
                self._tensor_for(parameter, key, value, live.get(key), path), value
            )
            if isinstance(value, SavedTensor)
            else self._source.new(value, f"{path}{key}.", live.get(key))
            for key, value in saved.items()
        }

    def _tensor_for(
        self, parameter: Any, key: str, saved: SavedTensor, live: Any, path: str
    ) -> Any:
        import torch

        shape, dtype = self._source.shape_of(saved), self._source.dtype_of(saved)
        is_torchs = type(self._optimizer).__module__.startswith("torch.optim")
        is_moment = key != "step" and shape == tuple(parameter.shape)
        # torch's own optimizers compute in the parameter's dtype. Others may keep float32 masters.
        if is_moment and is_torchs and dtype.is_floating_point:
            dtype = parameter.dtype
        if frameworks.is_torch(live) and (tuple(live.shape), live.dtype) == (shape, dtype):
            return live
        if is_moment:
            return torch.empty_like(parameter.detach(), dtype=dtype)
        if not shape:
            return torch.empty((), dtype=dtype, device="cpu")
        if is_torchs and key in MOMENTS:
            raise self._misfit(
                f"{path}{key} has shape {list(shape)}, and its parameter {list(parameter.shape)}"
            )
        return parameter.detach().new_empty(shape, dtype=dtype)

    def load(self) -> None:
        built = {
            index: dict(own)
            for index, own in self._state["state"].items()
            if index in self._parameters and isinstance(own, dict)
        }
        self._optimizer.load_state_dict(self._state)
        # load_state_dict casts every tensor but the step to its parameter's dtype.
        for index, own in built.items():
            loaded = self._optimizer.state[self._parameters[index]]
            for key, tensor in own.items():
                now = loaded.get(key)
                if (
                    frameworks.is_torch(now)
                    and frameworks.is_torch(tensor)
                    and key != "step"
                    and now.dtype != tensor.dtype
                ):
                    loaded[key] = tensor.to(now.device)
