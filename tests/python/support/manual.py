"""The code blocks of the manual's pages."""

import re
import subprocess

from . import ROOT


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_python(page, **names):
    """Runs all the page's Python with `names` defined, and returns the names that it then has."""
    blocks = examples(page, "python")
    assert blocks
    exec("\n".join(blocks), names)
    return names


def run_shell(commands):
    done = subprocess.run(["sh", "-ec", commands], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done
