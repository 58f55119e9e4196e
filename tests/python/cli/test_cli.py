"""The program as a terminal user meets it."""

import json
import os
import pty
import resource
import signal
import subprocess
import time

import pytest
import torch

import tensorhaul
from support import ROOT, assert_same_tensors, cli, read_folder, write_folder

SAMPLE = ROOT / "samples/tiny-fp8"


@pytest.fixture
def large(tmp_path):
    """A gigabyte of zeros that takes no disk space."""
    size = 2**30
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    path = tmp_path / "large.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate(path, path.stat().st_size + size)
    return path


def test_inspect_summarises_and_folds_layers():
    lines = [line.split() for line in cli("inspect", SAMPLE).stdout.splitlines()]
    assert ["parameters", "352,896"] in lines
    assert ["stored", "378", "kB"] in lines
    assert ["dequantized", "706", "kB"] in lines
    row = "model.layers.{0-1}.mlp.up_proj.weight 2 bfloat16 [256, 128] 65.6 kB fp8 block 128x128"
    assert row.split() in lines


def test_inspect_json_lists_every_tensor():
    report = json.loads(cli("inspect", SAMPLE, "--json").stdout)
    loaded = tensorhaul.load(SAMPLE)
    assert {t["name"]: t["shape"] for t in report["tensors"]} == {
        name: list(tensor.shape) for name, tensor in loaded.items()
    }
    assert report["dequantized_bytes"] == sum(tensor.nbytes for tensor in loaded.values())
    assert report["schemes"]["fp8 block 128x128"]["tensors"] == 14


def test_names_are_escaped(tmp_path):
    name = 'a\x1b[2J"\n'
    write_folder(tmp_path, {name: torch.ones(1)})
    assert 'a\\x1b[2J"\\x0a' in cli("inspect", tmp_path).stdout
    assert json.loads(cli("inspect", tmp_path, "--json").stdout)["tensors"][0]["name"] == name


def test_help_version_and_misuse():
    assert cli("--version").stdout.strip() == f"tensorhaul {tensorhaul.__version__}"
    assert "Examples:" in cli("convert", "--help").stdout
    assert "convert" in cli(status=2).stderr
    result = cli("inspect", "no/such/folder", status=2)
    assert (result.stdout, "no/such/folder" in result.stderr) == ("", True)


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run(
        ["tensorhaul", "inspect", SAMPLE], stdout=writer, stderr=subprocess.PIPE
    )
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, b"")


def test_a_terminal_gets_a_progress_bar(tmp_path):
    ours, theirs = pty.openpty()
    subprocess.run(["tensorhaul", "convert", SAMPLE, tmp_path / "a"], stderr=theirs, check=True)
    os.close(theirs)
    shown = os.read(ours, 65536).decode()
    os.close(ours)
    for words in ("100%", "B/s", "left"):
        assert words in shown
    assert cli("convert", SAMPLE, tmp_path / "b").stderr == ""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_the_old_output(number, large, tmp_path):
    out = tmp_path / "out"
    cli("convert", SAMPLE, out)
    old = read_folder(out)
    with subprocess.Popen(
        ["tensorhaul", "convert", large, out, "--force"],
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while process.poll() is None and not list(tmp_path.glob(".*/new/*")):
            time.sleep(0.001)
        process.send_signal(number)
    assert process.returncode == -number
    assert_same_tensors(read_folder(out), old)
    if number == signal.SIGKILL:
        assert list(tmp_path.glob(".*"))
        cli("convert", SAMPLE, out, "--force")
    assert sorted(tmp_path.iterdir()) == [large, out]


def limited(kind, limit):
    return lambda: resource.setrlimit(kind, (limit, limit))


def test_a_file_size_limit_is_an_error(tmp_path):
    limit = limited(resource.RLIMIT_FSIZE, 100_000)
    message = cli("convert", SAMPLE, tmp_path / "out", status=2, preexec_fn=limit).stderr
    assert "out/model.safetensors" in message
    assert "too large" in message
    assert not list(tmp_path.iterdir())


def test_more_shards_than_file_descriptors(tmp_path):
    tensors = {f"t{i}": torch.full((3,), i) for i in range(100)}
    source = write_folder(tmp_path / "in", *({name: t} for name, t in tensors.items()))
    limit = limited(resource.RLIMIT_NOFILE, 24)
    cli("convert", source, tmp_path / "out", "--max-shard-size=1", preexec_fn=limit)
    assert_same_tensors(read_folder(tmp_path / "out"), tensors)
