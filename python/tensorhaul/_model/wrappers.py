"""What DDP, torch.compile and activation checkpointing do to a module."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from .. import _core
from .._arrays.frameworks import is_instance

_INSERTED = re.compile(f"(?<![^.])({'|'.join(map(re.escape, _core.inserted_parts()))})")


def is_ddp(module: Any) -> bool:
    return is_instance(module, "torch.nn.parallel", "DistributedDataParallel")


def _is_parallel(module: Any) -> bool:
    return is_ddp(module) or is_instance(module, "torch.nn", "DataParallel")


def innermost(module: Any) -> Any:
    """The module within its wrappers."""
    while inner := [
        child
        for key, child in module.named_children()
        if _is_parallel(module) or _INSERTED.fullmatch(f"{key}.")
    ]:
        module = inner[0]
    return module


def unwrapped_state(module: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """A module's state under the names that it has without wrappers, as in `get_state_dict`."""
    names = [_INSERTED.sub("", name) for name in state]
    if any("module." in name for name in names):
        wrappers = [path for path, inner in module.named_modules() if _is_parallel(inner)]
        for path in reversed(wrappers):
            prefix = _INSERTED.sub("", f"{path}.".lstrip("."))
            names = [
                prefix + name[len(prefix) :].removeprefix("module.")
                if name.startswith(prefix)
                else name
                for name in names
            ]
    return dict(zip(names, state.values(), strict=True))
