"""What `save_pretrained` would write for a transformers model or a PEFT model."""

from __future__ import annotations

import copy
import os
import pathlib
import tempfile
from typing import Any, NamedTuple

from .. import _core
from .._arrays.frameworks import is_instance, is_module, is_torch
from .._arrays.targets import local_identity
from .._errors import UnsupportedError
from .pretrained import built_class, is_pretrained
from .wrappers import innermost


class Files(NamedTuple):
    """As `internal::ModelFiles`."""

    texts: dict[str, bytes]
    stem: str = "model"


def is_peft(model: Any) -> bool:
    return is_instance(model, "peft", "PeftModel")


def model_of(state: Any) -> Any:
    """The model within its wrappers; None if `state` is no such model."""
    model = innermost(state) if is_module(state) else None
    return model if is_pretrained(model) or is_peft(model) else None


def lacks_config(model: Any, folder: str) -> bool:
    """Whether the folder needs the config of a model whose state dict is saved as it is."""
    is_plain = is_pretrained(model) and getattr(model, "hf_quantizer", None) is None
    return is_plain and not _core.path_exists(os.path.join(folder, "config.json"))


def _adapter_of(model: Any) -> str:
    if len(model.peft_config) != 1:
        raise UnsupportedError(
            f"the model has the adapters {list(model.peft_config)}, and a folder holds one"
        )
    return str(next(iter(model.peft_config)))


def tensors_of(model: Any, state: dict[str, Any]) -> dict[str, Any]:
    """Those of the unwrapped `state` that the folder holds."""
    if is_peft(model):
        import peft

        kept: dict[str, Any] = peft.get_peft_model_state_dict(model, state, _adapter_of(model))
    else:
        dropped = set(model._keys_to_ignore_on_save or ())
        for name, source in getattr(model, "all_tied_weights_keys", {}).items():
            both = name in state and source in state and source not in dropped
            if both and local_identity(state[name]) == local_identity(state[source]):
                dropped.add(name)
        kept = {name: value for name, value in state.items() if name not in dropped}
    if others := [name for name, value in kept.items() if not is_torch(value)]:
        raise UnsupportedError(f"safetensors holds only tensors, so not the model's {others}")
    return kept


def as_stored(model: Any, views: dict[str, _core.View]) -> dict[str, _core.View]:
    """The tensors with the names and the arrangement that the model's files have."""
    from .conversion_rules import revert

    return views if is_peft(model) else revert(model, views)


def _write_config(model: Any, folder: str) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.architectures = [built_class(model).__name__]
    if getattr(model, "_auto_class", None) is not None:
        from transformers.dynamic_module_utils import custom_object_save

        custom_object_save(object.__new__(built_class(model)), folder, config=config)
    config.save_pretrained(folder)
    if model.can_generate() and model.generation_config is not None:
        model.generation_config.save_pretrained(folder)


def _write_adapter_config(model: Any, folder: str) -> None:
    config = copy.deepcopy(model.peft_config[_adapter_of(model)])
    config.inference_mode = True
    base = built_class(model.get_base_model())
    mapping = {"base_model_class": base.__name__, "parent_library": base.__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else mapping)


def files_of(model: Any) -> Files:
    """The configs, and the model's code if it is not transformers' own."""
    with tempfile.TemporaryDirectory() as folder:
        (_write_adapter_config if is_peft(model) else _write_config)(model, folder)
        paths = [path for path in pathlib.Path(folder).rglob("*") if path.is_file()]
        texts = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
    return Files(texts, "adapter_model" if is_peft(model) else "model")
