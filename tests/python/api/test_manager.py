"""The numbered steps of a run, in one process."""

import fractions
import os
import resource
import signal

import pytest
import torch

import tensorhaul
from support import assert_same_tensors, random_bits
from tensorhaul import CheckpointManager, _core
from tensorhaul._arrays import device_copy, held

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def state_at(step):
    return {"w": torch.full([50, 30], float(step)), "step": step}


def saved(folder, *steps, keep=3):
    run = CheckpointManager(folder, keep)
    for step in steps:
        run.save(step, state_at(step))
    run.wait()
    return run


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


def assert_restores(run, step):
    assert run.restore(state := state_at(-1)) == step
    assert state["step"] == step
    assert state["w"].eq(step).all()


def test_the_newest_steps_are_kept_and_other_entries_left_alone(tmp_path):
    assert CheckpointManager(tmp_path / "new").restore(state_at(0)) is None
    others = {"logs", "step-07", "step-8.best", "step--1"}
    for name in others:
        (tmp_path / name).mkdir()
    assert_restores(saved(tmp_path, 0, 9, 10, 11, 100), 100)
    assert set(os.listdir(tmp_path)) == others | {"step-10", "step-11", "step-100"}
    saved(tmp_path / "all", *range(5), keep=None)
    assert steps_in(tmp_path / "all") == list(range(5))


def test_a_step_that_fails_removes_nothing(tmp_path):
    run = saved(tmp_path, 1, keep=1)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        run.save(2, state_at(2))
        with pytest.raises(tensorhaul.StorageError, match="step-2 failed"):
            run.wait()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["step-1"]


def test_no_changed_byte_is_restored_as_the_newest_step(tmp_path):
    saved(tmp_path, 1, 2)
    fell_back = 0
    for path in (tmp_path / "step-2").iterdir():
        sound = path.read_bytes()
        for at in range(0, len(sound), 7):
            path.write_bytes(sound[:at] + bytes([sound[at] ^ 4]) + sound[at + 1 :])
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("warnings.warn", lambda *_, **__: None)
                step = CheckpointManager(tmp_path).restore(state := state_at(-1))
            assert state["step"] == step
            assert state["w"].eq(step).all()
            fell_back += step == 1
        path.write_bytes(sound)
    assert fell_back > 900


@pytest.mark.parametrize("lost", [".metadata", "__0_0.distcp"])
def test_a_damaged_step_is_passed_over_and_does_not_count_as_kept(tmp_path, lost):
    saved(tmp_path, 10, 20, 30)
    (tmp_path / "step-30" / lost).unlink()
    run = CheckpointManager(tmp_path, keep=2)
    with pytest.warns(UserWarning, match="step 30 cannot be restored.*resumes from step 20"):
        assert_restores(run, 20)
    run.save(25, state_at(25)).result()
    assert steps_in(tmp_path) == [20, 25, 30]
    run.save(40, state_at(40)).result()
    assert steps_in(tmp_path) == [25, 30, 40]


def test_a_run_never_starts_afresh_or_falls_back_by_mistake(tmp_path):
    run = saved(tmp_path, 1)
    run.save(2, {"step": 2})
    with pytest.raises(tensorhaul.NoSuchTensorError, match="step-2: it lacks 'w'"):
        run.restore(state_at(0))
    for step in tmp_path.iterdir():
        (step / ".metadata").write_bytes(b"")
    with pytest.raises(tensorhaul.CorruptError, match="step-2"):
        run.restore(state_at(0))
    (tmp_path / "link").symlink_to("unmounted")
    for folder in "link", "step-1/.metadata":
        with pytest.raises(tensorhaul.Error, match=folder):
            CheckpointManager(tmp_path / folder).restore(state_at(0))


def test_a_value_that_may_not_be_rebuilt_is_no_damage(tmp_path):
    run = saved(tmp_path, 1)
    run.save(2, state_at(2) | {"step": fractions.Fraction(1, 3)})
    with pytest.raises(tensorhaul.UnsupportedError, match="Fraction"):
        run.restore(state_at(0))


def test_odd_folders(tmp_path):
    saved(f"{tmp_path}/missing/../run/", 1)
    assert_restores(CheckpointManager(f"{tmp_path}/missing/../run"), 1)
    with pytest.raises(tensorhaul.UnsupportedError, match="URL"):
        CheckpointManager("scheme://bucket/run")


def test_a_signal_handler_cannot_overwrite_the_buffers_of_the_save_that_it_interrupts(
    tmp_path, monkeypatch
):
    move = _core.move_held

    def interrupted(*arguments):
        move(*arguments)
        with pytest.raises(tensorhaul.Error, match="signal handler"):
            tensorhaul.save_async(state_at(7), tmp_path / "other")

    monkeypatch.setattr(_core, "move_held", interrupted)
    assert_restores(saved(tmp_path, 1), 1)


def test_a_later_step_of_another_run_is_named_and_kept(tmp_path):
    saved(tmp_path, 500)
    with pytest.warns(UserWarning, match="also holds step 500"):
        saved(tmp_path, 1, 2, keep=1)
    assert steps_in(tmp_path) == [2, 500]


@pytest.mark.parametrize(
    "call", [lambda f: CheckpointManager(f, 0), lambda f: saved(f, -1), lambda f: saved(f, 1.5)]
)
def test_wrong_numbers(tmp_path, call):
    with pytest.raises(tensorhaul.InvalidArgumentError, match="must be"):
        call(tmp_path)


GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


@pytest.mark.parametrize("device", ["cpu", GPU])
@pytest.mark.parametrize("name", ["dcp", "a.pt", "a.safetensors"])
def test_tensors_on_a_device_are_streamed_or_staged(tmp_path, monkeypatch, device, name):
    pinned, fetched = [], []
    if device == "cpu":
        monkeypatch.setattr(held, "can_stream", lambda _: True)
    pin = device_copy.pinned if device == "cuda" else lambda n: torch.empty(n, dtype=torch.uint8)
    monkeypatch.setattr(device_copy, "pinned", lambda size: pinned.append(size) or pin(size))
    fetcher = held._fetcher

    def counting(tensor):
        fetch = fetcher(tensor)
        return lambda offset, out: fetched.append(len(out)) or fetch(offset, out)

    monkeypatch.setattr(held, "_fetcher", counting)
    expected = {
        "large": torch.randn(3000, 2001),
        "turned": random_bits((70, 33), torch.bfloat16).T[1:],
        "scalar": torch.tensor(True),
        "none": torch.zeros(0, 2),
    }
    state = {key: tensor.to(device, copy=True) for key, tensor in expected.items()}
    format = "dcp" if name == "dcp" else None
    tensorhaul.save(state, tmp_path / name, format)
    assert_same_tensors(tensorhaul.load(tmp_path / name), expected)
    assert 0 < max(fetched) <= 4 << 20
    tensorhaul.save_async(state, tmp_path / name, format).result()
    allocations = len(pinned)
    future = tensorhaul.save_async(state, tmp_path / name, format)
    for tensor in state.values():
        tensor.zero_()
    future.result()
    assert_same_tensors(tensorhaul.load(tmp_path / name), expected)
    assert len(pinned) == allocations
