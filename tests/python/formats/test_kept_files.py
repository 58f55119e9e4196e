"""What `--quantize fp8` wrote in each layout. Other kept files are tested with their formats."""

import pytest
import torch

import tensorhaul
from support import ROOT, assert_same_tensors


@pytest.mark.parametrize("layout", ["folder", "torch.pt", "dcp", "sharded"])
def test_quantized_outputs_of_the_first_release_still_open(layout):
    columns = torch.arange(256)
    row = columns % 8 * torch.where(columns < 128, 64.0, 8.0)
    expected = {
        "model.layers.0.mlp.up_proj.weight": torch.stack([row, row * -0.5]),
        "model.norm.weight": torch.tensor([1.0, 2.0]),
    }
    assert_same_tensors(tensorhaul.load(ROOT / "tests/data/fp8-v1" / layout), expected)
