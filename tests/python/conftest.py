import os
import signal

import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

# No test may reach a real cloud, or use the keys of whoever runs it.
for name in [name for name in os.environ if name.startswith(("AWS_", "GS_"))]:
    del os.environ[name]
os.environ |= dict.fromkeys(["AWS_ENDPOINT_URL", "GS_ENDPOINT_URL"], "http://127.0.0.1:9")
os.environ |= dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"], os.devnull)
os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "HF_HUB_DISABLE_TELEMETRY": "1"}
os.environ["no_proxy"] = "127.0.0.1,localhost"

# A shell starts a background job with Ctrl-C ignored, and several tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=["0", "1"], ids=["copied", "unpacked"])
def either_device_path(request, monkeypatch):
    monkeypatch.setenv("TENSORHAUL_DEVICE_UNPACK", request.param)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
