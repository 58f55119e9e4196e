"""Real devices and NCCL. These run only where there is a GPU."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from rank_support import run_ranks, write_fp8
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorhaul
import tensorhaul.dcp
from support import ROOT, assert_same_bits, assert_same_tensors, random_bits
from support.architectures import everything, on_meta
from tensorhaul import ptq_io, serial_utils

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
    pytest.mark.usefixtures("either_device_path"),
]


def on_cpu(tensors):
    return {name: tensor.cpu() for name, tensor in tensors.items()}


@pytest.fixture
def large(tmp_path):
    """Many batches, none of them even."""
    saved = {f"{i}.weight": random_bits((3001 + i, 4099), torch.bfloat16) for i in range(9)}
    saved |= {f"{i}.bias": torch.randn(i + 1) for i in range(100)}
    torch.save(saved, tmp_path / "a.pt")
    return tmp_path / "a.pt", saved


def test_a_load_is_ordered_after_the_work_that_is_queued(large):
    path, saved = large
    with torch.cuda.stream(torch.cuda.Stream()):
        target = {name: torch.empty_like(tensor, device="cuda") for name, tensor in saved.items()}
        torch.cuda._sleep(200_000_000)
        for tensor in target.values():
            tensor.zero_()
        tensorhaul.load_into(target, path)
    assert_same_tensors(on_cpu(target), saved)


def test_targets_may_lie_on_both_sides(large):
    path, saved = large
    devices = ["cuda", "cpu"] * len(saved)
    target = {n: torch.empty_like(t, device=devices.pop()) for n, t in saved.items()}
    tensorhaul.load_into(target, path)
    assert_same_tensors(on_cpu(target), saved)


def test_a_model_on_the_device_holds_what_it_holds_on_the_cpu():
    sample = ROOT / "samples/tiny-fp8"
    config = transformers.AutoConfig.from_pretrained(sample)
    del config.quantization_config
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).cuda()
    tensorhaul.load_into(model, sample)
    assert_same_tensors(on_cpu(model.state_dict()), tensorhaul.load(sample))


def test_a_meta_model_comes_to_the_device():
    sample = ROOT / "samples/tiny-fp8"
    config = transformers.AutoConfig.from_pretrained(sample)
    models = {device: on_meta(transformers.LlamaForCausalLM, config) for device in ("cpu", "cuda")}
    for device, model in models.items():
        tensorhaul.load_into(model, sample, device=device)
    assert all(tensor.is_cuda for tensor in everything(models["cuda"]).values())
    assert_same_tensors(on_cpu(everything(models["cuda"])), everything(models["cpu"]))


def test_saving_from_the_device(tmp_path):
    tensors = {"a": torch.randn(33, 70, device="cuda").T, "b": torch.arange(5, device="cuda")}
    tensorhaul.save(tensors, tmp_path / "a.safetensors")
    assert_same_tensors(load_file(tmp_path / "a.safetensors"), on_cpu(tensors))
    torch.save(tensors, tmp_path / "a.pt")
    assert_same_tensors(tensorhaul.load(tmp_path / "a.pt"), on_cpu(tensors))


def test_activations_from_the_device(tmp_path):
    batches = [torch.randn(2, 5, 7, device="cuda") for _ in range(3)]
    ptq_io.save_ptq_inps({"hook_out": batches}, "hook", "mlp", 0, str(tmp_path))
    [path] = tmp_path.iterdir()
    assert_same_bits(torch.load(path).cpu(), torch.cat(batches).cpu())


def test_packing_from_the_device():
    tensor = torch.randn(3, 500, device="cuda")
    assert_same_bits(serial_utils.decode(serial_utils.encode({"a": tensor}))["a"], tensor.cpu())


def _load_shards(folder, values, backend):
    """NCCL allows one rank to a device, so several ranks share it through gloo."""
    torch.cuda.set_device(0)
    if backend == "nccl":
        dist.destroy_process_group()
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh("cuda", (dist.get_world_size(),))
    expected = values.chunk(mesh.size(), dim=1)[dist.get_rank()]

    def empty():
        zeros = torch.zeros_like(values, device="cuda")
        return {"m.weight": distribute_tensor(zeros, mesh, [Shard(1)], src_data_rank=None)}

    for broadcast in False, True:
        tensorhaul.load_into(target := empty(), folder, broadcast=broadcast)
        assert_same_bits(target["m.weight"].to_local().cpu(), expected)
    reader = tensorhaul.dcp.QuantizedHuggingFaceStorageReader(str(folder))
    dcp.load(target := empty(), storage_reader=reader)
    assert_same_bits(target["m.weight"].to_local().cpu(), expected)


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 3)])
def test_dtensors_on_the_device(tmp_path, backend, ranks):
    values = write_fp8(tmp_path, {"m.weight": torch.empty(70, 91)}, (16, 8))["m.weight"]
    run_ranks(ranks, _load_shards, tmp_path, values, backend)
