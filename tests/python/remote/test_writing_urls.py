"""Outputs in a bucket: the same bytes as on a disk, whole or not at all."""

import itertools
import os
import pathlib
import signal
import subprocess
import threading
import time

import pytest
import torch
from rank_support import run_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import tensorhaul
from support import ROOT, assert_same_tensors, cli, random_bits, write_folder
from support.mock_server import Answer, Stored, free_port, refusal

SAMPLE = ROOT / "samples/tiny-fp8"
FORMATS = {"a.safetensors": None, "a.pt": None, "folder": None, "step": "dcp"}


def state_of(version, rows=2500):
    state = {"none": torch.zeros(0), "small": torch.full((7,), float(version))}
    return state | {name: torch.full((rows, 1001), float(version)) for name in "ab"}


def save(state, path):
    tensorhaul.save(state, path, FORMATS[os.path.basename(path)], max_shard_size="11MB")


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.mark.parametrize("cloud", ["s3", "gs"])
@pytest.mark.parametrize("name", FORMATS)
def test_a_bucket_gets_the_bytes_that_a_disk_gets(server, tmp_path, cloud, name):
    state = {str(i): random_bits((i * i * 300, 257), torch.float32) for i in range(8)}
    save(state, tmp_path / name)
    save(state, f"{cloud}://bucket/{name}")
    assert server.files() == files_in(tmp_path)
    assert not server.uploads
    assert cloud == "s3" or not any("x-amz-checksum-crc32" in r.headers for r in server.log)


def test_from_bucket_to_bucket(server, tmp_path):
    server.put("in", SAMPLE)
    for command, *options in (
        ["convert", "--dequantize"],
        ["shard", "--mesh", "tp=20", "--dequantize"],
    ):
        if command == "shard":
            (tmp_path / "plan.json").write_text('{"*.weight": ["Shard(0)"]}')
            options += ["--plan", tmp_path / "plan.json"]
        cli(command, SAMPLE, tmp_path / command, *options)
        cli(command, "s3://bucket/in", f"s3://bucket/{command}/", *options)
        assert server.files(f"{command}/") == files_in(tmp_path / command)
    assert "--force" in cli("convert", SAMPLE, "s3://bucket/convert", status=2).stderr
    assert (
        "source" in cli("convert", "s3://bucket/in", "s3://bucket/in", "--force", status=2).stderr
    )


def test_several_processes_convert_together(server, tmp_path):
    options = "--dequantize", "--max-shard-size", "200KB"
    cli("convert", SAMPLE, tmp_path / "out", *options)
    ranks = (
        "torchrun",
        "--master-addr",
        "127.0.0.1",
        "--master-port",
        str(free_port()),
        "--nproc-per-node",
        "3",
    )
    subprocess.run(
        [*ranks, "-m", "tensorhaul", "convert", SAMPLE, "s3://bucket/out", *options],
        check=True,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert server.files() == files_in(tmp_path)
    assert not server.uploads


def version_at(url):
    """None if our reader refuses it."""
    try:
        loaded = tensorhaul.load(url)
    except (tensorhaul.CorruptError, tensorhaul.NotFoundError):
        return None
    version = int(loaded["small"][0])
    assert_same_tensors(loaded, state_of(version, len(loaded["a"])))
    return version


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("is_new", [True, False])
def test_a_reader_never_sees_a_mixture(server, name, is_new):
    url = f"s3://bucket/{name}"
    server.objects["folder/notes.txt"] = server.objects["folder/config.json"] = Stored(b"{}")
    if not is_new:
        save(state_of(1), url)
    moments = []
    server.intercept = lambda request, usual: [usual(), moments.append(dict(server.objects))][0]
    save(state_of(2), url)
    server.intercept = lambda request, usual: usual()
    assert "folder/notes.txt" in server.objects
    seen = []
    for objects, _ in itertools.groupby(moments):
        server.objects = objects
        seen.append(version_at(url))
    phases = [version for version, _ in itertools.groupby(seen)]
    assert phases == ([None, 2] if is_new else [1, None, 2] if name == "folder" else [1, 2])
    assert len([key for key in server.objects if key.endswith(".distcp")]) in (0, 2)


@pytest.mark.parametrize("name", FORMATS)
def test_each_request_is_refused_in_turn(server, name):
    url = f"s3://bucket/{name}"
    save(state_of(1), url)
    old = dict(server.objects)
    server.log.clear()
    save(state_of(2), url)
    for number in range(len(server.log)):
        server.objects, counter = dict(old), itertools.count()
        server.intercept = lambda request, usual, n=number, counter=counter: (
            refusal(403, "AccountProblem") if next(counter) == n else usual()
        )
        try:
            save(state_of(2), url)
            allowed = {2}
        except (tensorhaul.StorageError, tensorhaul.ExistsError):
            allowed = {1, 2, None} if name == "folder" else {1, 2}
        server.intercept = lambda request, usual: usual()
        assert version_at(url) in allowed
        assert not server.uploads
        if version_at(url) == 1:
            assert server.objects == old
        elif version_at(url) is None:
            save(state_of(3), url)
            assert version_at(url) == 3


def loses_the_answer(usual):
    usual()
    return Answer(cut_at=-1)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("fault", [loses_the_answer, lambda usual: refusal(503, "SlowDown")])
def test_each_write_fails_once(server, tmp_path, name, fault):
    seen = set()

    def fail_first(request, usual):
        is_first = request.method != "GET" and (request.method, request.target) not in seen
        seen.add((request.method, request.target))
        return fault(usual) if is_first else usual()

    server.intercept = fail_first
    save(state_of(1), tmp_path / name)
    save(state_of(1), f"s3://bucket/{name}")
    assert server.files() == files_in(tmp_path)


def on_saving(url):
    mesh = init_device_mesh("cpu", (2,))
    state = {name: distribute_tensor(t, mesh, [Shard(0)]) for name, t in state_of(2).items()}
    try:
        save(state, url)
    except tensorhaul.StorageError as error:
        return str(error)
    return "saved"


@pytest.mark.parametrize("name", ["folder", "step"])
def test_ranks_outlast_a_cut_and_fail_together_on_silence(server, monkeypatch, name):
    url = f"s3://bucket/{name}"
    save(state_of(1), url)
    old, seen = dict(server.objects), set()

    def stall_a_part(request, usual):
        return Answer(cut_at=-1, stall=600) if "partNumber" in request.query else usual()

    def cut_first(request, usual):
        is_first = (request.method, request.target) not in seen
        seen.add((request.method, request.target))
        return loses_the_answer(usual) if is_first else usual()

    with monkeypatch.context() as patch:
        patch.setenv("TENSORHAUL_ATTEMPTS", "1")
        patch.setenv("TENSORHAUL_TIMEOUT", "1")
        server.intercept = stall_a_part
        assert all("silent" in said for said in run_ranks(2, on_saving, url))
    assert (server.objects, server.uploads) == (old, {})
    server.intercept = cut_first
    assert run_ranks(2, on_saving, url) == ["saved"] * 2
    assert_same_tensors(tensorhaul.load(url), state_of(2))


def test_an_error_within_a_success_is_seen(server):
    answers = [refusal(200, "InvalidPart"), Answer(200, b"  "), refusal(200, "InternalError")]
    is_completion = lambda r: r.method == "POST" and "uploadId" in r.query  # noqa: E731
    server.intercept = lambda r, usual: answers.pop() if is_completion(r) else usual()
    with pytest.raises(tensorhaul.StorageError, match="HTTP 200 InvalidPart, after 3 attempts"):
        save(state_of(1), "s3://bucket/a.pt")
    assert not server.objects
    assert not server.uploads


def test_a_part_that_is_damaged_on_its_way_is_sent_again(server):
    first = iter([True])

    def damage(request, usual):
        if request.method == "PUT" and next(first, False):
            request.body[-1] ^= 1
        return usual()

    server.intercept = damage
    save(state_of(1), "s3://bucket/a.safetensors")
    assert version_at("s3://bucket/a.safetensors") == 1


@pytest.mark.parametrize("name", FORMATS)
def test_of_two_writers_one_wins(server, tmp_path, name):
    url = f"s3://bucket/{name}"
    save(state_of(1), tmp_path / "in/a.pt")
    first = iter([True])

    def overtake(request, usual):
        if (".tensorhaul-lock-" in request.path or "if-none-match" in request.headers) and next(
            first, False
        ):
            save(state_of(2), url)
            theirs.update(server.objects)
        return usual()

    theirs, server.intercept = {}, overtake
    with pytest.raises(tensorhaul.ExistsError, match="another run"):
        tensorhaul.convert(tmp_path / "in/a.pt", url, to=FORMATS[name], max_shard_size="11MB")
    server.intercept = lambda request, usual: usual()
    assert version_at(url) == 2
    assert not server.uploads


@pytest.mark.full
@pytest.mark.parametrize("cloud", ["s3", "gs"])
@pytest.mark.parametrize("name", ["folder", "step"])
def test_a_writer_that_is_overtaken_at_any_request_leaves_no_mixture(server, tmp_path, cloud, name):
    url = f"{cloud}://bucket/{name}"
    for version in 1, 2, 3:
        tensorhaul.save(state_of(version, 2), tmp_path / f"{version}.pt")

    def write(version):
        # The second writer takes the lock from the first after a second.
        patience = {"TENSORHAUL_TIMEOUT": "1" if version == 3 else "600"}
        options = "--to", FORMATS[name] or "safetensors", "--max-shard-size", "9000", "--force"
        command = "tensorhaul", "convert", tmp_path / f"{version}.pt", url, *options
        result = subprocess.run(command, env=os.environ | patience, capture_output=True)
        assert result.returncode in (0, 2)
        return set() if result.returncode else {version}

    write(1)
    old, held = dict(server.objects), threading.Lock()
    server.log.clear()
    write(2)
    for number in range(len(server.log)):
        server.objects, counter, succeeded = dict(old), itertools.count(), set()

        def overtake(request, usual, number=number, counter=counter, succeeded=succeeded):
            if next(counter) != number:
                return usual()
            with held:
                succeeded.update(write(3))
                return usual()

        server.intercept = overtake
        succeeded.update(write(2))
        with held:
            pass
        server.intercept = lambda request, usual: usual()
        # A mixture fails within this.
        version = version_at(url)
        assert version in (2, 3, None)
        assert version is not None or succeeded != {2, 3}
        assert version in succeeded or (cloud, name) != ("s3", "step")


@pytest.mark.parametrize(("cloud", "name"), [("s3", "folder"), ("gs", "folder"), ("gs", "step")])
def test_a_writer_waits_for_a_slow_one(server, cloud, name):
    url = f"{cloud}://bucket/{name}"

    def write(version):
        tensorhaul.save(state_of(version, 2), url, FORMATS[name], max_shard_size=9000)

    write(1)
    second = threading.Thread(target=write, args=(3,))

    def dawdle(request, usual):
        if request.path.endswith((".json", ".metadata")) and request.method == "PUT":
            server.intercept = lambda request, usual: usual()
            second.start()
            time.sleep(0.5)
        return usual()

    server.intercept = dawdle
    write(2)
    second.join()
    assert version_at(url) == 3
    assert not [key for key in server.objects if ".tensorhaul-" in key]


def test_a_dcp_folder_with_the_same_side_files_is_replaced_in_one_step(server, tmp_path):
    url, moments = "s3://bucket/step", []
    for version in 1, 2:
        source = write_folder(tmp_path / str(version), state_of(version, 2), config={"a": 1})
        moments.clear()
        server.intercept = lambda request, usual: [usual(), moments.append(dict(server.objects))][0]
        tensorhaul.convert(source, url, to="dcp", force=True)
    server.intercept, seen = lambda request, usual: usual(), []
    for server.objects in moments:
        seen.append(version_at(url))
    assert [version for version, _ in itertools.groupby(seen)] == [1, 2]


def test_a_writer_that_may_not_delete_leaves_the_folder_as_it_was(server):
    save(state_of(1, 2), "s3://bucket/folder")
    old = dict(server.objects)
    server.intercept = lambda r, usual: (
        refusal(403, "AccessDenied") if r.method == "DELETE" else usual()
    )
    with pytest.raises(tensorhaul.StorageError, match="right to delete"):
        save(state_of(2, 2), "s3://bucket/folder")
    assert server.objects == old


def test_what_a_killed_writer_left_can_be_replaced(server, monkeypatch):
    monkeypatch.setenv("TENSORHAUL_TIMEOUT", "1")
    for name in ".tensorhaul-lock-0123", ".tensorhaul-replacing", "config.json":
        server.objects[f"m/{name}"] = Stored(b"{}")
    tensorhaul.convert(SAMPLE, "s3://bucket/m", force=True)
    cli("diff", SAMPLE, "s3://bucket/m")
    assert not [key for key in server.objects if ".tensorhaul-" in key]


def test_ctrl_c_does_not_stop_a_replacement_halfway(server):
    tensorhaul.save(state_of(1, 2), "s3://bucket/folder", max_shard_size=9000)
    tensorhaul.save(state_of(2, 2), "s3://bucket/in.safetensors")
    command = "tensorhaul", "convert", "s3://bucket/in.safetensors", "s3://bucket/folder", "--force"

    def interrupt(request, usual):
        if request.method == "PUT" and request.path.endswith("-00001-of-00002.safetensors"):
            process.send_signal(signal.SIGINT)
            server.latency = 0.1
        return usual()

    server.intercept = interrupt
    process = subprocess.Popen([*command, "--max-shard-size", "9000"])
    process.wait()
    assert server.latency > 0
    server.latency = 0
    assert version_at("s3://bucket/folder") == 2


def test_a_last_slash_changes_nothing(server):
    tensorhaul.save(state_of(1, 2), "S3://bucket/k/", "torch")
    assert list(server.objects) == ["k"]
    with pytest.raises(tensorhaul.ExistsError, match="not a folder"):
        tensorhaul.save(state_of(2, 2), "s3://bucket/k/", "dcp")
    with pytest.raises(tensorhaul.StorageError, match="Not a directory"):
        tensorhaul.CheckpointManager("s3://bucket/k").restore({})
    tensorhaul.CheckpointManager("s3://bucket/run//").save(1, {"a": 1}).result()
    assert tensorhaul.CheckpointManager("s3://bucket/run//").restore({"a": 0}) == 1
    with pytest.raises(tensorhaul.InvalidArgumentError, match="cannot have '//'"):
        tensorhaul.CheckpointManager("s3://bucket/runs//7")
    with pytest.raises(tensorhaul.UnsupportedError, match="must be a string"):
        tensorhaul.CheckpointManager(pathlib.Path("s3://bucket/run"))


def test_only_buckets_are_written(server):
    for url in f"{server.url}/web/a.pt", "hf://org/m/a.pt":
        with pytest.raises(tensorhaul.UnsupportedError, match="can only be read"):
            tensorhaul.save(state_of(1, 2), url, "torch")
    with pytest.raises(tensorhaul.NotFoundError, match="NoSuchBucket"):
        tensorhaul.CheckpointManager("s3://other/run").restore({})


def test_a_manager_passes_over_a_step_that_was_never_committed(server):
    run = tensorhaul.CheckpointManager("s3://bucket/run/", keep=2)
    state = {"a": torch.zeros(5)}
    assert run.restore(state) is None
    server.objects["run/step-9/__0_0.distcp"] = Stored(b"of a writer that was killed")
    with pytest.warns(UserWarning, match="step 9 is passed over"):
        assert run.restore(state) is None
    for step in range(1, 5):
        run.save(step, {"a": torch.full((5,), float(step))})
    run.wait()
    with pytest.warns(UserWarning, match="step 9 is passed over"):
        assert (run.restore(state), state["a"][0]) == (4, 4)
    assert {key.split("/")[1] for key in server.objects} == {"step-3", "step-4", "step-9"}
    run.save(9, state).result()
    assert sorted(server.files("run/step-9/")) == [".metadata", "__0_1.distcp"]
