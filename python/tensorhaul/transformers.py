"""Builds a transformers model from a checkpoint of any format."""

from __future__ import annotations

import contextlib
import copy
import os
import pathlib
import re
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import torch
import transformers

from . import _core
from ._api.arguments import BlockSize, Path, is_url, joined, source_options
from ._api.checkpoint import LazyTensor, open_core
from ._errors import InvalidArgumentError, NotFoundError

__all__ = ["from_pretrained"]

# A config would take these as its own settings.
_LOADER_KEYWORDS = ("dtype", "torch_dtype", "quantization_config", "distributed_config")


class _Weight(LazyTensor):
    """Dequantizes to the model's dtype, since a cast from the checkpoint's would round twice."""

    def __init__(
        self,
        checkpoint: _core.Checkpoint,
        name: str,
        threads: int | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__(checkpoint, name, "torch", threads)
        self._index_dtype = dtype if self.scheme else None

    def is_floating_point(self) -> bool:
        return bool(self.dtype.is_floating_point)


def _lack_of_config(path: Path) -> NotFoundError:
    return NotFoundError(f"{_core.shown_path(path)}: there is no config.json with it; pass config=")


def _config_folder(path: Path) -> pathlib.Path:
    given = pathlib.Path(path)
    folder = given.parent if given.is_file() else given
    if not (folder / "config.json").is_file():
        raise _lack_of_config(path)
    return folder


@contextlib.contextmanager
def _local_configs(checkpoint: _core.Checkpoint, path: Path) -> Iterator[pathlib.Path]:
    """transformers reads no URL, so it gets copies of the checkpoint's small files."""
    if not is_url(path):
        yield _config_folder(path)
        return
    base = re.sub(r"/config\.json(?=$|\?)", "", os.fspath(path))
    with tempfile.TemporaryDirectory() as folder:
        for name in "config.json", "generation_config.json":
            if path == checkpoint.config_path:
                text = _core.read_beside_config(checkpoint, name)
            else:
                text = _core.read_small_file(joined(base, name))
            if text is not None:
                pathlib.Path(folder, name).write_bytes(text)
            elif name == "config.json":
                raise _lack_of_config(path)
        yield pathlib.Path(folder)


def _without_quantization(config: Any) -> Any:
    vars(config).pop("quantization_config", None)
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            _without_quantization(value)
    return config


def _model_class(config: Any, path: Path) -> Any:
    for name in config.architectures or ():
        # FSDP2 puts its own name before that of a class that it has sharded.
        if found := getattr(
            transformers, name, getattr(transformers, name.removeprefix("FSDP"), None)
        ):
            return found
    raise InvalidArgumentError(
        f"{path}: the config's architectures, {config.architectures}, name no class of "
        "transformers; pass model_class="
    )


def _wide_dtype(dtype: Any, config: Any) -> torch.dtype | None:
    dtype = dtype.get("") if isinstance(dtype, Mapping) else dtype
    dtype = config.dtype if dtype in (None, "auto") else dtype
    dtype = getattr(torch, dtype, None) if isinstance(dtype, str) else dtype
    wide = torch.bfloat16, torch.float16, torch.float32, torch.float64
    return dtype if dtype in wide else None


def from_pretrained(
    path: Path,
    *,
    model_class: Any = None,
    config: Any = None,
    select: str | None = None,
    verify: bool = True,
    threads: int | None = None,
    weights: Path | None = None,
    variant: str | None = None,
    block_size: BlockSize = None,
    **kwargs: Any,
) -> Any:
    """The model, dequantized, and sharded if `distributed_config` says so.

    `config` is a config or a folder with one, and by default the one beside the checkpoint.
    `model_class` is a concrete class, and by default the one that the config names. `select` names
    the subtree that holds the model. Other keywords are those of `open`, or of the class's own
    `from_pretrained`.
    """
    options = source_options(weights, variant, block_size, verify)
    checkpoint = open_core(path, options, True, threads)
    if select:
        checkpoint = _core.subtree(checkpoint, select)
    if isinstance(config, transformers.PreTrainedConfig):
        config = copy.deepcopy(config)
    else:
        source = (checkpoint.config_path or path) if config is None else config
        # Keywords that are settings of the config change it, as in transformers.
        own = {key: kwargs.pop(key) for key in _LOADER_KEYWORDS if key in kwargs}
        with _local_configs(checkpoint, source) as folder:
            config, kwargs = transformers.AutoConfig.from_pretrained(
                folder, return_unused_kwargs=True, **kwargs
            )
            own = {k: v for k, v in kwargs.items() if k not in ("name_or_path", "_from_auto")} | own
            if "generation_config" not in own and (folder / "generation_config.json").is_file():
                own["generation_config"] = transformers.GenerationConfig.from_pretrained(folder)
        kwargs = own
    read_as = _wide_dtype(kwargs.get("dtype", kwargs.get("torch_dtype")), config)
    state = {name: _Weight(checkpoint, name, threads, read_as) for name in checkpoint.names()}
    model_class = model_class or _model_class(config, checkpoint.path)
    return model_class.from_pretrained(
        None, config=_without_quantization(config), state_dict=state, **kwargs
    )
