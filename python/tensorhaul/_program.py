"""Starts the native program, which the package carries."""

from __future__ import annotations

import os
import sys
from typing import NoReturn

PATH = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_bin", "tensorhaul")


def run() -> NoReturn:
    """Replaces this process with the program, so that signals and the exit status are its own."""
    os.execv(PATH, ["tensorhaul", *sys.argv[1:]])
