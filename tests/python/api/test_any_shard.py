"""Any part of a tensor of any scheme equals that part of the whole."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorhaul
from support import assert_same_bits, bytes_read, random_bits
from support.quantized import CASES, Case
from support.schemes import SCHEME_CASES
from tensorhaul import Replicate, Shard, Sharding, StridedShard, _core

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def plain(shape, dtype):
    tensor = random_bits(shape, dtype)
    return Case("t", {"t": tensor}, tensor.float())


ALL_CASES = (
    CASES
    | SCHEME_CASES
    | {
        "plain vector": lambda: plain((1001,), torch.float32),
        "plain 4-d": lambda: plain((7, 5, 3, 9), torch.bfloat16),
        "plain long rows": lambda: plain((45, 5000), torch.float16),
    }
)


@pytest.fixture(scope="module", params=ALL_CASES)
def stored(request, tmp_path_factory):
    torch.manual_seed(1)
    case = ALL_CASES[request.param]()
    checkpoint = tensorhaul.open(case.write(tmp_path_factory.mktemp("case")))
    assert list(checkpoint) == [case.name]
    return checkpoint[case.name], case.values


@pytest.fixture(scope="module", params=["small", "large"], autouse=True)
def method(request):
    """Large jobs use threads, mapped files and stores that bypass the cache."""
    _core.treat_all_jobs_as_large(request.param == "large")
    yield request.param
    _core.treat_all_jobs_as_large(False)


def test_only_large_jobs_map_their_files(method, tmp_path):
    case = plain((45, 5000), torch.float16)
    lazy = tensorhaul.open(case.write(tmp_path))[case.name]
    before = bytes_read()
    lazy.read(torch.float32)
    assert (bytes_read() - before < 45 * 5000) == (method == "large")


@st.composite
def shardings(draw, rank):
    mesh = draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    dims = st.integers(-rank, rank - 1)
    placement = (
        st.builds(Shard, dims)
        | st.builds(StridedShard, dims, st.integers(1, 4))
        | st.just(Replicate())
    )
    placements = [draw(placement) for _ in mesh]
    return Sharding(mesh, placements, draw(st.integers(0, torch.Size(mesh).numel() - 1)))


def take(values, intervals):
    for dim, pairs in enumerate(intervals):
        indices = [i for start, stop in pairs for i in range(start, stop)]
        values = values.index_select(dim, torch.tensor(indices, dtype=torch.long))
    return values


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64], ids=str)
def test_whole(stored, dtype):
    lazy, values = stored
    assert_same_bits(lazy.read(dtype), values.to(dtype))


@settings(max_examples=25)
@given(data=st.data(), dtype=st.sampled_from(DTYPES))
def test_shard(stored, data, dtype):
    lazy, values = stored
    shard = data.draw(shardings(values.ndim))
    expected = take(values, shard.intervals(values.shape)).to(dtype)
    assert_same_bits(lazy.read(dtype, shard), expected)


@settings(max_examples=25)
@given(data=st.data())
def test_index(stored, data):
    lazy, values = stored
    index = []
    for size in values.shape:
        bound = st.none() | st.integers(-size - 1, size + 1)
        ranges = st.builds(slice, bound, bound, st.sampled_from([None, None, 1, 2, 3, 37]))
        index.append(data.draw(ranges | st.integers(-size, size - 1)))
    assert_same_bits(lazy[tuple(index)], values[tuple(index)].to(lazy.dtype))


@settings(max_examples=15)
@given(data=st.data(), dtype=st.sampled_from(DTYPES))
def test_strided_destination_is_filled_and_its_gaps_are_not(stored, data, dtype):
    lazy, values = stored
    shard = data.draw(shardings(values.ndim))
    expected = take(values, shard.intervals(values.shape)).to(dtype)
    order = data.draw(st.permutations(range(values.ndim)))
    steps = [data.draw(st.sampled_from([1, 1, 2])) for _ in order]
    sizes = [expected.shape[d] * step + 3 for d, step in zip(order, steps, strict=True)]
    window = tuple(slice(1, size - 2, step) for size, step in zip(sizes, steps, strict=True))
    back = [order.index(d) for d in range(values.ndim)]

    actual, wanted = torch.full(sizes, 7.0, dtype=dtype), torch.full(sizes, 7.0, dtype=dtype)
    lazy.read(shard=shard, out=actual[window].permute(back))
    wanted[window].permute(back).copy_(expected)
    assert_same_bits(actual, wanted)
