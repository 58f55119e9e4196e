"""Where the keys for a bucket come from. The mock has botocore check each signature."""

import datetime
import json
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save

import tensorhaul
from support import cli
from support.mock_server import KEY, SECRET, Answer, MockServer, Stored, refusal

URL = "s3://bucket/a.safetensors"
FILE = save({"a": torch.ones(50_000)})


@pytest.fixture
def keyless(server, monkeypatch):
    server.objects["a.safetensors"] = Stored(FILE)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return server


@pytest.fixture
def configure(tmp_path, monkeypatch):
    def write(config, credentials=""):
        for name, text in ("CONFIG", config), ("SHARED_CREDENTIALS", credentials):
            (tmp_path / name).write_text(text)
            monkeypatch.setenv(f"AWS_{name}_FILE", str(tmp_path / name))

    return write


def printer(path, lasts):
    """A program that prints keys with a new token each time."""
    expiry = (
        datetime.datetime.now(datetime.timezone(-datetime.timedelta(hours=7))) + lasts
    ).isoformat()
    keys = {
        "AccessKeyId": KEY,
        "SecretAccessKey": SECRET,
        "SessionToken": "%s",
        "Expiration": expiry,
    }
    path.write_text(f"#!/bin/sh\nprintf '{json.dumps(keys)}' $$\n")
    path.chmod(0o700)
    return path


def tokens(server):
    return {request.headers.get("x-amz-security-token") for request in server.log}


def test_any_key_is_signed_as_botocore_signs_it(server):
    server.page_size = 1

    @settings(max_examples=40)
    @given(
        st.text(st.characters(codec="utf-8", exclude_characters="\0/"), min_size=1)
        | st.just("+ =&?#%2F~")
    )
    def check(name):
        server.objects = {f"d{name}/{file}": Stored(FILE) for file in ("model.safetensors", "z")}
        assert tensorhaul.load(f"s3://bucket/d{name}")["a"].sum() == 50_000

    check()


def test_a_profile_as_users_write_it(keyless, configure, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    config = f"""[default]\nendpoint_url = http://127.0.0.1:9\n\n[profile work] ; ours
    endpoint_url={keyless.url}/\n    Region = eu-north-1
    s3 =\n        region = no\n# region = no"""
    keys = f"\ufeff[work]\r\naws_access_key_id = {KEY} \r\naws_secret_access_key = {SECRET}\r\n"
    configure(config, keys)
    monkeypatch.setenv("AWS_PROFILE", "work")
    tensorhaul.load(URL)
    assert all("/eu-north-1/" in request.headers["authorization"] for request in keyless.log)
    monkeypatch.setenv("AWS_PROFILE", "home")
    with pytest.raises(tensorhaul.InvalidArgumentError, match="AWS_PROFILE is 'home'"):
        tensorhaul.load(URL)


def test_a_process_is_asked_again_only_when_its_keys_expire(keyless, configure, tmp_path):
    program = printer(tmp_path / "hour", datetime.timedelta(hours=1))
    configure(f"[default]\ncredential_process = '{program}' --flag")
    for _ in range(2):
        tensorhaul.load(URL)
    [first] = tokens(keyless)
    keyless.intercept = lambda request, usual: (
        refusal(400, "ExpiredToken")
        if request.headers["x-amz-security-token"] == first
        else usual()
    )
    tensorhaul.load(URL)
    assert len(tokens(keyless)) == 2

    keyless.log.clear()
    configure(f"[default]\ncredential_process = {printer(tmp_path / 'past', datetime.timedelta())}")
    tensorhaul.load(URL)
    assert len(tokens(keyless)) == len(keyless.log)


@pytest.mark.parametrize("years", [300, 1000, 7900])
def test_keys_that_last_for_centuries_are_asked_for_once(keyless, configure, tmp_path, years):
    program = printer(tmp_path / "lasting", datetime.timedelta(days=365 * years))
    configure(f"[default]\ncredential_process = {program}")
    tensorhaul.load(URL)
    assert len(tokens(keyless)) == 1


def test_the_program_asks_the_aws_cli(keyless, tmp_path):
    tools = os.path.dirname(tensorhaul.__file__) + "/_bin"
    failure = cli("inspect", URL, status=2, env=os.environ | {"PATH": tools}).stderr
    assert "AWS_ACCESS_KEY_ID" in failure
    assert not keyless.log
    printer(tmp_path / "aws", datetime.timedelta(hours=1))
    cli("inspect", URL, env=os.environ | {"PATH": f"{tools}:{tmp_path}"})
    assert len(tokens(keyless) - {None}) == 1


def test_python_asks_botocore(keyless, configure, monkeypatch):
    configure("")
    with MockServer() as container:
        keys = {"AccessKeyId": KEY, "SecretAccessKey": SECRET, "Token": "of the container"}
        body = json.dumps(keys | {"Expiration": "2999-01-01T00:00:00Z"}).encode()
        container.intercept = lambda request, usual: Answer(body=body)
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{container.url}/keys")
        tensorhaul.load(URL)
    assert tokens(keyless) == {"of the container"}


def test_anonymous_access(keyless, monkeypatch):
    monkeypatch.setenv("AWS_NO_SIGN_REQUEST", "YES")
    keyless.secrets = None
    # A public bucket seldom lets anyone list it, and then it denies what is missing too.
    is_there = "/bucket/a.safetensors".__eq__
    keyless.intercept = lambda r, usual: (
        usual() if is_there(r.path) else refusal(403, "AccessDenied")
    )
    tensorhaul.load(URL)
    assert not any("authorization" in request.headers for request in keyless.log)
    with pytest.raises(tensorhaul.StorageError, match=r"403 AccessDenied.*right to list"):
        tensorhaul.load("s3://bucket/folder")


def test_the_buckets_region_is_found(server):
    server.objects["a.safetensors"] = Stored(FILE)
    server.region = "ap-south-2"
    assert tensorhaul.load(URL)["a"].sum() == 50_000


@pytest.mark.parametrize(
    ("setting", "value", "cause"),
    [
        ("AWS_ACCESS_KEY_ID", "hush", "403 InvalidAccessKeyId; the server does not know"),
        ("AWS_SECRET_ACCESS_KEY", "hush", "403 SignatureDoesNotMatch; check the secret"),
        ("AWS_SECRET_ACCESS_KEY", "", "only one of"),
        ("AWS_SESSION_TOKEN", "hush\r\nx-amz-acl: public-read", "line break"),
        ("AWS_ENDPOINT_URL", "hush.example", "endpoint is not a URL"),
        ("TENSORHAUL_REQUESTS", "many", "TENSORHAUL_REQUESTS must be"),
    ],
)
def test_a_wrong_setting_is_named_but_not_shown(server, monkeypatch, setting, value, cause):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "hush")
    monkeypatch.setenv(setting, value)
    with pytest.raises(tensorhaul.Error, match=cause) as caught:
        tensorhaul.load(URL)
    assert "hush" not in str(caught.value)


def test_amazons_keys_never_go_to_google(server, monkeypatch):
    monkeypatch.delenv("GS_ACCESS_KEY_ID")
    monkeypatch.delenv("GS_SECRET_ACCESS_KEY")
    with pytest.raises(tensorhaul.UnsupportedError, match="GS_ACCESS_KEY_ID"):
        tensorhaul.load("gs://bucket/a.safetensors")
    assert not server.log


def test_a_step_is_not_passed_over_for_a_lack_of_keys(server, configure, tmp_path, monkeypatch):
    run = tensorhaul.CheckpointManager("s3://bucket/run")
    for step in 1, 2:
        run.save(step, {"step": step}).result()
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    program, flag = printer(tmp_path / "past", datetime.timedelta()), tmp_path / "fail once"
    configure(f"[default]\ncredential_process = ! rm '{flag}' && {program}")

    def fail_after_the_metadata(request, usual):
        if request.path.endswith("step-2/.metadata") and "if-match" in request.headers:
            flag.touch()
        return usual()

    server.intercept = fail_after_the_metadata
    with pytest.raises(tensorhaul.Error, match="credential_process failed"):
        run.restore({"step": 0})
