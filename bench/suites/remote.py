"""Reading and writing a bucket that is 30 ms away."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import s3fs
import torch
import torch.distributed.checkpoint as dcp
from runai_model_streamer import SafetensorsStreamer
from s3torchconnector import S3Checkpoint, S3ClientConfig
from s3torchconnector.dcp import S3StorageReader
from safetensors.torch import load, save, save_file
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader

import tensorhaul
from harness import Row, best_seconds, check_equal, in_new_process, is_wanted, memory_growth, versus
from loaders import Tensors
from remote_server import LATENCY, Bucket, point_clients_at, slow_bucket
from suites.dequantize import fp8_weight, write
from support import peak_memory, write_folder

CRT = S3ClientConfig(force_path_style=True)


def weights(count: int, *shape: int) -> Tensors:
    first = torch.randn(shape).bfloat16()
    return {f"layers.{i:04}.weight": first + i for i in range(count)}


def s3fs_of(bucket: Bucket) -> s3fs.S3FileSystem:
    return s3fs.S3FileSystem(
        endpoint_url=bucket.endpoint, max_concurrency=32, config_kwargs={"max_pool_connections": 64}
    )


def by_runai(url: str, workers: int, target: Tensors) -> None:
    os.environ["RUNAI_STREAMER_OBJ_CONCURRENCY"] = str(workers)
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(url)
        for name, tensor in streamer.get_tensors():
            target[name].copy_(tensor)


def checked_seconds(fill: Callable[[Tensors], object], expected: Tensors) -> float:
    target = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    seconds = best_seconds(lambda: fill(target), repeats=4)
    check_equal(target, expected)
    return seconds


def memory_of_load(url: str, endpoint: str) -> str:
    point_clients_at(endpoint)
    target = weights(32, 4096, 4096)
    return memory_growth(lambda: tensorhaul.load_into(target, url))


def safetensors_file(bucket: Bucket, folder: Path) -> Iterator[Row]:
    saved = weights(32, 4096, 4096)
    save_file(saved, folder / "a.safetensors")
    url = bucket.put("a.safetensors", folder / "a.safetensors")
    timed = partial(checked_seconds, expected=saved)

    def by_connector(target: Tensors) -> None:
        with S3Checkpoint("us-east-1", bucket.endpoint, CRT).reader(url) as reader:
            target.update(load(reader.read()))

    def by_s3fs(target: Tensors) -> None:
        target.update(load(s3fs_of(bucket).cat_file(url, chunksize=8 << 20)))

    own = timed(lambda target: tensorhaul.load_into(target, url))
    peers = {
        "Run:ai Model Streamer": min(
            timed(partial(by_runai, url, count)) for count in (1, 2, 8, 32)
        ),
        "s3torchconnector": timed(by_connector),
        "s3fs": timed(by_s3fs),
    }
    yield from versus("Load 1 GiB of safetensors", own, peers)
    yield Row(
        "Its memory beyond the tensors",
        in_new_process(partial(memory_of_load, url, bucket.endpoint)),
    )

    shard = tensorhaul.Sharding(mesh=(8,), placements=[tensorhaul.Shard(0)], rank=3)
    bucket.traffic()
    rows = {name: lazy.read(shard=shard) for name, lazy in tensorhaul.open(url).items()}
    share = bucket.traffic()[1] / sum(tensor.nbytes for tensor in rows.values())
    check_equal(rows, {name: tensor[1536:2048] for name, tensor in saved.items()})
    yield Row("One rank of 8, by rows", f"fetches {share:.3f} of its bytes")


def dcp_folder(bucket: Bucket, folder: Path) -> Iterator[Row]:
    saved = weights(2000, 256, 1024)
    dcp.save(saved, checkpoint_id=folder / "step", no_dist=True)
    url = bucket.put("step", folder / "step")
    readers = {
        "s3torchconnector": partial(S3StorageReader, "us-east-1", url, CRT),
        "s3fs": partial(FsspecReader, url, endpoint_url=bucket.endpoint),
    }
    peers = {
        name: checked_seconds(
            lambda t, make=make: dcp.load(t, storage_reader=make(), no_dist=True), saved
        )
        for name, make in readers.items()
    }
    own = checked_seconds(lambda target: tensorhaul.load_into(target, url), saved)
    yield from versus("Load a DCP folder of 2,000 chunks, 1 GB", own, peers)


def requests(bucket: Bucket, folder: Path) -> Iterator[Row]:
    saved = weights(500, 16, 256) | {
        f"layers.0{i}50.large": torch.randn(4096, 2048) for i in range(4)
    }
    for name, write_file in ("safetensors", save_file), ("torch.save", torch.save):
        write_file(dict(sorted(saved.items())), folder / "mixed")
        check_equal(tensorhaul.load(bucket.put("mixed", folder / "mixed")), saved)
        yield Row(
            f"Load 500 small tensors and 4 of 32 MiB, {name}", f"{bucket.traffic()[0]} requests"
        )
    shards = ({f"{i}.{k}": t for k, t in weights(50, 32, 32).items()} for i in range(160))
    url = bucket.put("shards", write_folder(folder / "shards", *shards, config={}))
    seconds = best_seconds(lambda: peak_memory("inspect", url))
    yield Row(
        "`inspect` of 160 shards",
        f"{seconds * 1000:.0f} ms, or {seconds / LATENCY:.1f} round trips",
    )


def saving(bucket: Bucket, folder: Path) -> Iterator[Row]:
    state, url = weights(32, 4096, 4096), "s3://bucket/out.safetensors"
    tensorhaul.save(state, url)
    check_equal(load(s3fs_of(bucket).cat_file(url)), state)
    bucket.keep_uploads(False)
    # The connector has checksums of its own.
    torch.serialization.set_crc32_options(False)

    def by_connector() -> None:
        with S3Checkpoint("us-east-1", bucket.endpoint, CRT).writer(url) as writer:
            torch.save(state, writer)

    peers = {
        "s3torchconnector": by_connector,
        "s3fs": lambda: s3fs_of(bucket).pipe_file(url, save(state), chunksize=8 << 20),
    }
    times = {name: best_seconds(run, 4, bucket.clear) for name, run in peers.items()}
    yield from versus(
        "Save 1 GiB", best_seconds(lambda: tensorhaul.save(state, url), 4, bucket.clear), times
    )


def converting(bucket: Bucket, folder: Path) -> Iterator[Row]:
    source = write(
        folder / "fp8", [fp8_weight(f"layers.{i}.weight", 32768, 16384) for i in range(8)], "fp8"
    )
    bucket.keep_uploads(False)
    peak = peak_memory("convert", bucket.put("fp8", source), "s3://bucket/bf16", "--dequantize")
    yield Row("Dequantize 4.3 GB from bucket to bucket", f"{peak / 1e6:.0f} MB peak RSS")


def run(folder: Path) -> Iterator[Row]:
    with slow_bucket() as bucket:
        for rows in safetensors_file, dcp_folder, requests, saving, converting:
            if is_wanted(rows.__name__):
                yield from rows(bucket, folder)
                bucket.clear()
