"""Objects that are saved as their state, and values that belong to one rank."""

from __future__ import annotations

import random
import sys
from typing import Any

from .._arrays.frameworks import is_instance
from .._pickled.opaque import Opaque


class PerRank:
    """Marks a value that differs from rank to rank, such as a random generator or a data loader.

    Each rank's own is saved, and `restore` gives it back in `value`.
    """

    def __init__(self, value: Any) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"PerRank({self.value!r})"


def per_rank_key(rank: int, ranks: int) -> str:
    """A PerRank is stored as a dict, to which each rank adds this key."""
    return f"rank_{rank}_of_{ranks}"


def has_state_dict(value: Any) -> bool:
    return not isinstance(value, Opaque | type) and callable(getattr(value, "state_dict", None))


def is_optimizer(value: Any, state: Any) -> bool:
    """Whether it is one of torch's optimizers, and its state has the usual form."""
    usual = isinstance(state, dict) and "state" in state and "param_groups" in state
    return usual and is_instance(value, "torch.optim", "Optimizer")


def _generator_methods(value: Any) -> tuple[Any, Any] | None:
    """What gets and what sets the state of a random generator."""
    if value is random or isinstance(value, random.Random):
        return value.getstate, value.setstate
    if is_instance(value, "numpy.random", "Generator"):
        bits = value.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    is_numpys = value is not None and value is sys.modules.get("numpy.random")
    if is_numpys or is_instance(value, "numpy.random", "RandomState"):
        return value.get_state, value.set_state
    return (value.get_state, value.set_state) if is_instance(value, "torch", "Generator") else None


def is_stateful(value: Any) -> bool:
    return has_state_dict(value) or _generator_methods(value) is not None


def get_state(value: Any) -> Any:
    methods = _generator_methods(value)
    return value.state_dict() if methods is None else methods[0]()


def state_setter(value: Any) -> Any:
    """None if the object cannot take a state."""
    methods = _generator_methods(value)
    return getattr(value, "load_state_dict", None) if methods is None else methods[1]
