"""Records the inputs of one layer of a model, then runs that layer alone on the saved files.

python examples/record_activations.py HuggingFaceTB/SmolLM2-135M-Instruct calibration
"""

import argparse

import torch
from transformers import AutoModel

from tensorhaul import ptq_io

BATCH_SIZE = 2


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Llama-like model: its name on the hub, or its folder")
    parser.add_argument("data_dir", help="the folder for the recorded inputs")
    arguments = parser.parse_args()
    data_dir = arguments.data_dir

    model = AutoModel.from_pretrained(arguments.model).eval()
    layer = len(model.layers) // 2
    attention, mlp = model.layers[layer].self_attn, model.layers[layer].mlp
    # Real calibration would use tokenized text.
    tokens = torch.randint(model.config.vocab_size, (3 * BATCH_SIZE, 24))

    outputs: dict[str, list[torch.Tensor]] = {"attn": [], "mlp": []}
    targets = {f"layers.{layer}.self_attn": ("attn", layer), f"layers.{layer}.mlp": ("mlp", layer)}
    with (
        attention.register_forward_hook(lambda _, args, out: outputs["attn"].append(out[0])),
        mlp.register_forward_hook(lambda _, args, out: outputs["mlp"].append(out)),
        ptq_io.record_inputs(model, targets, data_dir, save_kwargs=True),
    ):
        for batch in tokens.split(BATCH_SIZE):
            model(batch, use_cache=False)

    kwargs = {"attention_mask": None} | ptq_io.load_ptq_kwargs(data_dir)
    replays = {"attn": lambda batch: attention(batch, **kwargs)[0], "mlp": mlp}
    for target, replay in replays.items():
        reader = ptq_io.ActivationReader(data_dir, target, layer)
        for batch, output in zip(reader.batches(BATCH_SIZE), outputs[target], strict=True):
            if not torch.equal(replay(batch), output):
                raise SystemExit(f"{reader.path}: the output differs")
        print(f"{reader.path}: {list(reader.shape)}, and the output is reproduced exactly")


if __name__ == "__main__":
    main()
