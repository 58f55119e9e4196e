"""The one save that a process may have under way."""

from __future__ import annotations

import atexit
import concurrent.futures
import contextlib
import ctypes
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from .. import _core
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


class _Work:
    """Runs once, on whichever thread comes first."""

    def __init__(
        self, future: SaveFuture, run: Callable[[], None], cancel: Callable[[], None]
    ) -> None:
        self._future = future
        self._unclaimed = [run]
        self.cancel = cancel

    def run(self) -> None:
        try:
            run = self._unclaimed.pop()
        except IndexError:
            return
        failure = None
        try:
            run()
        except BaseException as error:
            failure = error
        # Once the future is done the interpreter may end, and no native code may run here then.
        del run
        self.cancel = lambda: None
        if failure is None:
            self._future.set_result(None)
        else:
            self._future.set_exception(failure)


class _Process:
    def __init__(self) -> None:
        self.staging = Staging()
        self.last: SaveFuture | None = None
        self.work: _Work | None = None
        self._lock = threading.RLock()
        self._is_starting = False

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Lasts from the call of a save until that is in the background."""
        with self._lock:
            if self._is_starting:
                raise Error(
                    "a signal handler cannot save while it interrupts the start of another save; "
                    "have it set a flag, and save from the training loop"
                )
            self._is_starting = True
            try:
                yield
            finally:
                self._is_starting = False

    def start(
        self, future: SaveFuture, run: Callable[[], None], cancel: Callable[[], None]
    ) -> None:
        """Runs a save on a thread, which a normal exit waits for."""
        work = _Work(future, run, cancel)
        if self.last is None and multiprocessing.parent_process() is not None:
            # A forked child of multiprocessing runs these, and none of the exit handlers.
            multiprocessing.util.Finalize(None, _report_at_exit, exitpriority=0)
        try:
            self.last, self.work = future, work
            if threading.main_thread().is_alive():
                threading.Thread(target=work.run, name="tensorhaul-save", daemon=False).start()
            else:
                # The exit has begun, and would wait for no new thread.
                work.run()
        except BaseException:
            # The thread may not have started, and the other ranks wait for its messages.
            future.is_heard = True
            work.cancel()
            work.run()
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
    try:
        process.wait()
    except KeyboardInterrupt:
        if process.work is not None:
            process.work.cancel()
    if error := process.unheard_failure():
        print(f"tensorhaul: {error}", file=sys.stderr)
        _core.fail_at_exit()
        # That is how a child of multiprocessing ends.
        leave = os._exit
        os._exit = lambda status: leave(status or 1)


os.register_at_fork(after_in_child=_forget_in_child)
atexit.register(_report_at_exit)
