"""The ways to install, each used from outside the checkout."""

import os
import re
import subprocess
import sys

import pytest

from support import ROOT, assert_same_tensors, cli, read_folder
from support.archives import debians_sources
from support.mock_server import MockServer

SAMPLE = ROOT / "samples/tiny-fp8"
WEIGHT = "model.layers.0.mlp.up_proj.weight"


@pytest.fixture
def cached_build(tmp_path, monkeypatch):
    """Has pip compile as ./dev does, so that ccache knows most of the objects."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("CCACHE_BASEDIR", str(tmp_path))
    monkeypatch.setenv("CXX", "/usr/bin/c++")
    monkeypatch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", "ccache")
    monkeypatch.setenv("SKBUILD_BUILD_DIR", "build/pip")
    monkeypatch.setenv("SKBUILD_CMAKE_DEFINE", "TENSORHAUL_WERROR=ON")


def run(*command, cwd):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_output(folder):
    cli("convert", SAMPLE, folder / "expected", "--dequantize")
    assert_same_tensors(read_folder(folder / "out"), read_folder(folder / "expected"))


def check_pip_install(requirement, folder, python=sys.executable):
    folder.mkdir()
    run(python, "-m", "venv", "venv", cwd=folder)
    run("venv/bin/pip", "install", requirement, cwd=folder)
    assert "torch" not in run("venv/bin/pip", "list", cwd=folder)
    run("venv/bin/tensorhaul", "convert", SAMPLE, "out", "--dequantize", cwd=folder)
    check_output(folder)
    with MockServer() as server:
        server.put("m", SAMPLE)
        url = f"{server.url}/web/m/"
        run("venv/bin/tensorhaul", "diff", url, SAMPLE, cwd=folder)
        for path in SAMPLE, url:
            example = ROOT / "examples/read_shard.py"
            printed = run("venv/bin/python", example, path, WEIGHT, cwd=folder)
            assert printed == "rank 1 of 4 holds 64 of 256 rows in bfloat16\n"
    version = run("venv/bin/python", "-m", "tensorhaul", "--version", cwd=folder)
    assert version == cli("--version").stdout
    assert list(folder.glob("venv/lib/*/site-packages/tensorhaul/_core.pyi"))
    plug_in = (
        "import importlib.metadata as m; [e] = m.entry_points(group='vllm.general_plugins');"
        "print(e.name, e.load().__name__)"
    )
    assert run("venv/bin/python", "-c", plug_in, cwd=folder) == "tensorhaul register\n"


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
def test_pip_installs_the_git_url(tmp_path, cached_build):
    check_pip_install(f"git+{ROOT.as_uri()}", tmp_path / "git")


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_pip_installs_the_sdist_and_the_self_contained_wheel(tmp_path, cached_build, monkeypatch):
    debians_sources(tmp_path / "archives")
    monkeypatch.setenv("TENSORHAUL_ARCHIVES", str(tmp_path / "archives"))
    run(ROOT / "dev", "dist", tmp_path / "dist", cwd=tmp_path)
    [sdist] = tmp_path.glob("dist/*.tar.gz")
    check_pip_install(sdist, tmp_path / "sdist")
    wheels = sorted(tmp_path.glob("dist/*-manylinux_2_28_*.whl"))
    # The last wheel is built with Python 3.12.
    for wheel, version in zip(wheels, ["3.10", "3.11", "3.13"], strict=True):
        prefix = tmp_path / f"python-{version}"
        channel = ["--override-channels", "-c", "conda-forge"]
        run("micromamba", "create", "-y", "-p", prefix, *channel, f"python={version}", cwd=tmp_path)
        check_pip_install(wheel, tmp_path / f"wheel-{version}", prefix / "bin/python")

    [package] = tmp_path.glob("wheel-3.11/venv/lib/*/site-packages/tensorhaul")
    linked = run("ldd", package / "_bin/tensorhaul", *package.glob("*.so"), cwd=tmp_path)
    found = re.findall(r"(\S+)\.so\S* => (\S+)", linked)
    outside = {name for name, path in found if not path.startswith(str(tmp_path))}
    assert "libc" in outside
    of_glibc = {"libc", "libm", "libresolv", "libpthread", "libdl", "librt"}
    assert outside <= of_glibc | {"libstdc++", "libgcc_s", "libz"}
    licensed = {path.name for path in package.parent.glob("tensorhaul-*/licenses/*")}
    assert licensed >= {"LICENSE", "nanobind", "highway", "simdjson", "libcurl", "openssl"}
