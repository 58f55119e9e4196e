import pytest

from support.mock_server import KEY, SECRET, MockServer


@pytest.fixture
def server(monkeypatch, tmp_path):
    """All kinds of URL lead to it."""
    with MockServer() as mock:
        for cloud in "AWS", "GS":
            monkeypatch.setenv(f"{cloud}_ENDPOINT_URL", mock.url)
            monkeypatch.setenv(f"{cloud}_ACCESS_KEY_ID", KEY)
            monkeypatch.setenv(f"{cloud}_SECRET_ACCESS_KEY", SECRET)
        for name in "HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HF_HUB_OFFLINE":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_ENDPOINT", mock.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub's home"))
        yield mock


@pytest.fixture(params=["s3://bucket", "gs://bucket", "{}/web", "hf://org"])
def root(request, server):
    """What comes before the key of one of the server's objects."""
    return request.param.format(server.url)
