"""Input past a limit is refused quickly, and cost within the limits is linear.

Time is CPU time, which a busy machine does not change.
"""

import io
import json
import pickle
import resource
import shutil
import struct
import subprocess
import time
import zipfile
from typing import NamedTuple

import pytest
import torch
import zstandard
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

import tensorhaul
from support import cli
from tensorhaul import serial_utils

MB = 1_000_000


class Run(NamedTuple):
    status: int
    message: str
    seconds: float
    memory: int


def run(*arguments, capped=False):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (512 * MB, 512 * MB))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))

    done = subprocess.run(
        ["/usr/bin/time", "-f", "%U %S %M", "tensorhaul", *map(str, arguments)],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=cap if capped else None,
    )
    *message, figures = done.stderr.splitlines()
    user, system, kibibytes = map(float, figures.split())
    return Run(done.returncode, "\n".join(message), user + system, int(kibibytes) * 1024)


def write(path, start, size=None, end=b""):
    """What lies between `start` and `end` is a hole, which takes no disk."""
    with path.open("wb") as file:
        file.write(start)
        if size is not None:
            file.truncate(size)
            file.seek(size - len(end))
            file.write(end)
    return path


def write_safetensors(path, tensors, metadata=None):
    """Tensors of zeros, from (name, dtype, shape, bytes)."""
    header, end = {"__metadata__": metadata}, 0
    for name, dtype, shape, size in tensors:
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [end, end + size]}
        end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    return write(path, struct.pack("<Q", len(text)) + text, 8 + len(text) + end)


def model_with(folder, name, text, size=None):
    shard = "a.safetensors" if "index" in name else "model.safetensors"
    write_safetensors(folder / shard, [("a", "U8", [1], 1)])
    write(folder / name, text, size)
    return folder


def archive(opcodes, compression=zipfile.ZIP_STORED, storage=b"\0"):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", compression) as file:
        file.writestr("a/data.pkl", b"\x80\x02" + opcodes + b".")
        file.writestr("a/data/0", storage)
    return out.getvalue()


def pickled(folder, opcodes, **options):
    return write(folder / "a.pt", archive(opcodes, **options))


def restated(folder, opcodes, record, size, **options):
    """A deflated archive whose directory gives another size for one record."""
    file = bytearray(archive(opcodes, zipfile.ZIP_DEFLATED, **options))
    struct.pack_into("<I", file, file.rindex(record) - 22, size)
    return write(folder / "a.pt", file)


def zip64(folder, records, directory_bytes):
    end = struct.pack("<4s28xQQQ", b"PK\6\6", records, directory_bytes, 4)
    end += struct.pack("<4s4xQ4x4s18x", b"PK\6\7", 4 + directory_bytes, b"PK\5\6")
    return write(folder / "a.pt", b"PK\3\4", 4 + directory_bytes + len(end), end)


def value(plain):
    return pickle.dumps(plain, protocol=2)[2:-1]


def string(text):
    return b"X" + struct.pack("<I", len(text)) + text.encode()


def record(**fields):
    return b"}(" + b"".join(string(key) + item for key, item in fields.items()) + b"u"


def instance(name, **fields):
    return b"ctorch\n" + name + b"\n)\x81" + record(**fields) + b"b"


def repeated(opcodes, count):
    """A list of one value many times over, at one byte for each."""
    return b"](" + opcodes + b"2" * (count - 1) + b"e"


def tensor(shape=(1,), bits=b""):
    storage = b"(" + string("storage") + b"ctorch\nByteStorage\n" + string("0") + b"NK\1tQ"
    view = b"K\0" + value(shape) + value((0,) * len(shape))
    return b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + view + b"\x89N" + bits + b"tR"


def distributed(kind, shape, state):
    return (
        b"ctorch._tensor\n_rebuild_from_type_v2\n(Nctorch.distributed.tensor\n%s\n"
        b"(Nctorch\nuint8\n%st%stR" % (kind, value(shape), state)
    )


def strided_dtensor(shape, local_shape, ranks, cuts):
    """`cuts` are (dimension, split factor), each over a mesh axis of `ranks`."""
    placements = [instance(b"_StridedShard", dim=value(d), split_factor=value(f)) for d, f in cuts]
    layout = instance(b"Layout", shape=value((ranks,) * len(cuts)))
    mesh = record(_layout=layout, _coordinate_on_dim=value((0,) * len(cuts)))
    spec = record(mesh=mesh, placements=b"(" + b"".join(placements) + b"t")
    return distributed(b"DTensor", shape, record(_spec=spec, _local_tensor=tensor(local_shape)))


def doubling(levels):
    return b"K\0" + b"2\x86" * levels


def write_dcp(folder, entries, places, data, paths=None):
    metadata = dcp.Metadata(entries, planner_data=paths, storage_data=places)
    write(folder / ".metadata", pickle.dumps(metadata))
    write(folder / "data", data)
    return folder


def dcp_values(folder, item, count, shared=False, transforms=None):
    names = [f"v{i}" for i in range(count)]
    places = {
        dcp.MetadataIndex(name): _StorageInfo(
            "data", 0 if shared else i * len(item), len(item), transforms
        )
        for i, name in enumerate(names)
    }
    entries = dict.fromkeys(names, dcp.BytesStorageMetadata())
    return write_dcp(folder, entries, places, item * (1 if shared else count))


def zstd_values(folder, megabytes, count):
    item = zstandard.compress(b"\x80\x02N." + bytes(MB)) + zstandard.compress(bytes(MB)) * megabytes
    return dcp_values(folder, item, count, transforms=["stream.zstd/1"])


def rank_file_in_pieces(folder):
    place = {"shape": [2050, 2050], "intervals": [[[2 * i, 2 * i + 1] for i in range(1025)]] * 2}
    record = {"version": 1, "mesh": [1], "rank": 0, "tensors": {"a": place}}
    write_safetensors(
        folder / "rank-00000-of-00001.safetensors",
        [("a", "U8", [1025, 1025], 1025**2)],
        {"tensorhaul.shard": json.dumps(record)},
    )
    return folder


def repeated_shard(folder):
    place = record(shard_offsets=value((0,)), shard_sizes=value((1,)))
    shards = repeated(record(tensor=tensor(), metadata=place), 200_000)
    return pickled(folder, distributed(b"ShardedTensor", (1,), shards + b"\x85"))


INDEX = "model.safetensors.index.json"

# What the message says, and how to make the input in a folder.
PAST_A_LIMIT = {
    "safetensors-header": (
        "the limit is 100000000",
        lambda f: write(f / "a", struct.pack("<Q", 100 * MB + 1) + b"{", 200 * MB),
    ),
    "safetensors-rank": (
        "at most 64",
        lambda f: write_safetensors(f / "a", [("a", "U8", [1] * 65, 1)]),
    ),
    "safetensors-tensor-size": (
        "does not fit its bytes",
        lambda f: write_safetensors(f / "a", [("a", "U8", [2**32, 2**32], 0)]),
    ),
    "index-size": ("256000000", lambda f: model_with(f, INDEX, b"{", 256 * MB + 1)),
    "index-tensors": (
        "limit of 4000000 tensors",
        lambda f: model_with(f, INDEX, b'{"weight_map":{' + b'"a":"b",' * 4 * MB + b'"a":"b"}}'),
    ),
    "config-size": ("256000000", lambda f: model_with(f, "config.json", b"{", 256 * MB + 1)),
    "config-values": (
        "limit of 4000000 tensors or values",
        lambda f: model_with(f, "config.json", b'{"a":[' + b"0," * 20 * MB + b"0]}"),
    ),
    "config-depth": (
        "limit of 200",
        lambda f: model_with(f, "config.json", b'{"a":' + b"[" * MB + b"]" * MB + b"}"),
    ),
    "quantization-file-size": (
        "64000000",
        lambda f: model_with(f, "quantize_config.json", b"{", 64 * MB + 1),
    ),
    "rank-file-pieces": ("limit of 1048576 pieces", rank_file_in_pieces),
    "zip-directory": ("the limit is 1073741824", lambda f: zip64(f, 1, 2**30 + 1)),
    "zip-records": ("the limit is 4000100", lambda f: zip64(f, 4_000_101, 2**30)),
    "zip-deflated-pickle": (
        "limit of 100 times its size",
        lambda f: pickled(f, b"]" * 20 * MB, compression=zipfile.ZIP_DEFLATED),
    ),
    "zip-impossible-size": (
        "two sizes of record",
        lambda f: restated(f, b"N", b"a/data.pkl", 2**31),
    ),
    "zip-understated-size": (
        "expands to over 1 bytes",
        lambda f: restated(f, tensor(), b"a/data/0", 1, storage=bytes(20 * MB)),
    ),
    "pickle-size": (
        "limit of 2147483648",
        lambda f: write(f / "a.pt", b"\x80\x04\x8e" + struct.pack("<Q", 2**31), 2**32),
    ),
    "pickle-nesting": ("limit of 10000", lambda f: pickled(f, b"N" + b"\x85" * MB)),
    "pickle-marks": ("limit of 10000", lambda f: pickled(f, b"(" * MB)),
    "pickle-tree-depth": ("limit of 400", lambda f: pickled(f, b"N" + b"\x85" * 401)),
    "pickle-rank": ("no valid shape", lambda f: pickled(f, tensor((1,) * 65))),
    "pickle-tensor-name": ("limit of 4096", lambda f: pickled(f, record(**{"a" * 4097: tensor()}))),
    "pickle-class-name": ("limit of 4096", lambda f: pickled(f, b"ca\n" + b"b" * 4096 + b"\n")),
    "pickle-expansion": ("expands", lambda f: pickled(f, doubling(60))),
    "pickle-expansion-of-tensors": ("expands", lambda f: pickled(f, tensor() + b"2\x86" * 60)),
    "pickle-expansion-of-names": (
        "expands",
        lambda f: pickled(f, record(**{"a" * 4000: tensor() + b"2\x86" * 15})),
    ),
    "pickle-expansion-of-copies": (
        "expands",
        lambda f: pickled(
            f, b"cbuiltins\nset\nq\0" + repeated(b"N", MB) + b"\x85q\1" + b"h\0h\1R" * 1000
        ),
    ),
    "pickle-expansion-of-states": (
        "expands",
        lambda f: pickled(
            f, repeated(b"ccollections\nOrderedDict\n)R" + repeated(b"N", 10**5) + b"b", 10**5)
        ),
    ),
    "dtensor-pieces": (
        "over 65536 pieces",
        lambda f: pickled(f, strided_dtensor((600, 600), (300, 300), 2, [(0, 300), (1, 300)])),
    ),
    "dtensor-expansion": (
        "expands",
        lambda f: pickled(
            f, repeated(strided_dtensor((2**20,), (2**20,), 1, [(0, 2**16)] * 64), 10_000)
        ),
    ),
    "sharded-tensor-repeats": ("list of shards", repeated_shard),
    "dcp-metadata-size": (
        "limit for a pickle is 2147483648",
        lambda f: write(f / ".metadata", b"\x80\x04", 2**31 + 1),
    ),
    "dcp-overlapping-values": (
        "values overlap",
        lambda f: dcp_values(f, archive(value("a" * MB)), 1000, shared=True),
    ),
    "dcp-expansion": ("expands", lambda f: dcp_values(f, archive(doubling(17)), 1000)),
    "dcp-zstd-value": ("expands to over", lambda f: zstd_values(f, 4000, 1)),
    "dcp-zstd-values": ("expands to over", lambda f: zstd_values(f, 50, 1000)),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT)
def test_input_past_a_limit_is_refused_in_a_second_and_512_mb(tmp_path, limit):
    words, make = PAST_A_LIMIT[limit]
    result = run("convert", make(tmp_path), tmp_path / "out.pt", "--dequantize", capped=True)
    assert result.status == 2, result.message
    assert words in result.message
    assert tmp_path.name in result.message
    assert result.seconds < 1


def test_input_at_a_limit_is_read(tmp_path):
    path = write_safetensors(tmp_path / "a", [("a", "U8", [1] * 64, 1)])
    assert len(tensorhaul.open(path)["a"].shape) == 64
    assert list(tensorhaul.open(pickled(tmp_path, record(**{"a" * 4096: tensor()})))) == [
        "a" * 4096
    ]
    path = pickled(tmp_path, value("a" * 4 * MB), compression=zipfile.ZIP_DEFLATED)
    assert tensorhaul.load(path) == "a" * 4 * MB
    (tmp_path / "model").mkdir()
    config = b'{"commas": "\\"' + b"," * 4 * MB + b'", "a":' + b"[" * 200 + b"]" * 200 + b"}"
    cli("verify", model_with(tmp_path / "model", "config.json", config))


def test_a_large_dict_is_not_searched_for_each_use(tmp_path):
    bits = b"}(" + string("neg") + b"\x88" + b"NN" * 200_000 + b"u"
    path = pickled(tmp_path, repeated(tensor(bits=bits), 20_000), storage=b"\1")
    result = run("inspect", path, capped=True)
    assert result.status == 0, result.message
    assert result.seconds < 1
    assert tensorhaul.open(path)["19999"][...].item() == 255


def test_a_dcp_list_cannot_be_all_gaps(tmp_path):
    item, names = archive(b"N"), [f"v{i}.60000" for i in range(1000)]
    places = {
        dcp.MetadataIndex(name): _StorageInfo("data", i * len(item), len(item))
        for i, name in enumerate(names)
    }
    paths = {name: (name.split(".")[0], 60_000) for name in names}
    entries = dict.fromkeys(names, dcp.BytesStorageMetadata())
    result = run("inspect", write_dcp(tmp_path, entries, places, item * 1000, paths), capped=True)
    assert result.status == 0, result.message
    assert result.seconds < 1


def packed(head):
    return struct.pack("<III", 1, 12, len(head)) + head


def packed_pickle(opcodes):
    return packed(b"\xc9" + struct.pack(">Ib", len(opcodes) + 3, 3) + b"\x80\x02" + opcodes + b".")


PAST_A_LIMIT_OF_BUFFERS = {
    "frames": ("the table ends", lambda: b"\xff" * MB),
    "depth": ("limit of 1000", lambda: packed(b"\x91" * MB + b"\1")),
    "list-length": ("truncated", lambda: packed(b"\xdd\xff\xff\xff\xff")),
    "lengths-of-nested-maps": ("truncated", lambda: packed(b"\xdf\0\6\0\0" * 200_000)),
    "rank": ("not described", lambda: packed_pickle(value(("uint8", (1,) * 65, 1)))),
    "pickle-nesting": ("limit of 10000", lambda: packed_pickle(b"N" + b"\x85" * MB)),
}


@pytest.mark.parametrize("limit", PAST_A_LIMIT_OF_BUFFERS)
def test_a_buffer_past_a_limit_is_refused_in_a_second_and_512_mb(limit):
    words, make = PAST_A_LIMIT_OF_BUFFERS[limit]
    buffer = make()
    # No command takes a buffer, so the cap is on what this process may add.
    with open("/proc/self/statm") as pages:
        mapped = int(pages.read().split()[0]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_AS)
    start = time.thread_time()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + 512 * MB, before[1]))
    try:
        with pytest.raises(tensorhaul.Error, match=words):
            serial_utils.batch_decode_from([buffer])
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert time.thread_time() - start < 1


def many_tensors(folder, count):
    tensors = ((f"layers.{i // 1000}.experts.{i % 1000}.w", "U8", [2], 2) for i in range(count))
    return write_safetensors(folder / "model.safetensors", tensors)


def many_chunks(folder, count):
    """One tensor, in a grid with 100 columns of chunks."""
    out = io.BytesIO()
    torch.save(torch.ones(2, 2), out)
    item = out.getvalue()
    origins = [torch.Size([i // 100 * 2, i % 100 * 2]) for i in range(count)]
    entry = dcp.TensorStorageMetadata(
        dcp.TensorProperties(torch.float32),
        torch.Size([count // 50, 200]),
        [dcp.ChunkStorageMetadata(origin, torch.Size([2, 2])) for origin in origins],
    )
    places = {
        dcp.MetadataIndex("w", origin): _StorageInfo("data", i * len(item), len(item))
        for i, origin in enumerate(origins)
    }
    return write_dcp(folder, {"w": entry}, places, item * count)


def many_listed_modules(tensors, make_config):
    """The quantization config names each module."""

    def make(folder, count):
        modules = [f"layers.{i}" for i in range(count)]
        stored = ((f"{module}.{name}", *rest) for module in modules for name, *rest in tensors)
        write_safetensors(folder / "model.safetensors", stored)
        config = {"quantization_config": make_config(modules)}
        return write(folder / "config.json", json.dumps(config).encode()).parent

    return make


def compressed_tensors_config(modules):
    groups = {
        "a": {"targets": modules[::2], "weights": {"strategy": "channel"}},
        "b": {"targets": modules[1::2], "weights": {"group_size": 2}},
    }
    return {"quant_method": "compressed-tensors", "config_groups": groups}


def gptq_config(modules):
    dynamic = {f"+:{module}": {"bits": 8} for module in modules}
    return {"quant_method": "gptq", "bits": 4, "group_size": 8, "dynamic": dynamic}


INT8 = [("weight", "I8", [1, 2], 2), ("weight_scale", "F32", [1, 1], 4)]
GPTQ = [("qweight", "I32", [1, 8], 32), ("qzeros", "I32", [1, 1], 4), ("scales", "F16", [1, 8], 16)]

# Ten times the usual size, how to make an input of any size, and the format to convert it to.
LARGE = {
    "safetensors-tensors": (MB, many_tensors, "safetensors"),
    "torch-tensors": (MB, many_tensors, "torch"),
    # A million would take 7 GB, since DCP has an archive and much metadata for each.
    "dcp-tensors": (200_000, many_tensors, "dcp"),
    "dcp-chunks": (100_000, many_chunks, "safetensors"),
    "compressed-tensors-modules": (
        100_000,
        many_listed_modules(INT8, compressed_tensors_config),
        "safetensors",
    ),
    "gptq-modules": (100_000, many_listed_modules(GPTQ, gptq_config), "safetensors"),
}


@pytest.mark.full
@pytest.mark.parametrize("case", LARGE)
def test_time_and_memory_grow_linearly(tmp_path, case):
    """`pytest -s` shows the figures."""
    count, make, kind = LARGE[case]
    runs = {"convert": [], "verify": []}
    for size in count // 10, count:
        folder = tmp_path / str(size)
        (folder / "in").mkdir(parents=True)
        out = folder / ("out.pt" if kind == "torch" else "out")
        source = make(folder / "in", size)
        runs["convert"].append(run("convert", source, out, "--dequantize", "--to", kind))
        runs["verify"].append(run("verify", out))
        shutil.rmtree(folder)
    for command, (usual, large) in runs.items():
        assert (usual.status, large.status) == (0, 0), usual.message + large.message
        print(case, command, *(f"{r.seconds:.2f} s, {r.memory // MB} MB;" for r in (usual, large)))
        # Quadratic growth would give 100. The room above 10 is for sorting, the caches, and the
        # clock's ticks.
        assert large.seconds < 25 * (usual.seconds + 0.02)
        assert large.memory < 13 * usual.memory
