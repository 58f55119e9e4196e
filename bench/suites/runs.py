"""Turning 2 GB of a training run into a Hugging Face folder. Each time is of a whole process."""

import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import peft
import torch
import torch.distributed.checkpoint as dcp
import transformers

import tensorhaul
from harness import Row, check_equal, is_wanted, versus
from support.trainers import deepspeed

ROUNDS = 3
RAW = "raw writes and a sync"
WIDTH, HEADS, KV_HEADS, HEAD_DIM, INNER, VOCABULARY = 2048, 16, 4, 128, 5632, 32000
MERGE_BY_PEFT = """
import sys, peft, transformers
base = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
peft.PeftModel.from_pretrained(base, sys.argv[2]).merge_and_unload().save_pretrained(sys.argv[3])
"""
Command = Sequence[object]


def llama(layers: int) -> Any:
    return transformers.LlamaConfig(
        hidden_size=WIDTH,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        intermediate_size=INNER,
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        architectures=["LlamaForCausalLM"],
    )


def clear(output: Path) -> None:
    shutil.rmtree(output, ignore_errors=True)
    os.sync()


def seconds_and_memory(
    command: Command, environment: Mapping[str, str] | None
) -> tuple[float, int]:
    start = time.perf_counter()
    timed = ["/usr/bin/time", "-f", "%M", *map(str, command)]
    result = subprocess.run(timed, env=environment, capture_output=True, text=True, check=True)
    return time.perf_counter() - start, int(result.stderr.split()[-1]) * 1024


def raw_seconds(size: int, output: Path) -> float:
    block = os.urandom(8 << 20)
    output.mkdir()
    start = time.perf_counter()
    with (output / "raw").open("wb", buffering=0) as file:
        for _ in range(size // len(block)):
            file.write(block)
        os.fsync(file.fileno())
    return time.perf_counter() - start


def race(
    work: str,
    folder: Path,
    ours: Command,
    peer: str,
    theirs: Command,
    environment: Mapping[str, str] | None = None,
) -> Iterator[Row]:
    """The contestants take turns. They write to `ours` and `theirs` in the folder."""
    own, other, raw = [], [], []
    for _ in range(ROUNDS):
        clear(folder / "ours")
        own.append(seconds_and_memory(["tensorhaul", "convert", *ours], None))
        clear(folder / "theirs")
        other.append(seconds_and_memory(theirs, environment))
        clear(folder / "raw")
        size = sum(file.stat().st_size for file in (folder / "ours").iterdir())
        raw.append(raw_seconds(size, folder / "raw"))
    yield from versus(work, min(own)[0], {peer: min(other)[0], RAW: min(raw)})
    peaks = [f"{max(memory for _, memory in runs) / 1e6:,.0f} MB" for runs in (own, other)]
    yield Row("Its peak RSS", peaks[0], peer, peaks[1])


def zero(folder: Path) -> Iterator[Row]:
    config = llama(8)
    config.save_pretrained(folder / "base")
    for stage in 2, 3:
        run = folder / f"stage-{stage}"
        deepspeed.write_run(run, stage, config, steps=0)
        ours = run, folder / "ours", "--config-from", folder / "base"
        script = deepspeed.zero_to_fp32_command(run, folder / "theirs")
        yield from race(f"ZeRO-{stage} of 2 ranks", folder, ours, "zero_to_fp32", *script)
        check_equal(tensorhaul.load(folder / "ours"), tensorhaul.load(folder / "theirs"))
        shutil.rmtree(run)


def layouts(folder: Path) -> Iterator[Row]:
    layers, qkv = 20, (HEADS + 2 * KV_HEADS) * HEAD_DIM
    llama(layers).save_pretrained(folder / "base")
    table, vector = (VOCABULARY, WIDTH), (WIDTH,)
    megatron = {
        "self_attention.linear_qkv.weight": (qkv, WIDTH),
        "self_attention.linear_qkv.layer_norm_weight": vector,
        "self_attention.linear_proj.weight": (WIDTH, WIDTH),
        "mlp.linear_fc1.weight": (2 * INNER, WIDTH),
        "mlp.linear_fc1.layer_norm_weight": vector,
        "mlp.linear_fc2.weight": (WIDTH, INNER),
    }
    titan = {
        "attention.qkv_linear.wqkv.weight": (qkv, WIDTH),
        "attention.wo.weight": (WIDTH, WIDTH),
        "feed_forward.w13.weight": (2, INNER, WIDTH),
        "feed_forward.w2.weight": (WIDTH, INNER),
        "attention_norm.weight": vector,
        "ffn_norm.weight": vector,
    }
    runs = {
        "Megatron": {f"decoder.layers.{name}": (layers, *shape) for name, shape in megatron.items()}
        | {
            "embedding.word_embeddings.weight": table,
            "output_layer.weight": table,
            "decoder.final_layernorm.weight": vector,
        },
        "torchtitan 0.4": {
            f"layers.{i}.{name}": shape for i in range(layers) for name, shape in titan.items()
        }
        | {"tok_embeddings.weight": table, "lm_head.weight": table, "norm.weight": vector},
    }
    for name, shapes in runs.items():
        state = {
            key: torch.empty(shape, dtype=torch.bfloat16).uniform_()
            for key, shape in shapes.items()
        }
        dcp.save(state, checkpoint_id=folder / "run", no_dist=True)
        del state
        ours = folder / "run", folder / "ours", "--config-from", folder / "base"
        plain = "tensorhaul", "convert", folder / "run", folder / "theirs"
        yield from race(name, folder, ours, "our plain `convert`", plain)
        shutil.rmtree(folder / "run")


def lora(folder: Path) -> Iterator[Row]:
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(llama(20)).bfloat16()
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().uniform_(-0.05, 0.05)
    model.save_pretrained(folder / "base")
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(folder / "adapter")
    del model
    ours = folder / "base", folder / "ours", "--merge-lora", folder / "adapter"
    theirs = (
        sys.executable,
        "-c",
        MERGE_BY_PEFT,
        *(folder / name for name in ("base", "adapter", "theirs")),
    )
    yield from race("Merge a rank-16 LoRA", folder, ours, "peft", theirs)
    tolerance = "--rtol", "0.008", "--atol", "1e-7"
    subprocess.run(
        ["tensorhaul", "diff", folder / "ours", folder / "theirs", *tolerance],
        check=True,
        capture_output=True,
    )


def run(folder: Path) -> Iterator[Row]:
    for rows in zero, layouts, lora:
        if is_wanted(rows.__name__):
            yield from rows(folder)
