"""A replacement for the safetensors package, with its `torch` and `numpy` modules.

It reads and writes one file as it is stored, so nothing is dequantized.
"""

import importlib as _importlib
import typing as _typing

from ._reading import SafetensorError, safe_open

__all__ = ["SafetensorError", "safe_open"]

for _name in __all__:
    globals()[_name].__module__ = __name__

if _typing.TYPE_CHECKING:
    from . import numpy, torch  # noqa: F401
else:

    def __getattr__(name: str) -> object:
        """Imports a framework's module on first use."""
        if name not in ("numpy", "torch"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return _importlib.import_module(f"{__name__}.{name}")
