"""What a save is to write, in the form that the core takes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from .. import _core
from .._api.arguments import DTypeLike, Path, Size, anchored, byte_count, checked_path, dtype_name
from .._arrays.held import Copies, HeldArrays
from .._errors import InvalidArgumentError, WrongTypeError
from .._model import export
from .._pickled.values import Node, describe_tree
from .survey import Survey


@dataclass
class Request:
    """The arguments of `save`."""

    state: Any
    path: str
    dtype: DTypeLike | None = None
    config_from: Path | None = None
    metadata: Mapping[str, str] | None = None
    max_shard_size: Size = "5GB"
    threads: int | None = None
    format: _core.Format = _core.Format.DCP

    @property
    def is_model_folder(self) -> bool:
        return _core.is_model_folder(self.path, self.format)

    def prepare(
        self,
        tree: Any,
        survey: Survey,
        copies: Mapping[Hashable, Copies] | None = None,
        *,
        is_collective: bool = False,
        writes_files: bool = True,
    ) -> tuple[_core.SaveInput, HeldArrays]:
        """`tree` stands for the state. Only a rank that `writes_files` needs the model's config."""
        if self.dtype is not None and survey.has_optimizer:
            raise InvalidArgumentError(
                "dtype would round the optimizer's state, so the run could not resume; "
                "save the model alone"
            )
        dtype = None if self.dtype is None else dtype_name(self.dtype)
        only_tensors = self.format is _core.Format.SAFETENSORS
        model = export.model_of(self.state) if self.is_model_folder else None
        exports = model is not None and (is_collective or (dtype or self.config_from) is not None)
        if exports:
            tree = export.tensors_of(model, survey.unwrapped_state_of(self.state))
        described, leaves = describe_tree(tree, arrays_are_tensors=only_tensors)
        held = HeldArrays(copies)
        views = [held.view(name, leaf, is_collective) for name, leaf in leaves]
        files = export.Files({})
        if exports:
            stored = export.as_stored(model, dict(zip(tree, views, strict=True)))
            views = list(stored.values())
            items = [(name, Node("tensor", [], str(i))) for i, name in enumerate(stored)]
            described = Node("dict", [part for item in items for part in item])
            if writes_files:
                files = export.files_of(model)
        elif model is not None and model is self.state and export.lacks_config(model, self.path):
            # The caller asked only for the weights, so a config that cannot be saved is left out.
            with contextlib.suppress(Exception):
                files = export.files_of(model)
        held.wait_for_devices()
        numbered = [(str(number), view) for number, view in enumerate(views)]
        cores = [one.core for one in held.all]
        options = self._options(dtype, exports and export.is_peft(model))
        return _core.SaveInput(described, numbered, cores, self.path, options, *files), held

    def _options(self, dtype: str | None, is_adapter: bool) -> _core.SaveOptions:
        metadata = dict(self.metadata or {})
        if not all(isinstance(text, str) for item in metadata.items() for text in item):
            raise WrongTypeError(f"metadata maps strings to strings, unlike {metadata!r}")
        base = None
        if self.config_from is not None:
            base = anchored(checked_path(self.config_from, "config_from"))
        # PEFT cannot read an adapter in several files.
        size = sys.maxsize if is_adapter else byte_count(self.max_shard_size)
        return _core.SaveOptions(self.format, metadata, size, dtype, base)
