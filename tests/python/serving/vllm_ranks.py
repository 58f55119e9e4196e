"""Builds and loads models with vLLM's own code, on gloo ranks that have no GPU."""

import contextlib
import json
import logging
import os
import sys
import traceback
from pathlib import Path
from unittest import mock

import tomllib
import torch
import torch.distributed as dist

from support import ROOT
from support.trainers.common import launch

SETTINGS = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "VLLM_DIST_IDENT": "tensorhaul-tests",
}
# Named here, vLLM need not start a process to inspect them.
MODELS = {
    "LlamaForCausalLM": "llama",
    "Gemma2ForCausalLM": "gemma2",
    "MixtralForCausalLM": "mixtral",
    "Qwen3MoeForCausalLM": "qwen3_moe",
}


def load_on_ranks(folder, jobs, ranks=2):
    """For each job, what each rank reports. A job has vLLM's arguments, and may ask for more."""
    # The package is not installed, so its entry points are declared as pip would declare them.
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    lines = [f"[{g}]\n" + "".join(f"{k} = {v}\n" for k, v in e.items()) for g, e in groups.items()]
    (folder / "tensorhaul-0.dist-info").mkdir()
    (folder / "tensorhaul-0.dist-info/METADATA").write_text("Name: tensorhaul\nVersion: 0\n")
    (folder / "tensorhaul-0.dist-info/entry_points.txt").write_text("".join(lines))
    launch(
        run_jobs,
        folder,
        json.loads(json.dumps(jobs, default=str)),
        ranks=ranks,
        requirements="vllm",
    )
    reports = [torch.load(folder / f"rank{rank}.pt") for rank in range(ranks)]
    return {name: [report[name] for report in reports] for name in reports[0]}


def run_jobs(jobs):
    os.environ |= SETTINGS | {"VLLM_CACHE_ROOT": str(Path("cache").resolve())}
    if os.environ.get("HF_ENDPOINT", "").startswith("http://127.0.0.1"):
        del os.environ["HF_HUB_OFFLINE"]
    from vllm import ModelRegistry
    from vllm.engine.arg_utils import EngineArgs

    before = set(sys.modules)
    EngineArgs(model=".")
    reports = {"plug-in": sorted(set(sys.modules) - before)}
    for name, module in MODELS.items():
        package = __import__(f"vllm.model_executor.models.{module}", fromlist=[name])
        ModelRegistry.register_model(name, getattr(package, name))
    # The kernel wants a newer CPU, but it is never run.
    kernels = __import__("vllm.model_executor.kernels.linear", fromlist=["*"])
    kernels.CPUFp8BlockLinearKernel.is_supported = classmethod(lambda *_, **__: (True, None))
    for name, job in jobs.items():
        report = reports[name] = {"error": None, "warnings": [], "reads": []}
        try:
            with watched(report, job.get("load_format") == "tensorhaul"):
                report |= load(**job)
        except Exception as error:
            report |= {"error": f"{type(error).__name__}: {error}", "trace": traceback.format_exc()}
        report["has_tensorhaul"] = "tensorhaul" in sys.modules
        dist.barrier()
    torch.save(reports, f"rank{dist.get_rank()}.pt")


@contextlib.contextmanager
def watched(report, is_ours):
    """Notes our warnings, and the bytes of each request that the core gets."""
    if not is_ours:
        yield
        return
    from tensorhaul._arrays import deferred

    def fill(checkpoint, reads, threads):
        original(checkpoint, reads, threads)
        report["reads"].append(sum(out.nbytes for _, out, _ in reads))

    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: report["warnings"].append(record.getMessage())
    logging.getLogger("vllm.tensorhaul").addHandler(handler)
    original, deferred.fill = deferred.fill, fill
    try:
        yield
    finally:
        deferred.fill = original
        logging.getLogger("vllm.tensorhaul").removeHandler(handler)


def load(tokens=None, reload=(), **arguments):
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.model_executor.model_loader import get_model_loader
    from vllm.utils.torch_utils import set_default_torch_dtype

    rank, ranks = dist.get_rank(), dist.get_world_size()
    usual = {"skip_tokenizer_init": True, "enforce_eager": True, "tensor_parallel_size": ranks}
    config = EngineArgs(**usual | {"max_model_len": 64} | arguments).create_engine_config()
    parallel, model_config = config.parallel_config, config.model_config
    with set_current_vllm_config(config), set_default_torch_dtype(model_config.dtype):
        distributed.init_distributed_environment(ranks, rank, "env://", rank, "gloo")
        distributed.initialize_model_parallel(
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        )
        try:
            loader = get_model_loader(config.load_config)
            model = loader.create_model(vllm_config=config, model_config=model_config)
            for parameter in model.parameters():
                parameter.data.view(-1).view(torch.uint8).fill_(1)
            loader.load_weights(model, model_config)
            for path in reload:
                for parameter in model.parameters():
                    parameter.data.zero_()
                reload_from(path, config, model)
            report = {"parameters": {n: p.data for n, p in model.named_parameters()}}
            return report | ({} if tokens is None else {"logits": logits_of(model, tokens)})
        finally:
            distributed.destroy_model_parallel()


def reload_from(path, config, model):
    """As vLLM's reload_weights, but without the processing, which needs its kernels."""
    from vllm.model_executor.model_loader.reload import inplace

    def fill(_config, model, weights, *_, **__):
        model.load_weights(weights)

    with mock.patch.object(inplace, "reload_weights_from_iterator", fill), torch.inference_mode():
        inplace.reload_weights(config, model, None, path, True)


@torch.no_grad()
def logits_of(model, tokens):
    """Runs vLLM's model, with torch's operations where it has kernels of its own."""
    from vllm.model_executor.custom_op import CustomOp
    from vllm.model_executor.layers.attention import Attention

    def attend(layer):
        def forward(*inputs):
            q, k, v = (x.view(len(x), -1, layer.head_size).transpose(0, 1) for x in inputs)
            attention = torch.nn.functional.scaled_dot_product_attention
            return attention(q, k, v, is_causal=True, enable_gqa=True).transpose(0, 1).flatten(1)

        return forward

    for module in model.modules():
        module.cpu_linear = torch.nn.functional.linear
        if isinstance(module, Attention):
            module.forward = attend(module)
        elif isinstance(module, CustomOp):
            module._forward_method = module.forward_native
    return model.compute_logits(model(torch.tensor(tokens), torch.arange(len(tokens))))
