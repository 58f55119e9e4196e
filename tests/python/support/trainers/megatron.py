"""Megatron-Core's `torch_dist` checkpoints. The answer has the logits of its own GPTModel."""

import argparse
import contextlib
from dataclasses import dataclass, field
from pathlib import Path

import torch
import torch.distributed as dist

from .common import CONTEXT, THETA, TOKENS, launch, model_config, randomize, save_answer

ITERATION = 7
VOCABULARY_MULTIPLE = 8


@dataclass
class Case:
    model_type: str
    settings: dict = field(default_factory=dict)  # Fields of Megatron's TransformerConfig.
    ranks: int = 1
    tied: bool = False
    numbered_layers: bool = False
    with_optimizer: bool = False

    def config(self):
        return model_config(self.model_type, tie_word_embeddings=self.tied)


CASES = {
    "megatron-llama": Case("llama", {"tensor_model_parallel_size": 2}, ranks=2),
    "megatron-interleaved": Case("llama", {"rotary_interleaved": True}),
    "megatron-qwen2": Case("qwen2", {"add_qkv_bias": True}, tied=True, numbered_layers=True),
    "megatron-qwen3": Case("qwen3", {"qk_layernorm": True}, with_optimizer=True),
    "megatron-qwen3moe": Case(
        "qwen3_moe", {"qk_layernorm": True, "expert_model_parallel_size": 2}, ranks=2
    ),
}


def run_without_gpu():
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    # Megatron compiles small functions, which takes longer than all the rest.
    torch.compiler.set_stance("force_eager")
    from megatron.core.tensor_parallel.random import CudaRNGStatesTracker
    from megatron.core.transformer.moe import moe_utils

    CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
    moe_utils.te_general_gemm = None


def settings_of(case):
    config = case.config()
    settings = {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": config.head_dim,
        "normalization": "RMSNorm",
        "layernorm_epsilon": config.rms_norm_eps,
        "add_bias_linear": False,
        "hidden_dropout": 0.0,
        "attention_dropout": 0.0,
        "use_cpu_initialization": True,
    }
    if case.model_type == "qwen3_moe":
        settings |= {
            "num_moe_experts": config.num_experts,
            "moe_ffn_hidden_size": config.moe_intermediate_size,
            "moe_router_topk": config.num_experts_per_tok,
        }
    return settings | case.settings


def arguments_of(case, config, padded_vocabulary):
    """The training script is not in the wheel, so this stands for the `args` that it saves."""
    same = [
        *settings_of(case),
        *("add_qkv_bias", "qk_layernorm", "rotary_interleaved", "attention_output_gate"),
        *("layernorm_zero_centered_gamma", "multi_latent_attention", "moe_layer_freq"),
        *("tensor_model_parallel_size", "pipeline_model_parallel_size"),
        *("expert_model_parallel_size", "params_dtype"),
    ]
    return argparse.Namespace(
        **{name: getattr(config, name) for name in same if name != "num_moe_experts"},
        num_experts=config.num_moe_experts,
        group_query_attention=True,
        swiglu=True,
        # Older scripts have these names for layernorm_zero_centered_gamma and layernorm_epsilon.
        apply_layernorm_1p=config.layernorm_zero_centered_gamma,
        norm_epsilon=config.layernorm_epsilon,
        vocab_size=case.config().vocab_size,
        padded_vocab_size=padded_vocabulary,
        make_vocab_size_divisible_by=VOCABULARY_MULTIPLE,
        untie_embeddings_and_output_weights=not case.tied,
        position_embedding_type="rope",
        rotary_base=int(THETA),
        rotary_percent=1.0,
        max_position_embeddings=CONTEXT,
        transformer_impl="local",
        ckpt_format="torch_dist",
    )


def optimizer_state(model, sharded):
    """Adam's moments for the last norm alone, which keeps the fixture small."""
    from megatron.core.dist_checkpointing import optimizer as sharding

    weight = model.decoder.final_layernorm.weight
    optimizer = torch.optim.AdamW([weight], lr=0.0)
    weight.grad = torch.randn_like(weight)
    optimizer.step()
    state = optimizer.state_dict()
    by_id = sharding.get_param_id_to_sharded_param_map(sharded, [weight])
    sharding.optim_state_to_sharding_state(state, by_id, exclude_keys=("step",))
    return state


def fixture_rank(name):
    run_without_gpu()
    from megatron.core import dist_checkpointing, parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    case = CASES[name]
    config = TransformerConfig(
        **settings_of(case), gated_linear_unit=True, activation_func=torch.nn.functional.silu
    )
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=config.tensor_model_parallel_size,
        expert_model_parallel_size=config.expert_model_parallel_size,
    )
    vocabulary = case.config().vocab_size
    padded = vocabulary + -vocabulary % (VOCABULARY_MULTIPLE * config.tensor_model_parallel_size)
    spec = get_gpt_layer_local_spec(
        config.num_moe_experts, qk_layernorm=config.qk_layernorm, normalization="RMSNorm"
    )
    model = GPTModel(
        config,
        spec,
        vocab_size=padded,
        max_sequence_length=CONTEXT,
        parallel_output=False,
        share_embeddings_and_output_weights=case.tied,
        position_embedding_type="rope",
        rotary_base=int(THETA),
    ).eval()

    def is_split(name, parameter):
        if config.tensor_model_parallel_size > 1:
            return getattr(parameter, "tensor_model_parallel", False)
        return "local_experts" in name

    randomize(model, is_split)
    length = TOKENS.shape[1]
    future = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    with torch.no_grad():
        logits = model(TOKENS, torch.arange(length)[None], future)
    save_answer({"tokens": TOKENS, "logits": logits[..., :vocabulary]})

    metadata = {"non_homogeneous_layers": case.numbered_layers}
    metadata["dp_cp_group"] = parallel_state.get_data_parallel_group(with_context_parallel=True)
    state = {
        "args": arguments_of(case, config, padded),
        "checkpoint_version": 3.0,
        "iteration": ITERATION,
        "model": model.sharded_state_dict(metadata=metadata),
    }
    if case.with_optimizer:
        state["optimizer"] = optimizer_state(model, state["model"])
    folder = Path(f"run/iter_{ITERATION:07}")
    folder.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    dist_checkpointing.save(state, str(folder))


def make(name, folder):
    CASES[name].config().save_pretrained(folder / "base")
    launch(fixture_rank, folder, name, ranks=CASES[name].ranks)
    (folder / "run/latest_checkpointed_iteration.txt").write_text(str(ITERATION))
