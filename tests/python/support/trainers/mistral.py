"""Mistral's consolidated file. The answer has the logits of mistral-inference's own model."""

import json

import torch
from safetensors.torch import save_file

from .common import THETA, TOKENS, launch, model_config, randomize, save_answer, stub

CASES = ["mistral"]


def causal_attention(query, key, value, mask):
    """Stands for xformers' kernel, with the mask that the model's cache would give it."""
    heads_first = [tensor.transpose(1, 2) for tensor in (query, key, value)]
    output = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
    return output.transpose(1, 2).contiguous()


def fixture_rank(params):
    stub("xformers")
    from mistral_inference import transformer_layers
    from mistral_inference.args import TransformerArgs
    from mistral_inference.transformer import Transformer

    transformer_layers.memory_efficient_attention = causal_attention
    model = Transformer(TransformerArgs.from_dict(params))
    randomize(model)
    save_file(model.state_dict(), "run/consolidated.safetensors")
    # The package has no writer, so its reader vouches for the folder.
    model = Transformer.from_folder("run", device="cpu")
    save_answer({"tokens": TOKENS, "logits": model(TOKENS[0], [TOKENS.shape[1]])[None]})


def make(name, folder):
    config = model_config("mistral", sliding_window=None)
    config.save_pretrained(folder / "base")
    params = {
        "dim": config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "head_dim": config.head_dim,
        "hidden_dim": config.intermediate_size,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "norm_eps": config.rms_norm_eps,
        "vocab_size": config.vocab_size,
        "rope_theta": THETA,
    }
    (folder / "run").mkdir()
    (folder / "run/params.json").write_text(json.dumps(params))
    launch(fixture_rank, folder, params)
