"""The one save that a process may have under way."""

from __future__ import annotations

import atexit
import concurrent.futures
import ctypes
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

from .._arrays.staging import Staging
from .._errors import Error


class SaveFuture(concurrent.futures.Future[None]):
    """Knows whether the caller has heard how the save ended."""

    def __init__(self, path: str, is_collective: bool) -> None:
        super().__init__()
        self.path = path
        self.is_collective = is_collective
        self.is_heard = False
        self.set_running_or_notify_cancel()

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.is_heard = True
        return error


class _Process:
    def __init__(self) -> None:
        # Held from the start of a save until it is in the background.
        self.starting = threading.RLock()
        self.staging = Staging()
        self.last: SaveFuture | None = None
        self.work: Callable[[], None] | None = None

    def start(
        self, future: SaveFuture, work: Callable[[], None], cancel: Callable[[], None]
    ) -> None:
        """Runs `work` on a thread, which a normal exit waits for."""
        once = threading.Lock()

        def run() -> None:
            if not once.acquire(blocking=False):
                return
            failure = None
            try:
                work()
            except BaseException as error:
                failure = error
            self.work = None
            if failure is None:
                future.set_result(None)
            else:
                future.set_exception(failure)

        try:
            self.last, self.work = future, work
            threading.Thread(target=run, name="tensorhaul-save", daemon=False).start()
        except BaseException:
            # The thread may not have started, and the other ranks wait for its messages.
            future.is_heard = True
            cancel()
            run()
            raise

    def wait(self) -> None:
        if self.last is not None and not self.last.done():
            concurrent.futures.wait([self.last])

    def unheard_failure(self, is_collective: bool = True) -> Exception | None:
        """Waits for the last save, and gives its failure once, if nobody has asked for it yet.

        A failure of many ranks is not for a save that one of them makes alone.
        """
        self.wait()
        last = self.last
        if last is None or last.is_heard or (last.is_collective and not is_collective):
            return None
        cause = last.exception()
        if cause is None:
            return None
        kind = type(cause) if isinstance(cause, Error) else Error
        error = kind(f"the earlier save to {last.path} failed: {cause}")
        error.__cause__ = cause
        return error


process = _Process()


def _forget_in_child() -> None:
    """The parent's threads and buffers are not in the child, so their owners may never be freed."""
    channel = sys.modules.get("tensorhaul._dist.channel")
    groups: dict[Any, Any] = channel.groups if channel is not None else {}
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((vars(process).copy(), groups.copy())))
    groups.clear()
    vars(process).update(vars(_Process()))


def _report_at_exit() -> None:
    if error := process.unheard_failure():
        print(f"tensorhaul: {error}", file=sys.stderr)


os.register_at_fork(after_in_child=_forget_in_child)
atexit.register(_report_at_exit)
