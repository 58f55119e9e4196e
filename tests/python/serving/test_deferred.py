"""A deferred tensor behaves as a plain one, and reads only what is used."""

import contextlib
import copy
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

import tensorhaul
from support import assert_same_bits, write_folder
from support.quantized import block_fp8, fp8_config
from tensorhaul._arrays.deferred import DeferredTensor, PartReader, filling
from tensorhaul._arrays.read_ahead import ReadAhead

SHAPES = {"cube": (4, 6, 10), "thin": (1, 12, 1, 5), "row": (18,), "one": (), "none": (0, 3)}


class Counting:
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.batches = []

    def read_all(self, reads):
        super().read_all(reads)
        self.batches.append(sum(read.out.numel() for read in reads))


class CountingReader(Counting, PartReader):
    pass


class CountingReadAhead(Counting, ReadAhead):
    pass


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """For each name, an open checkpoint and the tensor's values."""
    folder = tmp_path_factory.mktemp("deferred")
    tensors = {name: torch.randn(shape) for name, shape in SHAPES.items()}
    save_file(tensors, folder / "a.safetensors")
    found = {name: (tensorhaul.open(folder / "a.safetensors"), t) for name, t in tensors.items()}
    columns = torch.randn(10, 6).t()
    dcp.save({"chunked": columns}, checkpoint_id=folder / "run")
    case = block_fp8((12, 20), (8, 8), name="fp8.weight")
    write_folder(folder / "fp8", case.tensors, config={"quantization_config": fp8_config((8, 8))})
    found["chunked"] = tensorhaul.open(folder / "run"), columns.contiguous()
    found[case.name] = tensorhaul.open(folder / "fp8"), case.values.bfloat16()
    return found


def pair(stored, name):
    checkpoint, values = stored[name]
    reader = CountingReader(checkpoint._core)
    return reader, reader.tensor(name), values.clone()


def draw_view(data, tensor):
    """One of the operations that loaders use, with arguments that suit the tensor."""
    views = [torch.Tensor.detach, torch.Tensor.squeeze, torch.Tensor.flatten, lambda t: t[None]]
    views += [torch.Tensor.contiguous, lambda t: t.data, lambda t: t.expand(2, *t.shape)]
    views += [lambda t: t.view({2: torch.int16, 4: torch.int32}.get(t.itemsize, t.dtype))]
    if tensor.ndim:
        dim, other = (data.draw(st.integers(0, tensor.ndim - 1)) for _ in range(2))
        size = tensor.shape[dim]
        start = data.draw(st.integers(0, size))
        length = data.draw(st.integers(0, size - start))
        views += 4 * [lambda t: t.narrow(dim, start, length), lambda t: t.transpose(dim, other)]
        views += [lambda t: t.chunk(2, dim)[-1], lambda t: t[..., start::2], lambda t: t.flip(dim)]
        if start < size:
            views += [lambda t: t.select(dim, start), lambda t: t.unbind(dim)[start]]
        if size and size % 2 == 0:
            views += [lambda t: t.unflatten(dim, (2, -1)), lambda t: t.unfold(dim, 2, 1)]
        if dim != other:
            views += [lambda t: t.diagonal(0, dim, other)]
        if tensor.stride(-1) == 1:
            views += [lambda t: t.view(torch.uint8)]
    return data.draw(st.sampled_from(views))


@settings(max_examples=600)
@given(data=st.data(), infers=st.booleans())
def test_any_chain_of_views_gives_torchs_values(stored, data, infers):
    with torch.inference_mode() if infers else contextlib.nullcontext():
        _, whole, plain_whole = pair(stored, data.draw(st.sampled_from(sorted(stored))))
        ours, plain = whole, plain_whole
        for _ in range(data.draw(st.integers(0, 4))):
            view = draw_view(data, plain)
            ours, plain = view(ours), view(plain)
        assert (ours.shape, ours.dtype) == (plain.shape, plain.dtype)
        dtype = data.draw(st.sampled_from([plain.dtype, torch.float16, torch.float64]))
        out = torch.zeros(*reversed(plain.shape), 2, dtype=dtype).permute(
            *range(plain.ndim, -1, -1)
        )
        out[1].copy_(ours)
        assert_same_bits(out[1], plain.to(dtype))
        assert not out[0].any()
        assert_same_bits(ours.clone(), plain)
        ours.zero_(), plain.zero_()
        assert_same_bits(whole.clone(), plain_whole)


@pytest.mark.parametrize(
    "view",
    [
        lambda t: t.narrow(1, 2, 3),
        lambda t: t[1].t()[4:],
        lambda t: t.view(24, 10)[5:14],
        lambda t: t.chunk(2, -1)[1].unbind(0)[3],
        lambda t: t.view(torch.int32)[..., 1::2],
        lambda t: t.permute(2, 0, 1).split([3, 7])[0].unsqueeze(1),
    ],
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_copy_reads_only_the_view(stored, view, mode):
    with mode():
        reader, ours, plain = pair(stored, "cube")
        part = view(ours)
        torch.empty(part.shape, device="meta").copy_(part)
        assert reader.batches == []
        assert_same_bits(torch.empty(part.shape, dtype=part.dtype).copy_(part), view(plain))
        assert_same_bits(part * 2, view(plain) * 2)
        assert reader.batches == [part.numel()] * 2


@pytest.mark.parametrize(
    "use",
    [
        lambda t: torch.tensor(t.tolist()),
        lambda t: torch.from_numpy(t.numpy()),
        lambda t: torch.from_dlpack(t),
        lambda t: pickle.loads(pickle.dumps(t)),
        copy.deepcopy,
        lambda t: torch.cat([t, t * 2]),
        lambda t: t[torch.tensor([1, 0])],
        lambda t: torch.tensor(t[0, 0, 0].item()),
        lambda t: torch.tensor(list(repr(t).encode())),
        lambda t: t.transpose_(0, 1).unsqueeze_(0),
        lambda t: torch.add(torch.ones(10), t, out=t),
        lambda t: torch.empty(0).set_(t),
        lambda t: torch.zeros(3, *t.shape).copy_(t),
        lambda t: t.to(torch.float8_e4m3fn),
        lambda t: torch.zeros(t.shape, dtype=torch.int8).copy_(t),
        lambda t: torch.view_as_complex(t.unflatten(-1, (5, 2))).conj().resolve_conj(),
        lambda t: (t[0].copy_(t[1]), t)[1],
    ],
)
def test_any_other_use_gets_real_values(stored, use):
    _, ours, plain = pair(stored, "cube")
    assert_same_bits(use(ours[1:3]).clone(), use(plain[1:3]))


def test_a_model_keeps_no_deferred_tensor(stored):
    _, ours, plain = pair(stored, "cube")
    model = torch.nn.Linear(10, 6)
    with filling(model):
        model.kept = model.tied = torch.nn.Parameter(ours[2], requires_grad=False)
        model.register_buffer("buffer", ours[3])
        model.weight.data = ours[1]
        assert_same_bits(model.weight.data * 1, plain[1])
    assert not any(isinstance(t, DeferredTensor) for t in [*model.parameters(), model.buffer])
    assert model.kept is model.tied
    assert_same_bits(torch.stack([model.kept, model.buffer]), plain[2:])


def test_reading_ahead_follows_the_layer_before_and_survives_wrong_guesses(tmp_path):
    tensors = {
        f"layers.{layer}.experts.{expert}.weight": torch.randn(6, 10 + (layer == 30))
        for layer in range(40)
        for expert in range(4)
    }
    torch.save(tensors, tmp_path / "a.pt")
    reader = CountingReadAhead(tensorhaul.open(tmp_path / "a.pt")._core, None, torch.float32)
    used = 0
    for number, (name, values) in enumerate(tensors.items()):
        if number % 4 >= 2:
            rows = slice(0, 3) if number < 150 else slice(2, 5)
            out = torch.empty_like(values[rows]).copy_(reader.tensor(name)[rows])
            assert_same_bits(out, values[rows])
            used += out.numel()
    assert len(reader.batches) < 35
    assert used < sum(reader.batches) < 1.15 * used
