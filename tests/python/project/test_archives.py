"""Building without the libraries installed, from their pinned archives."""

import hashlib
import re
import subprocess
import tarfile

import pytest

from support import ROOT, assert_same_tensors, cli, read_folder
from support.archives import PINS, debians_sources
from support.mock_server import MockServer


def run(*command, cwd, status=0):
    result = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert result.returncode == status, result.stdout + result.stderr
    return " ".join((result.stdout + result.stderr).split())


def repinned(folder):
    """The options that accept these archives."""
    hashes = {
        name: hashlib.sha256((folder / file).read_bytes()).hexdigest()
        for name, (file, _) in PINS.items()
    }
    return [f"-DTENSORHAUL_{n}_SHA256={h}" for n, h in hashes.items() if h != PINS[n][1]]


@pytest.fixture
def archives(tmp_path):
    folder = tmp_path / "local archives"
    folder.mkdir()
    for file, _ in PINS.values():
        with tarfile.open(folder / file, "w:gz") as archive:
            archive.add(ROOT / "LICENSE", f"{file}/LICENSE")
    return folder


def gather(mirror, *options, cwd, status=0):
    options = (f"-DTENSORHAUL_ARCHIVES={mirror}", "-DFOLDER=gathered", *options)
    return run("cmake", *options, "-P", ROOT / "cmake/archives.cmake", cwd=cwd, status=status)


def test_every_download_is_pinned():
    used = re.findall(
        r"tensorhaul_download\((\w+)", (ROOT / "cmake/dependencies.cmake").read_text()
    )
    assert sorted(used) == sorted(PINS) != []


def test_archives_come_from_a_mirror(archives, tmp_path):
    with MockServer() as server:
        server.put("pins", archives)
        gather(f"{server.url}/web/pins/", *repinned(archives), cwd=tmp_path)
        assert repinned(tmp_path / "gathered") == repinned(archives)
        server.objects.clear()
        secret = server.url.replace("://", "://user:hunter2@")
        said = gather(f"{secret}/web", cwd=tmp_path, status=1)
    assert "Cannot get cli11" in said and "hunter2" not in said


def test_an_archive_with_another_hash_is_not_built(archives, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORHAUL_ARCHIVES", str(archives))
    said = run("cmake", ROOT, "-DTENSORHAUL_SYSTEM_LIBRARIES=OFF", cwd=tmp_path, status=1)
    assert "is not the pinned archive of highway" in said and PINS["highway"][1] in said
    assert list((tmp_path / "downloads/highway").iterdir()) == []


def test_a_folder_that_lacks_an_archive_says_where_to_get_it(archives, tmp_path):
    options = repinned(archives)
    (archives / PINS["zstd"][0]).unlink()
    said = gather(archives, *options, cwd=tmp_path, status=1)
    assert re.search(rf"no such file. Save https://\S+ as {PINS['zstd'][0]}", said)
    assert "absolute path" in gather("archives", cwd=tmp_path, status=1)


@pytest.mark.full
@pytest.mark.timeout(1800)
def test_the_program_builds_from_archives_alone(tmp_path):
    debians_sources(tmp_path / "archives")
    options = repinned(tmp_path / "archives")
    assert not any(name in " ".join(options) for name in ("highway", "libdeflate", "simdjson"))
    options += [f"-DTENSORHAUL_ARCHIVES={tmp_path / 'archives'}", "-DCMAKE_CXX_FLAGS_RELEASE=-O0"]
    options += ["-DTENSORHAUL_SYSTEM_LIBRARIES=OFF", "-DTENSORHAUL_REMOTE=OFF"]
    run("cmake", "-G", "Ninja", "-S", ROOT, "-B", "build", *options, cwd=tmp_path)
    run("cmake", "--build", "build", "--target", "tensorhaul_cli", cwd=tmp_path)
    linked = run("ldd", "build/cli/tensorhaul", cwd=tmp_path)
    assert not re.search(r"lib(hwy|simdjson|fmt|deflate|z|zstd)\.so", linked)
    sample = ROOT / "samples/tiny-fp8"
    run("build/cli/tensorhaul", "convert", sample, "out", "--dequantize", cwd=tmp_path)
    cli("convert", sample, tmp_path / "expected", "--dequantize")
    assert_same_tensors(read_folder(tmp_path / "out"), read_folder(tmp_path / "expected"))
