"""Meta's model-parallel files. The answer has the logits of llama-models' own model."""

import json

import torch
import torch.distributed as dist

from .common import (
    CONTEXT,
    EPSILON,
    EVEN_HEAD_SIZE,
    EVEN_WIDTH,
    FFN,
    HEADS,
    KV_HEADS,
    LAYERS,
    THETA,
    TOKENS,
    launch,
    model_config,
    randomize,
    save_answer,
)

CASES = ["meta-llama3"]
# This model's head size is always width / heads, and the ranks must share the vocabulary evenly.
PARAMS = {
    "dim": EVEN_WIDTH,
    "n_layers": LAYERS,
    "n_heads": HEADS,
    "n_kv_heads": KV_HEADS,
    "vocab_size": 38,
    "multiple_of": FFN,
    "ffn_dim_multiplier": 0.1,
    "norm_eps": EPSILON,
    "rope_theta": THETA,
}


def fixture_rank():
    from fairscale.nn.model_parallel import initialize_model_parallel
    from llama_models.llama3.args import ModelArgs
    from llama_models.llama3.model import Transformer

    initialize_model_parallel(dist.get_world_size())
    model = Transformer(ModelArgs(**PARAMS, max_batch_size=1, max_seq_len=CONTEXT))
    randomize(model, lambda name, _: "norm" not in name)
    save_answer({"tokens": TOKENS, "logits": model(TOKENS, 0)})
    torch.save(model.state_dict(), f"run/consolidated.{dist.get_rank():02}.pth")


def make(name, folder):
    config = model_config(
        "llama", hidden_size=EVEN_WIDTH, head_dim=EVEN_HEAD_SIZE, vocab_size=PARAMS["vocab_size"]
    )
    config.save_pretrained(folder / "base")
    (folder / "run").mkdir()
    (folder / "run/params.json").write_text(json.dumps(PARAMS))
    launch(fixture_rank, folder, ranks=2)
