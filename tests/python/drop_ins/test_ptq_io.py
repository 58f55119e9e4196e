"""The activation store, against torch.save and torch.load."""

import os
import subprocess
import sys
import time
import zipfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorhaul
from support import HUB_MODEL, ROOT, assert_same_bits, bytes_read, random_bits
from tensorhaul import ptq_io
from tensorhaul.ptq_io import ActivationReader, ActivationWriter

BLOCK = "block_3_mlp_in.pkl"
KEYWORDS = {
    "position_ids": torch.tensor([[0, 1, 2]]),
    "position_embeddings": (torch.rand(1, 3, 4), torch.rand(1, 3, 4)),
    "attention_mask": torch.tensor([[1, 1, 0]]),
}


def save(batches, folder):
    ptq_io.save_ptq_inps(
        {"hook_out": batches}, hook_name="hook", quant_target="mlp", layer_idx=3, data_dir=folder
    )


@pytest.mark.parametrize("given", [[], ["position_ids", "attention_mask"], list(KEYWORDS)])
def test_keywords_that_are_not_none_are_saved(tmp_path, given):
    values = {name: value if name in given else None for name, value in KEYWORDS.items()}
    ptq_io.save_ptq_kwargs(**values, data_dir=str(tmp_path / "new"))
    found = {path.stem: torch.load(path) for path in (tmp_path / "new").glob("*.pkl")}
    torch.testing.assert_close(found, {name: KEYWORDS[name] for name in given}, rtol=0, atol=0)
    assert len(os.listdir(tmp_path / "new")) == len(given)


@pytest.mark.parametrize("given", [["attention_mask"], list(KEYWORDS)])
def test_only_attention_gets_the_keywords(tmp_path, given):
    inputs = torch.randn(2, 5)
    for name in given:
        torch.save(KEYWORDS[name], tmp_path / f"{name}.pkl")
    for target, expected in ("attn", {name: KEYWORDS[name] for name in given}), ("mlp", {}):
        torch.save(inputs, tmp_path / f"block_0_{target}_in.pkl")
        loaded, kwargs = ptq_io.load_ptq_inps(str(tmp_path), target, layer_idx=0)
        assert_same_bits(loaded, inputs)
        torch.testing.assert_close(kwargs, expected, rtol=0, atol=0)
        assert isinstance(kwargs.get("position_embeddings", ()), tuple)


@given(
    dtype=st.sampled_from([torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.bool]),
    rows=st.lists(st.integers(0, 5), min_size=1, max_size=4),
    trailing=st.lists(st.integers(0, 7), max_size=3),
    size=st.integers(1, 6),
    data=st.data(),
)
@settings(max_examples=60)
def test_batches_come_back_joined(tmp_path, dtype, rows, trailing, size, data):
    batches = [random_bits([count, *trailing], dtype) for count in rows]
    batches[0] = random_bits([*trailing, rows[0]], dtype).movedim(-1, 0)
    expected = torch.cat(batches)
    save(batches, tmp_path)
    assert zipfile.ZipFile(tmp_path / BLOCK).testzip() is None
    assert_same_bits(torch.load(tmp_path / BLOCK, mmap=True), expected)
    assert_same_bits(torch.load(tmp_path / BLOCK), expected)
    assert_same_bits(ptq_io.load_ptq_inps(tmp_path, "mlp", 3)[0], expected)

    reader = ActivationReader(tmp_path, "mlp", 3)
    assert (reader.shape, reader.dtype, len(reader)) == (expected.shape, dtype, sum(rows))
    if not sum(rows):
        assert list(reader.batches(size)) == []
        return
    indices = data.draw(st.lists(st.integers(-sum(rows), sum(rows) - 1), min_size=1))
    chosen = torch.stack([expected[index] for index in indices])
    for order, whole in (None, expected), (torch.tensor(indices), chosen):
        read = reader.batches(size, order, read_ahead=data.draw(st.booleans()))
        for actual, wanted in zip(read, whole.split(size), strict=True):
            assert_same_bits(actual, wanted)


def test_large_batches_keep_their_checksum(tmp_path):
    batches = [torch.randn(37, 30011), torch.randn(30011, 41).T]
    save(batches, tmp_path)
    assert zipfile.ZipFile(tmp_path / BLOCK).testzip() is None
    order = torch.randperm(78)
    before = bytes_read()
    read = torch.cat(list(ActivationReader(tmp_path, "mlp", 3).batches(50, order)))
    assert bytes_read() - before < 1.1 * read.nbytes
    assert_same_bits(read, torch.cat(batches)[order])


def test_joining_follows_torch_cat(tmp_path):
    batches = [torch.empty(0), torch.ones(2, 3).half(), torch.rand(1, 3, requires_grad=True)]
    save(batches, tmp_path)
    assert_same_bits(torch.load(tmp_path / BLOCK), torch.cat(batches))


def test_the_reader_takes_a_view_that_torch_saved(tmp_path):
    view = torch.randn(9, 11).T[1:, 2:]
    torch.save(view, tmp_path / BLOCK)
    assert_same_bits(torch.cat(list(ActivationReader(tmp_path, "mlp", 3).batches(3))), view)


@pytest.mark.parametrize(
    "batches", [[], [torch.tensor(1)], [torch.ones(2, 3), torch.ones(2, 4)], torch.ones(2, 3)]
)
def test_a_failed_save_keeps_the_old_file(tmp_path, batches):
    save([torch.ones(1, 2)], tmp_path)
    with pytest.raises(tensorhaul.InvalidArgumentError):
        save(batches, tmp_path)
    assert os.listdir(tmp_path) == [BLOCK]
    assert_same_bits(torch.load(tmp_path / BLOCK), torch.ones(1, 2))


def test_a_missing_block_is_none_and_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="block_99_mlp_in.pkl"):
        assert ptq_io.load_ptq_inps(str(tmp_path), "mlp", layer_idx=99) == (None, {})
    with pytest.raises(FileNotFoundError):
        ActivationReader(tmp_path, "mlp", 99)


@pytest.mark.parametrize("damage", ["flipped", "cut", "empty"])
def test_a_damaged_block_is_an_error(tmp_path, damage):
    save([torch.randn(10, 100)], tmp_path)
    data = bytearray((tmp_path / BLOCK).read_bytes())
    data[1000] ^= 1
    (tmp_path / BLOCK).write_bytes({"flipped": data, "cut": data[:-30], "empty": b""}[damage])
    with pytest.raises(tensorhaul.CorruptError, match=BLOCK):
        ptq_io.load_ptq_inps(tmp_path, "mlp", 3)
    for order in None, torch.randperm(10):
        with pytest.raises(tensorhaul.CorruptError, match=BLOCK):
            list(ActivationReader(tmp_path, "mlp", 3).batches(3, order))


def test_the_writer_refuses_another_dtype_or_shape_and_goes_on(tmp_path):
    with ActivationWriter(tmp_path / "new", "mlp", 3) as writer:
        writer.append(torch.zeros(2, 3))
        for other in torch.ones(2, 3).half(), torch.ones(2, 4), torch.ones(2, 3, 1):
            with pytest.raises(ValueError, match=r"cannot follow float32 with the shape \[2, 3\]"):
                writer.append(other)
        writer.append(torch.ones(1, 3).numpy())
        assert writer.rows == 3
        assert not os.path.exists(writer.path)
    assert torch.load(writer.path).tolist() == [[0] * 3, [0] * 3, [1] * 3]
    writer.close()
    with pytest.raises(ValueError, match="closed"):
        writer.append(torch.zeros(2, 3))


@pytest.mark.parametrize(
    ("size", "indices"), [(0, None), (1, [4]), (1, [-5]), (1, [0.5]), (1, torch.ones(4).bool())]
)
def test_bad_batches_are_refused_at_once(tmp_path, size, indices):
    save([torch.ones(4, 2)], tmp_path)
    with pytest.raises(tensorhaul.InvalidArgumentError):
        ActivationReader(tmp_path, "mlp", 3).batches(size, indices)


def test_one_batch_is_read_ahead(tmp_path):
    save([torch.ones(4, 1 << 18)], tmp_path)
    before = bytes_read()
    batches = ActivationReader(tmp_path, "mlp", 3).batches(1)
    next(batches)
    deadline = time.monotonic() + 60
    while bytes_read() - before < 2 << 20 and time.monotonic() < deadline:
        time.sleep(0.05)
    assert 2 << 20 <= bytes_read() - before < 3 << 20


class Attention(torch.nn.Module):
    def forward(self, hidden_states, position_ids, attention_mask=None):
        return hidden_states.add_(1)


def toy_model():
    return torch.nn.ModuleDict(
        {"attn": Attention(), "mlp": torch.nn.Linear(3, 2), "idle": torch.nn.Identity()}
    )


def test_inputs_are_recorded_before_the_module_changes_them(tmp_path):
    model, inputs, ids = toy_model(), torch.randn(4, 3), torch.arange(2)
    ptq_io.save_ptq_kwargs(None, None, torch.ones(1), tmp_path)
    targets = {"attn": ("attn", 0), "mlp": ("mlp", 0), "idle": ("mlp", 1)}
    with (
        pytest.warns(UserWarning, match="'idle' was never called"),
        ptq_io.record_inputs(model, targets, tmp_path, save_kwargs=True),
    ):
        model.mlp(model.attn(inputs[:2].clone(), ids))
        model.mlp(input=model.attn(position_ids=ids, hidden_states=inputs[2:].clone()))
    model.mlp(inputs)
    recorded, kwargs = ptq_io.load_ptq_inps(tmp_path, "attn", 0)
    assert_same_bits(recorded, inputs)
    assert list(kwargs) == ["position_ids"]
    assert_same_bits(kwargs["position_ids"], ids)
    assert_same_bits(ptq_io.load_ptq_inps(tmp_path, "mlp", 0)[0], inputs + 1)
    assert len(os.listdir(tmp_path)) == 3


def test_a_failed_recording_leaves_nothing(tmp_path):
    model = toy_model()
    with (
        pytest.raises(ValueError, match="another position_ids"),
        ptq_io.record_inputs(model, {"attn": ("attn", 0)}, tmp_path, save_kwargs=True),
    ):
        model.attn(torch.ones(1, 3), torch.tensor([0]))
        model.attn(torch.ones(1, 3), torch.tensor([1]))
    for targets in {"nowhere": ("mlp", 0)}, {"attn": ("mlp", 0), "mlp": ("mlp", 0)}:
        with (
            pytest.raises(ValueError, match="module"),
            ptq_io.record_inputs(model, targets, tmp_path),
        ):
            pytest.fail("the block was entered")
    assert os.listdir(tmp_path) == []
    assert not model.attn._forward_pre_hooks


def test_the_kept_block_file_opens():
    loaded, _ = ptq_io.load_ptq_inps(ROOT / "tests/data/activations-v1", "mlp", 0)
    assert_same_bits(loaded, torch.arange(15).reshape(5, 3).bfloat16())


@pytest.mark.full
def test_a_block_past_4_gib(tmp_path):
    batch = torch.zeros(1, 1 << 24)
    with ActivationWriter(tmp_path, "mlp", 3) as writer:
        for row in range(65):
            writer.append(batch.fill_(row))
    assert torch.load(writer.path, mmap=True)[:, -1].tolist() == list(range(65))
    read = ActivationReader(tmp_path, "mlp", 3).batches(1)
    assert [batch[0, 0].item() for batch in read] == list(range(65))
    os.remove(writer.path)


def run_example(model, folder):
    command = [sys.executable, ROOT / "examples/record_activations.py", model, folder]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("reproduced exactly") == 2


def test_the_recording_example(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 99}
    config = LlamaConfig(**sizes, num_hidden_layers=2, num_attention_heads=4)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    run_example(tmp_path / "model", tmp_path / "inputs")


@pytest.mark.full
def test_the_recording_example_on_a_hub_model(tmp_path):
    run_example(HUB_MODEL, tmp_path)
