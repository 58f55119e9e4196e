"""Recorded calls replay exactly, and a recording is whole or absent."""

import collections
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import warnings
import zlib

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import tensorhaul
from support import HUB_MODEL, ROOT, assert_same_bits, random_bits
from support.models import tiny
from support.packing import assert_same
from tensorhaul import ptq_io

TEXTS = [
    "The river rose all night.",
    "By morning the lower field was under water, and the cattle stood on the road.",
    "Nobody had moved the tractor.",
    "It took four days for the ground to dry enough to walk on, and a week to find the gate.",
    "Then it rained again.",
    "We planted late that year, but the crop was the best that anyone could remember.",
]


def write(folder, **calls):
    with ptq_io.CallWriter(folder) as writer:
        for name, values in calls.items():
            for value in values:
                writer.append(name, (value,))


def firsts(reader):
    return [args[0] for args, _ in reader]


def data_files(folder):
    return sorted(folder.glob("*.data"))


def tensors_in(output):
    return [t for t in (output if isinstance(output, tuple) else [output]) if torch.is_tensor(t)]


@torch.no_grad()
def assert_replays(model, patterns, batches, folder, count):
    outputs = collections.defaultdict(list)
    with ptq_io.record_calls(model, patterns, folder):
        hooks = [
            module.register_forward_hook(lambda _, a, out, n=name: outputs[n].append(out))
            for name, module in model.named_modules()
            if module._forward_pre_hooks
        ]
        for batch in batches:
            model(**batch, use_cache=False)
    for hook in hooks:
        hook.remove()
    assert len(outputs) == len(list(folder.glob("*.json"))) == count
    for name, expected in outputs.items():
        calls = ptq_io.CallReader(folder, name)
        assert len(calls) == len(batches)
        for (args, kwargs), output in zip(calls, expected, strict=True):
            assert_same(tensors_in(model.get_submodule(name)(*args, **kwargs)), tensors_in(output))


def random_batches():
    for rows, length, is_padded in (2, 5, True), (3, 9, True), (3, 9, True), (1, 7, False):
        lengths = torch.randint(2, length, (rows, 1)) if is_padded else length
        mask = (torch.arange(length) < lengths).long().reshape(rows, length)
        yield {"input_ids": torch.randint(50, (rows, length)), "attention_mask": mask}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_batches_of_any_lengths_and_masks_replay_exactly(tmp_path, attention):
    model = tiny("Gemma2ForCausalLM", sliding_window=3, attn_implementation=attention)
    assert_replays(model, ["model.layers.*", "*.q_proj"], list(random_batches()), tmp_path, 4)


def test_t5_keeps_its_position_bias(tmp_path):
    batches = [b | {"decoder_input_ids": b["input_ids"][:, :4]} for b in random_batches()]
    assert_replays(tiny("T5ForConditionalGeneration"), "*.block.*", batches, tmp_path, 5)


@pytest.mark.full
@pytest.mark.parametrize(
    ("name", "pattern", "count"),
    [(HUB_MODEL, "layers.*", 30), ("google-t5/t5-small", "*.block.*", 12)],
)
def test_layers_of_published_models_replay_from_real_text(tmp_path, name, pattern, count):
    model = transformers.AutoModel.from_pretrained(name).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    groups = TEXTS[:3], TEXTS[3:], TEXTS[:1], TEXTS[3:4]
    batches = [dict(tokenizer(group, padding=True, return_tensors="pt")) for group in groups]
    if model.config.is_encoder_decoder:
        batches = [batch | {"decoder_input_ids": batch["input_ids"][:, :5]} for batch in batches]
    assert_replays(model, pattern, batches, tmp_path, count)


@pytest.mark.full
@torch.no_grad()
def test_layer_by_layer_ends_with_the_whole_models_logits(tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(HUB_MODEL).eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained(HUB_MODEL)
    (tmp_path / "text").write_text("\n".join(TEXTS))
    example = ROOT / "examples/calibrate_by_layers.py"
    command = [sys.executable, "-Werror::UserWarning", example, HUB_MODEL, "calls", "text"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len(result.stdout.splitlines()) == 30
    hidden = firsts(ptq_io.CallReader(tmp_path / "calls", "norm"))
    for states, texts in zip(hidden, (TEXTS[:4], TEXTS[4:]), strict=True):
        expected = model(**tokenizer(texts, padding=True, return_tensors="pt"), use_cache=False)
        assert_same_bits(model.lm_head(model.model.norm(states)), expected.logits)


@st.composite
def strided_tensors(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    dtype = draw(st.sampled_from([torch.bool, torch.bfloat16, torch.int64, torch.float8_e5m2]))
    tensor = random_bits(shape, dtype).permute(draw(st.permutations(range(len(shape)))))
    if shape and draw(st.booleans()):
        tensor = tensor[..., 1::2]
    return tensor.expand(2, *tensor.shape) if draw(st.booleans()) else tensor


constants = [torch.bfloat16, torch.device("cpu"), torch.Size([2]), slice(1, None), range(3), 1j]
constants += [
    np.float32(2),
    np.str_(""),
    np.arange(6).reshape(2, 3),
    np.array(["a"]),
    {1, "a"},
    frozenset([2]),
]
leaves = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
leaves |= st.binary() | strided_tensors() | st.sampled_from(constants)
arguments = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.text() | st.integers(), inner, max_size=3)
    ),
    max_leaves=5,
)


@given(
    st.lists(arguments, max_size=3),
    st.dictionaries(st.text(), arguments, max_size=3),
    st.text(max_size=9),
)
@settings(max_examples=150)
def test_any_arguments_come_back(tmp_path, args, kwargs, name):
    with ptq_io.CallWriter(tmp_path / "calls") as writer:
        writer.append(name, args, kwargs)
    assert_same(ptq_io.CallReader(tmp_path / "calls", name)[0], (tuple(args), kwargs))
    shutil.rmtree(tmp_path / "calls")


def test_strides_and_repeated_arguments_are_kept(tmp_path):
    bias = torch.randn(5, 5, 2).permute(2, 0, 1)[None]
    mask = torch.randn(2, 1, 1, 5).expand(2, 1, 1000, 5)
    with ptq_io.CallWriter(tmp_path) as writer:
        writer.append("m", (bias, bias, bias.clone()), {"mask": mask})
    (query, key, value), kwargs = ptq_io.CallReader(tmp_path, "m")[0]
    assert query is key
    assert value.data_ptr() != key.data_ptr()
    assert (query.stride(), kwargs["mask"].stride()) == (bias.stride(), mask.stride())
    assert data_files(tmp_path)[0].stat().st_size < 1000
    assert ptq_io.CallReader(tmp_path, "m", device="meta")[0][1]["mask"].stride(2) == 0


@torch.no_grad()
def test_gaps_and_user_dicts_are_kept(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(100, 37).bfloat16())
    inputs = torch.randn(3, 9, 100).bfloat16()[:, 1:]
    with ptq_io.record_calls(model, "0", tmp_path):
        output = model(inputs)
    [[replayed], _] = ptq_io.CallReader(tmp_path, "0")[0]
    assert replayed.stride() == inputs.stride()
    assert_same_bits(model(replayed), output)
    write(tmp_path, m=[collections.UserDict({(1, 2): inputs})])
    [shared] = firsts(ptq_io.CallReader(tmp_path, "m"))
    assert type(shared) is collections.UserDict
    assert_same(shared.data, {(1, 2): inputs})


def test_what_is_alike_is_stored_once_and_what_changed_is_not(tmp_path):
    mask = torch.rand(300, 1000)
    before = mask.clone()
    with ptq_io.CallWriter(tmp_path) as writer:
        for layer in range(10):
            writer.append(f"layers.{layer}", (torch.rand(3),), {"mask": mask.clone()})
        writer.append("last", (), {"mask": mask})
        mask.numpy()[-1, -1] += 1
        writer.append("last", (), {"mask": mask})
    assert 2 * mask.nbytes < data_files(tmp_path)[0].stat().st_size < 2.01 * mask.nbytes
    assert_same(
        [kwargs["mask"] for _, kwargs in ptq_io.CallReader(tmp_path, "last")], [before, mask]
    )


def test_tensors_with_one_checksum_stay_apart(tmp_path):
    # Any bytes that are followed by their own CRC have the same CRC.
    twins = [text + zlib.crc32(text).to_bytes(4, "little") for text in (b"left", b"more")]
    assert zlib.crc32(twins[0]) == zlib.crc32(twins[1])
    values = [torch.tensor(list(twin), dtype=torch.uint8) for twin in twins]
    write(tmp_path, m=values)
    assert_same(firsts(ptq_io.CallReader(tmp_path, "m")), values)


def test_a_cache_is_an_error_that_says_what_to_do(tmp_path):
    model = tiny()
    with (
        pytest.raises(
            tensorhaul.UnsupportedError, match=r"layers\.0.*'past_key_values'.*use_cache=False"
        ),
        ptq_io.record_calls(model, "model.layers.*", tmp_path / "calls"),
    ):
        model(torch.ones(1, 3, dtype=torch.long))
    assert list(tmp_path.iterdir()) == []
    assert not model.model.layers[0]._forward_pre_hooks


@pytest.mark.parametrize(
    "value",
    [
        len,
        torch.ones(2).to_sparse(),
        torch.ones(1, device="meta"),
        {"__tensor__": 0},
        np.array([None]),
    ],
)
def test_other_objects_are_refused_by_name_and_the_writer_goes_on(tmp_path, value):
    with ptq_io.CallWriter(tmp_path) as writer:
        with pytest.raises(tensorhaul.UnsupportedError, match=r"'m': argument 'extra'\[1\]"):
            writer.append("m", (), {"extra": [0, value]})
        writer.append("m", (1,))
    assert firsts(ptq_io.CallReader(tmp_path, "m")) == [1]


def test_patterns_that_catch_nothing(tmp_path):
    model = torch.nn.ModuleDict({"used": torch.nn.ReLU(), "idle": torch.nn.ReLU()})
    with pytest.raises(ValueError, match=r"'usde' matches no module.*'used'"):
        ptq_io.record_calls(model, ["used", "usde"], tmp_path).__enter__()
    write(tmp_path, idle=[1])
    with (
        pytest.raises(ValueError, match="no call reached"),
        ptq_io.record_calls(model, "*", tmp_path),
    ):
        pass
    assert len(ptq_io.CallReader(tmp_path, "idle")) == 1
    with (
        pytest.warns(UserWarning, match="never called: 'idle'") as caught,
        ptq_io.record_calls(model, "*", tmp_path),
    ):
        model.used(torch.ones(1))
    assert [warning.filename for warning in caught] == [__file__]
    assert list(ptq_io.CallReader(tmp_path, "idle")) == []
    with pytest.raises(
        FileNotFoundError, match=r"no calls of module 'x'; it has those of 'idle', 'used'"
    ):
        ptq_io.CallReader(tmp_path, "x")


def test_a_replay_runs_the_modules_other_hooks_once(tmp_path):
    model = torch.nn.Sequential(torch.nn.Identity())
    model[0].register_forward_pre_hook(lambda _, args: args[0] * 2)
    with ptq_io.record_calls(model, "0", tmp_path):
        output = model(torch.ones(2))
    assert_same_bits(model[0](*ptq_io.CallReader(tmp_path, "0")[0][0]), output)


def test_recording_again_replaces_only_those_modules(tmp_path):
    (tmp_path / "notes").write_text("mine")
    write(tmp_path, a=[1], b=[2])
    old = ptq_io.CallReader(tmp_path, "a")
    write(tmp_path, a=[3])
    assert [firsts(ptq_io.CallReader(tmp_path, name)) for name in "ab"] == [[3], [2]]
    write(tmp_path, b=[4])
    assert len(data_files(tmp_path)) == 2
    assert (firsts(old), (tmp_path / "notes").read_text()) == ([1], "mine")
    with pytest.raises(tensorhaul.CorruptError, match="recorded anew"):
        pickle.loads(pickle.dumps(old))


def test_a_killed_recording_leaves_the_old_one(tmp_path):
    write(tmp_path / "calls", m=[1])
    script = "import os; from tensorhaul import ptq_io; w = ptq_io.CallWriter('calls');"
    subprocess.run(
        [sys.executable, "-c", script + "w.append('m', (2,)); os._exit(0)"],
        cwd=tmp_path,
        check=True,
    )
    assert firsts(ptq_io.CallReader(tmp_path / "calls", "m")) == [1]
    write(tmp_path / "calls", m=[3])
    assert os.listdir(tmp_path) == ["calls"]


@torch.no_grad()
@pytest.mark.parametrize("order", [1, -1])
def test_both_recorders_share_a_folder(tmp_path, order):
    model = torch.nn.Sequential(torch.nn.Identity())
    folder = tmp_path / "calibration"
    outer, inner = [
        ptq_io.record_inputs(model, {"0": ("mlp", 0)}, folder),
        ptq_io.record_calls(model, "0", folder),
    ][::order]
    with outer, inner:
        model(torch.ones(2, 3))
    assert (
        len(ptq_io.CallReader(folder, "0")),
        len(ptq_io.ActivationReader(folder, "mlp", 0)),
    ) == (1, 2)
    assert len(os.listdir(folder)) == 3


def test_every_changed_or_lost_byte_is_noticed(tmp_path):
    write(tmp_path, m=[torch.rand(3, 2)])
    [data] = data_files(tmp_path)
    whole = data.read_bytes()
    for at in range(len(whole)):
        for damaged in whole[:at], whole[:at] + bytes([whole[at] ^ 4]) + whole[at + 1 :]:
            data.write_bytes(damaged)
            with pytest.raises(tensorhaul.CorruptError, match=data.name):
                list(ptq_io.CallReader(tmp_path, "m"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"data": "../other"}, "not an index"),
        ({"version": 2}, "newer tensorhaul"),
        ({"calls": [[0, 10**9, 0]]}, "call 0 does not lie within"),
    ],
)
def test_a_wrong_index_is_refused(tmp_path, change, words):
    write(tmp_path, m=[1])
    index = tmp_path / "calls-m.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises(tensorhaul.Error, match=words):
        ptq_io.CallReader(tmp_path, "m")


@pytest.mark.parametrize("read_ahead", [True, False])
def test_it_is_a_sequence(tmp_path, read_ahead):
    write(tmp_path, m=range(5))
    calls = ptq_io.CallReader(tmp_path, "m", read_ahead=read_ahead)
    assert (calls[-1], firsts(reversed(calls))) == (((4,), {}), [4, 3, 2, 1, 0])
    assert firsts(calls[1:][torch.tensor([3, 0, -2])]) == [4, 1, 3]
    assert firsts(calls[:0]) == []
    with pytest.raises(IndexError, match="5 calls"):
        calls[5]


@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.filterwarnings("ignore")
def test_the_readers_work_in_a_data_loaders_workers(tmp_path, monkeypatch, start):
    values = [torch.rand(rows, 3) for rows in (2, 5, 1)]
    monkeypatch.chdir(tmp_path)
    write("calls", m=values)
    ptq_io.save_ptq_inps({"m_out": values}, "m", "mlp", 0, "calls")
    calls, rows = ptq_io.CallReader("calls", "m"), ptq_io.ActivationReader("calls", "mlp", 0)
    passes = iter(calls), rows.batches(1)
    list(map(next, passes))
    monkeypatch.chdir("/")
    both = torch.utils.data.ConcatDataset([calls, rows])
    loaded = list(DataLoader(both, None, num_workers=1, multiprocessing_context=start))
    assert_same(firsts(loaded[:3]), values)
    assert_same_bits(torch.stack(loaded[3:]), torch.cat(values))


def test_iterating_over_rows_checks_the_checksum(tmp_path):
    ptq_io.save_ptq_inps({"m_out": [torch.ones(4, 9)]}, "m", "mlp", 0, tmp_path)
    [file] = tmp_path.iterdir()
    file.write_bytes(file.read_bytes().replace(b"\x80\x3f", b"\x80\x4f", 1))
    with pytest.raises(tensorhaul.CorruptError):
        list(ptq_io.ActivationReader(tmp_path, "mlp", 0))


def test_a_pickled_activation_reader_notices_a_new_file(tmp_path):
    ptq_io.save_ptq_inps({"m_out": [torch.ones(2)]}, "m", "mlp", 0, tmp_path)
    pickled = pickle.dumps(ptq_io.ActivationReader(tmp_path, "mlp", 0))
    ptq_io.save_ptq_inps({"m_out": [torch.zeros(2)]}, "m", "mlp", 0, tmp_path)
    with pytest.raises(tensorhaul.CorruptError, match="has been replaced"):
        pickle.loads(pickled)


@torch.no_grad()
def test_record_inputs_warns_of_each_tensor_that_it_drops(tmp_path):
    tokens = torch.ones(1, 3, dtype=torch.long)
    t5, llama = tiny("T5ForConditionalGeneration"), tiny()
    with (
        pytest.warns(UserWarning, match=r"'position_bias' of 'encoder.block.1'.*record_calls"),
        ptq_io.record_inputs(t5, {"encoder.block.1": ("attn", 1)}, tmp_path, save_kwargs=True),
    ):
        t5.encoder(tokens)
    targets = {"model.layers.0.self_attn": ("attn", 0), "model.layers.0.mlp": ("mlp", 0)}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with ptq_io.record_inputs(llama, targets, tmp_path, save_kwargs=True):
            llama(tokens, use_cache=False)
    cache = llama(tokens).past_key_values
    with (
        pytest.warns(UserWarning, match="'past_key_values'"),
        ptq_io.record_inputs(llama, targets, tmp_path, save_kwargs=True),
    ):
        llama(tokens, past_key_values=cache)
    with (
        pytest.warns(UserWarning, match="'position_(ids|embeddings)'"),
        ptq_io.record_inputs(llama, {"model.layers.0": ("layer", 0)}, tmp_path, save_kwargs=True),
    ):
        llama(tokens, use_cache=False)


@torch.no_grad()
def test_the_guides_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/activations.md").read_text(), re.DOTALL
    )
    names = {"torch": torch, "model": tiny(), "batches": list(random_batches())}
    exec("\n".join(examples), names)
    assert_same_bits(
        firsts(ptq_io.CallReader("calibration", "model.layers.1"))[-1], names["output"]
    )


def test_the_kept_recording_opens():
    mask = torch.tensor([[True, False]]).expand(3, 2)
    hidden = torch.arange(6.0).reshape(2, 3).t().bfloat16()
    expected = [((hidden,), {"mask": mask, "scale": 0.5}), ((hidden[:1], None), {"mask": mask})]
    for name in "layers.0", "layers.1":
        assert_same(list(ptq_io.CallReader(ROOT / "tests/data/calls-v1", name)), expected)
