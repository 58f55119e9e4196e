"""The tests' mock of S3 as a process of its own, with a network's delay and limits."""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from support.mock_server import KEY, SECRET, MockServer

LATENCY = 0.030
# AWS advises one connection for each 85 to 90 MB/s.
CONNECTION_RATE = 85e6


def _serve(pipe: Connection) -> None:
    with MockServer() as server:
        server.secrets, server.latency, server.rate = None, LATENCY, CONNECTION_RATE
        join, memory_for, waste = server.join, server.memory_for, memoryview(bytearray(64 << 20))

        def waste_for(target: str, size: int) -> Any:
            return waste[:size] if "partNumber" in target else memory_for(target, size)

        pipe.send(server.url)
        while True:
            order, *arguments = pipe.recv()
            if order == "put":
                server.put(*arguments)
            elif order == "clear":
                server.objects = {
                    k: v for k, v in server.objects.items() if not k.startswith(*arguments)
                }
            elif order == "keep":
                # Storing the parts would take longer than sending them, whoever sends them.
                server.memory_for = memory_for if arguments[0] else waste_for
                server.join = join if arguments[0] else lambda parts: b""
            pipe.send((len(server.log), server.sent))
            server.log.clear()
            server.sent = 0


class Bucket:
    def __init__(self, pipe: Connection) -> None:
        self._pipe = pipe
        self.endpoint: str = pipe.recv()

    def _ask(self, *order: Any) -> Any:
        self._pipe.send(order)
        return self._pipe.recv()

    def put(self, key: str, path: Path) -> str:
        self._ask("put", key, path)
        return f"s3://bucket/{key}"

    def clear(self, prefix: str = "") -> None:
        self._ask("clear", prefix)

    def keep_uploads(self, keeps: bool) -> None:
        self._ask("keep", keeps)

    def traffic(self) -> tuple[int, int]:
        """The requests and the bytes sent since the last call of any method."""
        return tuple(self._ask("traffic"))


def point_clients_at(endpoint: str) -> None:
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        del os.environ[name]
    os.environ.update(
        AWS_ENDPOINT_URL=endpoint,
        AWS_ACCESS_KEY_ID=KEY,
        AWS_SECRET_ACCESS_KEY=SECRET,
        AWS_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        RUNAI_STREAMER_S3_ENDPOINT=endpoint,
        RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
    )


@contextmanager
def slow_bucket() -> Iterator[Bucket]:
    """Points every client of this process at it."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,), daemon=True)
    process.start()
    try:
        bucket = Bucket(ours)
        point_clients_at(bucket.endpoint)
        yield bucket
    finally:
        process.kill()
