"""DeepSpeed's ZeRO and universal checkpoints of a transformers Llama.

The answer has the live engine's float32 masters, and its frozen weight and buffers as they are.
"""

import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

from .common import TOKENS, environment, launch, model_config, randomize, save_answer

FROZEN = "model.layers.0.mlp.up_proj.weight"
BF16 = {"bf16": {"enabled": True}}


@dataclass
class Case:
    ranks: int
    zero: dict
    settings: dict = field(default_factory=BF16.copy)
    tied: bool = True
    universal: bool = False
    exclude_frozen: bool = False


ZERO2 = {"stage": 2, "round_robin_gradients": True, "parameter_alignment": True}
ZERO3 = {"stage": 3, "sub_group_size": 100, "stage3_param_persistence_threshold": 0}
CASES = {
    "zero1-fp32": Case(2, {"stage": 1}, {}),
    "zero1-bf16-accumulating": Case(
        2, {"stage": 1}, BF16 | {"data_types": {"grad_accum_dtype": "fp32"}}, tied=False
    ),
    "zero2-bf16": Case(3, ZERO2),
    "zero2-without-frozen": Case(2, {"stage": 2}, exclude_frozen=True),
    "zero3-bf16": Case(3, ZERO3),
    "universal2": Case(2, {"stage": 2}, universal=True),
    "universal3": Case(3, ZERO3, universal=True),
}


def tiny_config(case):
    # No parameter's size is a multiple of 3, so three ranks need padding.
    sizes = {"hidden_size": 10, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 4}
    sizes |= {"intermediate_size": 13, "num_hidden_layers": 1}
    dtype = "bfloat16" if "bf16" in case.settings else "float32"
    return model_config("llama", **sizes, tie_word_embeddings=case.tied, dtype=dtype)


def start_engine(model, optimizer, zero, settings):
    import deepspeed

    # DeepSpeed would otherwise compile its own collectives.
    deepspeed.ops.__compatible_ops__.update(dict.fromkeys(deepspeed.ops.__compatible_ops__, False))
    # The default buckets take a gigabyte or more in each rank.
    bucket = max(parameter.numel() for parameter in model.parameters()) * 4
    config = settings | {
        "train_micro_batch_size_per_gpu": 1,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"reduce_bucket_size": bucket, "allgather_bucket_size": bucket} | zero,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def train(engine, steps):
    for step in range(steps):
        tokens = (TOKENS + step + 5 * dist.get_rank()) % engine.module.config.vocab_size
        engine.backward(engine(input_ids=tokens, labels=tokens, use_cache=False).loss)
        engine.step()


def fixture_rank(name):
    import deepspeed
    import transformers

    case = CASES[name]
    model = transformers.LlamaForCausalLM(tiny_config(case))
    randomize(model)
    model.get_parameter(FROZEN).requires_grad = False
    model.model.register_buffer("running_mean", torch.randn(2, 5))
    # A float32 cannot hold the last number, so a reader that casts this buffer is found out.
    model.model.register_buffer("counts", torch.tensor([7, -3, 2**40 + 1]))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trainable if p.dim() > 1], "weight_decay": 0.1},
        {"params": [p for p in trainable if p.dim() == 1], "weight_decay": 0.0},
    ]
    engine = start_engine(model, torch.optim.AdamW(groups, lr=0.01), case.zero, case.settings)
    train(engine, 2)
    engine.save_checkpoint("run", exclude_frozen_parameters=case.exclude_frozen)

    answer = {}
    for key, tensor in model.state_dict(keep_vars=True).items():
        if tensor.requires_grad:
            answer[key] = deepspeed.utils.safe_get_full_fp32_param(tensor)
        elif key != FROZEN or not case.exclude_frozen:
            with deepspeed.zero.GatheredParameters([tensor]):
                answer[key] = tensor.clone()
    save_answer(answer)


def make_universal(run):
    """Leaves only the universal checkpoint, so that a reader cannot fall back on the other."""
    tag = (run / "latest").read_text()
    command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
    command += ["--input_folder", f"run/{tag}", "--output_folder", f"run/{tag}_universal"]
    command += ["--num_extract_workers", "1", "--num_merge_workers", "1", "--inject_missing_state"]
    result = subprocess.run(
        command, cwd=run.parent, env=environment("trainers"), capture_output=True, timeout=600
    )
    assert result.returncode == 0, result.stderr.decode()
    shutil.rmtree(run / tag)
    (run / "latest").unlink()
    # One parameter's optimizer state is enough to show that a reader skips it.
    for file in list(run.glob("*/zero/*/*.pt")):
        if file.name != "fp32.pt" and file.parent.name != "model.norm.weight":
            file.unlink()


def make(name, folder):
    case = CASES[name]
    tiny_config(case).save_pretrained(folder / "base")
    launch(fixture_rank, folder, name, ranks=case.ranks)
    for script in list(folder.glob("run/*.py")):
        script.unlink()
    if case.universal:
        make_universal(folder / "run")


def benchmark_rank(stage, config, steps):
    import transformers

    config = transformers.LlamaConfig.from_dict(config)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    engine = start_engine(model, torch.optim.AdamW(model.parameters()), {"stage": stage}, BF16)
    train(engine, steps)
    engine.save_checkpoint(".")


def write_run(folder, stage, config, ranks=2, steps=1):
    """Writes a bf16 ZeRO run of the Llama that a `transformers.LlamaConfig` describes.

    Adam's moments are twice the size of the masters. With `steps=0` the run has none.
    """
    Path(folder).mkdir(parents=True, exist_ok=True)
    launch(benchmark_rank, folder, stage, config.to_dict(), steps, ranks=ranks, timeout=3600)


def zero_to_fp32_command(run, output):
    """The argv and environment with which DeepSpeed's script turns a run into safetensors."""
    script = str(Path(run) / "zero_to_fp32.py")
    argv = [sys.executable, script, str(run), str(output), "--safe_serialization"]
    return argv, environment("trainers")
