"""The ties that transformers' configs declare, which a model or a checkpoint may not keep."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import _core
from .._arrays.frameworks import is_dtensor
from .._arrays.state_walk import Tree
from .._arrays.targets import Parameter, identity
from .pretrained import Models


def _ties_regardless(model: Any) -> bool:
    """Whether the model ties its head even if its config is told not to, as T5 does."""
    config = model.config
    if not getattr(config, "is_encoder_decoder", False) or config.sub_configs:
        return False
    return bool(getattr(type(config)(tie_word_embeddings=False), "tie_word_embeddings", False))


def _is_parameter(model: Any, name: str) -> bool:
    module, _, attribute = name.rpartition(".")
    return attribute in model.get_submodule(module)._parameters


class DeclaredTies:
    def __init__(self, tree: Tree, models: Models) -> None:
        # For each unwrapped name, the one that it is tied to.
        self._declared: dict[str, str] = {}
        # The ties that can be made or undone: no wrapper or sharding holds their parameters.
        self._free: dict[str, tuple[Any, str, str]] = {}
        self._separable: set[str] = set()
        for path, model in models:
            ties = getattr(model, "all_tied_weights_keys", {})
            if getattr(model.config, "tie_word_embeddings", None) is False:
                # The user may have untied the head since the model was built.
                ties = {name: to for name, to in ties.items() if name != "lm_head.weight"}
            self._declared |= {path + name: path + to for name, to in ties.items()}
            is_bare = any(model is module for _, module in tree.modules)
            for name, to in ties.items() if is_bare else ():
                pair = [tree.arrays.get(path + key) for key in (name, to)]
                plain = not any(array is None or is_dtensor(array) for array in pair)
                if plain and _is_parameter(model, name) and _is_parameter(model, to):
                    self._free[path + name] = model, name, to
            if "lm_head.weight" in ties and is_bare and _ties_regardless(model):
                self._separable.add(f"{path}lm_head.weight")

    def noted(self, parameter: Parameter) -> Parameter:
        if not self._declared:
            return parameter
        # PEFT's trainable copy of a head starts with the head's values.
        name = _core.name_in_base_model(parameter.name)
        if name not in self._declared:
            return parameter
        separable = parameter.name in self._free and name in self._separable
        return parameter._replace(tied_to=self._declared[name], separable=separable)

    def rearrange(self, borrowed: Sequence[str], separated: Sequence[str]) -> bool:
        """Unties the separated, and makes the ties of meta tensors again. True if it did any."""
        changed = False
        for key, (model, name, to) in self._free.items():
            own, other = model.get_parameter(name), model.get_parameter(to)
            if key in separated:
                new = type(own)(own.new_empty(own.shape), own.requires_grad)
            elif own is not other and own.is_meta and other.is_meta:
                # accelerate's way to build a model leaves two objects with one memory.
                if key not in borrowed and identity(own) != identity(other):
                    continue
                new = other
            else:
                continue
            module, _, attribute = name.rpartition(".")
            model.get_submodule(module)._parameters[attribute] = new
            changed = True
        return changed
