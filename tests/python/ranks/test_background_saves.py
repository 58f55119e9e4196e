"""Saves that outlive their call, and ranks that die in them."""

import ctypes
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
from rank_support import assert_gathers_to, blank, run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorhaul
from tensorhaul import PerRank


def state_at(step, mesh, rows=2000, cut=0):
    def tensor(i):
        whole = torch.arange(rows * 301.0).view(rows, 301) + 10 * step + i
        return distribute_tensor(whole, mesh, [Shard(cut)], src_data_rank=None)

    return {
        "w": [tensor(i) for i in range(3)],
        "step": step,
        "own": PerRank((step, dist.get_rank())),
    }


def assert_is_at(state, step, mesh, rows=2000):
    expected = state_at(step, mesh, rows)
    assert (state["step"], state["own"].value) == (step, expected["own"].value)
    for ours, theirs in zip(state["w"], expected["w"], strict=True):
        assert torch.equal(ours.to_local(), theirs.to_local())


def on_holding_the_gil(folder):
    mesh = init_device_mesh("cpu", (2,))
    state = state_at(1, mesh, rows=20_000)
    future = tensorhaul.save_async(state, folder / "run")
    # A call through PyDLL keeps the GIL, and this one ends only when the checkpoint is there.
    script = (
        f"for i in $(seq 600); do test -e {folder}/run/.metadata && exit; sleep .1; done; exit 1"
    )
    assert ctypes.PyDLL(None).system(script.encode()) == 0
    future.result()


def test_the_commit_needs_no_gil(tmp_path):
    run_ranks(2, on_holding_the_gil, tmp_path)


def on_training_meanwhile(folder):
    mesh = init_device_mesh("cpu", (2,))
    state = state_at(0, mesh)
    for step in range(4):
        future = tensorhaul.save_async(state, folder / str(step))
        state["step"] += 1
        state["own"].value = step + 1, dist.get_rank()
        for tensor in state["w"]:
            tensor += 10
        loader = torch.utils.data.DataLoader(
            range(4), num_workers=2, multiprocessing_context="fork"
        )
        for batch in loader:
            dist.all_reduce(batch)
    future.result()
    for step in range(4):
        tensorhaul.restore(state, folder / str(step))
        assert_is_at(state, step, mesh)
    future = tensorhaul.save_async(state, folder / "last")
    dist.destroy_process_group()
    future.result()


def test_training_collectives_and_forks_go_on_beside_a_save(tmp_path):
    run_ranks(2, on_training_meanwhile, tmp_path)


def run_script(body, folder):
    script = f"import os, resource, signal, sys, numpy, tensorhaul\n{body}"
    return subprocess.run(
        [sys.executable, "-c", script], cwd=folder, capture_output=True, text=True, timeout=100
    )


def test_an_exit_waits_and_a_forked_child_does_not_interfere(tmp_path):
    body = """
tensorhaul.save_async({"a": numpy.arange(20_000_000), "step": 1}, "parent")
if os.fork() == 0:
    tensorhaul.save_async({"step": 2}, "child")
    sys.exit()
assert os.wait()[1] == 0
tensorhaul.save_async({"a": numpy.arange(20_000_000), "step": 3}, "last")
os.chdir("/")
assert "torch" not in sys.modules
"""
    result = run_script(body, tmp_path)
    assert result.returncode == 0, result.stderr
    steps = {name: tensorhaul.load(tmp_path / name)["step"] for name in os.listdir(tmp_path)}
    assert steps == {"parent": 1, "child": 2, "last": 3}
    assert torch.equal(tensorhaul.load(tmp_path / "parent")["a"], torch.arange(20_000_000))


def test_an_exit_handler_may_save(tmp_path):
    body = """
import atexit
atexit.register(tensorhaul.CheckpointManager("run").save, 1, {"a": numpy.arange(5)})
"""
    result = run_script(body, tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert tensorhaul.load(tmp_path / "run/step-1")["a"].tolist() == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("fail()", 1),
        ("fail(); sys.exit(3)", 3),
        (
            "(child := forks.Process(target=fail)).start(); child.join(); exit(2 * child.exitcode)",
            2,
        ),
    ],
)
def test_a_failure_that_nobody_asked_for_fails_the_exit(tmp_path, ending, status):
    body = """
import atexit, multiprocessing
forks = multiprocessing.get_context("fork")
atexit.register(print, "other handlers run")
def fail():
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
    tensorhaul.save_async({"a": numpy.arange(1000)}, "a.pt")
"""
    result = run_script(body + ending, tmp_path)
    assert result.stderr.count("a.pt failed: ") == 1
    assert (result.returncode, result.stdout) == (status, "other handlers run\n")
    assert os.listdir(tmp_path) == []


def on_ctrl_c(folder, interrupted):
    mesh = init_device_mesh("cpu", (2,))
    tensorhaul.save(state_at(1, mesh), folder)
    state = state_at(2, mesh)
    if dist.get_rank() == interrupted:
        from tensorhaul._arrays import held

        def slow_fetcher(tensor):
            def fetch(offset, out):
                if not sent.is_set():
                    sent.set()
                    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                time.sleep(0.3)

            return fetch

        sent, originals = threading.Event(), (held.can_stream, held._fetcher)
        held.can_stream, held._fetcher = lambda _: True, slow_fetcher
        with pytest.raises(KeyboardInterrupt):
            tensorhaul.save(state, folder)
        held.can_stream, held._fetcher = originals
    else:
        with pytest.raises(tensorhaul.Error, match=f"rank {interrupted} failed: cancelled"):
            tensorhaul.save(state, folder)
    tensorhaul.restore(state, folder)
    assert_is_at(state, 1, mesh)
    tensorhaul.save(state, folder)


@pytest.mark.parametrize("interrupted", [0, 1])
def test_ctrl_c_on_one_rank_stops_the_save_on_all(tmp_path, interrupted):
    run_ranks(2, on_ctrl_c, tmp_path, interrupted)


def on_being_killed(folder, victim, moment, committed):
    """Returns the step that was restored, and the last that this rank knows to be committed."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    run = tensorhaul.CheckpointManager(folder, keep=1)
    state = state_at(-1, mesh)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda message, **_: pytest.fail(message))
        restored = run.restore(state)
    if committed is not None:
        assert restored >= committed
        assert_is_at(state, restored, mesh)
    step = (restored or 0) + 1
    states = [state_at(step + i, mesh) for i in range(2)]
    dist.barrier()
    start = time.perf_counter()
    run.save(step, states[0]).result()
    if dist.get_rank() == victim:
        # The kernel sends it, so it needs no GIL to arrive.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, 1e-6 + moment * (time.perf_counter() - start))
    try:
        run.save(step + 1, states[1]).result()
    except tensorhaul.Error:
        return step
    if dist.get_rank() == victim:
        time.sleep(100)
    return step + 1


@pytest.mark.parametrize("kills", [8, pytest.param(200, marks=pytest.mark.full)])
def test_killing_any_rank_at_any_moment_loses_no_step(tmp_path, kills):
    chance = random.Random(0)
    committed = None
    gains = set()
    for number in range(kills + 1):
        # The first save of a process is its slowest, so these reach beyond the end of the second.
        victim, moment = number % 3, chance.uniform(0, 1)
        known = max(
            run_ranks(3, on_being_killed, tmp_path, victim, moment, committed, dying=[victim])
        )
        gains.add(known - (committed or 0))
        committed = known
    # Some kills must come before the commit, and of many also some after it.
    assert 1 in gains
    assert max(gains) > 1 or kills < 100
    assert len(os.listdir(tmp_path)) <= 4


def on_dying_at_each_message(folder, victim, count, is_first_save):
    mesh = init_device_mesh("cpu", (3,))
    state = state_at(1, mesh, rows=5)
    if not is_first_save:
        tensorhaul.save(state, folder)
    if dist.get_rank() == victim:
        from tensorhaul._dist.communicator import Ranks

        left = iter(range(count, -1, -1))

        def mortal(method):
            return lambda *arguments: method(*arguments) if next(left) else os._exit(0)

        Ranks.send_object, Ranks.receive_object = map(
            mortal, (Ranks.send_object, Ranks.receive_object)
        )
    try:
        tensorhaul.save(state, folder)
    except tensorhaul.Error as error:
        # A caller may keep it, and with it all that its traceback holds.
        on_dying_at_each_message.kept = error
        return str(error)
    return "saved"


@pytest.mark.parametrize(
    "count", [3, *(pytest.param(n, marks=pytest.mark.full) for n in (5, 10, 14, 18))]
)
def test_a_rank_that_dies_before_a_message_leaves_nobody_waiting(tmp_path, count):
    # The fourth message of the last rank is the one that ends the first agreement.
    for victim, is_first_save in (2, False), (2, True), (0, False):
        outcomes = run_ranks(
            3, on_dying_at_each_message, tmp_path, victim, count, is_first_save, dying=[victim]
        )
        assert all("lost contact" in outcome for outcome in outcomes)


def on_dying_in_an_export(folder):
    mesh = init_device_mesh("cpu", (3,))
    whole = {"w": torch.randn(50, 90)}
    state = {"w": distribute_tensor(whole["w"], mesh, [Shard(1)], src_data_rank=None)}
    tensorhaul.save(state, folder)
    if dist.get_rank() == 1:
        from tensorhaul._dist.channel import Channel

        Channel.exchange = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(tensorhaul.Error, match="lost contact with rank 1"):
        tensorhaul.save({"w": blank(whole["w"], mesh, [Shard(1)])}, folder)
    assert_gathers_to(tensorhaul.load(folder), whole)


def test_a_rank_that_dies_while_pieces_are_sent_leaves_nobody_waiting(tmp_path):
    run_ranks(3, on_dying_in_an_export, tmp_path, dying=[1])
