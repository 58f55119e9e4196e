"""The numbered checkpoints of a training run."""

from __future__ import annotations

import errno
import operator
import os
import re
import sys
from concurrent.futures import Future
from typing import Any

from .. import _core
from .._dist.communicator import Ranks
from .._errors import (
    CorruptError,
    InvalidArgumentError,
    NotFoundError,
    UnknownClassError,
    UnsupportedError,
    warn,
)
from .._run.in_flight import process
from .._run.request import Request
from .arguments import Path, checked_path, is_url
from .restore import restore
from .save import start_save


def _is_damage(error: Exception) -> bool:
    # A changed byte can also make a file look like one of a kind that is not supported.
    is_unreadable = isinstance(error, CorruptError | NotFoundError | UnsupportedError)
    lacks_keys = getattr(error, "errno", None) == errno.EACCES
    return is_unreadable and not lacks_keys and not isinstance(error, UnknownClassError)


class CheckpointManager:
    """Saves steps as DCP folders named "step-N", and keeps the newest `keep`, or with None all.

    All ranks of `group` must make the same calls. That is by default the world, once
    torch.distributed is initialized.
    """

    def __init__(
        self, folder: Path, keep: int | None = 3, *, group: Any = None, threads: int | None = None
    ) -> None:
        if keep is not None and (type(keep) is not int or keep < 1):
            raise InvalidArgumentError(f"keep must be at least 1, or None for all, not {keep!r}")
        text = os.fspath(checked_path(folder, "the folder"))
        # pathlib leaves a URL only one slash.
        scheme = re.match(r"\s*[\w+]+:(?=/)", text)
        is_like_url = "://" in text or (scheme is not None and not os.path.exists(scheme[0]))
        if is_like_url and not text.lower().startswith(("s3://", "gs://")):
            raise UnsupportedError(
                f"{_core.shown_path(text)}: a run's URL must be a string that starts with s3:// "
                "or gs://"
            )
        text = text.rstrip("/") or "/"
        # Some servers tidy such keys, and then list no step under them.
        if is_like_url and {"", ".", ".."} & set(text.split("/")[2:]):
            raise InvalidArgumentError(
                f"{_core.shown_path(text)}: a run's URL cannot have '//', '.' or '..' in its key"
            )
        parent, name = os.path.split(text)
        self._folder = text if is_url(text) else os.path.join(os.path.realpath(parent), name)
        self._keep = keep
        self._group = group
        self._threads = threads
        self._damaged: set[int] = set()

    def _chosen_group(self) -> Any:
        dist = sys.modules.get("torch.distributed")
        if (
            self._group is None
            and dist is not None
            and dist.is_available()
            and dist.is_initialized()
        ):
            return dist.group.WORLD
        return self._group

    def save(self, step: int, state: Any) -> Future[None]:
        """As `save_async`. Old steps are removed once this one is committed."""
        try:
            number = operator.index(step)
        except TypeError:
            number = -1
        if not 0 <= number <= sys.maxsize:
            raise InvalidArgumentError(f"the step must be a whole number from 0 on, not {step!r}")
        path = _core.step_path(self._folder, number)
        request = Request(state, path, threads=self._threads)
        return start_save(request, "dcp", self._chosen_group(), lambda: self._tidy(number))

    def _tidy(self, committed: int) -> list[str]:
        self._damaged.discard(committed)
        if self._keep is not None:
            _core.remove_old_steps(self._folder, committed, self._keep, list(self._damaged))
        steps = {step.number for step in _core.list_steps(self._folder) if not step.is_uncommitted}
        newest = max(steps - self._damaged, default=committed)
        if newest <= committed:
            return []
        return [
            f"{self._folder} also holds step {newest}, which restore will take in place of step "
            f"{committed}; if that is of an abandoned run, remove it"
        ]

    def wait(self) -> None:
        """Returns once the last save is committed, or raises its failure."""
        if error := process.unheard_failure():
            raise error

    def restore(self, state: Any, *, strict_ranks: bool = True) -> int | None:
        """Restores the newest step that is whole, and returns its number; None if there is no step.

        It warns of each damaged step that it passes over. If all are damaged, that is an error.
        """
        process.wait()
        group = self._chosen_group()
        ranks = Ranks() if group is None else Ranks.of_group(group)
        steps: list[int] = []
        with ranks.attempt():
            if ranks.position == 0:
                listed = _core.list_steps(self._folder)
                steps = [step.number for step in listed if not step.is_uncommitted]
                warn(
                    f"{self._folder}: step {step.number} is passed over, since it has no .metadata;"
                    " its save did not finish, or a copy left out hidden files"
                    for step in listed
                    if step.is_uncommitted
                )
        steps = ranks.combine(steps, operator.add)
        ranks.agree()
        failures: list[Exception] = []
        for step in steps:
            path = _core.step_path(self._folder, step)
            try:
                restore(state, path, group=group, strict_ranks=strict_ranks, threads=self._threads)
            except Warning:
                raise
            except Exception as error:
                if ranks.agree(more=not _is_damage(error)):
                    raise
                failures.append(error)
                continue
            self._damaged.update(steps[: len(failures)])
            warn(
                f"step {passed} cannot be restored, so the run resumes from step {step}: {error}"
                for passed, error in zip(steps, failures, strict=False)
            )
            return step
        if failures:
            raise failures[0]
        return None
