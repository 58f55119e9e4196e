"""Runs the named benchmark suites, or all of them, and prints a Markdown table for each."""

import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SUITES = sorted(path.stem for path in (Path(__file__).parent / "suites").glob("*.py"))
SCRATCH = Path(__file__).parents[1] / "build"


def run_suite(name: str) -> None:
    import torch

    from harness import HEADER, THREADS

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    suite = importlib.import_module(f"suites.{name}")
    print(f"\n{name}\n\n{HEADER}", flush=True)
    with tempfile.TemporaryDirectory(dir=SCRATCH, prefix="bench-") as folder:
        for row in suite.run(Path(folder)):
            print(row, flush=True)


def main(names: list[str]) -> None:
    if unknown := set(names) - set(SUITES):
        sys.exit(f"no suite {', '.join(unknown)}; there are: {', '.join(SUITES)}")
    if len(names) == 1:
        run_suite(names[0])
        return
    # Each in its own process, so that none inherits another's memory.
    for name in names or SUITES:
        subprocess.run([sys.executable, __file__, name], check=True)


if __name__ == "__main__":
    main(sys.argv[1:])
