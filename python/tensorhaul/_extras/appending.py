"""What the writers of activations and of calls share."""

from __future__ import annotations

import threading
from typing import TypeVar

from .. import _core

_Self = TypeVar("_Self", bound="AppendingWriter")


class AppendingWriter:
    """Lets one thread at a time use a native writer, whose output appears only on `close`."""

    _writer: _core.ActivationWriter | _core.CallWriter

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._finished = False

    def close(self) -> None:
        """Syncs what was appended and publishes it. It is an error if nothing was."""
        with self._lock:
            if not self._finished:
                self._writer.commit()
                self._finished = True

    def discard(self) -> None:
        """Drops what was appended, unless the writer is closed. Older output stays as it was."""
        with self._lock:
            self._writer.discard()
            self._finished = True

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        if error_type is None:
            self.close()
        else:
            self.discard()
