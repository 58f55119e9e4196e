"""vLLM's loader. It is vLLM's own, but for where the tensors come from."""

from __future__ import annotations

import contextlib
import dataclasses
import glob
import os
import pathlib
import re
import time
import urllib.parse
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.logger import init_logger
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader
from vllm.model_executor.model_loader.ep_weight_filter import should_skip_weight

from .. import _core
from .._api.arguments import is_url, joined
from .._arrays.deferred import filling
from .._errors import Error, InvalidArgumentError, UnsupportedError, WrongTypeError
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


def _at_revision(url: str, revision: str | None) -> str:
    repository = re.match(r"(?i)hf://[^/@]+/[^/@]+(?:@([^/]*))?", url)
    if revision is None or repository is None:
        return url
    if repository[1] is None:
        return f"{repository[0]}@{urllib.parse.quote(revision, safe='')}{url[repository.end() :]}"
    if urllib.parse.unquote(repository[1]) != revision:
        raise InvalidArgumentError(f"{url} names another revision than --revision {revision}")
    return url


def prepare(arguments: Any) -> None:
    """Checks the options before any worker starts, and gives vLLM a folder in place of a URL."""
    extra = arguments.model_loader_extra_config
    options = _options_in(extra)
    if not is_url(name := arguments.model):
        return
    url = _at_revision(name, arguments.revision)
    cache = pathlib.Path(envs.VLLM_CACHE_ROOT, "tensorhaul")
    folder = mirror_side_files(url, options if options.path is None else Options(), cache)
    arguments.model = folder
    arguments.served_model_name = arguments.served_model_name or name
    if arguments.tokenizer == name:
        arguments.tokenizer = folder
    # vLLM knows Mistral's format by the name of its weights, which the copy lacks.
    if not _matches(folder, "config.json") and arguments.config_format == "auto":
        arguments.config_format = "mistral"
        if arguments.tokenizer_mode == "auto" and not _matches(folder, "tokenizer.json"):
            arguments.tokenizer_mode = "mistral"
    arguments.model_loader_extra_config = extra | {_URLS: {folder: url}}


def note_model(arguments: Any, config: Any) -> None:
    """A draft model is loaded with the same options, which are not meant for it."""
    arguments.model_loader_extra_config = arguments.model_loader_extra_config | {
        _MODEL: config.model
    }


class _Origin(NamedTuple):
    """What a model was built from."""

    name: str
    revision: str | None
    config: Any

    def is_left_for(self, config: Any) -> bool:
        """A reload from elsewhere says so only by assigning to the config's `model`."""
        return bool(
            config.model is not self.name if config is self.config else config.model != self.name
        )


_origins: weakref.WeakKeyDictionary[torch.nn.Module, _Origin] = weakref.WeakKeyDictionary()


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
        has_path = self._is_main(model_config.model) and self._options.path is not None
        if not (has_path or os.path.exists(model_config.model)):
            super().download_model(model_config)

    def load_weights(self, model: torch.nn.Module, model_config: Any) -> None:
        if model not in _origins:
            # A string of its own lets even an assignment of the same name be seen.
            model_config.model = os.fsdecode(os.fsencode(model_config.model))
            _origins[model] = _Origin(model_config.model, model_config.revision, model_config)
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
        origin = _origins.get(
            model, _Origin(model_config.model, model_config.revision, model_config)
        )
        first = self.Source(origin.name, origin.revision, None, "", True, patterns)
        plain = Options(verify=self._options.verify, threads=self._options.threads)
        is_main = self._is_main(origin.name)
        options = self._options if is_main else plain
        if origin.is_left_for(model_config):
            path = model_config.model
            if not (is_url(path) or os.path.exists(path)):
                path = self._download(self.Source(path, model_config.revision))
            options = dataclasses.replace(options, path=path, weights=None, variant=None)
        for source in first, *getattr(model, "secondary_weights", ()):
            if source is first:
                weights = self._open(source, options, model_config, model if is_main else None)
            else:
                weights = self._open(source, plain, model_config, None)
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

    def _is_main(self, name: str) -> bool:
        return self._main_model in (None, name)

    def _open(
        self, source: Any, options: Options, model_config: Any, model: torch.nn.Module | None
    ) -> Weights:
        """`model` is given only if these are the main weights of the main model."""
        folder = self._urls.get(source.model_or_path, source.model_or_path)
        is_on_hub = not (is_url(folder) or os.path.exists(folder))
        if is_on_hub and options.path is None:
            folder = self._download(source)
        else:
            if is_on_hub:
                folder = _at_revision(f"hf://{folder}", source.revision)
            if source.subfolder:
                folder = joined(folder, source.subfolder)
        if options.path is None and options.weights is None and options.variant is None:
            options = dataclasses.replace(options, weights=_weights_in(folder, source))
        is_unusual = model is not None and (options.changes_tensors or not _has_weights(folder))
        # Without a scheme in its config, vLLM quantizes plain weights as it loads them.
        has_scheme = getattr(model_config.hf_config, "quantization_config", None) is not None
        served = _core.ServedModel(
            takes_codes=model_config.quantization is not None and (has_scheme or not options.path),
            needs_codes=has_scheme and model is not None and _has_codes(model),
            head=_core.Head.UNKNOWN if model is None else _head_of(model, model_config),
            is_strict=is_unusual and self.enable_weights_track is not False,
        )
        run_config = model_config.hf_config if is_unusual and not has_scheme else None
        weights = Weights(folder, options, model_config.dtype, served, run_config)
        if is_unusual:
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


def _has_codes(model: torch.nn.Module) -> bool:
    matrices = (one.dtype for one in model.parameters() if one.ndim > 1)
    return any(dtype.itemsize == 1 or not dtype.is_floating_point for dtype in matrices)


def _head_of(model: torch.nn.Module, model_config: Any) -> _core.Head:
    # A tied parameter is listed once, as the embedding.
    if any(f".{name}".endswith(".lm_head.weight") for name, _ in model.named_parameters()):
        return _core.Head.OWN
    is_tied = getattr(model_config.hf_text_config, "tie_word_embeddings", False)
    is_tied = is_tied and not model_config.is_encoder_decoder
    return _core.Head.TIED if is_tied else _core.Head.UNKNOWN
