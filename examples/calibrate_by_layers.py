"""Calibrates a model while holding only one layer's weights and one batch.

python examples/calibrate_by_layers.py HuggingFaceTB/SmolLM2-135M-Instruct calibration text.txt

The text has one sample on each line. For each layer, this prints the largest value that reaches its
down projection, which is the kind of figure that a quantizer needs.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer

import tensorhaul
from tensorhaul import ptq_io

BATCH_SIZE = 4


class StandIn(torch.nn.Module):
    """Takes a layer's place, and so is given that layer's mask and rotary embeddings."""

    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return hidden_states


def record_first_inputs(name: str, checkpoint: Any, texts: list[str], folder: str) -> Any:
    """Runs only the embedding. Returns the layers, which are still on the meta device."""
    with torch.device("meta"):
        model = AutoModel.from_config(AutoConfig.from_pretrained(name)).eval()
    layers = model.layers
    model.layers = torch.nn.ModuleList(StandIn() for _ in layers)
    tensorhaul.load_into(model, {key: checkpoint[key] for key in model.state_dict()}, device="cpu")
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    with ptq_io.record_calls(model, "layers.*", folder):
        for start in range(0, len(texts), BATCH_SIZE):
            batch = tokenizer(texts[start : start + BATCH_SIZE], padding=True, return_tensors="pt")
            model(batch.input_ids, batch.attention_mask, use_cache=False)
    return layers


def calibrate(layer: Any, number: int, is_last: bool, folder: str) -> float:
    """Runs the layer, and writes its outputs as the next one's inputs."""
    peaks = []
    hook = layer.mlp.down_proj.register_forward_pre_hook(
        lambda _, args: peaks.append(args[0].abs().max().item())
    )
    calls = ptq_io.CallReader(folder, f"layers.{number}", read_ahead=False)
    following = "norm" if is_last else f"layers.{number + 1}"
    # The next layer keeps its own keywords, since its mask may be another.
    its_calls = None if is_last else ptq_io.CallReader(folder, following)
    with hook, ptq_io.CallWriter(folder) as writer:
        for position, (args, kwargs) in enumerate(calls):
            # A quantizer would change the weights before this pass.
            output = layer(*args, **kwargs)
            rest, keywords = ((), {}) if its_calls is None else its_calls[position]
            writer.append(following, (output, *rest[1:]), keywords)
    return max(peaks)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Llama-like model: its name on the hub, or its folder")
    parser.add_argument("folder", help="the folder for the recorded calls")
    parser.add_argument("text", type=Path, help="a file with one sample on each line")
    arguments = parser.parse_args()
    name, folder = arguments.model, arguments.folder
    texts = [line for line in arguments.text.read_text("utf-8-sig").splitlines() if line.strip()]

    checkpoint = tensorhaul.open(name if Path(name).exists() else f"hf://{name}", select="model")
    layers = record_first_inputs(name, checkpoint, texts, folder)
    for number, layer in enumerate(layers):
        tensorhaul.load_into(layer, checkpoint, select=f"layers.{number}", device="cpu")
        peak = calibrate(layer, number, number == len(layers) - 1, folder)
        layer.to("meta")
        print(f"layer {number}: {peak}")


if __name__ == "__main__":
    main()
