"""The ways to install, each used from outside the checkout."""

import os
import subprocess
import sys

import pytest

from support import ROOT, assert_same_tensors, cli, read_folder

SAMPLE = ROOT / "samples/tiny-fp8"
WEIGHT = "model.layers.0.mlp.up_proj.weight"


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_output(folder):
    cli("convert", SAMPLE, folder / "expected", "--dequantize")
    assert_same_tensors(read_folder(folder / "out"), read_folder(folder / "expected"))


def check_pip_install(requirement, folder):
    run(sys.executable, "-m", "venv", "venv", cwd=folder)
    run("venv/bin/pip", "install", requirement, cwd=folder)
    assert "torch" not in run("venv/bin/pip", "list", cwd=folder)
    run("venv/bin/tensorhaul", "convert", SAMPLE, "out", "--dequantize", cwd=folder)
    check_output(folder)
    printed = run("venv/bin/python", ROOT / "examples/read_shard.py", SAMPLE, WEIGHT, cwd=folder)
    assert printed == "rank 1 of 4 holds 64 of 256 rows in bfloat16\n"
    assert list(folder.glob("venv/lib/*/site-packages/tensorhaul/_core.pyi"))


def test_a_cmake_project_builds_against_the_installed_library(tmp_path):
    run("cmake", "--install", ROOT / "build/dev", "--prefix", tmp_path / "prefix", cwd=tmp_path)
    found_at = f"-DCMAKE_PREFIX_PATH={tmp_path / 'prefix'}"
    run("cmake", "-G", "Ninja", "-S", ROOT / "examples/cpp", "-B", "build", found_at, cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    printed = run("build/read_shard", SAMPLE, WEIGHT, "out", cwd=tmp_path)
    assert printed == "rank 1 of 4 holds 64 of 256 rows\nwrote 21 tensors\n"
    check_output(tmp_path)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_pip_installs_the_git_url(tmp_path):
    check_pip_install(f"git+{ROOT.as_uri()}", tmp_path)
