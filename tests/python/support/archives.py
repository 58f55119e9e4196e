"""The pinned source archives of our libraries."""

import re
import subprocess

from support import ROOT

PINS = {
    name: (f"{name}-{version}.tar.gz", sha256)
    for name, version, sha256 in re.findall(
        r"^tensorhaul_pin\((\w+) (\S+) \S+\s+([0-9a-f]{64})\)",
        (ROOT / "cmake/archives.cmake").read_text(),
        re.MULTILINE,
    )
}


def debians_sources(folder):
    """Debian 13 has some of the pinned archives as they are, and has repacked the others."""
    packages = {name: name for name in PINS} | {
        "fmt": "fmtlib",
        "msgpack": "msgpack-cxx",
        "zstd": "libzstd",
    }
    (folder / "lists/partial").mkdir(parents=True)
    of_debian = ["--format", "$(REPO_URI)", "Label: Debian"]
    mirror = subprocess.check_output(["apt-get", "indextargets", *of_debian], text=True).split()[0]
    keys = "/usr/share/keyrings/debian-archive-keyring.gpg"
    (folder / "sources.list").write_text(f"deb-src [signed-by={keys}] {mirror} trixie main\n")
    apt = ["apt-get", "-qq", "-oAPT::Sandbox::User=root", "-oDir::Etc::SourceParts=-"]
    apt += [f"-oDir::Etc::SourceList={folder}/sources.list", f"-oDir::State::Lists={folder}/lists"]
    apt += [f"-oDir::Cache={folder}"]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "source", "--download-only", *packages.values()], cwd=folder, check=True)
    for name, package in packages.items():
        [archive] = folder.glob(f"{package}_*.orig.tar.?z")
        archive.rename(folder / PINS[name][0])
