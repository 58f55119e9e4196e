"""A published model, quantized by each package itself, and judged by its logits."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tensorhaul
from support import ROOT, assert_same_bits
from support.published import WRITERS, load, logits

pytestmark = [pytest.mark.full, pytest.mark.filterwarnings("error::UserWarning")]


@pytest.mark.parametrize("writer", WRITERS)
def test_the_logits_are_the_packages_own(writer: str, tmp_path: Path) -> None:
    command = [sys.executable, "-m", "support.published", writer, str(tmp_path)]
    subprocess.run(command, cwd=ROOT / "tests/python", check=True)
    theirs, source = torch.load(tmp_path / "logits.pt"), tmp_path / "quantized"
    assert tensorhaul.open(source)["model.layers.0.mlp.up_proj.weight"].scheme
    tensorhaul.convert(source, tmp_path / "plain", dtype=theirs.dtype)
    ours = logits(load(tmp_path / "plain"))
    error = float((ours - theirs).float().norm() / theirs.float().norm())
    print(f"{writer}: the logits' relative error is {error:.2g}")
    if writer.startswith("torchao"):
        assert_same_bits(ours, theirs)
    else:  # These add up their products in another order.
        assert error < 20 * torch.finfo(theirs.dtype).eps + 1e-5
