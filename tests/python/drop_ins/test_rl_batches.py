"""Jagged tensors and TensorDicts against the real TransferQueue, and the life of decoded views."""

import gc
import pickle
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import NonTensorData, NonTensorStack, TensorDict, lazy_stack

import tensorhaul
from support import assert_same_bits, random_bits
from support.packing import assert_same, packed, slices_of_one_tensor, unpacked
from support.transfer_queue import original
from tensorhaul import serial_utils
from tensorhaul._extras import anchors

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
jagged = torch.nested.nested_tensor_from_jagged


def ragged_dim(tensor):
    return next(dim for dim, size in enumerate(tensor.shape) if not isinstance(size, int))


@st.composite
def jagged_tensors(draw, offsets):
    before, after = (draw(st.lists(st.integers(1, 3), max_size=2)) for _ in range(2))
    dtype = draw(st.sampled_from([torch.int64, torch.bfloat16, torch.bool]))
    if before or not after or draw(st.booleans()):
        return jagged(
            random_bits([*before, offsets[-1], *after], dtype), offsets, jagged_dim=len(before) + 1
        )
    return jagged(random_bits([offsets[-1], *after], dtype), offsets).transpose(1, 2)


atoms = (
    st.text(max_size=5) | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | st.booleans()
)
items = (
    atoms
    | st.lists(atoms, max_size=3)
    | st.dictionaries(st.text(max_size=3), atoms | st.none(), max_size=2)
)


def object_array(values):
    array = np.empty(len(values), object)
    for position, value in enumerate(values):
        array[position] = value
    return array


@st.composite
def batches(draw, kinds, least=0):
    lengths = draw(st.lists(st.integers(least, 3), min_size=1, max_size=4))
    rows, offsets = len(lengths), torch.tensor([0, *lengths]).cumsum(0)
    columns = st.lists(items, min_size=rows, max_size=rows)
    fields = {
        "jagged": jagged_tensors(offsets),
        "dense": st.just(torch.rand(rows, 2)),
        "stack": columns.map(lambda column: NonTensorStack(*map(NonTensorData, column))),
        "data": items.map(lambda item: NonTensorData(item, batch_size=[rows])),
        "objects": columns.map(object_array),
    }
    chosen = draw(st.lists(st.sampled_from(kinds), min_size=1, max_size=4))
    return TensorDict({f"{kind}{i}": draw(fields[kind]) for i, kind in enumerate(chosen)}, [rows])


def contents(batch):
    """A form that assert_same takes."""

    def content(entry):
        if isinstance(entry, torch.Tensor):
            return entry
        if isinstance(data := getattr(entry, "data", None), np.ndarray):
            return [data.dtype, data.tolist()]
        return [type(entry), entry.batch_size, repr(entry.tolist())]

    return [batch.batch_size, {key: content(entry) for key, entry in batch.items()}]


ALL_KINDS = ["jagged", "jagged", "dense", "stack", "data", "objects"]


@given(batches(ALL_KINDS), st.booleans())
@settings(max_examples=150)
def test_a_batch_comes_back_whole_without_a_pickle(batch, copy):
    for decoded in (
        unpacked(packed(batch), copy=copy),
        serial_utils.decode(serial_utils.encode(batch), copy=copy),
    ):
        assert_same(contents(decoded), contents(batch))
        ragged = {key: entry for key, entry in decoded.items() if key.startswith("jagged")}
        for key, entry in ragged.items():
            assert ragged_dim(entry) == ragged_dim(batch[key])
            assert_same_bits(entry.values(), batch[key].values())
        assert (
            len({entry.shape[ragged_dim(entry)].node.nested_int() for entry in ragged.values()})
            <= 1
        )


@given(batches(ALL_KINDS, least=1))
@settings(max_examples=100)
def test_the_original_reads_our_batches(batch):
    assert_same(contents(original.batch_decode_from([packed(batch)])[0]), contents(batch))


# The original writes nothing of a NonTensorStack.
@given(batches([kind for kind in ALL_KINDS if kind != "stack"], least=1))
@settings(max_examples=100)
def test_we_read_the_originals_batches(batch):
    written = packed(batch, original)
    # For a huge integer, it pickles the whole value.
    is_pickled = bytes(original.unpack_from(written)[0]) == b"\xc1\xfe\xed"
    assert_same(contents(unpacked(written, allow_pickle=is_pickled)), contents(batch))


def test_fields_that_shared_their_offsets_can_be_combined_and_padded():
    offsets = torch.tensor([0, 4, 10])
    new, old = jagged(torch.rand(10), offsets), jagged(torch.rand(10), offsets)
    apart = serial_utils.batch_decode_from([packed(new), packed(old, original)])
    for decoded in unpacked(packed([new, old])), apart:
        assert_same_bits((decoded[0] - decoded[1]).values(), (new - old).values())
        assert decoded[0].to_padded_tensor(0.0).shape == (2, 6)


def test_a_jagged_tensor_with_holes_loses_only_those():
    dense = torch.rand(3, 6, 2)
    value = torch.nested.narrow(
        dense, 1, torch.tensor([1, 0, 2]), torch.tensor([2, 5, 1]), torch.jagged
    )
    assert_same(
        list(unpacked(packed(value)).unbind()), [dense[0, 1:3], dense[1, :5], dense[2, 2:3]]
    )


def test_a_ragged_lazy_stack_becomes_jagged_fields():
    members = [
        TensorDict(
            ids=torch.arange(n),
            positions=torch.rand(3, n),
            uid=f"u{n}",
            inner={"a": torch.rand(n, 2), "r": torch.rand(1)},
        )
        for n in (2, 5, 3)
    ]
    buffer = packed(lazy_stack(members))
    for decoded in unpacked(buffer), original.batch_decode_from([buffer])[0]:
        assert list(decoded["uid"]) == ["u2", "u5", "u3"]
        for key in "ids", "positions", ("inner", "a"), ("inner", "r"):
            assert_same(list(decoded[key].unbind()), [member[key] for member in members])
    unlike = lazy_stack([TensorDict(a=torch.rand(n, n)) for n in (2, 3)])
    assert_same_bits(unpacked(packed(unlike), allow_pickle=True)[1]["a"], unlike[1]["a"])


def test_stacks_of_several_dimensions_and_arrays_outside_a_tensordict():
    stack = NonTensorStack(NonTensorStack("a", "b", "c"), NonTensorStack("d", "e", "f"))
    assert (
        unpacked(packed(TensorDict(k=stack, batch_size=[2, 3]))).get("k").tolist() == stack.tolist()
    )
    array = np.array([["a", "bb", 1], ["c", np.float32(2), "d"]], object).T
    for writer in serial_utils, original:
        assert repr(unpacked(packed({"uid": array}, writer))["uid"]) == repr(array)


def test_a_prompt_may_repeat_any_number_of_times():
    prompts = [list(range(6000))] * 256
    batch = TensorDict(a=object_array(prompts), batch_size=[256])
    assert unpacked(packed(batch))["a"].tolist() == prompts
    assert unpacked(packed(object_array(prompts))).tolist() == prompts


def test_a_lazy_stack_does_not_promote_dtypes():
    stack = lazy_stack([TensorDict(a=torch.tensor([2**40 + 1])), TensorDict(a=torch.ones(1))])
    assert_same_bits(unpacked(packed(stack), allow_pickle=True)[0]["a"], stack[0]["a"])


class Alarm:
    def __reduce__(self):
        return pytest.fail, ("a pickle was run",)


@pytest.mark.parametrize(
    "entry", [NonTensorStack("a", NonTensorData(Alarm())), object_array(["a", Alarm()])]
)
def test_any_other_object_among_them_still_needs_a_pickle(entry):
    with pytest.raises(tensorhaul.InvalidArgumentError, match="allow_pickle=True"):
        unpacked(packed(TensorDict(k=entry, batch_size=[2])))


VALUE = {"ids": torch.arange(100_000), "mask": np.arange(50_000)}


def disturb(tensor, how):
    size = tensor.shape
    try:
        {
            "grow": lambda: tensor.resize_(10 * tensor.untyped_storage().nbytes()),
            "free": lambda: tensor.untyped_storage().resize_(0),
            "share": tensor.share_memory_,
            "queue": lambda: pickle.loads(ForkingPickler.dumps(tensor)),
        }[how]()
    except RuntimeError as error:
        assert how in ("grow", "free") or "copy=True" in str(error)
        # torch has changed the shape even so.
        tensor.as_strided_(size, [1])
    # Memory that was freed is now used for something else.
    return [torch.full((size.numel(),), 7, dtype=tensor.dtype) for _ in range(8)]


@pytest.fixture(params=["swapping", "refusing"])
def either_torch(request, monkeypatch):
    if request.param == "refusing":
        monkeypatch.setattr(anchors, "_can_swap", lambda storage: False)


@pytest.mark.parametrize("how", ["grow", "free", "share", "queue"])
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_view_never_dangles(either_torch, how, is_shared):
    (buffer,), _ = serial_utils.batch_encode_into([VALUE], slices_of_one_tensor)
    if is_shared:
        buffer.share_memory_()
    first, second = unpacked(buffer), unpacked(buffer)
    del first
    frames = serial_utils.unpack_from(buffer)
    _others = disturb(buffer, how)
    assert_same(second, VALUE)
    assert_same(serial_utils.decode(frames), VALUE)
    assert_same(unpacked(buffer), VALUE)
    assert buffer.is_shared() or not is_shared


@pytest.mark.parametrize("how", ["grow", "free", "share", "queue"])
def test_nor_does_an_encoded_frame(either_torch, how):
    tensor = VALUE["ids"].clone()
    frames = serial_utils.encode(tensor)
    _others = disturb(tensor, how)
    assert_same(serial_utils.decode(frames), VALUE["ids"])


def test_numpys_own_guard_outlasts_our_views():
    tensor = torch.arange(9)
    frames = serial_utils.encode(tensor)
    array = tensor.numpy()
    del frames
    assert not tensor.untyped_storage().resizable()
    assert array.sum() == 36


def test_a_buffer_is_as_before_once_its_views_are_gone():
    (buffer,), _ = serial_utils.batch_encode_into([VALUE], slices_of_one_tensor)
    decoded = unpacked(buffer)
    decoded["ids"][0] = 5
    assert unpacked(buffer)["ids"][0] == 5
    del decoded
    gc.collect()
    assert buffer.resize_(2 * len(buffer)).untyped_storage().nbytes() == len(buffer)
    assert unpacked(buffer)["ids"][0] == 5


@pytest.mark.parametrize("writer", [serial_utils, original])
def test_a_copy_outlasts_its_buffers_next_use(writer):
    value = [
        torch.ones(3, dtype=torch.int8),
        torch.rand(300_000),
        np.arange(3),
        np.float32(2),
        np.array(2.0),
    ]
    buffer = packed(value, writer)
    decoded, read_only = unpacked(buffer, copy=True), unpacked(bytes(buffer), copy=True)
    buffer[:] = bytes(2 * len(buffer))
    assert_same(decoded, value)
    assert decoded[1].data_ptr() % 64 == 0
    assert read_only[2].flags.writeable
