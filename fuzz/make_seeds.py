"""Rewrites fuzz/seeds with each format's real writer, in the layouts that targets.cc describes.

Run it in the tests' environment: `PYTHONPATH=tests/python python fuzz/make_seeds.py`.
With the argument `remote`, it rewrites only that target's, whose layouts are in remote.cc.
"""

import argparse
import collections
import io
import json
import os
import pickle
import re
import shutil
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.placement_types import _StridedShard

from support import ROOT, quantized, raw_bytes, schemes
from support.transfer_queue import original as serial_utils

SEEDS = ROOT / "fuzz" / "seeds"
DATA = ROOT / "tests" / "data"


def write(target: str, name: str, *parts: bytes) -> None:
    (SEEDS / target).mkdir(parents=True, exist_ok=True)
    (SEEDS / target / re.sub(r"\W+", "-", name)).write_bytes(b"\n@@@\n".join(parts))


def saved(tree: object, legacy: bool = False, protocol: int = 2) -> bytes:
    out = io.BytesIO()
    torch.save(tree, out, _use_new_zipfile_serialization=not legacy, pickle_protocol=protocol)
    return out.getvalue()


def header_and_data(file: bytes) -> tuple[bytes, bytes]:
    end = 8 + int.from_bytes(file[:8], "little")
    return file[8:end], file[end:]


def safetensors_seeds() -> None:
    tensors = {"a": torch.rand(2, 3), "b": torch.tensor(True), "c": torch.zeros(0, 2).half()}
    tensors["d"] = torch.ones(2, 2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    file = safetensors.torch.save(tensors, {"format": "pt"})
    write("safetensors", "whole", file)
    write("safetensors", "dtypes", *header_and_data(file))
    file = (DATA / "safetensors-v1" / "quantized.safetensors").read_bytes()
    write("safetensors", "quantized", *header_and_data(file))
    ranks = sorted((DATA / "sharded-v1").iterdir())
    write("safetensors", "ranks", *(p for r in ranks for p in header_and_data(r.read_bytes())))


def rezipped(file: bytes, zip64: bool) -> bytes:
    out = io.BytesIO()
    limit = zipfile.ZIP64_LIMIT
    zipfile.ZIP64_LIMIT = 16 if zip64 else limit
    with zipfile.ZipFile(io.BytesIO(file)) as old, zipfile.ZipFile(out, "w") as new:
        new.comment = b"comment"
        for name in old.namelist():
            content = b"big" if name.endswith("byteorder") else old.read(name)
            new.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    zipfile.ZIP64_LIMIT = limit
    return out.getvalue()


def without_checksums(file: bytes) -> bytes:
    """An edit would otherwise stop at them."""
    return re.sub(rb"(?s)(PK\x01\x02.{12}).{4}", rb"\1\0\0\0\0", file)


def torch_seeds() -> None:
    base = torch.rand(3, 4)
    views = {"a": base, "t": base.T, "e": base[1].expand(2, 4), "c": torch.tensor([1j]).conj()}
    write("zip", "stored", without_checksums(saved(views | {"f": base.to(torch.float8_e5m2)})))
    write("zip", "deflated", without_checksums(rezipped(saved(views), zip64=False)))
    write("zip", "zip64", rezipped(saved(base), zip64=True))
    write("zip", "ours", (DATA / "torch-v1.pt").read_bytes())
    for name in "current", "early":
        file = (DATA / f"quantization/torchao/{name}.pt").read_bytes()
        write("zip", f"torchao {name}", without_checksums(file))

    cycle = [base]
    cycle.append(argparse.Namespace(cycle=cycle))
    marked = torch.ones(2)
    marked.note = "attribute"
    values = [None, True, -1, 2**40, 2**70, 0.5, "é", b"\xff", bytearray(b"a"), {1}, frozenset([2])]
    trees = {
        "views": views,
        "module": torch.nn.Linear(2, 1),
        "values": {(1, 2): values, 1.5: collections.Counter("ab"), None: cycle, 3: marked},
        "unreadable": [
            base.to_sparse(),
            base.to_sparse_csr(),
            base.to("meta"),
            torch.quantize_per_tensor(base, 0.1, 0, torch.qint8),
            torch.nested.nested_tensor([base[0], base[1, :2]]),
        ],
    }
    for name, tree in trees.items():
        write("pickle", name, saved(tree, legacy=True))
    write("pickle", "embedded", pickle.dumps({"a": base, "b": values}, protocol=5))


def rank_main(rank: int) -> None:
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{Path.cwd()}/store", rank=rank, world_size=2)
    line, grid = init_device_mesh("cpu", (2,)), init_device_mesh("cpu", (1, 2))
    whole = torch.arange(12.0).reshape(3, 4)
    tree = {"a": distribute_tensor(whole, grid, [Replicate(), Shard(0)]), "b": whole}
    dcp.save(tree, checkpoint_id="chunks")
    dcp.save(tree | {"step": rank}, checkpoint_id="rank-local", use_collectives=False)
    dcp.save(tree, storage_writer=dcp.HuggingFaceStorageWriter("pieces", save_distributed=True))
    part = sharded_tensor.Shard.from_tensor_and_offsets(whole[:1].clone(), [rank, 0], rank)
    trees = {
        "dtensor": tree,
        "strided": distribute_tensor(whole, line, [_StridedShard(1, split_factor=2)]),
        "sharded": sharded_tensor.init_from_local_shards([part], 2, 4),
    }
    for name, value in trees.items():
        Path(f"{name}-{rank}.pt").write_bytes(saved(value, legacy=True))
    dist.barrier()
    dist.destroy_process_group()


def distributed_seeds() -> None:
    def read(*paths: str) -> list[bytes]:
        return [without_checksums(Path(path).read_bytes()) for path in paths]

    torch.multiprocessing.start_processes(rank_main, nprocs=2, start_method="fork")
    for name in "dtensor", "strided", "sharded":
        write("pickle", name, *read(f"{name}-0.pt", f"{name}-1.pt"))
    piece = min(Path("pieces").rglob("shard-*"))
    write("safetensors", "piece", *header_and_data(piece.read_bytes()))
    files = [f"rank-local/__{rank}{end}" for rank in (0, 1) for end in (".metadata", "_0.distcp")]
    write("dcp", "rank-local", *read(*files))
    # Both ranks' chunks are listed twice, as if each rank had saved all.
    files = [f"chunks/{name}" for rank in (0, 1) for name in (".metadata", f"__{rank}_0.distcp")]
    write("dcp", "chunks", *read(*files))
    tree = {"a": {"b": [torch.rand(2, 3), torch.zeros(0)]}, "step": (1, torch.ones(1))}
    for name, options in {
        "nested": {},
        "zstd": {"_extensions": [ZStandard()]},
        "safetensors": {"serialization_format": SerializationFormat.SAFETENSORS},
    }.items():
        dcp.save(tree, storage_writer=dcp.FileSystemWriter(name, **options), no_dist=True)
        write("dcp", name, *read(f"{name}/.metadata", f"{name}/__0_0.distcp"))


def declared(name: str, tensor: torch.Tensor) -> bytes:
    words = [name, str(tensor.dtype).removeprefix("torch."), *map(str, tensor.shape)]
    is_text = "quant_state" in name or name.endswith("comfy_quant")
    return (
        " ".join(words).encode()
        + b"\n"
        + raw_bytes(tensor).numpy().tobytes()[: 500 if is_text else 24]
    )


def quantization_seeds() -> None:
    makers = quantized.CASES | schemes.SCHEME_CASES | schemes.BARE_CASES
    cases = {name: make() for name, make in makers.items()}
    for name, case in cases.items():
        if "many tiles" in name:
            continue
        config = json.dumps(case.model | {"quantization_config": case.quantization}).encode()
        write("quantization", name, config, *(declared(*item) for item in case.tensors.items()))
    for name in "comfy-e4m3", "comfy-e5m2", "modelopt-mxfp8":
        with safetensors.safe_open(DATA / "quantization" / f"{name}.safetensors", "pt") as file:
            metadata, names = dict(file.metadata() or {}), file.keys()
            config = f'{{"quantization_config": {metadata.pop("config", "null")}}}'
            parts = [declared(n, file.get_tensor(n)) for n in names if "expected" not in n]
        parts += [f"{key}\n{value}".encode() for key, value in metadata.items()]
        write("quantization", name, config.encode(), *parts)
    with safetensors.safe_open(DATA / "quantization/torchao/current.safetensors", "pt") as file:
        notes, names = file.metadata(), file.keys()
        for module in "fp8_experts", "int4", "int8_asymmetric":
            parts = [declared(n, file.get_tensor(n)) for n in names if n.startswith(f"{module}.")]
            note = f"{module}.weight\n{notes[f'{module}.weight']}".encode()
            write("quantization", f"torchao {module}", b"{}", note, *parts)
    write(
        "quantization",
        "utf-16",
        json.dumps({"é": [float("inf")]}, ensure_ascii=False).encode("utf-16"),
    )


def folder_seeds() -> None:
    """The few keys that are read of DeepSpeed's files and Meta's, without checksums."""

    def folder(name: str, files: dict[str, object]) -> None:
        write(
            "folder",
            name,
            *(part for key, tree in files.items() for part in (key.encode(), saved(tree, True))),
        )

    shapes = [{"a": torch.Size([3, 3]), "b": torch.Size([])}]
    model = {"module": {"a": torch.ones(3, 3)}, "param_shapes": shapes, "shared_params": {"c": "a"}}
    frozen = {
        "frozen_param_shapes": {"f": torch.Size([3])},
        "frozen_param_fragments": {"f": torch.ones(2)},
    }

    def ranks(kind: str, tree: object) -> dict[str, object]:
        return {f"zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt": tree for rank in range(2)}

    def optimizers(key: str, size: int) -> dict[str, object]:
        state = {"partition_count": 2, key: [torch.ones(size)], "param_alignment_paddings": [[1]]}
        return ranks("optim", {"optimizer_state_dict": state})

    whole = {"mp_rank_00_model_states.pt": model}
    folder("zero2", whole | optimizers("single_partition_of_fp32_groups", 6))
    folder("zero3", ranks("model", model | frozen) | optimizers("fp32_flat_groups", 6))
    folder(
        "universal",
        whole | {"zero/a/fp32.pt": {"param": torch.ones(9)}, "zero/b/fp32.pt": torch.ones(1)},
    )
    piece = dict.fromkeys(
        ["layers.0.attention.wq.weight", "tok_embeddings.weight", "other"], torch.ones(2, 4)
    )
    folder("meta", {f"consolidated.0{rank}.pth": piece for rank in range(2)})
    values = {"step": torch.tensor(7), "args": argparse.Namespace(lr=0.1, betas=(0.9, b"x"))}
    state = b'{"global_step": 7, "epoch": 0.5, "log_history": [{"loss": 2.5}]}'
    run = saved({"model": piece, "best": np.float64(0.5), **values}, True)
    write("folder", "values", b"run.pt", run, b"trainer_state.json", state)


def model_seeds() -> None:
    config = json.dumps(
        {
            "model_type": "llama",
            "architectures": ["LlamaForCausalLM"],
            "vocab_size": 3,
            "hidden_size": 8,
            "num_attention_heads": 2,
        }
    ).encode()
    pieces = [
        {"name": "q.{i}.{n}", "size": "heads", "view": "h (a 2) ... -> (h 2 a) ..."},
        {"name": "v.{i}.{n}", "size": 1},
    ]
    rules = [
        {"from": "w.{n}", "view": "(s head_dim) c -> s head_dim c", "to": pieces},
        {"from": "e", "to": "f", "rows": "vocab_size"},
    ]
    write(
        "model",
        "layout",
        config,
        json.dumps({"rules": rules}).encode(),
        b"w.0 float32 2 12 3\ne bfloat16 4 8",
    )
    lora = {"peft_type": "LORA", "r": 2, "lora_alpha": 1, "alpha_pattern": {"m.*": 3}}
    adapters = {
        "dora": (
            {"use_dora": True},
            "m.base_layer.weight 5 3,m.lora_A.a.weight 2 3,m.lora_B.a.weight 5 2,"
            "m.lora_magnitude_vector.a 5",
        ),
        "experts": (
            {},
            "experts.down_proj 2 5 3,experts.lora_A.weight 4 3,experts.lora_B.weight 5 4",
        ),
        "tokens": (
            {"trainable_token_indices": [2]},
            "embed_tokens.weight 3 8,embed_tokens.trainable_tokens_delta 1 8,"
            "lm_head.modules_to_save.a.weight 4 8",
        ),
    }
    for name, (settings, tensors) in adapters.items():
        lines = "\n".join(line.replace(" ", " float32 ", 1) for line in tensors.split(","))
        write("model", name, config, json.dumps(lora | settings).encode(), lines.encode())


def packed_seeds() -> None:
    parts = [torch.ones(1, 2), torch.ones(2, 2)]
    values = {
        "plain": {"a": [None, True, -1, 2**63, 0.5, "é", b"\0"], 1: {}},
        "tensors": [torch.rand(2, 3), torch.tensor(1).bfloat16(), np.ones(2, ">f4")],
        "nested": torch.nested.nested_tensor(parts, layout=torch.jagged),
        "ragged": torch.nested.nested_tensor_from_jagged(
            torch.ones(2, 3), torch.tensor([0, 1, 3]), jagged_dim=2
        ),
        "strings": np.array(["a", [1]], object),
        "numpy": [np.float16(1), np.datetime64(1, "ms"), np.array(["a"]), np.zeros(1, "M8[s]")],
        "objects": [argparse.Namespace(a=1), len, 1j],
    }
    for name, value in values.items():
        write("packed", name, *map(bytes, serial_utils.encode(value)), b"")
    write("packed", "buffer", (DATA / "packed-v1.bin").read_bytes())


def calls_seeds() -> None:
    index = (DATA / "calls-v1/calls-layers.0.json").read_bytes()
    fields = json.loads(index)
    data = (DATA / "calls-v1" / fields["data"]).read_bytes()
    for number, (offset, size, _) in enumerate(fields["calls"]):
        write("calls", f"call-{number}", index, data[offset : offset + size])


def remote_seeds() -> None:
    """In the words of S3, the hub and the AWS CLI."""

    def seed(parser: str, name: str, text: object, other: str = "") -> None:
        text = text if isinstance(text, str) else json.dumps(text)
        write("remote", f"{parser} {name}", parser.encode(), text.encode(), other.encode())

    seed("web", "signed", "https://user:word@example.test:8443/a%20b/../é.pt?Signature=a%2F&b=#c")
    seed("web", "address", "http://[::1]:80/model/")
    seed("bucket", "key", "my.bucket-1/run/step-1/.metadata")
    seed("hub", "model", "org/name@v1%2F0/text_encoder/model.safetensors")
    seed("hub", "dataset", "datasets/org/name@refs/pr/1/a")
    large = {"type": "file", "path": "a/model.safetensors", "size": 9, "lfs": {"size": 9}}
    small = {"type": "file", "path": "config.json", "size": 2}
    seed("tree", "page", [{"type": "directory", "path": "a", "size": 0}, large, small])

    def response(name: str, status: str, headers: dict[str, str], body: str = "") -> None:
        lines = [f"HTTP/1.1 {status}", *(f"{key}: {value}" for key, value in headers.items())]
        seed("response", name, "\r\n".join([*lines, ""]), body)

    response(
        "range", "206 Partial Content", {"Content-Range": "bytes 0-3/90", "ETag": '"a"'}, "data"
    )
    links = '<https://example.test/?p=1>; rel="prev", <https://example.test/?p=3>; rel="next"'
    response("page", "200 OK", {"Link": links, "Content-Length": "2"}, "[]")
    response("limit", "429 Too Many Requests", {"RateLimit": '"api";r=0;t=55', "Retry-After": "9"})
    xml = '<?xml version="1.0" encoding="UTF-8"?>\n'
    error = "<Error><Code>PermanentRedirect</Code><Region>eu-north-1</Region></Error>"
    response("error", "301 Moved Permanently", {}, xml + error)
    result = "<InitiateMultipartUploadResult><UploadId>a</UploadId></InitiateMultipartUploadResult>"
    response("result", "200 OK", {}, xml + result)

    files = "".join(
        f"<Contents><Key>run/{key}</Key><ETag>&quot;a&quot;</ETag><Size>24</Size></Contents>"
        for key in ("a+b%2B.pt", ".tensorhaul-lock-0a", ".tensorhaul-replacing")
    )
    listing = (
        '<ListBucketResult xmlns="http://s3.amazonaws.com/doc/2006-03-01/">'
        "<EncodingType>url</EncodingType><IsTruncated>true</IsTruncated>"
        f"<NextContinuationToken>1/a=</NextContinuationToken>{files}"
        "<CommonPrefixes><Prefix>run/step-1/</Prefix></CommonPrefixes></ListBucketResult>"
    )
    seed("listing", "page", xml + listing, "run/")
    parts = [{"etag": '"a"', "crc32": "AAAAAA=="}]
    seed("upload", "record", {"path": "run/a%20b", "id": "a", "parts": parts, "is_finished": True})
    config = (
        "\ufeff[default]\r\na=1\n[profile work] ; ours\nRegion = a\ns3 =\n  region = b\n# c = d"
    )
    seed("profile", "config", config, "profile work")
    keys = {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "SessionToken": "c"}
    seed("keys", "soon", keys | {"Expiration": "2025-01-01T00:10:00.123-07:00"})
    seed("keys", "never", keys | {"Expiration": "9999-12-31T23:59:59Z"})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", choices=["remote"])
    only = parser.parse_args().only
    shutil.rmtree(SEEDS / only if only else SEEDS, ignore_errors=True)
    remote_seeds()
    if only:
        return
    torch.manual_seed(0)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        distributed_seeds()
    os.chdir(ROOT)
    safetensors_seeds()
    torch_seeds()
    folder_seeds()
    quantization_seeds()
    model_seeds()
    packed_seeds()
    calls_seeds()


if __name__ == "__main__":
    main()
