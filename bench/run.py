"""Runs the named benchmark suites, or all of them, and prints a Markdown table for each."""

import argparse
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SUITES = sorted(path.stem for path in (Path(__file__).parent / "suites").glob("*.py"))
# The tests' oracles and measures.
sys.path.append(str(Path(__file__).parents[1] / "tests/python"))
SCRATCH = Path(__file__).parents[1] / "build"


def run_suite(name: str, publish: bool) -> None:
    import torch

    from harness import HEADER, THREADS
    from publish import draw_chart, replace_table

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:THREADS])
    torch.set_num_threads(THREADS)
    torch.manual_seed(0)
    suite = importlib.import_module(f"suites.{name}")
    header = getattr(suite, "HEADER", HEADER)
    print(f"\n{name}\n\n{header}", flush=True)
    rows = []
    with tempfile.TemporaryDirectory(dir=SCRATCH, prefix="bench-") as folder:
        for row in suite.run(Path(folder)):
            rows.append(row)
            print(row, flush=True)
    if publish and rows:
        replace_table(name, "\n".join([header, *map(str, rows)]))
        if name == "peers":
            draw_chart(rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("suites", nargs="*", help=", ".join(SUITES))
    parser.add_argument("--publish", action="store_true", help="rewrite docs/benchmarks.md")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite {', '.join(unknown)}; there are: {', '.join(SUITES)}")
    if options.publish and os.environ.get("ROWS"):
        parser.error("--publish needs all rows; unset ROWS")
    if len(options.suites) == 1:
        run_suite(options.suites[0], options.publish)
        return
    # Each in its own process, so that none inherits another's memory.
    for name in options.suites or SUITES:
        flags = ["--publish"] if options.publish else []
        subprocess.run([sys.executable, __file__, name, *flags], check=True)


if __name__ == "__main__":
    main()
