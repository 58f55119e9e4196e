"""vLLM's plug-in for `--load-format tensorhaul`.

vLLM runs it in every process, whatever the format. So it lies outside the package, and imports
neither tensorhaul nor any more of vLLM until the format is used.
"""

from __future__ import annotations

import functools
import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

FORMAT = "tensorhaul"


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls `use` with a module once someone else has imported it."""

    def __init__(self, name: str, use: Callable[[Any], None]) -> None:
        self._name = name
        self._use = use
        self._is_searching = False

    def find_spec(self, fullname: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if fullname != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(fullname)
        finally:
            self._is_searching = False
        execute = spec.loader.exec_module

        def execute_and_use(module: ModuleType) -> None:
            execute(module)
            self._use(module)

        spec.loader.exec_module = execute_and_use
        return spec  # type: ignore[no-any-return]


def _after_import(name: str, use: Callable[[Any], None]) -> None:
    if name in sys.modules:
        use(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, use))


def _real() -> ModuleType:
    return importlib.import_module("tensorhaul._serving.vllm")


def _add_loader(loaders: Any) -> None:
    class Loader(loaders.default_loader.DefaultModelLoader):  # type: ignore[misc]
        """Stands for the real one, until one is made."""

        def __new__(cls, load_config: Any) -> Any:
            return _real().Loader(load_config)

    loaders.register_model_loader(FORMAT)(Loader)


def _watch_arguments(arguments: Any) -> None:
    """vLLM has no hook for this, and itself takes a bucket only with other load formats."""

    def wrap(create: Callable[..., Any], makes_model_config: bool) -> Callable[..., Any]:
        @functools.wraps(create)
        def create_config(self: Any, *args: Any, **kwargs: Any) -> Any:
            if str(self.load_format).lower() != FORMAT:
                return create(self, *args, **kwargs)
            _real().prepare(self)
            config = create(self, *args, **kwargs)
            if makes_model_config:
                _real().note_model(self, config)
            return config

        return create_config

    owner = arguments.EngineArgs
    owner.create_engine_config = wrap(owner.create_engine_config, makes_model_config=False)
    owner.create_model_config = wrap(owner.create_model_config, makes_model_config=True)


@functools.cache
def register() -> None:
    _after_import("vllm.model_executor.model_loader", _add_loader)
    _after_import("vllm.engine.arg_utils", _watch_arguments)
