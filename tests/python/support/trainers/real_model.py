"""Trains the model in the folder `base` for a step, in the real frameworks.

Each leaves `run`, and an answer with its own logits after the step.
"""

import torch
import transformers

import tensorhaul

from . import deepspeed, titan
from .common import TOKENS, save_answer


def by_deepspeed():
    model = transformers.AutoModelForCausalLM.from_pretrained("base", dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    engine = deepspeed.start_engine(model, optimizer, {"stage": 3}, {})
    deepspeed.train(engine, 1)
    engine.save_checkpoint("run")
    with torch.no_grad():
        save_answer({"logits": engine(input_ids=TOKENS, use_cache=False).logits})


def by_torchtitan():
    torch.compiler.set_stance("force_eager")
    model, _, forward = titan.version4(transformers.AutoConfig.from_pretrained("base"))
    tensorhaul.load_into(model, "base")
    before = forward(TOKENS)
    torch.nn.functional.cross_entropy(before[0, :-1], TOKENS[0, 1:]).backward()
    torch.optim.SGD(model.parameters(), lr=1e-3).step()
    save_answer({"before": before, "logits": forward(TOKENS)})
    titan.save_step(model)
