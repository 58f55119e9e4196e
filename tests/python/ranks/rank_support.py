"""Runs functions on real ranks over loopback, and makes the checkpoints that they load."""

import datetime
import multiprocessing
import os
import tempfile
import traceback

import torch
import torch.distributed as dist
import transformers
from torch.distributed.tensor import DTensor, distribute_tensor

from support import assert_same_bits, write_folder
from support.quantized import block_fp8, fp8_config

# Ranks fork from a server that has imported these, and has never run a thread of torch's.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "pytest",
        "tensorhaul.dcp",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "transformers.models.llama.modeling_llama",
    ]
)
# Far below gloo's timeout, so that a rank that waits for one fails its test.
PATIENCE = 120
# The ranks get these variables as they are now, and not as they were when their server started.
_SETTINGS = "TENSORHAUL_", "AWS_"


def _take_gpu(rank):
    """NCCL lets ranks share a device only if it takes them for machines of their own."""
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_HOSTID": str(rank)}
    torch.cuda.set_device(rank % torch.cuda.device_count())


def _rank_main(rank, size, store, backend, settings, outcome, function, arguments):
    for key in [key for key in os.environ if key.startswith(_SETTINGS)]:
        del os.environ[key]
    os.environ |= settings
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "RANK": str(rank), "LOCAL_RANK": str(rank)}
    os.environ["WORLD_SIZE"] = str(size)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        timeout = datetime.timedelta(hours=1)
        if backend == "nccl":
            _take_gpu(rank)
        dist.init_process_group(backend, f"file://{store}", timeout, size, rank)
        outcome.send((True, function(*arguments)))
    except BaseException:
        outcome.send((False, traceback.format_exc()))
        return
    # It stays, so that no other rank is freed from a hang by its going.
    outcome.poll(PATIENCE)


def run_ranks(size, function, *arguments, dying=(), backend="gloo"):
    """Returns what `function` returned on each rank but the `dying`."""
    with tempfile.TemporaryDirectory() as folder:
        processes, pipes = [], {}
        settings = {key: text for key, text in os.environ.items() if key.startswith(_SETTINGS)}
        try:
            for rank in range(size):
                ours, theirs = _CONTEXT.Pipe()
                details = (
                    rank,
                    size,
                    f"{folder}/store",
                    backend,
                    settings,
                    theirs,
                    function,
                    arguments,
                )
                processes.append(_CONTEXT.Process(target=_rank_main, args=details))
                processes[-1].start()
                theirs.close()
                pipes[ours] = rank
            results = {}
            waiting = [pipe for pipe, rank in pipes.items() if rank not in dying]
            while waiting:
                ready = multiprocessing.connection.wait(waiting, PATIENCE)
                assert ready, f"ranks {[pipes[pipe] for pipe in waiting]} hang"
                for pipe in ready:
                    succeeded, results[pipes[pipe]] = pipe.recv()
                    assert succeeded, f"rank {pipes[pipe]}: {results[pipes[pipe]]}"
                    waiting.remove(pipe)
            return [results[rank] for rank in sorted(results)]
        finally:
            for process in processes:
                process.kill()
                process.join()


def blank(like, mesh, placements, dtype=None):
    """A DTensor full of NaN, shaped as `like`."""
    whole = torch.full(like.shape, torch.nan, dtype=dtype or like.dtype)
    return distribute_tensor(whole, mesh, placements, src_data_rank=None)


def assert_gathers_to(state, expected):
    assert sorted(state) == sorted(expected)
    for name, tensor in state.items():
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        assert_same_bits(whole, expected[name].to(whole.dtype), name)


def split_experts(count, inner, hidden, names=("gate_proj", "up_proj", "down_proj"), at="mlp"):
    shapes = (inner, hidden), (inner, hidden), (hidden, inner)
    return {
        f"{at}.experts.{n}.{name}.weight": torch.randn(shape)
        for n in range(count)
        for name, shape in zip(names, shapes, strict=True)
    }


def fuse(split, at="mlp"):
    values = list(split.values())
    gate, up, down = (torch.stack(values[first::3]) for first in range(3))
    return {
        f"{at}.experts.gate_up_proj": torch.cat([gate, up], 1),
        f"{at}.experts.down_proj": down,
    }


def write_fp8(folder, like, block):
    """Writes FP8 weights with the names and shapes of `like`, and returns their values."""
    cases = [block_fp8(tuple(tensor.shape), block, name=name) for name, tensor in like.items()]
    stored = {name: tensor for case in cases for name, tensor in case.tensors.items()}
    write_folder(folder, stored, config={"quantization_config": fp8_config(block)})
    return {case.name: case.values for case in cases}


def small_llama():
    sizes = {"hidden_size": 16, "intermediate_size": 20, "vocab_size": 32, "num_hidden_layers": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(num_attention_heads=2, **sizes))
