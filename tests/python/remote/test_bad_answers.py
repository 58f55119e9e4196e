"""Servers that are busy, slow, broken or not what they seem."""

import dataclasses
import gzip
import itertools
import os
import pathlib
import signal
import ssl
import subprocess
import threading
import time

import pytest
import torch
from rank_support import run_ranks

import tensorhaul
from support import assert_same_tensors, cli, write_folder
from support.mock_server import Answer, MockServer, Stored, refusal
from tensorhaul._arrays import device_copy, transfer


@pytest.fixture
def saved(server, tmp_path):
    tensors = {"a": torch.randn(700, 501), "b": torch.randn(30_000)}
    server.put("m", write_folder(tmp_path / "m", *({k: v} for k, v in tensors.items()), config={}))
    return tensors


def is_for_data(request):
    return int(request.headers.get("range", "bytes=0-0").rpartition("-")[2]) > 1 << 16


def at_request(number, fault):
    counter = itertools.count()
    return lambda request, usual: fault(usual) if next(counter) == number else usual()


def cut_in_half(usual):
    answer = usual()
    return dataclasses.replace(answer, cut_at=len(answer.body) // 2)


FAULTS = {
    "503": lambda usual: refusal(503, "SlowDown"),
    "429": lambda usual: Answer(429, headers={"Retry-After": "0"}),
    "no answer": lambda usual: Answer(cut_at=-1),
    "cut": cut_in_half,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_each_request_fails_in_turn(server, root, saved, fault):
    tensorhaul.load(f"{root}/m")
    for number in range(len(server.log)):
        server.intercept = at_request(number, FAULTS[fault])
        assert_same_tensors(tensorhaul.load(f"{root}/m"), saved)


def test_a_body_that_keeps_breaking_is_resumed(server, root, saved, monkeypatch):
    def trickle(request, usual):
        return dataclasses.replace(usual(), cut_at=400_000 if is_for_data(request) else None)

    monkeypatch.setenv("TENSORHAUL_ATTEMPTS", "2")
    server.intercept = trickle
    assert_same_tensors(tensorhaul.load(f"{root}/m"), saved)
    assert server.sent < 1.2 * sum(tensor.nbytes for tensor in saved.values())


def test_a_straggler_is_asked_for_again(server, saved):
    tensorhaul.load("s3://bucket/m")
    stalls = iter([True])

    def stall_once(request, usual):
        stalled = is_for_data(request) and next(stalls, False)
        return dataclasses.replace(usual(), cut_at=1000, stall=600) if stalled else usual()

    server.intercept = stall_once
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORHAUL_TIMEOUT", "600")
        patch.setenv("TENSORHAUL_ATTEMPTS", "1")
        assert_same_tensors(tensorhaul.load("s3://bucket/m"), saved)
    assert next(stalls, None) is None


def test_lasting_trouble_is_reported(server, root, saved, monkeypatch):
    monkeypatch.setenv("TENSORHAUL_ATTEMPTS", "2")
    monkeypatch.setenv("TENSORHAUL_TIMEOUT", "1")
    for answer, cause in [
        (refusal(503, "SlowDown"), "HTTP 503.*after 2 attempts"),
        (Answer(cut_at=-1, stall=600), "silent for 1 s"),
    ]:
        server.intercept = lambda r, usual, answer=answer: answer if is_for_data(r) else usual()
        with pytest.raises(tensorhaul.StorageError, match=f"^{root}/m/model-.*{cause}.*tensor"):
            tensorhaul.load(f"{root}/m")


def whole_file(request, usual):
    request.headers.pop("range")
    return usual()


def shifted(request, usual):
    first, last = map(int, request.headers["range"][6:].split("-"))
    request.headers["range"] = f"bytes={first - 1}-{last - 1}"
    return usual()


def compressed(request, usual):
    answer = usual()
    return Answer(206, gzip.compress(answer.body), answer.headers | {"Content-Encoding": "gzip"})


def too_long(request, usual):
    answer = usual()
    return dataclasses.replace(answer, body=b"?" + answer.body)


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (whole_file, "whole file"),
        (shifted, "asked for"),
        (compressed, "gzip"),
        (too_long, "more than"),
    ],
)
def test_other_bytes_than_those_asked_for_are_refused(server, root, saved, wrong, cause):
    server.intercept = lambda r, usual: wrong(r, usual) if is_for_data(r) else usual()
    with pytest.raises(tensorhaul.Error, match=cause):
        tensorhaul.load(f"{root}/m")


@pytest.mark.parametrize("root", ["s3://bucket", "{}/web"], indirect=True)
@pytest.mark.parametrize("honours_conditions", [True, False])
def test_a_file_that_is_replaced_is_not_mixed(server, root, saved, honours_conditions):
    checkpoint = tensorhaul.open(f"{root}/m")
    server.objects |= {key: Stored(bytes(len(old.data))) for key, old in server.objects.items()}
    if not honours_conditions:
        server.intercept = lambda request, usual: (
            (request.headers.pop("if-match", 0) and usual()) or usual()
        )
        server.secrets = None
    with pytest.raises(tensorhaul.StorageError, match="was replaced"):
        checkpoint["a"].read()


def test_ctrl_c_ends_a_wait(server, root, saved):
    for stalls in (
        (lambda request: True),
        (lambda request: "-00001-" in request.path and is_for_data(request)),
    ):
        first = iter([True])

        def interrupt(request, usual, stalls=stalls, first=first):
            if not stalls(request):
                return usual()
            if next(first, False):
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            return Answer(cut_at=-1, stall=600)

        server.intercept = interrupt
        start = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            tensorhaul.load(f"{root}/m")
        # The wait itself would last for minutes.
        assert time.monotonic() - start < 20


@pytest.mark.parametrize(
    "headers",
    [
        {"RateLimit": '"api";r=0;t=1'},
        {"RateLimit": "limit=40, remaining=0, reset=1"},
        {"RateLimit": "limit=40, remaining=0", "Retry-After": "1"},
    ],
)
def test_a_rate_limit_is_waited_out(server, saved, headers):
    server.intercept = at_request(0, lambda usual: Answer(429, headers=headers))
    start = time.monotonic()
    tensorhaul.open("hf://org/m")
    assert 1 <= time.monotonic() - start < 30


def test_the_hubs_token_stays_with_the_hub(server, saved, monkeypatch):
    server.hub_token = "hf_secret"
    with pytest.raises(tensorhaul.StorageError, match=r"401 GatedRepo.*accept its terms.*HF_TOKEN"):
        tensorhaul.open("hf://org/m")
    monkeypatch.setenv("HF_TOKEN", "hf_secret\n")
    with MockServer() as server.cdn:
        server.cdn.objects = server.objects
        checkpoint = tensorhaul.open("hf://org/m")
        expired = {request.query["Signature"] for request in server.cdn.log}
        server.cdn.intercept = lambda r, usual: (
            Answer(403) if r.query["Signature"] in expired else usual()
        )
        assert_same_tensors({name: lazy.read() for name, lazy in checkpoint.items()}, saved)
        asked = [request for request in server.log if request.path.endswith(".safetensors")]
        assert [(r.method, "range" in r.headers) for r in asked] == [("HEAD", False)] * 4

        server.cdn.intercept = lambda request, usual: Answer(403)
        with pytest.raises(tensorhaul.StorageError, match=r"^hf://org/m/model.*HTTP 403") as caught:
            checkpoint["a"].read()
        assert "Signature" not in str(caught.value)
        assert not any("authorization" in request.headers for request in server.cdn.log)


def test_the_hub_says_what_it_lacks(server, saved):
    for url, cause in ("hf://org/m@v9", "RevisionNotFound"), ("hf://org/x", "RepoNotFound"):
        with pytest.raises(tensorhaul.NotFoundError, match=cause):
            tensorhaul.open(url)
    for url in "hf://m", "hf://org/m@", "hf://org/../m", "hf://org/m?x":
        with pytest.raises(tensorhaul.InvalidArgumentError, match="hf://ORG/NAME"):
            tensorhaul.open(url)


def test_a_password_and_a_signature_are_sent_but_never_shown(server, saved, tmp_path):
    url = (
        server.url.replace("://", "://me:hush@")
        + "/web/m/model-00001-of-00002.safetensors?sig=hush"
    )
    with MockServer() as other:
        other.objects = server.objects
        server.intercept = lambda r, usual: Answer(307, headers={"Location": other.url + r.path})
        checkpoint = tensorhaul.open(url)
        shown = [repr(checkpoint), cli("inspect", url, "--json").stdout]
        assert all(r.query == {"sig": "hush"} and "authorization" in r.headers for r in server.log)
        assert not any("authorization" in request.headers for request in other.log)
    server.intercept = lambda request, usual: Answer(403)
    for command in ["inspect"], ["verify"], ["diff", url], ["convert", url, "--force"]:
        shown.append(cli(*command, url, status=2).stderr)
    assert "expired" in shown[2]
    assert not [text for text in shown if "hush" in text]


def test_a_redirect_must_lead_to_the_web(server, saved):
    for target, cause in ("file:///absent", "not a URL that starts"), ("/web/m/again", "too often"):
        server.intercept = lambda r, usual, target=target: Answer(302, headers={"Location": target})
        with pytest.raises(tensorhaul.Error, match=cause):
            tensorhaul.open(f"{server.url}/web/m/a.pt")


def test_certificates_are_verified(server, saved, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    subject = "-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"
    make = "openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", *subject
    subprocess.run([*make, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    with MockServer(context) as secure:
        secure.objects = server.objects
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", secure.url)
        for url, setting in (
            ("s3://bucket/m", "AWS_CA_BUNDLE"),
            (f"{secure.url}/web/m", "SSL_CERT_FILE"),
        ):
            with pytest.raises(tensorhaul.StorageError, match=f"cannot verify.*{setting}"):
                tensorhaul.open(url)
            monkeypatch.setenv(setting, str(certificate))
            assert_same_tensors(tensorhaul.load(url), saved)
        secure.intercept = lambda r, usual: Answer(302, headers={"Location": server.url + r.path})
        with pytest.raises(tensorhaul.StorageError, match="from https to http"):
            tensorhaul.open(f"{secure.url}/web/m")


def test_the_web_reader_refuses_a_folder_that_is_replaced_meanwhile(server, saved):
    index = "m/model.safetensors.index.json"
    for changed, cause in (index, "was replaced"), ("m/.tensorhaul-replacing", "has the mark"):

        def change(request, usual, changed=changed):
            if "-00002-" in request.path:
                server.objects[changed] = Stored(server.objects[index].data)
            return usual()

        server.intercept = change
        with pytest.raises(tensorhaul.Error, match=cause):
            tensorhaul.open(f"{server.url}/web/m")


def test_what_is_denied_is_not_taken_for_missing(server, saved):
    server.intercept = lambda r, usual: Answer(403) if "config.json" in r.path else usual()
    with pytest.raises(tensorhaul.StorageError, match=r"config\.json: cannot read it: HTTP 403"):
        tensorhaul.open(f"{server.url}/web/m")
    server.intercept = lambda request, usual: refusal(403, "AccessDenied")
    with pytest.raises(tensorhaul.StorageError, match="AccessDenied"):
        tensorhaul.ptq_io.load_ptq_kwargs("s3://bucket/ptq")


def test_a_mistyped_url_shows_no_secret(server):
    web = server.url.replace("://", "://me:hush@") + "/a.pt?sig=hush"
    for url in pathlib.Path(web), f" {web}", f"x{web}", "s3://bucket/a.pt?X-Amz-Signature=hush":
        with pytest.raises(tensorhaul.NotFoundError, match=r"a\.pt: ") as caught:
            tensorhaul.open(url)
        assert "hush" not in str(caught.value)
    for arguments in ["inspect", "a.pt", web], [web]:
        printed = cli(*arguments, status=2).stderr
        assert "(a URL)" in printed
        assert "hush" not in printed


def on_receiving(folder):
    target = {"a": torch.zeros(700, 501), "b": torch.zeros(30_000)}
    try:
        tensorhaul.load_into(target, folder, broadcast=True)
    except tensorhaul.StorageError as error:
        return str(error)
    return "loaded"


def test_all_ranks_hear_that_a_file_was_replaced_under_the_one_that_fetches(server, saved):
    def replace(request, usual):
        if is_for_data(request):
            server.objects |= {key: Stored(old.data) for key, old in server.objects.items()}
        return usual()

    server.intercept = replace
    assert all("was replaced" in said for said in run_ranks(2, on_receiving, "s3://bucket/m"))


def test_ctrl_c_ends_the_wait_of_threads_that_read_ahead(server, saved, monkeypatch):
    monkeypatch.setattr(device_copy, "BATCH_BYTES", 1 << 18)
    monkeypatch.setattr(transfer, "is_staged", lambda _: True)
    first = iter([True])

    def interrupt(request, usual):
        if not is_for_data(request):
            return usual()
        if next(first, False):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        return Answer(cut_at=-1, stall=600)

    server.intercept = interrupt
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        tensorhaul.load("s3://bucket/m")
    assert time.monotonic() - start < 20
