"""The exceptions. Each is an `Error` and also the built-in that callers would catch."""

import warnings
from collections.abc import Iterable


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


def warn(messages: Iterable[str], stacklevel: int = 2) -> None:
    """Raises each as a warning; `stacklevel` counts from the caller."""
    for message in messages:
        warnings.warn(message, stacklevel=stacklevel + 1)
