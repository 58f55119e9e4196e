"""Other people's servers and clients. Each `on_` function runs on every rank."""

import contextlib
import io
import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from rank_support import run_ranks, small_llama
from safetensors.torch import load, save
from torch.distributed.fsdp import fully_shard
from training import Run, whole

import tensorhaul
from support import HUB_MODEL, assert_same_bits, assert_same_tensors, cli, random_bits, read_folder
from support.mock_server import BUCKET, KEY, SECRET, free_port


def moto(folder, port):
    return [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]


def seaweedfs(folder, port):
    """It checks signatures, which moto does not."""
    tools = Path(os.environ.get("TENSORHAUL_ORACLES", Path.home() / ".cache/tensorhaul"))
    if not (weed := tools / "seaweedfs/bin/weed").exists():
        source = "--override-channels", "-c", "conda-forge", "seaweedfs"
        subprocess.run(
            ["micromamba", "create", "-q", "-y", "-p", weed.parents[1], *source], check=True
        )
    keys = [{"accessKey": KEY, "secretKey": SECRET}]
    user = {"name": "test", "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [user]}))
    options = {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
    }
    options |= {"master.volumeSizeLimitMB": 1024, "volume.max": 64, "volume.preStopSeconds": 0}
    for part in "master", "volume", "filer", "s3":
        options |= {f"{part}.port": free_port(), f"{part}.port.grpc": free_port()}
    options |= {"s3.config": folder / "s3.json", "s3.port": port, "s3.port.iceberg": 0}
    return [weed, "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]


@pytest.fixture(scope="module", params=[moto, pytest.param(seaweedfs, marks=pytest.mark.full)])
def s3(request, tmp_path_factory):
    """boto3's client of a server that has the bucket."""
    folder, port = tmp_path_factory.mktemp("server"), free_port()
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        patch.setenv("AWS_ACCESS_KEY_ID", KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        log = stack.enter_context((folder / "log").open("w"))
        process = subprocess.Popen(request.param(folder, port), stdout=log, stderr=log, cwd=folder)
        stack.callback(process.wait)
        stack.callback(process.kill)
        once = botocore.config.Config(retries={"total_max_attempts": 1})
        client = boto3.Session().client(
            "s3", "us-east-1", endpoint_url=os.environ["AWS_ENDPOINT_URL"], config=once
        )
        for _ in range(600):
            with contextlib.suppress(
                botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError
            ):
                client.create_bucket(Bucket=BUCKET)
                client.put_object(Bucket=BUCKET, Key="ready", Body=b"yes")
                break
            assert process.poll() is None, (folder / "log").read_text()
            time.sleep(0.2)
        # A server that has just started may still fail a request.
        yield boto3.Session().client("s3", "us-east-1", endpoint_url=client.meta.endpoint_url)


def fetch(s3, key):
    return s3.get_object(Bucket=BUCKET, Key=key)["Body"].read()


def download(s3, prefix, folder):
    folder.mkdir()
    for entry in s3.list_objects_v2(Bucket=BUCKET, Prefix=f"{prefix}/")["Contents"]:
        (folder / entry["Key"][len(prefix) + 1 :]).write_bytes(fetch(s3, entry["Key"]))
    assert not s3.list_multipart_uploads(Bucket=BUCKET).get("Uploads")
    return folder


def test_boto3_and_we_read_each_others_files(s3):
    state = {str(i): random_bits((1 + i * 900, 1001), torch.float32) for i in range(4)}
    s3.upload_fileobj(io.BytesIO(save(state)), BUCKET, key := "a b+c/é=1.safetensors")
    assert_same_tensors(tensorhaul.load(f"s3://bucket/{key}"), state)
    assert_same_tensors(tensorhaul.load("s3://bucket/a b+c"), state)
    signer = boto3.Session().client(
        "s3",
        "us-east-1",
        endpoint_url=s3.meta.endpoint_url,
        config=botocore.config.Config(signature_version="s3v4"),
    )
    signed = signer.generate_presigned_url("get_object", {"Bucket": BUCKET, "Key": key})
    assert_same_tensors(tensorhaul.load(signed), state)

    stale = tensorhaul.open(f"s3://bucket/{key}")
    state["new"] = torch.ones(3)
    tensorhaul.save(state, f"s3://bucket/{key}")
    assert_same_tensors(load(fetch(s3, key)), state)
    with pytest.raises(tensorhaul.StorageError, match="was replaced"):
        stale["3"].read()
    tensorhaul.convert(f"s3://bucket/{key}", "s3://bucket/a.pt")
    assert_same_tensors(torch.load(io.BytesIO(fetch(s3, "a.pt"))), state)


def test_folders_are_replaced(s3, tmp_path):
    for version, size in enumerate(["5MB", "30MB", "9MB"]):
        state = {str(i): torch.randn(1100, 1001) for i in range(4)}
        tensorhaul.save(state, "s3://bucket/model", max_shard_size=size)
        tensorhaul.save(state, "s3://bucket/step", "dcp", max_shard_size=size)
        assert_same_tensors(tensorhaul.load(download(s3, "model", tmp_path / f"m{version}")), state)
        by_torch = {name: torch.empty_like(tensor) for name, tensor in state.items()}
        dcp.load(
            by_torch, checkpoint_id=download(s3, "step", tmp_path / f"s{version}"), no_dist=True
        )
        assert_same_tensors(by_torch, state)
    assert_same_tensors(read_folder(tmp_path / "m2"), state)
    assert len(os.listdir(tmp_path / "m2")) == len(os.listdir(tmp_path / "s2")) == 3


def on_training(resumes):
    warnings.filterwarnings("error", module=__name__)
    run = Run("fsdp", seed=1 + resumes)
    manager = tensorhaul.CheckpointManager("s3://bucket/run", keep=2)
    assert manager.restore(run.state, strict_ranks=False) == (3 if resumes else None)
    for _ in range(0 if resumes else 3):
        run.train(1)
        manager.save(run.state["step"], run.state)
    manager.wait()
    return run.train(4)


def test_a_run_of_two_ranks_resumes_on_three(s3):
    expected = run_ranks(2, on_training, False)[0]
    assert run_ranks(3, on_training, True)[0] == pytest.approx(expected, abs=1e-5, rel=0)
    keys = [entry["Key"] for entry in s3.list_objects_v2(Bucket=BUCKET, Prefix="run/")["Contents"]]
    files = ".metadata", "__0_0.distcp", "__1_0.distcp"
    assert sorted(keys) == [f"run/step-{step}/{file}" for step in (2, 3) for file in files]


def on_exporting():
    model = small_llama()
    fully_shard(model)
    tensorhaul.save(model, "s3://bucket/export", max_shard_size="6KB")
    expected = {name: whole(tensor).numpy() for name, tensor in model.state_dict().items()}
    for parameter in model.parameters():
        parameter.detach().zero_()
    if dist.get_rank() > 0:
        os.environ["AWS_ENDPOINT_URL"] = "http://127.0.0.1:9"
    tensorhaul.load_into(model, "s3://bucket/export", broadcast=True)
    assert all((whole(t).numpy() == expected[name]).all() for name, t in model.state_dict().items())
    return expected


def test_ranks_export_a_model_and_one_fetches_it_for_all(s3, tmp_path):
    expected = run_ranks(3, on_exporting)[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        download(s3, "export", tmp_path / "m")
    )
    assert_same_tensors(model.state_dict(), {k: torch.from_numpy(v) for k, v in expected.items()})


@pytest.mark.full
def test_a_model_of_the_real_hub_with_an_empty_cache(tmp_path, monkeypatch):
    expected = transformers.AutoModelForCausalLM.from_pretrained(HUB_MODEL).eval()
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    assert "model.embed_tokens.weight" in cli("inspect", f"hf://{HUB_MODEL}").stdout
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(expected.config).eval()
    tensorhaul.load_into(model, f"hf://{HUB_MODEL}", device="cpu")
    tokens = torch.arange(100, 130)[None]
    assert_same_bits(model(tokens).logits, expected(tokens).logits)
    assert not os.listdir(tmp_path)
