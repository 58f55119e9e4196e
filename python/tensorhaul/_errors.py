"""Exceptions and warnings. Each exception is also the built-in that callers would catch."""

import inspect
import warnings
from collections.abc import Iterable, Sequence


class Error(RuntimeError):
    """Any failure of tensorhaul. The message names the file, the tensor and the cause."""

    def __str__(self) -> str:
        # KeyError would show the message's repr.
        return BaseException.__str__(self)


class InvalidArgumentError(Error, ValueError):
    """The request makes no sense: a wrong shape, a bad pattern."""


class NotFoundError(Error, FileNotFoundError):
    """A file or folder is missing."""


class NoSuchTensorError(Error, KeyError):
    """The checkpoint has no tensor of that name."""


class ExistsError(Error, FileExistsError):
    """The output would replace something that it may not."""


class AmbiguousError(Error, ValueError):
    """A folder holds several checkpoints."""


class CorruptError(Error, ValueError):
    """A file is truncated, or contradicts its format, its checksum or another file."""


class UnsupportedError(Error, NotImplementedError):
    """The input is valid, but of a kind that tensorhaul does not read or write."""


class StorageError(Error, OSError):
    """The operating system refused; `errno` says why."""


class OutOfRangeError(InvalidArgumentError, IndexError):
    """An index lies outside the tensor."""


class UnknownClassError(UnsupportedError):
    """A sound checkpoint holds an object that may not be rebuilt."""


class WrongTypeError(InvalidArgumentError, TypeError):
    """An argument is the wrong kind of object."""


def listed(names: Sequence[str], most: int = 8) -> str:
    """The first few names, for a message."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def _level_of_user() -> int:
    """The `stacklevel`, as the caller counts it, of the first frame outside the package."""
    frame, level = inspect.currentframe(), 0
    while frame is not None:
        # A context manager of ours is run by contextlib.
        if str(frame.f_globals.get("__name__")).split(".")[0] not in ("tensorhaul", "contextlib"):
            break
        frame, level = frame.f_back, level + 1
    return level


def warn(messages: Iterable[str]) -> None:
    """Raises each as a warning that points at the user's call."""
    for message in messages:
        warnings.warn(message, stacklevel=_level_of_user())
