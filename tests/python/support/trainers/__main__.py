"""Remakes the fixtures."""

import argparse
import shutil
import tempfile
from pathlib import Path

from . import FIXTURES, deepspeed, megatron, meta, mistral, titan

MODULES = [deepspeed, megatron, titan, meta, mistral]
MAKERS = {name: module.make for module in MODULES for name in module.CASES}


def main():
    parser = argparse.ArgumentParser(prog="python -m support.trainers", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MAKERS))
    parser.add_argument("--into", type=Path, default=FIXTURES, metavar="FOLDER")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in MAKERS]:
        parser.error(f"no such fixture: {', '.join(unknown)}")
    for name in options.names or MAKERS:
        # A framework that fails must not cost the fixture that is already there.
        with tempfile.TemporaryDirectory() as scratch:
            made, target = Path(scratch, name), options.into / name
            made.mkdir()
            MAKERS[name](name, made)
            shutil.rmtree(target, ignore_errors=True)
            shutil.copytree(made, target)
        print(target, flush=True)


if __name__ == "__main__":
    main()
