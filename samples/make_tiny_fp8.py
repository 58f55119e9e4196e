"""Makes samples/tiny-fp8: a random two-layer Llama whose linear layers are block FP8.

Run it with the test environment's Python.
"""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

BLOCK = 128
FOLDER = Path(__file__).parent / "tiny-fp8"


def quantize(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    rows, columns = weight.shape
    blocks = weight.float().view(rows // BLOCK, BLOCK, columns // BLOCK, BLOCK)
    scale = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
    codes = (blocks / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes.view(rows, columns), scale[:, 0, :, 0].contiguous()


def main() -> None:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=96,
        hidden_size=128,
        intermediate_size=256,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    tensors = LlamaForCausalLM(config).bfloat16().state_dict()
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name], tensors[name + "_scale_inv"] = quantize(tensors[name])

    FOLDER.mkdir(exist_ok=True)
    save_file(tensors, FOLDER / "model.safetensors", {"format": "pt"})
    settings = config.to_diff_dict() | {
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": ["lm_head"],
        },
    }
    (FOLDER / "config.json").write_text(json.dumps(settings, indent=2, sort_keys=True) + "\n")


if __name__ == "__main__":
    main()
