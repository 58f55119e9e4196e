"""Runs the installed transformers' own rules for a model's names, on views in place of tensors."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from .. import _core
from .._errors import UnsupportedError, warn
from .pretrained import Models, built_class, is_pretrained
from .stand_ins import Experts, StandIn


class _Unwrapped:
    """Shows a model as it was built, since rules are chosen by paths and by names of classes."""

    def __init__(self, model: Any) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def named_modules(self) -> Iterator[tuple[str, Any]]:
        for path, module in self._model.named_modules():
            if not is_pretrained(module):
                continue
            shown: Any = object.__new__(built_class(module))
            vars(shown).update(vars(module))
            yield _core.unwrapped_name(f"{path}.")[:-1], shown


class _Input(NamedTuple):
    position: int
    family: _core.Family
    pattern: str


class _Translation:
    def __init__(self, matcher: _core.Matcher, loading: Any) -> None:
        self.renamed: list[tuple[int, str]] = []
        self.made: list[tuple[str, _core.View, list[int]]] = []
        self.failures: dict[str, str] = {}
        self._matcher = matcher
        self._loading = loading
        self._families = matcher.families()
        self._wanted = matcher.plain_names()

    def add(self, path: str, model: Any, rules: list[Any]) -> None:
        """Takes the steps of `from_pretrained`, for the names that begin with `path`."""
        loading, prefix = self._loading, model.base_model_prefix
        renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
        by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
        wanted = {name[len(path) :]: True for name in self._wanted if name.startswith(path)}
        positions = {
            family.first_name[len(path) :]: position
            for position, family in enumerate(self._families)
            if family.first_name.startswith(path)
        }
        inputs: dict[str, list[_Input]] = {}
        # Some rules keep state from one name to the next, so the order matters.
        for name in sorted(positions, key=loading.dot_natural_key):
            new, pattern = loading.rename_source_key(name, renamings, converters, prefix, wanted)
            if new not in wanted:
                new, pattern = loading.rename_source_key(name, [], [], prefix, wanted)
            family = self._families[positions[name]]
            if pattern is not None and _is_left_to_matcher(by_pattern[pattern], family, new):
                new, pattern = new.rpartition("experts.")[0] + name[name.rfind("experts.") :], None
            if pattern is not None:
                inputs.setdefault(new, []).append(_Input(positions[name], family, pattern))
            elif new != name:
                self.renamed.append((positions[name], path + new))
        for name, group in inputs.items():
            try:
                made = self._convert(name, by_pattern[group[0].pattern], group, model)
            except Exception as error:
                source = group[0].family.first_name
                self.failures[path + name] = f"{name!r} cannot be made of {source!r}: {error}"
                continue
            sources = [one.position for one in group]
            self.made += [(path + key, view, sources) for key, view in made.items()]

    def _convert(
        self, name: str, rule: Any, inputs: list[_Input], model: Any
    ) -> dict[str, _core.View]:
        first = rule.operations[0]
        stacks = isinstance(first, self._loading.MergeModulelist) and first.dim == 0
        converter = copy.deepcopy(rule)
        for position, family, pattern in inputs:
            if family.as_stored:
                raise UnsupportedError("it is quantized, and cannot be rearranged as it is stored")
            tensors: list[StandIn]
            if stacks and sum(other.pattern == pattern for other in inputs) == 1:
                tensors = [Experts(self._matcher.stacked(position))]
            else:
                tensors = [StandIn(view) for view in self._matcher.members(position)]
            for tensor in tensors:
                converter.add_tensor(name, family.first_name, pattern, tensor)
        made = converter.convert(name, model=model, config=model.config)
        return {key: (t[0] if isinstance(t, list) else t).made for key, t in made.items()}


def _is_left_to_matcher(rule: Any, family: _core.Family, name: str) -> bool:
    """Whether the rule is only to move these experts, since the matcher rearranges them better.

    It knows where codes may be cut, and tells a transposed tensor even if that is square.
    """
    guesses = all(getattr(operation, "check_dims", False) for operation in rule.operations)
    return "experts." in name and "experts." in family.first_name and (guesses or family.as_stored)


def translate(matcher: _core.Matcher, models: Models) -> None:
    """Offers the matcher the names and tensors that the models' rules give."""
    try:
        from transformers import core_model_loading
        from transformers.conversion_mapping import get_model_conversion_mapping
    except ImportError:
        # Versions before 5 have no such rules.
        return
    translation = _Translation(matcher, core_model_loading)
    try:
        for path, model in models:
            unwrapped: Any = _Unwrapped(model)
            translation.add(path, model, get_model_conversion_mapping(unwrapped))
    except (AttributeError, TypeError) as error:
        # These functions are internal to transformers, so another version may differ.
        warn([f"the installed transformers' rules for names could not be applied: {error!r}"])
        return
    matcher.try_translation(translation.renamed, translation.made, translation.failures)


def revert(model: Any, views: dict[str, _core.View]) -> dict[str, _core.View]:
    """Makes of a model's tensors those that `save_pretrained` would write."""
    try:
        from transformers.core_model_loading import revert_weight_conversion
    except ImportError:
        return views
    unwrapped: Any = _Unwrapped(model)
    stand_ins: dict[str, Any] = {name: StandIn(view) for name, view in views.items()}
    try:
        stored: dict[str, Any] = revert_weight_conversion(unwrapped, stand_ins)
    except (AttributeError, TypeError) as error:
        raise UnsupportedError(
            f"the installed transformers' rules for saving a {built_class(model).__name__} cannot "
            f"be applied to views ({error}); save its state_dict() with config_from instead"
        ) from error
    return {name: tensor.made for name, tensor in stored.items()}
