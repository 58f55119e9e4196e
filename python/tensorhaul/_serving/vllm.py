"""vLLM's loader. It is vLLM's own, but for where the tensors come from."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import os
import pathlib
import time
from collections.abc import Iterator
from typing import Any

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

from .._api.arguments import is_url, joined
from .._arrays.deferred import filling
from .._errors import Error, UnsupportedError, WrongTypeError
from .mirror import mirror_side_files
from .weights import Options, Weights

# vLLM shows only the messages of loggers under its own.
_logger = init_logger("vllm.tensorhaul")

# What is added to the options, which vLLM hands to every worker.
_MODEL = "_model"
_URLS = "_urls"
_VLLMS_OWN = "enable_weights_track"


def _options_in(extra: Any) -> Options:
    if not isinstance(extra, dict):
        raise WrongTypeError(f"--model-loader-extra-config is a JSON object, not {extra!r}")
    return Options.of({k: v for k, v in extra.items() if k not in (_MODEL, _URLS, _VLLMS_OWN)})


def prepare(arguments: Any) -> None:
    """Checks the options before any worker starts, and gives vLLM a folder in place of a URL."""
    options = _options_in(arguments.model_loader_extra_config)
    if not is_url(url := arguments.model):
        return
    cache = pathlib.Path(envs.VLLM_CACHE_ROOT, "tensorhaul")
    folder = mirror_side_files(url, options if options.path is None else Options(), cache)
    arguments.model = folder
    arguments.served_model_name = arguments.served_model_name or url
    if arguments.tokenizer == url:
        arguments.tokenizer = folder
    arguments.model_loader_extra_config = arguments.model_loader_extra_config | {
        _URLS: {folder: url}
    }


def note_model(arguments: Any, config: Any) -> None:
    """A draft model is loaded with the same options, which are not meant for it."""
    arguments.model_loader_extra_config = arguments.model_loader_extra_config | {
        _MODEL: config.model
    }


class Loader(DefaultModelLoader):  # type: ignore[misc]
    def __init__(self, load_config: Any) -> None:
        extra = load_config.model_loader_extra_config
        self._options = _options_in(extra)
        self._main_model: str | None = extra.get(_MODEL)
        self._urls: dict[str, str] = extra.get(_URLS, {})
        own = {key: value for key, value in extra.items() if key == _VLLMS_OWN}
        # So vLLM downloads a model of the hub, and keeps it, as it always does.
        super().__init__(
            dataclasses.replace(load_config, load_format="auto", model_loader_extra_config=own)
        )
        self._defers = False
        # The checkpoint, if vLLM's own loader could not have read it.
        self._unusual: str | None = None

    def download_model(self, model_config: Any) -> None:
        has_path = self._is_main(model_config) and self._options.path is not None
        if not (has_path or os.path.exists(model_config.model)):
            super().download_model(model_config)

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        with self._deferring(model):
            super().load_weights(model, model_config)

    def reload_model(
        self, vllm_config: Any, model_config: Any, model: torch.nn.Module, **options: Any
    ) -> None:
        with self._deferring(model):
            super().reload_model(vllm_config, model_config, model, **options)

    def get_all_weights(
        self, model_config: Any, model: torch.nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        if self.load_config.safetensors_load_strategy == "torchao":
            raise UnsupportedError(
                f"{model_config.model}: vLLM takes torchao's weights as tensor subclasses, which "
                "only its own loader builds; leave out --load-format"
            )
        self.counter_before_loading_weights = time.perf_counter()
        patterns = getattr(model, "allow_patterns_overrides", None)
        first = self.Source(model_config.model, model_config.revision, None, "", True, patterns)
        for source in first, *getattr(model, "secondary_weights", ()):
            weights = self._open(source, source is first, model_config, model)
            for warning in weights.warnings:
                _logger.warning("%s", warning)
            for name, tensor in weights:
                if not should_skip_weight(name, self.local_expert_ids):
                    yield source.prefix + name, tensor if self._defers else tensor.plain()

    def track_weights_loading(
        self, model: torch.nn.Module, loaded_weights: set[str] | None, quantized: bool = False
    ) -> None:
        """In a plain model vLLM excuses every linear layer, so a lost one would go unnoticed."""
        named = None if loaded_weights is None else set(loaded_weights)
        super().track_weights_loading(model, loaded_weights, quantized)
        try:
            super().track_weights_loading(model, named, quantized=True)
        except ValueError as error:
            if self._unusual is not None:
                raise Error(f"{self._unusual}: it is not this model. {error}") from None
            _logger.warning("The checkpoint may not be this model. %s", error)

    @contextlib.contextmanager
    def _deferring(self, model: torch.nn.Module) -> Iterator[None]:
        self._defers = True
        try:
            with filling(model):
                yield
        finally:
            self._defers = False

    def _is_main(self, model_config: Any) -> bool:
        return self._main_model in (None, model_config.model)

    def _open(
        self, source: Any, is_first: bool, model_config: Any, model: torch.nn.Module
    ) -> Weights:
        options = self._options
        is_main = is_first and self._is_main(model_config)
        if not is_main:
            options = Options(verify=options.verify, threads=options.threads)
        folder = self._urls.get(source.model_or_path, source.model_or_path)
        is_on_hub = not (is_url(folder) or os.path.exists(folder))
        if is_on_hub and options.path is None:
            folder = self._download(source)
        else:
            if is_on_hub:
                folder = f"hf://{folder}" + (f"@{source.revision}" if source.revision else "")
            if source.subfolder:
                folder = joined(folder, source.subfolder)
        if options.path is None and options.weights is None and options.variant is None:
            options = dataclasses.replace(options, weights=_weights_in(folder, source))
        # Without a scheme in its config, vLLM quantizes plain weights as it loads them.
        has_scheme = getattr(model_config.hf_config, "quantization_config", None) is not None
        is_quantized = model_config.quantization is not None and (has_scheme or not options.path)
        head = _head_of(model, model_config) if is_main else "UNKNOWN"
        weights = Weights(folder, options, model_config.dtype, is_quantized, head)
        if is_main and (options.changes_tensors or not _has_weights(folder)):
            self._unusual = weights.path
        return weights

    def _download(self, source: Any) -> str:
        folder: str = self._prepare_weights(
            source.model_or_path,
            source.subfolder,
            source.revision,
            source.fall_back_to_pt,
            source.allow_patterns_overrides,
        )[0]
        return folder


def _matches(folder: str, pattern: str) -> bool:
    return bool(glob.glob(pattern, root_dir=folder))


def _has_weights(folder: str) -> bool:
    return _matches(folder, "*.safetensors") or _matches(folder, "pytorch_model*.bin")


def _weights_in(folder: str, source: Any) -> str | None:
    """The files that vLLM would take, where they are not those that we would."""
    # Mistral's own config is preferred too, and goes with these.
    patterns = source.allow_patterns_overrides or ["consolidated*.safetensors"]
    if is_url(folder):
        return patterns[0] if source.allow_patterns_overrides else None
    return next((pattern for pattern in patterns if _matches(folder, pattern)), None)


def _head_of(model: torch.nn.Module, model_config: Any) -> str:
    # A tied parameter is listed once, as the embedding.
    if any(f".{name}".endswith(".lm_head.weight") for name, _ in model.named_parameters()):
        return "OWN"
    is_tied = getattr(model_config.hf_text_config, "tie_word_embeddings", False)
    return "TIED" if is_tied and not model_config.is_encoder_decoder else "UNKNOWN"
