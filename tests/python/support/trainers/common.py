"""Starts a framework's ranks, and gives all frameworks the same kind of model and answer."""

import importlib
import importlib.abc
import importlib.machinery
import json
import os
import subprocess
import sys
import tempfile
import time
import zlib
from unittest import mock

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from .. import ROOT
from ..oracles import install

# No matrix is square, and the head size is not width / heads, so a mix-up changes a shape.
WIDTH, HEADS, KV_HEADS, HEAD_SIZE, FFN, VOCABULARY, LAYERS = 12, 6, 2, 8, 20, 37, 2
# transformers' grouped matmul needs rows of a multiple of 16 bytes.
EXPERTS, EXPERTS_USED, EXPERT_FFN = 4, 2, 16
# This is for models whose head size must be width / heads. With heads of 4, the permutation of
# q and k would be its own inverse.
EVEN_WIDTH, EVEN_HEAD_SIZE = 36, 6
EPSILON, THETA, CONTEXT = 1e-5, 10000.0, 64
TOKENS = torch.tensor([[3, 35, 0, 17, 22, 9, 30, 17, 1, 26, 12]])


def environment(requirements):
    """The environment of a process that imports the packages of requirements/NAME.txt."""
    env = os.environ | {"DS_ACCELERATOR": "cpu", "DS_BUILD_OPS": "0"}
    # DeepSpeed's setup.py imports torch, which an isolated build would not have.
    packages = install(requirements, "--no-build-isolation", "--no-compile", env=env)
    return env | {
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "tests/python", ROOT / "python", packages])),
        "PYTHONHASHSEED": "0",
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def launch(function, folder, *arguments, ranks=1, requirements="trainers", timeout=600):
    """Calls the function in each of `ranks` new processes, with arguments that JSON can hold.

    They work in `folder` and use relative paths, since some frameworks record the path they get.
    """
    env = environment(requirements) | {"OMP_NUM_THREADS": "1", "WORLD_SIZE": str(ranks)}
    call = json.dumps([function.__module__, function.__name__, arguments])
    with tempfile.TemporaryDirectory() as scratch, open(f"{scratch}/log", "a+") as log:
        command = [sys.executable, "-m", __name__, f"{scratch}/store", call]
        processes = []
        try:
            for rank in range(ranks):
                own = env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
                processes.append(
                    subprocess.Popen(command, cwd=folder, env=own, stdout=log, stderr=log)
                )
            deadline = time.monotonic() + timeout
            while (codes := [process.poll() for process in processes]) != [0] * ranks:
                if any(codes) or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{call} failed or hung, with {codes}:\n{log.read()}")
                time.sleep(0.1)
        finally:
            for process in processes:
                process.kill()
                process.wait()


def run_rank(store, call):
    module, function, arguments = json.loads(call)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    getattr(importlib.import_module(module), function)(*arguments)
    dist.barrier()
    # gloo's threads can abort a Python that exits just after a collective.
    os._exit(0)


def stub_missing_names(module):
    def missing(name):
        if name.startswith("__"):
            raise AttributeError(name)
        return mock.MagicMock(name=f"{module.__name__}.{name}")

    module.__getattr__ = missing


class Stubs(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, packages):
        self.packages = packages

    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{package}.") for package in self.packages):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def exec_module(self, module):
        stub_missing_names(module)


def stub(*packages):
    """Lets a framework import packages for GPUs and data sets, which it does not use here."""
    # torch itself must find out first that triton is absent.
    for name in "torch._dynamo", "torch._inductor.compile_fx", "torch.utils.flop_counter":
        importlib.import_module(name)
    sys.meta_path.insert(0, Stubs(packages))


@torch.no_grad()
def randomize(model, is_split=lambda name, parameter: False):
    """Gives every parameter, a norm's too, values that are large enough to show in the logits.

    Ranks get the same values, except in the parameters of which each holds another piece.
    """
    for name, parameter in model.named_parameters():
        piece = dist.get_rank() if is_split(name, parameter) else 0
        generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {piece}".encode()))
        values = 0.3 * torch.randn(parameter.shape, generator=generator)
        parameter.copy_(values + 1 if "norm" in name else values)


def model_config(model_type, **changes):
    """The config that describes a model of the sizes above to transformers."""
    import transformers

    settings = {
        "hidden_size": WIDTH,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
        "intermediate_size": FFN,
        "vocab_size": VOCABULARY,
        "num_hidden_layers": LAYERS,
        "rms_norm_eps": EPSILON,
        "rope_parameters": {"rope_type": "default", "rope_theta": THETA},
        "max_position_embeddings": CONTEXT,
        "tie_word_embeddings": False,
        "dtype": "float32",
    }
    if model_type == "qwen3_moe":
        settings |= {"num_experts": EXPERTS, "num_experts_per_tok": EXPERTS_USED}
        settings |= {"moe_intermediate_size": EXPERT_FFN, "norm_topk_prob": True}
    config = transformers.AutoConfig.for_model(model_type, **settings | changes)
    config.architectures = [type(config).__name__.replace("Config", "ForCausalLM")]
    return config


def save_answer(tensors):
    if dist.get_rank() == 0:
        copies = {name: tensor.detach().contiguous().clone() for name, tensor in tensors.items()}
        save_file(copies, "answer.safetensors")


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
