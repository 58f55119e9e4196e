"""Carries a save's messages between the ranks, and leaves its writing to the background."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any, NoReturn

from .. import _core
from .._arrays.held import HeldArrays
from .._errors import Error, warn
from .in_flight import SaveFuture, process
from .request import Request
from .snapshot import Outline, Snapshot
from .survey import Survey

# More would take cores from the training, and a disk rarely needs them.
_BACKGROUND_THREADS = 2


def _no_exchange(*parcels: Any) -> NoReturn:
    raise AssertionError("a rank that is alone has nobody to send to")


class Saving:
    """One rank's part in one save."""

    def __init__(self, request: Request, survey: Survey, group: Any) -> None:
        self.warnings: list[str] = []
        self._request = request
        self._survey = survey
        self._ranks = survey.ranks(group, to_save=True)
        is_pickled = request.format is _core.Format.TORCH and self._ranks.size == 1
        self._is_collective = survey.is_collective(group) and not is_pickled
        self._exchange: Callable[..., None] = _no_exchange
        # After a failure the ranks may be out of step, or one may be lost.
        self._hang_up: Callable[[], None] = lambda: None
        self._held = HeldArrays()
        self._save: _core.RankSave | None = None
        self._task: _core.Background | None = None
        self._future: SaveFuture | None = None

    def start(
        self, copies: bool, after_commit: Callable[[], list[str]] | None = None
    ) -> SaveFuture:
        """Returns once the writing has begun: with `copies`, from a copy of the state.

        The first rank calls `after_commit`, which returns warnings, before the others hear of the
        commit.
        """
        with process.starting():
            self._connect()
            future = self._future = SaveFuture(self._request.path, self._ranks.size > 1)
            try:
                task = self._task = self._begin(copies)
            except BaseException:
                self._close()
                self._hang_up()
                raise
            process.start(future, lambda: self._conclude(task, copies, after_commit), task.cancel)
        return future

    def abandon(self) -> None:
        """Nothing more counts as written, and the caller needs no word of the failure."""
        if self._task is not None and self._future is not None:
            self._task.cancel()
            self._future.is_heard = True

    def _begin(self, copies: bool) -> _core.Background:
        ranks, request = self._ranks, self._request
        threads = request.threads or (_BACKGROUND_THREADS if copies else None)
        given = self._describe()
        if request.format is _core.Format.DCP or self._is_collective:
            self._plan(given)
        ranks.agree()
        if self._save is None:
            assert given is not None
            process.staging.copy(self._held.all, request.threads)
            return given.start(threads)
        with ranks.attempt():
            if copies:
                used = [self._held.all[position] for position in self._save.held_in_use()]
                process.staging.copy(used, request.threads)
        return self._save.start(self._exchange, threads, cancelled=ranks.error is not None)

    def _connect(self) -> None:
        training = self._ranks
        training.error = process.unheard_failure(training.size > 1) or training.error
        if training.size == 1:
            training.agree()
            return
        from .._dist.channel import Channel

        self._ranks = channel = Channel(training)
        self._exchange, self._hang_up = channel.exchange, channel.close

    def _close(self) -> None:
        if self._task is not None:
            self._task.cancel()
            # A failure has been reported by now, or is with the rank that caused the cancelling.
            with contextlib.suppress(Exception):
                self._task.wait()
        if self._save is not None:
            self._save.close()
        self._held = HeldArrays()

    def _describe(self) -> _core.SaveInput | None:
        ranks = self._ranks
        snapshot = None
        outline = Outline()
        with ranks.attempt():
            snapshot = Snapshot(self._request.state, self._survey, ranks.position, ranks.size)
            outline = snapshot.outline
        outline = ranks.combine(outline, Outline.merged)
        if snapshot is not None:
            with ranks.attempt():
                snapshot.reconcile(outline)
                given, self._held = self._request.prepare(
                    snapshot.tree,
                    self._survey,
                    snapshot.copies,
                    is_collective=self._is_collective,
                    writes_files=ranks.position == 0,
                )
                return given
        return None

    def _plan(self, given: _core.SaveInput | None) -> None:
        """A rank that has failed sends None, and so does each that hears it."""
        ranks = self._ranks

        def step(work: Callable[..., Any], *messages: Any) -> Any:
            if self._save is not None and ranks.error is None and None not in messages:
                with ranks.attempt():
                    return work(self._save, *messages)
            return None

        if given is not None:
            with ranks.attempt():
                self._save = _core.RankSave(
                    given, ranks.position, ranks.size, self._request.threads
                )
        steps = _core.RankSave
        has_all = ranks.position == 0
        for manifest in ranks.gather(step(steps.manifest)):
            has_all = has_all and manifest is not None
            if has_all:
                step(steps.add_manifest, manifest)
        question = ranks.scatter(step(steps.questions) if has_all else None)
        answers = list(ranks.gather(step(steps.answer, question)))
        order = ranks.scatter(step(steps.orders, answers) if answers and all(answers) else None)
        step(steps.accept, order)

    def _conclude(
        self, task: _core.Background, copies: bool, after_commit: Callable[[], list[str]] | None
    ) -> None:
        """Runs on a thread. The commit does not wait for it; it tells all ranks how that went."""
        ranks = self._ranks
        is_first = ranks.position == 0
        warnings: list[str] = []
        if not is_first:
            with ranks.attempt():
                task.wait()
        have_written = list(ranks.gather(ranks.error is None))
        if is_first and all(have_written):
            with ranks.attempt():
                warnings = task.wait().warnings
        self._close()
        if after_commit is not None and is_first and all(have_written) and ranks.error is None:
            try:
                warnings += after_commit()
            except Error as error:
                warnings.append(f"{self._request.path} is saved, but: {error}")
        warnings = ranks.scatter([warnings] * ranks.size) or []
        try:
            ranks.agree()
        except Exception:
            self._hang_up()
            raise
        self.warnings = warnings
        if copies:
            warn(warnings)
