import pytest
import torch
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("support")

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
