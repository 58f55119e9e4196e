"""Whole models and runs on NCCL ranks, which may share a GPU. These run only where there is one."""

import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from rank_support import run_ranks
from torch.distributed.checkpoint.state_dict import get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from training import Run, whole

import tensorhaul
from support import ROOT, assert_same_bits, assert_same_tensors, random_bits, read_folder
from support.architectures import on_meta

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"),
    pytest.mark.usefixtures("either_device_path"),
]

SAMPLE = ROOT / "samples/tiny-fp8"


def gathered(model):
    return {name: whole(tensor).cpu() for name, tensor in model.state_dict().items()}


def sharded_llama():
    config = transformers.AutoConfig.from_pretrained(SAMPLE)
    del config.quantization_config
    model = on_meta(transformers.LlamaForCausalLM, config).bfloat16()
    for module in [*model.model.layers, model]:
        fully_shard(module)
    return model


def on_loading_and_exporting(folder):
    expected = tensorhaul.load(SAMPLE)
    tokens = torch.arange(3, 20, device="cuda")[None]
    for broadcast in False, True:
        model = sharded_llama()
        tensorhaul.load_into(model, SAMPLE, device="cuda", broadcast=broadcast)
        assert_same_tensors(gathered(model), expected)
    tensorhaul.save(model, folder)
    assert_same_tensors(read_folder(folder), expected)
    exported = transformers.AutoModelForCausalLM.from_pretrained(folder).cuda()
    with torch.no_grad():
        assert_same_bits(model.eval()(tokens).logits.cpu(), exported(tokens).logits.cpu())


def test_a_model_under_fsdp_is_loaded_and_exported(tmp_path):
    run_ranks(2, on_loading_and_exporting, tmp_path / "out", backend="nccl")


def on_failing_together(folder):
    mesh = init_device_mesh("cuda", (2,))
    values = torch.randn(7, 9)
    state = {"a": distribute_tensor(values.cuda(), mesh, [Shard(0)])}
    tensorhaul.save(state, folder / "step", "dcp")
    with pytest.raises(tensorhaul.NotFoundError, match="absent"):
        tensorhaul.load_into(state, folder / ("step", "absent")[dist.get_rank()])
    with pytest.raises(tensorhaul.InvalidArgumentError, match="step"):
        tensorhaul.save(state | {"step": dist.get_rank()}, folder / "other", "dcp")
    state["a"].zero_()
    tensorhaul.load_into(state, folder / "step")
    assert_same_bits(whole(state["a"]).cpu(), values)


def test_ranks_fail_together_and_go_on(tmp_path):
    run_ranks(2, on_failing_together, tmp_path, backend="nccl")


def on_resuming(kinds, folder):
    warnings.filterwarnings("error", module=__name__)
    for kind in kinds:
        run = Run(kind, seed=1, dropout=0.3, device="cuda")
        run.train(3)
        manager = tensorhaul.CheckpointManager(folder / kind)
        saved = gathered(getattr(run.model, "module", run.model))
        manager.save(3, run.state)
        later = run.train(4)
        manager.wait()
        resumed = Run(kind, seed=2, dropout=0.3, device="cuda")
        assert manager.restore(resumed.state) == 3
        assert resumed.train(4) == later, kind

        [step] = (path for path in (folder / kind).iterdir() if not path.name.startswith("."))
        by_torch = get_model_state_dict(resumed.model)
        dcp.load({"model": by_torch}, checkpoint_id=step)
        assert_same_tensors({name: whole(one).cpu() for name, one in by_torch.items()}, saved)


def test_a_run_resumes_exactly(tmp_path):
    run_ranks(2, on_resuming, ["fsdp", "tp", "ddp"], tmp_path, backend="nccl")


@pytest.mark.parametrize("save", [tensorhaul.save, tensorhaul.save_async])
def test_a_save_takes_what_the_queued_work_leaves(tmp_path, save):
    expected = {str(i): random_bits((3001 + i, 4099), torch.bfloat16) for i in range(4)}
    sources = {name: tensor.cuda() for name, tensor in expected.items()}
    state = {name: torch.zeros_like(tensor) for name, tensor in sources.items()}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(400_000_000)
        for name, tensor in state.items():
            tensor.copy_(sources[name])
        future = save(state, tmp_path / "out")
        for tensor in state.values():
            tensor.zero_()
    if save is tensorhaul.save_async:
        future.result()
    assert_same_tensors(read_folder(tmp_path / "out"), expected)


@pytest.mark.parametrize("kind", ["fused", "capturable"])
def test_an_optimizer_that_counts_its_steps_on_the_device(tmp_path, kind):
    def train(model, optimizer, steps):
        for _ in range(steps):
            model(torch.ones(3, 7, device="cuda")).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        return model.weight.detach().cpu()

    states = []
    for _ in range(2):
        model = torch.nn.Linear(7, 5, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters(), **{kind: True})
        states.append({"model": model, "optimizer": optimizer})
    train(*states[0].values(), 3)
    tensorhaul.save_async(states[0], tmp_path / "step", "dcp").result()
    tensorhaul.restore(states[1], tmp_path / "step")
    assert_same_bits(train(*states[1].values(), 2), train(*states[0].values(), 2))
