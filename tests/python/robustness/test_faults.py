"""Real kills, limits and rivals, for each kind of output, judged by its real reader."""

import errno
import json
import os
import random
import resource
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import tensorhaul
from support import assert_same_tensors, cli, read_folder, write_folder

OUTPUTS = {
    "safetensors": ("out.safetensors", "safetensors"),
    "folder": ("out", "safetensors"),
    "torch": ("out.pt", "torch"),
    "dcp": ("out", "dcp"),
}
SHARD_SIZE = 100_000


def version(number):
    """All versions have the same names and shapes, so that a mix of two would load."""
    return {f"t{i}": torch.full((25_000,), 10 * number + i, dtype=torch.int32) for i in range(3)}


def number_of(tensors):
    number = int(tensors["t0"][0]) // 10
    assert_same_tensors(tensors, version(number))
    return number


class Output:
    def __init__(self, kind, folder):
        name, self.format = OUTPUTS[kind]
        self.kind, self.folder, self.path = kind, folder, folder / name

    def save(self, tensors):
        tensorhaul.save(tensors, self.path, self.format, max_shard_size=SHARD_SIZE)

    def convert_arguments(self, source):
        flags = [f"--to={self.format}", f"--max-shard-size={SHARD_SIZE}", "--force"]
        return ["convert", source, self.path, *flags]

    def read(self):
        if self.kind != "dcp":
            readers = {"safetensors": load_file, "folder": read_folder, "torch": torch.load}
            return readers[self.kind](self.path)
        tensors = version(-1)
        dcp.load(tensors, checkpoint_id=self.path, no_dist=True)
        return tensors

    def leftovers(self):
        return [path for path in self.folder.iterdir() if path != self.path]


@pytest.fixture(params=OUTPUTS)
def output(request, tmp_path):
    """Holds version 0."""
    output = Output(request.param, tmp_path / "outputs")
    output.save(version(0))
    return output


@contextmanager
def limit(kind, value):
    before = resource.getrlimit(kind)
    resource.setrlimit(kind, (value, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(kind, before)


def fork(work):
    child = os.fork()
    if child == 0:
        try:
            work()
            os._exit(0)
        finally:
            os._exit(1)
    return child


KILLS = pytest.mark.parametrize("kills", [4, pytest.param(100, marks=pytest.mark.full)])


def kill_repeatedly(output, kills, kill):
    """Calls `kill(chance)` until so many runs have died in mid-write."""
    chance = random.Random(0)
    interrupted = 0
    for _ in range(20 * kills):
        kill(chance)
        # Each run clears away what the one before it left.
        assert len(output.leftovers()) <= 1
        interrupted += len(output.leftovers())
        if interrupted == kills:
            break
    assert interrupted == kills
    output.save(version(0))
    assert (number_of(output.read()), output.leftovers()) == (0, [])


@KILLS
def test_save_killed_at_random_leaves_the_old_or_the_new_output(output, kills):
    def kill(chance):
        reader, writer = os.pipe()

        def save_on():
            for number in range(1, 10_000):
                output.save(version(number))
                os.write(writer, b".")

        child = fork(save_on)
        os.close(writer)
        with open(reader, "rb") as reports:
            assert reports.read(1) == b"."
            time.sleep(chance.uniform(0, 0.03))
            os.kill(child, signal.SIGKILL)
            saved = 1 + len(reports.read())
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        assert number_of(output.read()) in (saved, saved + 1)

    kill_repeatedly(output, kills, kill)


@KILLS
def test_convert_killed_at_random_leaves_the_old_or_the_new_output(output, kills, tmp_path):
    sources = [write_folder(tmp_path / str(number), version(number)) for number in (0, 1)]

    def kill(chance):
        old, known = number_of(output.read()), set(output.leftovers())
        command = ["tensorhaul", *output.convert_arguments(sources[1 - old])]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            while process.poll() is None and set(output.leftovers()) <= known:
                pass
            # From 10 microseconds to 30 ms, since disks differ so.
            time.sleep(10 ** chance.uniform(-5, -1.5))
            process.kill()
        allowed = {0: [1 - old], -signal.SIGKILL: [0, 1]}
        assert number_of(output.read()) in allowed[process.returncode]

    kill_repeatedly(output, kills, kill)


def test_a_lack_of_space_is_reported_before_the_work_starts(output, tmp_path):
    petabyte = {"t": torch.zeros(1, dtype=torch.uint8).expand(2**25, 2**25)}
    with pytest.raises(OSError, match=r"out.*not enough disk space") as raised:
        output.save(petabyte)
    assert raised.value.errno == errno.ENOSPC
    torch.save(petabyte, tmp_path / "huge.pt")
    arguments = output.convert_arguments(tmp_path / "huge.pt")
    assert "not enough disk space" in cli(*arguments, status=2).stderr
    if output.kind == "folder":
        (tmp_path / "plan.json").write_text(json.dumps({"t": "Shard(0)"}))
        plan = ["--mesh", "tp=2", "--plan", tmp_path / "plan.json"]
        assert "not enough disk space" in cli("shard", *arguments[1:], *plan, status=2).stderr
    assert (number_of(output.read()), output.leftovers()) == (0, [])


def test_a_file_size_limit_keeps_the_old_output(output):
    with pytest.raises(OSError, match="too large") as raised, limit(resource.RLIMIT_FSIZE, 50_000):
        output.save(version(1))
    assert raised.value.errno == errno.EFBIG
    assert (number_of(output.read()), output.leftovers()) == (0, [])


def test_a_reader_sees_whole_versions_while_others_save(output):
    if output.path.is_dir():
        (output.path / ".git").mkdir()
        (output.path / ".git/HEAD").write_text("head")

    def save_often(number):
        for _ in range(10):
            output.save(version(number))

    seen = set()
    with ThreadPoolExecutor(2) as pool:
        savers = [pool.submit(save_often, number) for number in (1, 2)]
        while not all(saver.done() for saver in savers):
            try:
                seen.add(number_of(tensorhaul.load(output.path)))
            except tensorhaul.CorruptError as error:
                assert "replaced each time" in str(error)
        for saver in savers:
            saver.result()
    assert seen
    assert number_of(output.read()) in (1, 2)
    assert output.leftovers() == []
    assert output.path.is_file() or (output.path / ".git/HEAD").read_text() == "head"


def test_many_threads_save_side_by_side(tmp_path):
    paths = [tmp_path / f"{number}.pt" for number in range(32)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(tensorhaul.save, map(version, range(32)), paths))
    assert [number_of(torch.load(path)) for path in paths] == list(range(32))
    assert set(tmp_path.iterdir()) == set(paths)


def test_threads_and_a_forked_child_share_one_checkpoint(output):
    checkpoint = tensorhaul.open(output.path, framework="numpy")

    def reads_right(i):
        return (checkpoint[f"t{i % 3}"][i:] == i % 3).all()

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(reads_right, range(200)))

    def read_all():
        assert all(map(reads_right, range(3)))

    assert os.waitpid(fork(read_all), 0)[1] == 0


@pytest.mark.parametrize("format", ["safetensors", "dcp"])
def test_files_beyond_the_descriptor_limit_are_read_but_never_mixed(format, tmp_path):
    most = len(os.listdir("/proc/self/fd")) + 40
    old, new = ({f"t{i}": torch.tensor([i, v]) for i in range(most)} for v in (0, 1))
    with limit(resource.RLIMIT_NOFILE, most):
        tensorhaul.save(old, tmp_path / "out", format, max_shard_size=1)
        assert_same_tensors(tensorhaul.load(tmp_path / "out"), old)
        checkpoint = tensorhaul.open(tmp_path / "out")
        tensorhaul.save(new, tmp_path / "out", format, max_shard_size=1)
        with pytest.raises(tensorhaul.CorruptError, match="has changed since it was opened"):
            for name in checkpoint:
                assert checkpoint[name][1] == 0


def test_a_replaced_output_keeps_its_permissions(output):
    output.path.chmod(0o750)
    owners = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(output.path, *owners)
    output.save(version(1))
    status = output.path.stat()
    assert (status.st_mode & 0o777, status.st_uid, status.st_gid) == (0o750, *owners)


def test_a_link_to_a_folder_is_no_file_to_replace(tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "out.pt").symlink_to("folder")
    with pytest.raises(FileExistsError, match="not a regular file"):
        tensorhaul.save(version(0), tmp_path / "out.pt")
