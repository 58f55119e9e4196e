"""The command line's `convert`, with its flags as keywords."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from .. import _core
from .._errors import InvalidArgumentError, warn
from .arguments import (
    BlockSize,
    DTypeLike,
    Path,
    Size,
    byte_count,
    checked_path,
    dtype_name,
    layout_option,
    pattern_list,
    source_options,
)
from .checkpoint import LazyTensor, core_of


@dataclass(frozen=True)
class ConvertResult:
    """What `convert` wrote."""

    tensors: int
    bytes: int
    quantization_errors: dict[str, float]
    """The relative error of each weight that `quantize` changed, the worst first."""
    layout: str | None = None
    """The layout that was applied."""


def convert(
    src: Path | Mapping[str, LazyTensor],
    dst: Path,
    *,
    to: str | None = None,
    select: str | None = None,
    config_from: Path | None = None,
    layout: Path | None = None,
    merge_lora: Path | None = None,
    dequantize: bool | DTypeLike = False,
    dtype: DTypeLike | None = None,
    quantize: str | None = None,
    keep: str | Iterable[str] | None = None,
    default_keep: bool = True,
    include: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
    rename: str | Iterable[str] | Mapping[str, str] | None = None,
    experts: str | None = None,
    max_shard_size: Size = "5GB",
    max_memory: Size = "256MB",
    threads: int | None = None,
    force: bool = False,
    verify: bool = True,
    weights: Path | None = None,
    variant: str | None = None,
    block_size: BlockSize = None,
) -> ConvertResult:
    """Writes a checkpoint anew, in bounded memory. The output appears whole or not at all.

    `src` is a path, an open checkpoint, or a dict of lazy tensors.

    With `config_from`, the tensors of a Megatron, torchtitan, Meta or Mistral checkpoint get the
    names and forms of transformers. `layout` chooses the table for that: a name, a .json file, or
    "none". `merge_lora` is the folder of a PEFT LoRA to merge into the weights.

    `dequantize` is True or a dtype, and changes only quantized weights; `dtype` casts every
    floating tensor. Patterns are globs over whole names, and `rename` takes rules such as
    "old.*=new.*".

    `quantize="fp8"` writes block FP8, except for the tensors that match `keep` and, with
    `default_keep`, embeddings, norms, routers and the output head.
    """
    options = _core.ConvertOptions()
    options.source = source_options(weights, variant, block_size, verify)
    if to is not None:
        options.set_format(to)
    options.select = select or ""
    if config_from is not None:
        options.config_from = checked_path(config_from, "config_from")
    options.layout = layout_option(layout)
    if merge_lora is not None:
        options.merge_lora = checked_path(merge_lora, "merge_lora")
    if dequantize is None or isinstance(dequantize, bool):
        options.dequantize = bool(dequantize)
    else:
        options.dequantize_dtype = dtype_name(dequantize)
    options.dtype = None if dtype is None else dtype_name(dtype)
    if quantize is not None:
        options.set_quantize(quantize)
    options.keep = pattern_list(keep)
    options.default_keep = bool(default_keep)
    options.include = pattern_list(include)
    options.exclude = pattern_list(exclude)
    options.rename = pattern_list(rename)
    if experts is not None:
        options.set_experts(experts)
    options.max_shard_size = byte_count(max_shard_size)
    options.force = bool(force)
    dst, memory = checked_path(dst, "dst"), byte_count(max_memory)
    if not isinstance(src, Mapping):
        result = _core.convert(checked_path(src, "src"), dst, options, threads, memory)
    elif verify and all(option is None for option in (weights, variant, block_size)):
        result = _core.convert(core_of(src), dst, options, threads, memory)
    else:
        raise InvalidArgumentError(
            "src is open already; pass verify, weights, variant and block_size to tensorhaul.open"
        )
    warn(result.warnings)
    errors = dict(result.quantization_errors)
    return ConvertResult(result.tensors, result.bytes, errors, result.layout or None)
