"""The storage readers, under the real `dcp.load`."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem

from support import assert_same_bits, assert_same_tensors, write_folder
from support.quantized import block_fp8, mxfp4
from tensorhaul.dcp import HuggingFaceStorageReader, QuantizedHuggingFaceStorageReader


def load(reader, like):
    state = {name: torch.zeros_like(tensor) for name, tensor in like.items()}
    dcp.load(state, storage_reader=reader, no_dist=True)
    return state


def test_scales_in_the_same_and_in_another_file(tmp_path):
    first = {
        "q.weight": torch.ones(4, 4),
        "q.weight_scale_inv": torch.tensor([[2.0]]),
        "k.weight": torch.full((4, 4), 3.0),
    }
    write_folder(tmp_path, first, {"k.weight_scale_inv": torch.tensor([[0.5]])})
    expected = first | {"q.weight": torch.full((4, 4), 2.0), "k.weight": torch.full((4, 4), 1.5)}
    reader = QuantizedHuggingFaceStorageReader(str(tmp_path), thread_count=1)
    assert_same_tensors(load(reader, expected), expected)


def test_a_slice_that_crosses_blocks(tmp_path):
    scale = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    write_folder(tmp_path, {"w.weight": torch.full((8, 8), 2.0), "w.weight_scale_inv": scale})
    reader = QuantizedHuggingFaceStorageReader(str(tmp_path), block_size=4)
    state = {"w.weight": torch.zeros(4, 4)}
    planner = dcp.DefaultLoadPlanner()
    planner.set_up_planner(state, reader.read_metadata())
    index = MetadataIndex("w.weight", (0, 0))
    item = ReadItem(LoadItemType.TENSOR, index, (0, 0), index, (2, 1), (4, 4))
    reader.read_data(LoadPlan([item]), planner).wait()
    assert state["w.weight"].tolist() == [[2, 2, 2, 4]] * 2 + [[6, 6, 6, 8]] * 2


@pytest.mark.parametrize("target_dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_ragged_fp8_equals_torchs_reader(dtype, target_dtype, tmp_path):
    case = block_fp8((300, 200))
    folder = str(case.write(tmp_path))
    like = {case.name: case.values.to(dtype)}
    theirs = load(dcp.QuantizedHuggingFaceStorageReader(folder, target_dtype=target_dtype), like)
    ours = load(QuantizedHuggingFaceStorageReader(folder, 2, target_dtype), like)
    assert_same_tensors(ours, theirs)


def test_an_integer_target_is_refused_whatever_the_target_dtype(tmp_path):
    case = block_fp8((4, 4))
    reader = QuantizedHuggingFaceStorageReader(case.write(tmp_path), target_dtype=torch.bfloat16)
    with pytest.raises(dcp.CheckpointException, match="dequantize=False"):
        load(reader, {case.name: case.values.int()})


def test_mxfp4_keeps_its_stored_name_and_orientation_and_is_filled_whole(tmp_path):
    case = mxfp4((2, 4, 96))
    expected = case.values.transpose(1, 2).contiguous()
    name = case.name + "_blocks"
    state = load(QuantizedHuggingFaceStorageReader(case.write(tmp_path)), {name: expected})
    assert_same_bits(state[name], expected)


def test_the_plain_reader_equals_torchs(tmp_path):
    tensors = block_fp8((30, 20)).tensors | {"scalar": torch.tensor(3)}
    for file, (name, tensor) in zip(("model", "model_mtp", "x"), tensors.items(), strict=True):
        save_file({name: tensor}, tmp_path / f"{file}.safetensors")
    theirs = load(dcp.HuggingFaceStorageReader(str(tmp_path)), tensors)
    assert_same_tensors(load(HuggingFaceStorageReader(str(tmp_path)), tensors), theirs)
