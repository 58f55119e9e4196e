"""Every format from every kind of URL, and how many requests and bytes that takes."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import save_file

import tensorhaul
import tensorhaul.dcp
import tensorhaul.transformers
from support import ROOT, assert_same_bits, assert_same_tensors, cli, random_bits, write_folder
from support.mock_server import COMMIT, Stored
from support.quantized import CASES

SAMPLE = ROOT / "samples/tiny-fp8"


def weights():
    shapes = {"a.weight": (700, 1901), "a.bias": (3,), "none": (0, 2), "scalar": ()}
    return {name: random_bits(shape, torch.bfloat16) for name, shape in shapes.items()}


WRITERS = {
    "a b+é%.safetensors": save_file,
    "a.pt": torch.save,
    "legacy.pt": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "step-1.5": lambda state, path: dcp.save(state, checkpoint_id=path, no_dist=True),
    "one": lambda state, path: write_folder(path, state),
    "shards": lambda state, path: write_folder(path, *({k: v} for k, v in state.items())),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format(server, root, tmp_path, name):
    WRITERS[name](saved := weights(), tmp_path / name)
    server.put(f"m/{name}", tmp_path / name)
    server.page_size = 2
    url = f"{root}/m/{name.replace('%', '%25') if root.startswith('http') else name}"
    assert_same_tensors(tensorhaul.load(url), saved)
    assert_same_bits(
        tensorhaul.open(url)["a.weight"][5:600:7, 3:900], saved["a.weight"][5:600:7, 3:900]
    )
    assert "a.weight" in cli("inspect", url).stdout
    cli("diff", url, tmp_path / name)


@pytest.mark.parametrize("name", ["fp8 many tiles", "mxfp4 many tiles", "deepseek fp4"])
def test_quantized_weights(server, root, tmp_path, name):
    case = CASES[name]()
    server.put("m", case.write(tmp_path / "m"))
    assert_same_bits(tensorhaul.load(f"{root}/m/")[case.name], case.values.bfloat16())


def test_a_model_is_converted_checked_and_run(server, root, tmp_path):
    server.put("m", SAMPLE)
    cli("verify", f"{root}/m")
    cli("convert", f"{root}/m", tmp_path / "remote", "--dequantize")
    cli("convert", SAMPLE, tmp_path / "local", "--dequantize")
    for path in (tmp_path / "local").glob("[cgm]*"):
        assert (tmp_path / "remote" / path.name).read_bytes() == path.read_bytes()
    tokens = torch.arange(3, 20)[None]
    expected = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "local")
    model = tensorhaul.transformers.from_pretrained(f"{root}/m")
    assert_same_bits(model(tokens).logits, expected(tokens).logits)


def test_the_config_may_lie_at_another_url(server, root, tmp_path):
    server.put("m", SAMPLE)
    torch.save(saved := tensorhaul.load(SAMPLE), tmp_path / "a.pt")
    for config in f"{root}/m", f"{root}/m/config.json":
        model = tensorhaul.transformers.from_pretrained(tmp_path / "a.pt", config=config)
        assert_same_tensors(model.state_dict(), saved)


def test_calibration_files_under_a_signed_url(server, tmp_path):
    tensorhaul.ptq_io.save_ptq_kwargs(torch.arange(5), None, None, tmp_path / "ptq")
    server.put("ptq", tmp_path / "ptq")
    loaded = tensorhaul.ptq_io.load_ptq_kwargs(f"{server.url}/web/ptq?sig=1")
    assert_same_tensors(loaded, {"position_ids": torch.arange(5)})


def test_the_readers_for_dcp_load(server, root, tmp_path):
    saved = {"w": torch.randn(7, 5), "step": 3}
    dcp.save(saved, checkpoint_id=tmp_path / "step", no_dist=True)
    server.put("run/step", tmp_path / "step")
    state = {"w": torch.zeros(7, 5), "step": 0}
    dcp.load(
        state, storage_reader=tensorhaul.dcp.FileSystemReader(f"{root}/run/step"), no_dist=True
    )
    assert state["step"] == 3
    assert_same_bits(state["w"], saved["w"])


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_many_small_tensors_take_few_requests(server, tmp_path, save):
    saved = {f"{i:03}": torch.randn(i + 1, 16) for i in range(500)}
    saved |= {f"{i}50.large": torch.randn(2048, 4096) for i in range(3)}
    save(dict(sorted(saved.items())), tmp_path / "file")
    server.put("file", tmp_path / "file")
    assert_same_tensors(tensorhaul.load("s3://bucket/file"), saved)
    assert len(server.log) < 40


def test_a_rank_fetches_only_its_rows(server, tmp_path):
    saved = {str(i): torch.randn(2048, 2001) for i in range(4)}
    server.put("m", write_folder(tmp_path / "m", saved))
    target = {name: torch.empty(256, 2001) for name in saved}
    shard = tensorhaul.Sharding(mesh=(8,), placements=[tensorhaul.Shard(0)], rank=3)
    for name, lazy in tensorhaul.open("s3://bucket/m").items():
        assert_same_bits(lazy.read(shard=shard, out=target[name]), saved[name][768:1024])
    assert server.sent < 1.05 * sum(tensor.nbytes for tensor in target.values())


def test_the_values_of_a_run_are_fetched_together(server, tmp_path):
    state = {f"value {i}": i for i in range(200)} | {str(i): torch.randn(30_000) for i in range(50)}
    dcp.save(state, checkpoint_id=tmp_path / "step", no_dist=True)
    server.put("step", tmp_path / "step")
    tensorhaul.open("s3://bucket/step")
    assert len(server.log) < 10


@pytest.fixture
def small_chunks(server, tmp_path):
    saved = {str(i): torch.randn(100 + i, 100) for i in range(200)}
    saved |= {"turned": torch.randn(150, 150).T, "scalar": torch.tensor(1.5)}
    dcp.save(saved, checkpoint_id=tmp_path / "step", no_dist=True)
    server.put("step", tmp_path / "step")
    return saved


def test_small_chunks_are_fetched_with_their_headers(server, small_chunks):
    target = {name: torch.zeros(tensor.shape).double() for name, tensor in small_chunks.items()}
    tensorhaul.load_into(target, "s3://bucket/step")
    assert_same_tensors(target, {name: tensor.double() for name, tensor in small_chunks.items()})
    assert len(server.log) < 40
    lazy = tensorhaul.open("s3://bucket/step")
    twice = tensorhaul.views.concatenate([lazy["7"], lazy["7"], lazy["8"]], 0)
    assert_same_bits(twice[:250], torch.cat([small_chunks[name] for name in "778"])[:250])


@pytest.mark.parametrize(("shift", "cause"), [(0, "checksum"), (-640, "zip|CRC")])
def test_damage_to_a_small_chunk_or_its_header_is_found(server, small_chunks, shift, cause):
    data = bytearray(server.objects["step/__0_0.distcp"].data)
    data[data.index(small_chunks["77"].numpy().tobytes()) + shift] ^= 1
    server.objects["step/__0_0.distcp"] = Stored(bytes(data))
    with pytest.raises(tensorhaul.Error, match=f"(?=.*'77').*({cause})"):
        tensorhaul.load("s3://bucket/step")


def test_many_requests_are_in_flight_whatever_the_threads(server, root, tmp_path):
    server.put(
        "m", write_folder(tmp_path / "m", *({str(i): torch.ones(300_000)} for i in range(40)))
    )
    waiting, most = set(), []

    def count(request, usual):
        waiting.add(id(request))
        time.sleep(0.15)
        most.append(len(waiting))
        waiting.remove(id(request))
        return usual()

    server.intercept = count
    checkpoint = tensorhaul.open(f"{root}/m", threads=1)
    assert max(most) > 16
    most.clear()
    tensorhaul.load_into({name: torch.empty(300_000) for name in checkpoint}, checkpoint, threads=1)
    assert 16 < max(most) <= 64


def test_a_forked_child_makes_its_own_connections(server, tmp_path):
    server.put("m", write_folder(tmp_path / "m", saved := {"a": torch.randn(900, 900)}))
    lazy = tensorhaul.open("s3://bucket/m", framework="numpy")["a"]
    lazy.read()
    if (child := os.fork()) == 0:
        os._exit(int(not all((lazy.read() == saved["a"].numpy()).all() for _ in range(5))))
    assert all((lazy.read() == saved["a"].numpy()).all() for _ in range(5))
    assert os.waitpid(child, 0)[1] == 0


def test_no_connection_outlives_the_last_checkpoint(server):
    server.put("m", SAMPLE)
    script = f"""
import os, tensorhaul
for path in {str(SAMPLE)!r}, "s3://bucket/m":
    tensorhaul.load(path, framework="numpy")
    print(len(os.listdir("/proc/self/fd")))
"""
    before, after = subprocess.check_output([sys.executable, "-c", script]).split()
    assert after == before


def test_what_is_missing_is_named(server, root):
    server.objects["m/other"] = Stored(b"")
    with pytest.raises(tensorhaul.NotFoundError, match=f"^{root}/m/absent.pt: "):
        tensorhaul.open(f"{root}/m/absent.pt")
    assert "hf://org/name" in cli("inspect", "org/name", status=2).stderr


def test_the_hubs_cache_is_used(server, tmp_path, monkeypatch):
    server.put("m", SAMPLE)
    cache = tmp_path / "hub's home/hub/models--org--m"
    shutil.copytree(SAMPLE, cache / "snapshots" / COMMIT)
    (cache / "snapshots" / COMMIT / "config.json").unlink()
    assert_same_tensors(
        tensorhaul.load("hf://org/m@refs/pr/1"), expected := tensorhaul.load(SAMPLE)
    )
    assert {r.path.rpartition("/")[2] for r in server.log if "resolve" in r.path} == {"config.json"}

    assert "not copied" not in cli("convert", "hf://org/m", tmp_path / "out").stderr

    server.log.clear()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    with pytest.raises(tensorhaul.NotFoundError, match="HF_HUB_OFFLINE"):
        tensorhaul.open("hf://org/m")
    shutil.copy(SAMPLE / "config.json", cache / "snapshots" / COMMIT)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(COMMIT)
    assert_same_tensors(tensorhaul.load("hf://org/m"), expected)
    assert not server.log


def test_no_name_leads_outside(server, root, tmp_path):
    server.put("m", SAMPLE)
    server.put("secret.safetensors", SAMPLE / "model.safetensors")
    index = {"weight_map": {"lm_head.weight": "../secret.safetensors"}}
    server.objects["evil/model.safetensors.index.json"] = Stored(json.dumps(index).encode())
    with pytest.raises(tensorhaul.CorruptError, match="not inside"):
        tensorhaul.open(f"{root}/evil")
    server.objects |= {
        f"m/{name}": Stored(b"x") for name in ("../out.txt", "/abs.txt", "a/../../b")
    }
    if root.startswith("hf"):
        assert "not inside" in cli("convert", f"{root}/m", tmp_path / "in/out", status=2).stderr
    else:
        cli("convert", f"{root}/m", tmp_path / "in/out")
        assert os.listdir(tmp_path / "in") == ["out"]
        assert not [
            path for path in tmp_path.rglob("*") if path.is_file() and path.read_bytes() == b"x"
        ]
