"""torchtitan's checkpoints, of versions 0.2 and 0.4.

The answer has the logits of its own model, and under `hf.` the tensors of its own `to_hf`.
"""

from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist

from .common import (
    CONTEXT,
    EVEN_HEAD_SIZE,
    EVEN_WIDTH,
    LAYERS,
    THETA,
    TOKENS,
    launch,
    model_config,
    randomize,
    save_answer,
    stub,
    stub_missing_names,
)

STEP = 7
# torchtitan 0.2 always scales a Llama's rotary table, and these are both versions' defaults.
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": THETA,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


@dataclass
class Case:
    version: int
    model_type: str
    tied: bool = False
    ranks: int = 1
    layers: int = LAYERS

    def config(self):
        changes = {"tie_word_embeddings": self.tied, "rms_norm_eps": 1e-6}
        if self.model_type == "llama":
            changes |= {"rope_parameters": dict(LLAMA3_ROPE), "max_position_embeddings": 131072}
            changes |= {"rms_norm_eps": 1e-5}
            if self.version == 2:  # Its head size is always width / heads.
                changes |= {"hidden_size": EVEN_WIDTH, "head_dim": EVEN_HEAD_SIZE}
        return model_config(self.model_type, num_hidden_layers=self.layers, **changes)


# Each stored chunk costs over a kilobyte, so some models have one layer.
CASES = {
    # FSDP over three ranks cuts the rows of k, and of the fused qkv, in the middle of a head.
    "titan2-llama": Case(2, "llama", ranks=3, layers=1),
    "titan2-qwen3": Case(2, "qwen3", tied=True),
    "titan2-qwen3moe": Case(2, "qwen3_moe", layers=1),
    "titan4-llama": Case(4, "llama", ranks=3, layers=1),
    "titan4-qwen3": Case(4, "qwen3", tied=True),
    "titan4-qwen3moe": Case(4, "qwen3_moe", layers=1),
}


def version2(config):
    """The model, its state dict adapter, and a function from tokens to logits."""
    stub("triton", "torchdata", "datasets", "torch.utils.tensorboard")
    import torchdata.stateful_dataloader as loaders

    loaders.StatefulDataLoader = type("StatefulDataLoader", (), {})  # A base class.
    from torchtitan.models import llama3, qwen3
    from torchtitan.models.moe import MoEArgs

    sizes = {
        "dim": config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "vocab_size": config.vocab_size,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": THETA,
        "max_seq_len": CONTEXT,
    }
    if config.model_type == "llama":
        # The MLP's size is a small number that is rounded up to `multiple_of`.
        sizes |= {"multiple_of": config.intermediate_size, "ffn_dim_multiplier": 0.1}
        arguments = llama3.TransformerModelArgs(**sizes)
        model = llama3.Transformer(arguments)
        return model, llama3.Llama3StateDictAdapter(arguments, None), model
    sizes |= {"head_dim": config.head_dim, "hidden_dim": config.intermediate_size}
    if config.model_type == "qwen3_moe":
        sizes |= {"moe_enabled": True, "moe_inter_dim": config.moe_intermediate_size}
        sizes["moe_args"] = MoEArgs(
            num_experts=config.num_experts,
            num_shared_experts=0,
            top_k=config.num_experts_per_tok,
            score_func="softmax",
            route_norm=True,
            score_before_experts=False,
            use_grouped_mm=False,
        )
        # The router counts tokens with histc, which takes no integers on a CPU.
        histc = torch.histc
        torch.histc = lambda values, **options: histc(values.float(), **options).to(values.dtype)
    arguments = qwen3.Qwen3ModelArgs(**sizes, enable_weight_tying=config.tie_word_embeddings)
    model = qwen3.Qwen3Model(arguments)
    return model, qwen3.Qwen3StateDictAdapter(arguments, None), model


def causal_attention(query, key, value, *, attention_metadata, **options):
    heads_first = [tensor.transpose(0, 1) for tensor in (query, key, value)]
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(*heads_first, is_causal=True, **options).transpose(0, 1)


def grouped_matmul(rows, weights, offs):
    groups = rows.tensor_split(offs[:-1].tolist())
    return torch.cat([group @ weight for group, weight in zip(groups, weights, strict=True)])


def prepare_version4():
    stub("triton", "cutlass", "torchdata", "datasets")
    # It wants names that are newer than our torch, for pipelines, which are not used here.
    from torch.distributed import pipelining

    for module in pipelining, pipelining.schedules:
        stub_missing_names(module)


def layers_of_version4(config):
    from torchtitan.models import common
    from torchtitan.models.common import config_utils
    from torchtitan.models.llama3 import flavors as llama3
    from torchtitan.models.qwen3 import flavors as qwen3

    rope = {"dim": config.head_dim, "max_context_length": CONTEXT, "theta": THETA}
    heads = {"n_heads": config.num_attention_heads, "n_kv_heads": config.num_key_value_heads}
    shared = heads | {"dim": config.hidden_size, "enable_sp": False}
    stack = shared | {"n_layers": config.num_hidden_layers, "attn_backend": "flex"}
    if config.model_type == "llama":
        rope = common.ComplexRoPE.Config(**rope, scaling="llama")
        layers = llama3._build_llama3_layers(
            **stack, hidden_dim=config.intermediate_size, rope=rope
        )
        for layer in layers:  # That function takes no head size, though the model does.
            layer.attention = config_utils.make_gqa_config(
                **shared,
                head_dim=config.head_dim,
                wqkv_param_init=llama3._LINEAR_INIT,
                wo_param_init=llama3._LINEAR_INIT,
                inner_attention=config_utils.get_attention_config("flex"),
                rope=rope,
            )
        return layers
    stack |= {"head_dim": config.head_dim, "rope": common.CosSinRoPE.Config(**rope)}
    if config.model_type == "qwen3":
        return qwen3._build_qwen3_layers(**stack, hidden_dim=config.intermediate_size)
    return qwen3._build_qwen3_moe_layers(
        **stack,
        moe_hidden_dim=config.moe_intermediate_size,
        num_experts=config.num_experts,
        top_k=config.num_experts_per_tok,
        enable_ep=False,
    )


def version4(config):
    """The model, its state dict adapter, and a function from tokens to logits."""
    prepare_version4()
    from torchtitan.models import common, llama3, qwen3

    kind = llama3.Llama3Model if config.model_type == "llama" else qwen3.Qwen3Model
    width, vocabulary = config.hidden_size, config.vocab_size
    arguments = kind.Config(
        max_context_length=CONTEXT,
        dim=width,
        vocab_size=vocabulary,
        enable_weight_tying=config.tie_word_embeddings,
        tok_embeddings=common.Embedding.Config(num_embeddings=vocabulary, embedding_dim=width),
        norm=common.RMSNorm.Config(normalized_shape=width, eps=config.rms_norm_eps),
        lm_head=common.Linear.Config(in_features=width, out_features=vocabulary),
        layers=layers_of_version4(config),
    )
    model = arguments.build()
    for layer in model.layers.values():
        layer.attention.inner_attention.forward = causal_attention

    def forward(tokens):
        # The experts round to bfloat16 for a GPU kernel, which would blur the answer.
        with (
            mock.patch("torch._grouped_mm", grouped_matmul),
            mock.patch.object(torch.Tensor, "bfloat16", lambda tensor: tensor),
        ):
            return model(tokens[0], torch.arange(tokens.shape[1]))[None]

    return model, kind.state_dict_adapter_cls(arguments, None), forward


def save_step(model):
    """Saves what torchtitan's manager does, but of the optimizer only one norm's state and rate."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if dist.get_world_size() > 1:
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW([model.norm.weight])
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    flat = get_optimizer_state_dict(model, optimizer, options=options)
    state = model.state_dict() | {
        "optimizer": {k: v for k, v in flat.items() if k.startswith("state.") or k.endswith(".lr")},
        "train_state": {"step": STEP, "ntokens_seen": STEP * TOKENS.numel()},
    }
    dcp.save(state, checkpoint_id=f"run/step-{STEP}")


def fixture_rank(name):
    torch.compiler.set_stance("force_eager")
    case = CASES[name]
    model, adapter, forward = (version2 if case.version == 2 else version4)(case.config())
    randomize(model.eval())
    with torch.no_grad():
        answer = {"tokens": TOKENS, "logits": forward(TOKENS)}
    save_answer(answer | {f"hf.{k}": v for k, v in adapter.to_hf(model.state_dict()).items()})
    save_step(model)


def make(name, folder):
    case = CASES[name]
    case.config().save_pretrained(folder / "base")
    requirements = "trainers" if case.version == 2 else "trainers-titan4"
    launch(fixture_rank, folder, name, ranks=case.ranks, requirements=requirements)
