"""Dotted names for the leaves of nested containers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ._errors import InvalidArgumentError, WrongTypeError


def _leaves(node: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(node, Mapping | list | tuple):
        for key, child in node.items() if isinstance(node, Mapping) else enumerate(node):
            yield from _leaves(child, f"{name}{key}.")
    else:
        yield name[:-1], node


def flatten(tree: Any) -> dict[str, Any]:
    """The leaves of a module's state or of nested dicts and lists, by dotted name."""
    if hasattr(tree, "state_dict"):
        tree = tree.state_dict()
    if not isinstance(tree, Mapping):
        raise WrongTypeError(f"expected a module or a dict of tensors, not a {type(tree).__name__}")
    flat: dict[str, Any] = {}
    for name, leaf in _leaves(tree, ""):
        if name in flat:
            raise InvalidArgumentError(f"two entries have the dotted name {name!r}")
        flat[name] = leaf
    return flat
