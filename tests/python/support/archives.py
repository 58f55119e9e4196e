"""The pinned source archives of our libraries."""

import re
import subprocess
import tarfile

from support import ROOT

PINS = {
    name: (f"{name}-{version}.tar.gz", sha256)
    for name, version, sha256 in re.findall(
        r"^tensorhaul_pin\((\w+) (\S+) \S+\s+([0-9a-f]{64})\)",
        (ROOT / "cmake/archives.cmake").read_text(),
        re.MULTILINE,
    )
}


def copy_with_empty_file(source, target, name):
    with tarfile.open(source) as old, tarfile.open(target, "w:gz") as new:
        for member in old:
            new.addfile(member, old.extractfile(member) if member.isfile() else None)
        top = old.getnames()[0].split("/")[0]
        new.addfile(tarfile.TarInfo(f"{top}/{name}"))


def debians_sources(folder):
    """Debian 13 has some of the pinned archives as they are, and has repacked the others.

    Its zlib lacks a file for Windows, which zlib's own CMakeLists.txt names but we do not compile.
    """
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
        if name == "zlib":
            copy_with_empty_file(archive, folder / PINS[name][0], "win32/zlib1.rc")
        else:
            archive.rename(folder / PINS[name][0])
