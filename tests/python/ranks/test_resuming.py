"""Runs that are saved, restored and trained on. Each `on_` function runs on every rank."""

import collections
import dataclasses
import types
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from rank_support import run_ranks
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from training import Run, whole

import tensorhaul
from support import HUB_MODEL


def on_saving_and_resuming(kind, folder):
    warnings.filterwarnings("error", module=__name__)
    later = {}
    for dropout in 0.3, 0.0:
        run = Run(kind, seed=1, dropout=dropout)
        run.train(3)
        tensorhaul.save(run.state, folder / str(dropout))
        later[dropout] = run.train(4)
        resumed = Run(kind, seed=2, dropout=dropout)
        tensorhaul.restore(resumed.state, folder / str(dropout))
        frozen = [p for p in resumed.model.parameters() if not p.requires_grad]
        assert not any(p in resumed.optimizer.state for p in frozen)
        assert resumed.train(4) == later[dropout]
    return later[0.0]


def on_resuming_elsewhere(kind, folder):
    warnings.filterwarnings("error", module=__name__)
    run = Run(kind, seed=3)
    with pytest.raises(tensorhaul.InvalidArgumentError, match="'rng' was saved for each of"):
        tensorhaul.restore(run.state, folder / "0.0")
    assert run.state["step"] == 0
    assert not run.optimizer.state
    tensorhaul.restore(run.state, folder / "0.0", strict_ranks=False)
    return run.train(4)


@pytest.mark.parametrize(
    ("kind", "ranks", "other_kind", "other_ranks"),
    [
        ("fsdp", 2, "fsdp", 3),
        ("hsdp", 4, "hsdp", 2),
        ("tp", 2, "tp", 3),
        ("ddp", 2, "ddp", 3),
        ("pipeline", 2, "pipeline", 3),
        ("fsdp+tp", 4, "ddp", 1),
        ("ddp", 1, "fsdp", 2),
    ],
)
def test_a_run_resumes_exactly_and_on_other_ranks(tmp_path, kind, ranks, other_kind, other_ranks):
    expected = run_ranks(ranks, on_saving_and_resuming, kind, tmp_path)[0]
    resumed = run_ranks(other_ranks, on_resuming_elsewhere, other_kind, tmp_path)[0]
    assert resumed == pytest.approx(expected, abs=1e-5, rel=0)


def on_trading_with_torch(folder, expected):
    run = Run("fsdp", seed=4)
    model, optimizer = get_state_dict(run.model, run.optimizer)
    state = {"model": model, "optimizer": optimizer, "scheduler": run.scheduler, "step": 0}
    dcp.load(state, checkpoint_id=folder / "0.0")
    set_state_dict(run.model, run.optimizer, model_state_dict=model, optim_state_dict=optimizer)
    run.state["step"] = state["step"]
    dcp.save(state, checkpoint_id=folder / "torchs")
    by_torch = run.train(4)
    assert by_torch == pytest.approx(expected, abs=1e-5, rel=0)

    run = Run("fsdp", seed=5)
    del run.state["rng"]
    tensorhaul.restore(run.state, folder / "torchs")
    assert run.train(4) == by_torch


@pytest.mark.parametrize("kind", ["fsdp", "pipeline"])
def test_torch_resumes_from_our_checkpoint_and_we_from_its(tmp_path, kind):
    expected = run_ranks(2, on_saving_and_resuming, kind, tmp_path)[0]
    run_ranks(3, on_trading_with_torch, tmp_path, expected)


def on_resuming_from_one_file(path):
    plain = Run("alone", seed=1)
    plain.train(3)
    if dist.get_rank() == 0:
        names = "model", "optimizer", "scheduler"
        torch.save({name: plain.state[name].state_dict() for name in names} | {"step": 3}, path)
    dist.barrier()
    run = Run("fsdp", seed=2)
    del run.state["rng"]
    tensorhaul.restore(run.state, path)
    assert run.train(4) == pytest.approx(plain.train(4), abs=1e-5, rel=0)


def test_a_torch_save_file_resumes_under_fsdp(tmp_path):
    run_ranks(2, on_resuming_from_one_file, tmp_path / "last.pt")


class Trainer:
    def __init__(self, run):
        self.run = run

    def state_dict(self):
        return {"model": self.run.model.state_dict(), "optim": self.run.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.run.optimizer.load_state_dict(state["optim"])


class AppState(Trainer):
    def state_dict(self):
        return dict(zip("mo", get_state_dict(self.run.model, self.run.optimizer), strict=True))

    def load_state_dict(self, state):
        states = {"model_state_dict": state["m"], "optim_state_dict": state["o"]}
        set_state_dict(
            self.run.model, self.run.optimizer, **states, options=StateDictOptions(strict=False)
        )


@dataclasses.dataclass(slots=True, frozen=True)
class Bundle:
    model: object
    optimizer: object


Pair = collections.namedtuple("Pair", "model optimizer")


def on_wrapping(folder):
    warnings.filterwarnings("error", module=__name__)
    wrappers = [Trainer, AppState, lambda run: (run.model, run.optimizer)]
    for kind in Bundle, Pair, types.SimpleNamespace:
        wrappers.append(lambda run, kind=kind: kind(model=run.model, optimizer=run.optimizer))
    for wrap in wrappers:
        runs = [Run("fsdp", seed) for seed in (1, 2)]
        for run in runs:
            # It is trainable, but has had no gradient when the run is saved.
            run.model.blocks["1"].up.weight.requires_grad_(run is runs[1])
            del run.state["model"], run.state["optimizer"]
            run.state["wrapped"] = wrap(run)
        runs[0].train(3)
        tensorhaul.save(runs[0].state, folder)
        tensorhaul.restore(runs[1].state, folder)
        runs[0].model.blocks["1"].up.weight.requires_grad_()
        assert runs[1].train(4) == runs[0].train(4), runs[0].state["wrapped"]


def test_a_model_and_its_optimizer_within_an_object(tmp_path):
    run_ranks(2, on_wrapping, tmp_path)


def on_gaining_averages(folder):
    mesh = init_device_mesh("cpu", (2,))
    # Of the first, one rank holds all, and of the second both do.
    layouts = {"row": ((1, 5), Shard(0)), "copy": ((3, 4), Replicate()), "cut": ((6, 2), Shard(1))}
    model = {k: distribute_tensor(torch.randn(s), mesh, [how]) for k, (s, how) in layouts.items()}
    averages = {name: tensor / 2 for name, tensor in model.items()} | {"plain": torch.ones(3, 4)}
    tensorhaul.save({"model": model, "averages": averages}, folder, "dcp")
    tensorhaul.restore(state := {"model": model, "averages": {}}, folder)
    for name, tensor in averages.items():
        restored = state["averages"][name]
        assert getattr(restored, "placements", None) == getattr(tensor, "placements", None), name
        assert torch.equal(whole(restored), whole(tensor))


def test_new_tensors_are_dtensors_if_they_were(tmp_path):
    run_ranks(2, on_gaining_averages, tmp_path / "step")


def on_every_optimizer(folder):
    for name in "SGD", "NAdam", "Adagrad", "RMSprop", "Adamax":
        settings = {"momentum": 0.9} if name == "SGD" else {}
        runs = [Run("fsdp", seed) for seed in (1, 2)]
        for run in runs:
            run.optimizer = getattr(torch.optim, name)(run.model.parameters(), 0.01, **settings)
            run.scheduler = torch.optim.lr_scheduler.MultiStepLR(run.optimizer, [2, 5], 0.3)
            run.state |= {"optimizer": run.optimizer, "scheduler": run.scheduler}
        runs[0].train(3)
        tensorhaul.save(runs[0].state, folder / name)
        tensorhaul.restore(runs[1].state, folder / name)
        assert runs[1].train(4) == runs[0].train(4), name


def test_other_optimizers_and_a_scheduler_with_integer_keys(tmp_path):
    run_ranks(2, on_every_optimizer, tmp_path)


def on_training_smollm(folder, dropout, resumes):
    warnings.filterwarnings("error", module=__name__)
    rank, ranks = dist.get_rank(), dist.get_world_size()
    model = transformers.AutoModelForCausalLM.from_pretrained(
        HUB_MODEL, dtype="float32", attention_dropout=dropout
    ).train()
    model.model.layers[3].requires_grad_(False)
    for module in [*model.model.layers, model]:
        fully_shard(module)
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
    scheduler = transformers.get_cosine_schedule_with_warmup(optimizer, 1, 8)
    torch.manual_seed(rank + 10 * resumes)
    state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    state["rng"] = tensorhaul.PerRank(torch.default_generator)
    run = tensorhaul.CheckpointManager(folder)
    first = run.restore(state, strict_ranks=ranks == 2)
    assert first == (3 if resumes else None)
    text = "Lighthouse keepers wrote down the weather every hour, and the ships that went by. " * 24
    tokens = transformers.AutoTokenizer.from_pretrained(HUB_MODEL)(text, return_tensors="pt")
    losses = []
    for step in range(first or 0, 6):
        batch = tokens.input_ids[0, 7 * step :][: 6 * 13].view(6, 13).chunk(ranks)[rank]
        loss = model(batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        dist.all_reduce(total := loss.detach().clone())
        losses.append(total.item() / ranks)
        if step == 2:
            run.save(3, state)
    run.wait()
    return losses[-3:]


@pytest.mark.full
def test_smollm_resumes_bit_for_bit_with_dropout(tmp_path):
    expected = run_ranks(2, on_training_smollm, tmp_path, 0.1, False)[0]
    assert run_ranks(2, on_training_smollm, tmp_path, 0.1, True)[0] == expected


@pytest.mark.full
def test_smollm_resumes_on_three_ranks(tmp_path):
    expected = run_ranks(2, on_training_smollm, tmp_path, 0.0, False)[0]
    resumed = run_ranks(3, on_training_smollm, tmp_path, 0.0, True)[0]
    assert resumed == pytest.approx(expected, abs=1e-5, rel=0)
