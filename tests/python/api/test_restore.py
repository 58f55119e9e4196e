"""Saving and restoring a run in one process."""

import argparse
import collections
import dataclasses
import enum
import os
import random
import warnings

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import tensorhaul
from support import assert_same_bits, assert_same_tensors
from tensorhaul import PerRank

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def by_save_async(state, path):
    tensorhaul.save_async(state, path, "dcp").result()


def by_save(state, path):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "DCP holds only string keys")
        tensorhaul.save(state, path, "dcp")


def by_pickling_whole(state, path):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*weights_only")
        tensorhaul.save(state, path, "torch")


def states_of(state):
    return {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()}


def by_torch_save(state, path):
    torch.save(states_of(state), path)


def by_dcp_save(state, path):
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, checkpoint_id=path)


OURS = [by_save_async, by_save, by_pickling_whole]
WRITERS = [*OURS, by_torch_save, by_dcp_save]


def new_run(optimizer="AdamW", dtype=torch.float32):
    model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 5), nn.Linear(5, 5))
    model[3].weight = model[2].weight
    model[0].bias.requires_grad_(False)
    optimizer = getattr(torch.optim, optimizer)(model.to(dtype).parameters(), 0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5], 0.5)
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "losses": []}


def train(state, steps):
    model, optimizer = state["model"], state["optimizer"]
    for _ in range(steps):
        data = torch.Generator().manual_seed(len(state["losses"]))

        def loss(x=torch.randn(4, 3, generator=data).to(model[0].weight.dtype)):  # noqa: B008
            optimizer.zero_grad()
            (value := (model(x) - 1).square().mean()).backward()
            return value

        state["losses"].append(optimizer.step(loss).item())
        state["scheduler"].step()
    return state["losses"]


def assert_resumes(writer, path, **settings):
    run, fresh = new_run(**settings), new_run(**settings)
    train(run, 3)
    writer(run, path)
    losses = fresh["losses"]
    tensorhaul.restore(fresh, path)
    assert fresh["losses"] is losses
    assert len(fresh["optimizer"].state) == len(run["optimizer"].state)
    assert train(fresh, 4) == train(run, 4)
    assert_same_tensors(fresh["model"].state_dict(), run["model"].state_dict())


@pytest.mark.parametrize("writer", WRITERS)
def test_a_run_resumes_exactly_whoever_wrote_it(tmp_path, writer):
    assert_resumes(writer, tmp_path / "run")


@pytest.mark.parametrize("name", ["SGD", "NAdam", "ASGD", "Adafactor", "Adagrad", "Rprop", "LBFGS"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_kind_of_optimizer_state(tmp_path, name, dtype):
    assert_resumes(by_save_async, tmp_path / "run", optimizer=name, dtype=dtype)


@dataclasses.dataclass
class Bundle:
    model: nn.Module
    optimizer: torch.optim.Optimizer


@pytest.mark.parametrize("writer", OURS)
def test_a_dataclass_of_a_model_and_its_optimizer(tmp_path, writer):
    run, fresh = new_run(), new_run()
    train(run, 3)
    saved, wanted = (
        {**one, "model": Bundle(one["model"], one["optimizer"]), "optimizer": None}
        for one in (run, fresh)
    )
    writer(saved, tmp_path / "run")
    tensorhaul.restore(wanted, tmp_path / "run")
    assert train(fresh, 4) == train(run, 4)


def test_a_number_fills_a_tensor_without_dimensions(tmp_path):
    by_save_async({"step": 7}, tmp_path)
    tensorhaul.restore({"step": (step := torch.tensor(0))}, tmp_path)
    assert step == 7


def test_going_back_to_before_the_first_step_empties_the_optimizer(tmp_path):
    run = new_run()
    by_save_async(run, tmp_path)
    expected = list(train(run, 3))
    tensorhaul.restore(run, tmp_path)
    assert not run["optimizer"].state
    assert train(run, 3) == expected


class Masters(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})


def test_float32_state_of_bfloat16_parameters_is_not_rounded(tmp_path):
    layers = [nn.Linear(2, 3).bfloat16() for _ in range(2)]
    saved, fresh = ({"m": layer, "o": Masters(layer.parameters())} for layer in layers)
    saved["o"].state[layers[0].weight]["master"] = master = torch.randn(3, 2)
    by_save_async(saved, tmp_path)
    tensorhaul.restore(fresh, tmp_path)
    assert_same_bits(fresh["o"].state[layers[1].weight]["master"], master)


def test_optimizer_state_follows_names_and_not_positions(tmp_path):
    run, fresh = new_run(), new_run()
    train(run, 2)
    by_save_async(run, tmp_path)
    fresh["optimizer"].param_groups[0]["params"].reverse()
    fresh["model"] = torch.compile(fresh["model"])
    tensorhaul.restore(fresh, tmp_path)
    for ours, theirs in zip(fresh["model"].parameters(), run["model"].parameters(), strict=True):
        assert_same_tensors(fresh["optimizer"].state[ours], run["optimizer"].state[theirs])


KEYS = st.one_of(
    st.text("abc", min_size=1, max_size=2), st.integers(2, 9), st.sampled_from([None, True, 0.5])
)
SCALARS = st.one_of(
    st.none(), st.booleans(), st.integers(), st.text(max_size=3), st.binary(max_size=2)
)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(KEYS, inner, max_size=3),
    ),
    max_leaves=8,
)


@given(value=VALUES, writer=st.sampled_from(OURS))
def test_plain_values_come_back_whole(tmp_path_factory, value, writer):
    path = tmp_path_factory.mktemp("values") / "run"
    writer({"value": value}, path)
    for empty in None, type(value)():
        tensorhaul.restore(state := {"value": empty}, path)
        assert repr(state["value"]) == repr(value)


class Phase(enum.Enum):
    WARM = 1
    COOL = 2


@dataclasses.dataclass
class Progress:
    phase: Phase = Phase.WARM
    best: torch.Tensor = dataclasses.field(default_factory=lambda: torch.zeros(2))


class Recorder:
    def __init__(self):
        self.rows, self.total = [], torch.zeros(0)

    def state_dict(self):
        return {"rows": self.rows, "total": self.total}

    def load_state_dict(self, state):
        self.rows.clear()
        self.rows += state["rows"]
        self.total = state["total"]


def odd_state():
    return {
        "progress": Progress(),
        "args": argparse.Namespace(lr=0.0),
        "window": collections.deque(maxlen=3),
        "counts": collections.Counter({9: 9}),
        "array": np.zeros(3),
        "objects": [{"recorder": Recorder()}],
        "averages": {"a": torch.zeros(2)},
    }


def test_objects_and_containers_that_grew(tmp_path):
    state = odd_state()
    state["progress"].phase, state["progress"].best = Phase.COOL, torch.ones(2)
    state["args"].lr = 0.5
    state["window"].append(torch.ones(1))
    state["counts"] = collections.Counter({1: 2})
    state["array"] += 4
    state["objects"][0]["recorder"].load_state_dict(
        {"rows": [torch.ones(3)], "total": torch.ones(4)}
    )
    state["averages"]["b"] = torch.ones(5)
    by_save_async(state, tmp_path)
    fresh = odd_state()
    before = dict(fresh)
    tensorhaul.restore(fresh, tmp_path)
    assert all(fresh[key] is before[key] for key in fresh.keys() - {"window"})
    assert repr(vars(fresh.pop("objects")[0]["recorder"])) == repr(
        vars(state.pop("objects")[0]["recorder"])
    )
    assert repr(fresh) == repr(state)


def test_a_class_that_the_caller_has_not_named_is_never_made(tmp_path):
    by_save_async({"history": [Phase.COOL]}, tmp_path)
    with pytest.raises(tensorhaul.UnsupportedError, match=r"'history.0' holds a .*Phase"):
        tensorhaul.restore({"history": []}, tmp_path)
    with torch.serialization.safe_globals([Phase]):
        tensorhaul.restore(state := {"history": []}, tmp_path)
    assert state == {"history": [Phase.COOL]}


def test_random_generators(tmp_path):
    generators = [torch.default_generator, random, np.random, np.random.default_rng(1)]
    state = {"rng": PerRank(generators), "bytes": PerRank(torch.get_rng_state())}

    def draw():
        return torch.rand(1).item(), random.random(), np.random.rand(), generators[3].random()

    tensorhaul.save(state, tmp_path)
    expected = draw()
    state["bytes"].value.zero_()
    tensorhaul.restore(state, tmp_path)
    assert torch.equal(state["bytes"].value, torch.get_rng_state())
    assert draw() == expected


class Calibrated(nn.Linear):
    history = None

    def get_extra_state(self):
        return self.history

    def set_extra_state(self, state):
        self.history = state


@pytest.mark.parametrize("extra", [{"amax": [1.5], 3: "x"}, torch.arange(4)])
def test_a_modules_extra_state(tmp_path, extra):
    saved, fresh = (nn.Sequential(Calibrated(2, 3)) for _ in range(2))
    saved[0].history = extra
    by_save_async({"model": saved}, tmp_path)
    tensorhaul.restore({"model": fresh}, tmp_path)
    assert repr(fresh[0].history) == repr(extra)


def other_optimizer(run, parameters):
    return torch.optim.AdamW(parameters(list(run["model"].parameters())))


MISFITS = {
    "lacks 'epoch'": lambda run: run.update(epoch=0),
    "lacks 'ema'": lambda run: run.update(ema=nn.Linear(1, 1)),
    "lacks 'model.4.weight', 'model.4.bias'": lambda run: run["model"].append(nn.Linear(1, 1)),
    "lacks 'scheduler.new'": lambda run: setattr(run["scheduler"], "new", 1),
    r"'model.1.running_mean'.*\[5\].*\[4\]": lambda run: setattr(
        run["model"][1], "running_mean", torch.zeros(4)
    ),
    "2 parameter groups, and 1": lambda run: run.update(
        optimizer=other_optimizer(run, lambda all: [{"params": all[:1]}, {"params": all[1:]}])
    ),
    "a SGD, and the saved one has no 'dampening', 'momentum'": lambda run: run.update(
        optimizer=torch.optim.SGD(run["model"].parameters())
    ),
    "no optimizer's state": lambda run: run.update(scheduler=run["optimizer"]),
    "is a PerRank, but another kind": lambda run: run.update(losses=PerRank([])),
    "another kind of value": lambda run: run.update(losses=torch.zeros(2)),
}


@pytest.mark.parametrize("words", MISFITS)
def test_what_does_not_fit_is_an_error_before_anything_changes(tmp_path, words):
    run, fresh = new_run(), new_run()
    train(run, 3)
    by_save_async(run, tmp_path)
    MISFITS[words](fresh)
    weight = fresh["model"][0].weight.clone()
    with pytest.raises(tensorhaul.Error, match=words):
        tensorhaul.restore(fresh, tmp_path)
    assert torch.equal(fresh["model"][0].weight, weight)
    assert not fresh["optimizer"].state


def test_a_part_may_be_restored_but_layers_without_a_place_are_named(tmp_path):
    by_save_async(new_run(), tmp_path)
    tensorhaul.restore({"model": new_run()["model"]}, tmp_path)
    with pytest.warns(UserWarning, match="no place for 'model.3.weight', 'model.3.bias'"):
        tensorhaul.restore({"model": new_run()["model"][:3]}, tmp_path)


def test_dtype_is_refused_where_it_would_spoil_the_state(tmp_path):
    with pytest.raises(tensorhaul.InvalidArgumentError, match="optimizer"):
        tensorhaul.save(new_run(), tmp_path, "dcp", dtype="bf16")
    fp8 = {
        "weight": torch.zeros(2, 2).to(torch.float8_e4m3fn),
        "weight_scale_inv": torch.ones(1, 1),
    }
    with pytest.raises(tensorhaul.InvalidArgumentError, match="'weight_scale_inv'"):
        tensorhaul.save(fp8, tmp_path, dtype="bf16")
    with pytest.raises(tensorhaul.InvalidArgumentError, match="config_from"):
        tensorhaul.save(fp8, tmp_path / "a.pt", config_from=tmp_path)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("name", ["last.ckpt", "best.pth.tar", "LAST.CKPT"])
def test_the_usual_names_of_pickles_get_a_pickle_unless_a_folder_has_them(tmp_path, name):
    tensors = {"w": torch.randn(2, 3)}
    tensorhaul.save({"state_dict": tensors, "epoch": 3}, tmp_path / name)
    assert torch.load(tmp_path / name)["epoch"] == 3
    folder = tmp_path / "released" / name
    with pytest.warns(UserWarning, match="Hugging Face folder"):
        tensorhaul.save(tensors, folder, "safetensors")
    tensorhaul.save(tensors, folder)
    assert (folder / "model.safetensors").is_file()


@pytest.mark.parametrize("in_background", [False, True])
def test_arrays_come_back_as_arrays_where_the_state_had_none(tmp_path, in_background):
    saved = {"means": {"a": np.arange(5.0), "pair": (np.ones((2, 3), np.int16), 7)}}
    if in_background:
        tensorhaul.save_async(saved, tmp_path / "step", "dcp").result()
    else:
        tensorhaul.save(saved, tmp_path / "step", "dcp")
    tensorhaul.restore(state := {"means": {}}, tmp_path / "step")
    for array in state["means"]["a"], state["means"]["pair"][0]:
        assert type(array) is np.ndarray
    np.testing.assert_equal(state, saved)
