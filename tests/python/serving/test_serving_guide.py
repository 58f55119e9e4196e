"""The options in docs/serving.md give the run's weights. test_vllm.py runs vLLM's own part."""

import json
import shlex

import torch

import tensorhaul
from support import assert_same_tensors
from support.architectures import tiny_llama
from support.manual import examples
from tensorhaul import _core
from tensorhaul._serving.weights import Options, Weights


def test_the_last_command_serves_a_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny_llama()
    model.config.save_pretrained("base")
    with_optimizer = {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}
    run = tensorhaul.CheckpointManager("run")
    run.save(1000, with_optimizer)
    run.wait()
    words = shlex.split(examples("docs/serving.md", "sh")[0].rpartition("vllm serve")[2])
    options = Options.of(json.loads(words[words.index("--model-loader-extra-config") + 1]))
    served = _core.ServedModel(
        takes_codes=False, needs_codes=False, head=_core.Head.OWN, is_strict=True
    )
    weights = Weights(words[0], options, torch.float32, served)
    assert_same_tensors({name: tensor.plain() for name, tensor in weights}, model.state_dict())
