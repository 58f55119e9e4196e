"""Writing tensors from memory."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from .. import _core
from .._errors import WrongTypeError, warn
from .._model.export import model_of
from .._run.in_flight import process
from .._run.request import Request
from .._run.saving import Saving
from .._run.stateful import has_state_dict
from .._run.survey import Survey
from .arguments import DTypeLike, Path, Size, anchored, checked_path
from .checkpoint import Checkpoint


def _surveyed(request: Request, format: str | None, group: Any, in_background: bool) -> Survey:
    """Also settles the request's format."""
    if isinstance(request.state, Checkpoint):
        raise WrongTypeError(
            "saving an open checkpoint would lose its config and its other values; use convert, "
            "or save dict(checkpoint)"
        )
    request.format = _core.format_to_save(request.path, format)
    pickles_objects = request.format is _core.Format.TORCH and not in_background
    survey = Survey(request.state, asks_objects=not pickles_objects)
    is_run = survey.has_plain_values and (in_background or survey.is_collective(group))
    if format is None and is_run and request.is_model_folder and model_of(request.state) is None:
        request.format = _core.Format.DCP
    return survey


def _save_alone(request: Request, survey: Survey) -> list[str]:
    def state_of(value: Any) -> Any:
        return survey.state_of(value) if has_state_dict(value) else value

    if error := process.unheard_failure(is_collective=False):
        raise error
    tree = state_of(request.state)
    if request.format is not _core.Format.TORCH and type(tree) is dict:
        tree = {key: state_of(value) for key, value in tree.items()}
    given, _held = request.prepare(tree, survey)
    return given.save(request.threads).warnings


def _save_together(request: Request, survey: Survey, group: Any) -> list[str]:
    saving = Saving(request, survey, group)
    try:
        saving.start(copies=False).result()
    except BaseException:
        # After Ctrl-C the tensors may change while they are written.
        saving.abandon()
        raise
    return saving.warnings


def start_save(
    request: Request,
    format: str | None,
    group: Any,
    after_commit: Callable[[], list[str]] | None = None,
) -> Future[None]:
    # The working directory may change while it runs.
    request.path = anchored(request.path)
    survey = _surveyed(request, format, group, in_background=True)
    return Saving(request, survey, group).start(copies=True, after_commit=after_commit)


def _path_of(path: Path) -> str:
    return os.fspath(checked_path(path, "the second argument, the path,"))


def save(
    tree: Any,
    path: Path,
    format: str | None = None,
    *,
    dtype: DTypeLike | None = None,
    config_from: Path | None = None,
    group: Any = None,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: Size = "5GB",
    threads: int | None = None,
) -> None:
    """Writes a tree of tensors or arrays, or a module's state. Replaces a checkpoint atomically.

    `format` is "safetensors", "torch" or "dcp", and by default follows the path: a ".safetensors"
    file; a ".pt", ".pth", ".bin", ".pkl", ".ckpt" or ".pth.tar" file of torch.save; or else a
    Hugging Face folder. safetensors holds only tensors; the others hold any value that can be
    pickled. A module or optimizer in a dict is pickled whole for "torch", as by torch.save, and
    else counts as its state, as for dcp.save. A lazy tensor is streamed from its file.

    If the tree holds DTensors or a `PerRank`, or `group` is given, all ranks must call this. Each
    writes its own part, and an error on one is raised on all. A folder is then by default DCP if
    the tree holds more than tensors.

    `dtype` casts the floating tensors, and `config_from` names a model's folder whose config and
    tokenizer a Hugging Face folder gets. With either, or from many ranks, a transformers model is
    written as by `save_pretrained`, and keeps its own config.
    """
    request = Request(tree, _path_of(path), dtype, config_from, metadata, max_shard_size, threads)
    survey = _surveyed(request, format, group, in_background=False)
    is_pickled_alone = (
        request.format is _core.Format.TORCH and group is None and not survey.has_per_rank
    )
    if survey.is_collective(group) and not is_pickled_alone:
        warn(_save_together(request, survey, group))
    else:
        warn(_save_alone(request, survey))


def save_async(
    tree: Any,
    path: Path,
    format: str | None = None,
    *,
    dtype: DTypeLike | None = None,
    config_from: Path | None = None,
    group: Any = None,
    metadata: Mapping[str, str] | None = None,
    max_shard_size: Size = "5GB",
    threads: int | None = None,
) -> Future[None]:
    """As `save`, but it returns once the tree is copied, and the writing goes on in the background.

    It first waits for the save before it. A failure is raised on every rank by the future, or else
    by the next save. Objects count as their state in every format, and a folder is by default DCP
    if the tree holds more than tensors.
    """
    request = Request(tree, _path_of(path), dtype, config_from, metadata, max_shard_size, threads)
    return start_save(request, format, group)
