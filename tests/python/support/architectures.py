"""Tiny models of the architectures whose tensors transformers renames or rearranges."""

import copy

import torch
import transformers
from transformers import conversion_mapping
from transformers.models.auto import modeling_auto

MOST_PARAMETERS = 40_000_000
# Each size is set only where a config has it. No two that meet in a matrix are equal.
COUNTS = {
    2: """num_hidden_layers num_layers depth encoder_layers decoder_layers num_encoder_layers
        num_decoder_layers n_layer n_layers num_experts_per_tok moe_k split_ngram_parts""",
    1: "first_k_dense_replace n_group topk_group num_dense_layers",
    12: "num_experts num_local_experts n_routed_experts",
    24: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size",
    131: "vocab_size",
    0: "pad_token_id bos_token_id eos_token_id",
}
WIDTHS = {
    64: """hidden_size d_model embed_dim out_hidden_size n_embd hidden_dim
        projector_hidden_size text_hidden_size""",
    80: "intermediate_size encoder_ffn_dim decoder_ffn_dim ffn_dim ffn_hidden_size",
    4: "num_attention_heads num_heads num_key_value_heads n_head encoder_attention_heads",
    16: "head_dim",
}
_RESNET = transformers.ResNetConfig(
    embedding_size=8,
    hidden_sizes=[8, 16, 24, 32],
    depths=[1, 1, 1, 1],
    out_features=["stage1", "stage2", "stage3", "stage4"],
)
_DETR = {"backbone_config": _RESNET, "d_model": 128, "encoder_attention_heads": 8}
_SAPIENS_HEAD = {
    f"{stage}_{key}": sizes
    for stage in ("upsample", "conv", "scale_conv")
    for key, sizes in (("out_channels", [8, 12]), ("kernel_sizes", [2, 2]))
} | {"scale_final_input_size": 12, "scale_final_hidden_sizes": [8, 4]}
# What some configs need besides, by model type: most have no default that builds.
SETTINGS = {
    "beit": {"num_hidden_layers": 4, "add_fpn": True, "out_indices": [1, 2, 3, 4]},
    "conditional_detr": _DETR,
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "deformable_detr": _DETR,
    "detr": _DETR,
    "dots1": {"n_routed_experts": 12, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "emu3": {"vocabulary_map": {"<|extra_200|>": 1, "<image>": 2}},
    "emu3_vqgan": {"base_channels": 32, "hidden_size": 128},
    "ernie4_5_vl_moe_text": {
        "head_dim": 128,
        "moe_intermediate_size": [24, 8],
        "moe_num_experts": 6,
    },
    "esm": {"vocab_size": 33, "pad_token_id": 0, "position_embedding_type": "rotary"},
    "gemma3n_text": {"num_kv_shared_layers": 0, "vocab_size_per_layer_input": 131},
    "granitemoehybrid": {"mamba_n_heads": 8, "mamba_d_head": 16},
    "hunyuan_v1_moe": {"head_dim": 16},
    "hunyuan_vl_text": {"head_dim": 16},
    "laguna": {"num_attention_heads_per_layer": [4, 4]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "qwen3_omni_moe": {"enable_audio_output": False},
    "qwen4_exp_text": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 2,
        "eos_token_id": 0,
        "ple_layer_ids": [1],
        "number_of_conv_states": 3,
        "ngram_vocab_size_base": 50,
    },
    "sapiens2": {"head_config": transformers.Sapiens2HeadConfig(**_SAPIENS_HEAD)},
    "swin": {"num_layers": 4},
    "t5gemma2_text": {"dropout_rate": 0.0},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2},
}


def table():
    """The model types and class names that have rules."""
    return sorted(set(conversion_mapping._build_checkpoint_conversion_mapping()) - {"legacy"})


def classes(key):
    """The class of that name; or a model type's base class, and one with a head."""
    if hasattr(transformers, key) and key[0].isupper():
        return [getattr(transformers, key)]
    heads = "IMAGE_TEXT_TO_TEXT", "CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "PRETRAINING"
    heads += "IMAGE_CLASSIFICATION", "OBJECT_DETECTION", "DEPTH_ESTIMATION", "MULTIMODAL_LM"
    found = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES").get(key) for head in heads]
    names = [modeling_auto.MODEL_MAPPING_NAMES.get(key), next(filter(None, found), None)]
    names = [name if isinstance(name, str) else name[0] for name in names if name]
    return [getattr(transformers, name) for name in dict.fromkeys(names)]


def _shrink(config, sizes):
    settings = vars(config)
    for value in settings.values():
        if isinstance(value, transformers.PreTrainedConfig):
            _shrink(value, sizes)
    layers = settings.get("num_hidden_layers")
    for size, keys in sizes:
        for key in keys.split():
            if type(settings.get(key)) is int:
                settings[key] = size
    for key, value in settings.items():
        if isinstance(value, list) and len(value) == layers and key.endswith("types"):
            # The last layer is usually of another kind than the first.
            settings[key] = [value[0], value[-1]]
    if settings.get("_out_indices") and "num_hidden_layers" in settings and layers > 2:
        settings["num_hidden_layers"] = layers
    for key, value in SETTINGS.get(config.model_type, {}).items():
        setattr(config, key, copy.deepcopy(value))
    return config


def tiny_config(kind):
    """None if no such config builds, or if the model is still large."""
    for sizes in [*COUNTS.items(), *WIDTHS.items()], COUNTS.items(), ():
        try:
            config = _shrink(kind.config_class(), sizes)
            config.validate()
            with torch.device("meta"):
                count = sum(p.numel() for p in kind(config).parameters())
        except Exception:
            continue
        if count <= MOST_PARAMETERS:
            return config
    return None


def scrambled(model):
    """The model with other values in every place, so that no mix-up can go unseen."""
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(-0.1, 0.1)
    return model.eval()


def saved(kind, folder):
    """A tiny, scrambled model that `save_pretrained` has written, and the config that built it."""
    config = tiny_config(kind)
    model = scrambled(kind(copy.deepcopy(config)))
    model.save_pretrained(folder)
    return model, config


def tiny_llama(**settings):
    sizes = {"hidden_size": 16, "intermediate_size": 20, "vocab_size": 31, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes | settings)
    return transformers.LlamaForCausalLM(config).eval()


def logits(model):
    with torch.no_grad():
        return model(torch.arange(1, 12).unsqueeze(0)).logits


def on_meta(kind, config):
    with torch.device("meta"):
        return kind(copy.deepcopy(config)).eval()


def everything(model):
    """The state, and the buffers that are not saved."""
    return dict(model.state_dict()) | dict(model.named_buffers())
