"""What transformers' models say about their own tensors. Nothing here imports transformers."""

from __future__ import annotations

import contextlib
import copy
import json
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from .. import _core
from .._arrays.frameworks import is_instance

# Each model with its unwrapped path, which ends in a dot or is empty.
Models: TypeAlias = Sequence[tuple[str, Any]]


def is_pretrained(module: Any) -> bool:
    return is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def built_class(module: Any) -> type:
    """Its class, or the one that FSDP2 or a parametrization has made a subclass of."""
    return next(c for c in type(module).__mro__ if not c.__module__.startswith("torch."))


def outermost(modules: Iterable[tuple[str, Any]]) -> Models:
    """The transformers models within these modules, without their sub-models."""
    found: list[tuple[str, Any]] = []
    for path, module in modules:
        if is_pretrained(module):
            found.append((_core.unwrapped_name(path), module))
        else:
            found += outermost((f"{path}{key}.", child) for key, child in module.named_children())
    return found


def sizes_of(models: Models) -> str:
    """The plain settings of the only model's config, as JSON; else empty."""
    if len(models) != 1:
        return ""
    config = models[0][1].config
    rope = getattr(config, "rope_parameters", None)
    settings = {**vars(config), **(rope if isinstance(rope, dict) else {})}
    plain = {key: value for key, value in settings.items() if isinstance(value, int | float)}
    return json.dumps(plain | {"model_type": config.model_type})


def _matching(names: Iterable[str], path: str, patterns: Iterable[str] | None) -> list[str]:
    if not patterns:
        return []
    search = re.compile("|".join(f"({pattern})" for pattern in patterns)).search
    plain = ((name, _core.unwrapped_name(name)) for name in names)
    return [name for name, own in plain if own.startswith(path) and search(own[len(path) :])]


def _unsaved_buffers(model: Any) -> set[str]:
    """Patterns for the buffers that older versions saved, and maybe in another place."""
    return {
        rf"(^|\.){re.escape(_core.unwrapped_name(f'{path}.').split('.')[-2])}\.{re.escape(key)}$"
        for path, module in model.named_modules()
        for key in module._non_persistent_buffers_set
        if path and _core.unwrapped_name(f"{path}.")
    }


def excused(
    models: Models, missing: Sequence[str], list_unexpected: Callable[[], list[str]]
) -> tuple[list[str], list[str]]:
    """The missing and unexpected names that the models ignore; and the trainable among them."""
    names: list[str] = []
    trainable: list[str] = []
    unexpected = list_unexpected() if models else []
    for path, model in models:
        if absent := _matching(missing, path, model._keys_to_ignore_on_load_missing):
            learned = {
                _core.unwrapped_name(path + name)
                for name, parameter in model.named_parameters()
                if parameter.requires_grad and name not in (model._keys_to_ignore_on_save or ())
            }
            names += absent
            trainable += [name for name in absent if _core.unwrapped_name(name) in learned]
        if unexpected:
            patterns = _unsaved_buffers(model).union(model._keys_to_ignore_on_load_unexpected or ())
            names += _matching(unexpected, path, patterns)
    return names, trainable


def has_derived_adapters(models: Models) -> bool:
    """Whether PEFT has made an adapter's first values, as in PiSSA or DoRA, from the base's."""
    return any(
        getattr(config, "use_dora", False)
        or getattr(config, "trainable_token_indices", None)
        or getattr(config, "init_lora_weights", True) not in (True, False, "gaussian", "orthogonal")
        for _, model in models
        for config in vars(model).get("peft_config", {}).values()
    )


def unset_rotary_buffers(models: Models) -> list[str]:
    """The rotary frequencies that are not those of the config, as `to_empty` leaves them."""
    names = []
    for path, model in models:
        for inner, module in model.named_modules():
            held = module._buffers.get("original_inv_freq")
            if held is None or held.is_meta or module._parameters or module._modules:
                continue
            probe = copy.copy(module)
            probe._buffers = {key: held.cpu().clone() for key in ("inv_freq", "original_inv_freq")}
            # A model with code of its own may fail here, and then nothing is known.
            with contextlib.suppress(Exception):
                model._init_weights(probe)
            if not probe.original_inv_freq.allclose(held.cpu(), 0.02, 1e-7):
                names.append(f"{path}{inner}.inv_freq")
    return names
