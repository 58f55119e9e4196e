import pytest
from format_support import run_ranks


@pytest.fixture(scope="session")
def gloo_run(tmp_path_factory):
    """The folder that a real run on four ranks filled; see gloo_jobs.py."""
    folder = tmp_path_factory.mktemp("gloo")
    run_ranks("write", 4, folder)
    return folder
