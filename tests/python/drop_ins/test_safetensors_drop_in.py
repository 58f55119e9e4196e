"""The same calls, through the drop-in and through safetensors."""

import inspect
import json

import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorhaul
from support import ROOT, assert_same_tensors, random_bits, raw_bytes
from support.models import tiny
from tensorhaul import safetensors as drop_in

NUMPY_DTYPES = """bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64
    complex64"""
TORCH_DTYPES = NUMPY_DTYPES + " bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz"
ERRORS = FileNotFoundError, OSError, IndexError, TypeError, ValueError, RuntimeError

texts = st.text(max_size=4) | st.sampled_from(["a.weight", "a.weight_scale_inv", "format"])
shapes = st.lists(st.integers(0, 5), max_size=3)
bounds = st.none() | st.integers(-6, 6)
items = st.integers(-5, 5) | st.builds(slice, bounds, bounds, st.sampled_from([None, 1, 2, 0, -1]))
items |= st.sampled_from([..., None])
indices = items | st.lists(items, max_size=4).map(tuple) | st.lists(st.integers(0, 2), max_size=2)


def plain(value):
    """A form of a result that can be compared."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes(), value.flags.writeable
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, raw_bytes(value).tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return value


def outcome(package, call):
    try:
        return "result", plain(call(package))
    except package.SafetensorError:
        return "error", "SafetensorError"
    except ERRORS as error:
        return "error", next(kind for kind in ERRORS if isinstance(error, kind))


def assert_same(call):
    theirs = outcome(safetensors, call)
    assert outcome(drop_in, call) == theirs
    return theirs[1]


def draw_tensors(data, framework):
    dtypes = st.sampled_from((TORCH_DTYPES if framework == "torch" else NUMPY_DTYPES).split())
    drawn = data.draw(st.dictionaries(texts, st.tuples(shapes, dtypes), min_size=1, max_size=5))
    tensors = {name: random_bits(s, getattr(torch, d)).clone() for name, (s, d) in drawn.items()}
    return tensors if framework == "torch" else {n: t.numpy() for n, t in tensors.items()}


@settings(max_examples=250)
@given(data=st.data(), framework=st.sampled_from(["torch", "numpy"]))
def test_the_same_calls_give_the_same_results_and_errors(tmp_path, data, framework):
    tensors = draw_tensors(data, framework)
    # The original writes several entries in any order.
    metadata = data.draw(st.none() | st.dictionaries(texts, texts, max_size=1))
    path = tmp_path / data.draw(st.sampled_from(["a.safetensors", "a.pt", "a"]))
    written = assert_same(lambda p: getattr(p, framework).save(tensors, metadata))
    getattr(drop_in, framework).save_file(tensors, path, metadata)
    assert path.read_bytes() == written
    if data.draw(st.integers(0, 3)) == 3:
        at = data.draw(st.integers(0, len(written)))
        written = written[:at] + data.draw(st.sampled_from([b"", b"\xff" + written[at:]]))
        path.write_bytes(written)

    def opened(package):
        return package.safe_open(path, framework)

    assert_same(lambda p: getattr(p, framework).load(written))
    assert_same(lambda p: getattr(p, framework).load_file(path))
    assert_same(lambda p: (opened(p).keys(), opened(p).metadata()))
    # Empty tensors share their offset.
    assert_same(
        lambda p: [name for name in opened(p).offset_keys() if 0 not in tensors[name].shape]
    )
    name = data.draw(st.sampled_from([*tensors, *tensors, "no such name"]))
    assert_same(lambda p: opened(p).get_tensor(name))
    assert_same(lambda p: [(s := opened(p).get_slice(name)).get_shape(), s.get_dtype()])
    index = data.draw(indices)

    def sliced(package):
        return opened(package).get_slice(name)[index]

    try:
        theirs = outcome(safetensors, sliced)
    except (OverflowError, SystemError):
        theirs = "error", "SafetensorError"
    ours = outcome(drop_in, sliced)
    if framework == "numpy" and (theirs[0], ours[0]) == ("error", "result"):
        # There the original refuses negative bounds, empty slices and more.
        theirs = "result", plain(np.array(tensors[name][index]))
    assert ours == theirs


def test_the_signatures_are_the_originals():
    def shape(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    for module in "torch", "numpy":
        for name in getattr(drop_in, module).__all__:
            ours, theirs = (getattr(getattr(p, module), name) for p in (drop_in, safetensors))
            assert shape(ours) == shape(theirs)
    assert [row[:2] for row in shape(drop_in.safe_open)] == [
        row[:2] for row in shape(safetensors.safe_open)
    ]


def closed(package):
    with package.safe_open("a", "pt") as file:
        pass
    return file


ONES = torch.ones(4, 3)


@pytest.mark.parametrize(
    "call",
    [
        lambda p: p.safe_open("missing", "pt"),
        lambda p: p.safe_open(".", "pt"),
        lambda p: p.safe_open("torch.pt", "pt"),
        lambda p: p.safe_open(3, "pt"),
        lambda p: p.safe_open("a", "PT"),
        lambda p: p.safe_open("a", 3),
        lambda p: p.safe_open("a", "pt", "nowhere"),
        lambda p: p.safe_open("a", "pt", -1),
        lambda p: p.safe_open("a", "np", "cuda"),
        lambda p: p.safe_open("a", "pt", backend="magic"),
        lambda p: p.safe_open("a", "pt").get_tensor(3),
        lambda p: p.safe_open("a", "pt", backend="pread").get_slice("a")[4],
        lambda p: closed(p).keys(),
        lambda p: p.torch.load(bytearray(9)),
        lambda p: p.torch.save([ONES]),
        lambda p: p.torch.save({"a": [1]}),
        lambda p: p.torch.save({1: ONES}),
        lambda p: p.torch.save({"a": ONES.t()}),
        lambda p: p.torch.save({"a": ONES.to_sparse()}),
        lambda p: p.torch.save({"a": ONES, "b": ONES[1]}),
        lambda p: p.torch.save({"a": ONES}, {"step": 7}),
        lambda p: p.torch.save_file({"a": ONES}, "."),
        lambda p: p.numpy.save({"a": np.ones(2, complex)}),
        lambda p: p.numpy.save({"a": np.array(["text"])}),
    ],
)
def test_misuse_gets_the_same_kind_of_error(call, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    safetensors.torch.save_file({"a": ONES}, "a")
    torch.save({"a": ONES}, "torch.pt")
    assert outcome(safetensors, call)[0] == "error"
    assert_same(call)


def test_rarer_tensors_have_the_originals_bytes(tmp_path):
    pairs = random_bits((2, 3), torch.float4_e2m1fn_x2)
    tensors = {
        "pairs": pairs,
        "top": ONES[:2],
        "rest": ONES[2:],
        "grad": ONES.clone().requires_grad_(),
    }
    (tmp_path / "a").write_bytes(assert_same(lambda p: p.torch.save(tensors)))
    assert_same(lambda p: p.torch.load_file(tmp_path / "a"))
    assert_same(lambda p: p.safe_open(tmp_path / "a", "pt").get_slice("pairs").get_shape())
    assert_same(lambda p: p.numpy.save({"a": np.arange(3, dtype=">i4")}))
    assert_same(lambda p: p.torch.save({}))
    assert_same(lambda p: p.safe_open(tmp_path / "a", "pt").get_slice("top")[torch.tensor(True)])


def test_an_array_in_column_order_keeps_its_values():
    array = np.arange(6).reshape(2, 3).T
    assert (safetensors.numpy.load(drop_in.numpy.save({"a": array}))["a"] == array).all()


def test_nothing_is_dequantized_and_no_config_is_read(tmp_path):
    [source] = sorted((ROOT / "samples/tiny-fp8").glob("*.safetensors"))[:1]
    (tmp_path / "model.safetensors").write_bytes(source.read_bytes())
    (tmp_path / "config.json").write_text("{broken")
    loaded = assert_same(lambda p: p.torch.load_file(tmp_path / "model.safetensors"))
    assert torch.float8_e4m3fn in {dtype for dtype, *_ in loaded.values()}


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
@pytest.mark.parametrize("change", ["", "lacking", "extra", "other name", "both names", "shape"])
def test_models_with_tied_weights(tmp_path, architecture, change):
    model = tiny(architecture, tie_word_embeddings=True)
    path = tmp_path / "model"

    def saved(package):
        package.torch.save_model(model, path, {"step": "7"})
        size = int.from_bytes((data := path.read_bytes())[:8], "little")
        return json.loads(data[8 : 8 + size]), data[8 + size :]

    metadata = assert_same(saved)[0]["__metadata__"]
    tensors = {n: t.clone() for n, t in safetensors.torch.load_file(path).items()}
    dropped, kept = next(item for item in metadata.items() if item[0] != "step")
    if change in ("other name", "both names"):
        tensors[dropped] = tensors.pop(kept) if change == "other name" else tensors[kept].clone()
    elif change == "lacking":
        del tensors[kept], tensors[max(tensors)]
    elif change:
        tensors["more" if change == "extra" else kept] = ONES
    safetensors.torch.save_file(tensors, path)

    def loaded(package, strict):
        torch.manual_seed(1)
        fresh = tiny(architecture, tie_word_embeddings=True)
        missing, unexpected = package.torch.load_model(fresh, path, strict)
        return {"keys": (missing, sorted(unexpected)), "state": dict(fresh.state_dict())}

    for strict in True, False:
        assert_same(lambda p, strict=strict: loaded(p, strict))


def test_a_module_gets_its_extra_state_as_a_plain_tensor(tmp_path):
    class Keeper(torch.nn.Module):
        def get_extra_state(self):
            return ONES

        def set_extra_state(self, state):
            self.kept = [state]

    safetensors.torch.save_model(model := Keeper(), tmp_path / "a")
    drop_in.torch.load_model(model, tmp_path / "a")
    assert type(model.kept[0]) is torch.Tensor


def test_transformers_loads_through_it(tmp_path, monkeypatch):
    model = tiny()
    model.save_pretrained(tmp_path)
    opened = []
    monkeypatch.setattr(
        "transformers.modeling_utils.safe_open",
        lambda *args, **kwargs: opened.append(args) or drop_in.safe_open(*args, **kwargs),
    )
    assert_same_tensors(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())
    assert opened


def test_errors_are_ours_too(tmp_path):
    (tmp_path / "a").write_bytes(safetensors.torch.save({"w": ONES})[:-1])
    with pytest.raises(tensorhaul.Error, match="a: truncated: tensor 'w'"):
        drop_in.torch.load_file(tmp_path / "a")
