"""Checks that each layer includes only those above it in the table of docs/architecture.md."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parents[1]
# These layers see stores and keys, and never a path.
WITHOUT_PATHS = {"catalog", "formats", "quant", "views", "plan", "decode", "exec"}
# These work on what others have read.
WITHOUT_READS = {"plan", "decode"}


def documented_layers() -> list[str]:
    page = (ROOT / "docs/architecture.md").read_text()
    table = page[page.index("| Layer, in `src/` |") :].split("\n\n")[0]
    return re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)


def problems_in(file: Path, layers: list[str]) -> Iterator[str]:
    layer = file.relative_to(ROOT / "src").parts[0]
    if layer not in layers:
        yield f"the table has no layer {layer}"
        return
    text = file.read_text()
    for header in re.findall(r'^#include "(.+)"', text, re.MULTILINE):
        if header.split("/")[0] in layers[layers.index(layer) + 1 :]:
            yield f"{header} belongs to a later layer"
        elif header.startswith(("io/local/", "io/remote/")) and layer != "io":
            yield f"{header} is private to its store"
    if layer in WITHOUT_PATHS and re.search(r"<filesystem>|std::filesystem", text):
        yield "it uses std::filesystem, and not a store"
    if layer in WITHOUT_READS and re.search(r"\b(Read(At|All|Batch|String)|Located|Batch)\b", text):
        yield "it reads from a source"


def main() -> int:
    layers = documented_layers()
    files = sorted(path for path in (ROOT / "src").rglob("*") if path.is_file())
    problems = [f"{f.relative_to(ROOT)}: {p}" for f in files for p in problems_in(f, layers)]
    for problem in problems:
        print(problem, file=sys.stderr)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
