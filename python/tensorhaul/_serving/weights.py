"""A checkpoint as the stream of named tensors that a server's model takes."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from .. import _core
from .._api.arguments import checked_path, is_url, layout_option, pattern_list, source_options
from .._arrays.deferred import DeferredTensor, PartReader
from .._arrays.read_ahead import ReadAhead
from .._errors import InvalidArgumentError, WrongTypeError, listed
from .._model.export import as_stored


@dataclasses.dataclass(frozen=True)
class Options:
    """`path` is where the weights lie, if not with the config. The rest are as for `convert`."""

    path: str | None = None
    select: str | None = None
    layout: str | None = None
    merge_lora: str | None = None
    rename: Any = None
    exclude: Any = None
    experts: str | None = None
    weights: str | None = None
    variant: str | None = None
    verify: bool = True
    threads: int | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Options:
        """Checks what a user has typed as JSON."""
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := sorted(given.keys() - known):
            raise InvalidArgumentError(
                f"there is no option {listed(unknown)}; there are {listed(known, len(known))}"
            )
        patterns = str, list, dict
        kinds = {"verify": (bool,), "threads": (int,), "rename": patterns, "exclude": (str, list)}
        for key, value in given.items():
            if value is not None and type(value) not in (wanted := kinds.get(key, (str,))):
                names = " or ".join(kind.__name__ for kind in wanted)
                raise WrongTypeError(f"the option {key!r} takes a {names}, not {value!r}")
        return cls(**{key: value for key, value in given.items() if value is not None})

    @property
    def changes_tensors(self) -> bool:
        return any((self.path, self.select, self.layout, self.rename, self.exclude, self.experts))

    @property
    def source(self) -> _core.SourceOptions:
        return source_options(self.weights, self.variant, None, self.verify)


def _as_published(checkpoint: _core.Checkpoint, config: Any) -> _core.Checkpoint:
    """A run has experts as transformers 5 fuses them, but servers know the published ones."""
    names = checkpoint.names()
    if not any(name.endswith("experts.gate_up_proj") for name in names):
        return checkpoint
    import transformers

    kind = getattr(transformers, next(iter(config.architectures or ()), ""), None)
    if kind is None or not isinstance(config, kind.config_class):
        return checkpoint
    with torch.device("meta"):
        model = kind(copy.deepcopy(config))
    if not model.state_dict().keys() >= set(names):
        return checkpoint
    stored = as_stored(model, {name: _core.View(checkpoint, name) for name in names})
    # Servers take a module's tensors together.
    return _core.compose(sorted(stored.items(), key=lambda item: _natural(item[0])))


def _natural(name: str) -> list[tuple[int, str]]:
    return [(int(part), "") if part.isdecimal() else (-1, part) for part in name.split(".")]


class Weights:
    """What `convert` would write, with each tensor deferred. `model` is the config's folder."""

    def __init__(
        self,
        model: str,
        options: Options,
        dtype: torch.dtype,
        served: _core.ServedModel,
        run_config: Any = None,
    ) -> None:
        """`run_config` is transformers' config, if the tensors may be a state dict of its model."""
        path = checked_path(model if options.path is None else options.path)
        convert = _core.ConvertOptions()
        convert.source = options.source
        convert.select = options.select or ""
        convert.layout = layout_option(options.layout)
        convert.rename = pattern_list(options.rename)
        convert.exclude = pattern_list(options.exclude)
        if options.path is not None:
            convert.config_from = model
        if options.merge_lora is not None:
            convert.merge_lora = checked_path(options.merge_lora, "merge_lora")
        if options.experts is not None:
            convert.set_experts(options.experts)
        found = _core.open_to_serve(path, convert, served, options.threads)
        self.path = _core.shown_path(path)
        self.warnings = found.warnings
        if run_config is not None and options.experts is None:
            found = _as_published(found, run_config)
        self._reader = (ReadAhead if is_url(path) else PartReader)(found, options.threads, dtype)

    def __iter__(self) -> Iterator[tuple[str, DeferredTensor]]:
        return ((name, self._reader.tensor(name)) for name in self._reader.checkpoint.names())
