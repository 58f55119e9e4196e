"""The ways to get owned CPU tensors out of a file, each with the settings worth trying."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from harness import THREADS

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Wish:
    """What to deliver: new tensors, a rank's columns of each, or the values in `targets`."""

    path: Path
    targets: Tensors | None = None
    column_shard: tuple[int, int] | None = None  # A rank, and how many there are.

    def columns(self, width: int) -> slice:
        rank, ranks = self.column_shard or (0, 1)
        return slice(rank * width // ranks, (rank + 1) * width // ranks)

    def deliver(self, named: Iterator[tuple[str, torch.Tensor]], owned: bool) -> Tensors:
        """Makes no copy that the loader does not call for."""
        if self.targets is not None:
            return {name: self.targets[name].copy_(tensor) for name, tensor in named}
        if self.column_shard is not None:
            return {name: t[:, self.columns(t.shape[1])].contiguous() for name, t in named}
        return dict(named) if owned else {name: tensor.clone() for name, tensor in named}


def by_tensorhaul(wish: Wish) -> Tensors:
    import tensorhaul

    if wish.targets is not None:
        tensorhaul.load_into(wish.targets, wish.path, threads=THREADS)
        return wish.targets
    if wish.column_shard is None:
        return tensorhaul.load(wish.path, threads=THREADS)
    rank, ranks = wish.column_shard
    shard = tensorhaul.Sharding((ranks,), [tensorhaul.Shard(1)], rank)
    checkpoint = tensorhaul.open(wish.path, threads=THREADS)
    return {name: lazy.read(shard=shard) for name, lazy in checkpoint.items()}


def by_tensorhaul_without_a_lease(wish: Wish) -> Tensors:
    """A file that is open for writing cannot be leased, so it is not mapped."""
    with wish.path.open("r+b"):
        return by_tensorhaul(wish)


def by_safetensors(wish: Wish, backend: str) -> Tensors:
    from safetensors import safe_open

    with safe_open(wish.path, "pt", backend=backend) as file:
        named = ((name, file.get_tensor(name)) for name in file.offset_keys())
        return wish.deliver(named, owned=backend == "pread")


def by_ztensor(wish: Wish, prefetch: bool) -> Tensors:
    import ztensor

    with ztensor.open(str(wish.path)) as source:
        for tensor in source.values() if prefetch else ():
            tensor.prefetch()
        return wish.deliver(((n, torch.from_dlpack(t)) for n, t in source.items()), owned=False)


def by_streamer(wish: Wish) -> Tensors:
    from runai_model_streamer import SafetensorsStreamer

    owned = wish.targets is None and wish.column_shard is None
    with SafetensorsStreamer() as streamer:
        streamer.stream_file(str(wish.path), owned=owned)
        return wish.deliver(streamer.get_tensors(), owned)


def by_fastsafetensors(wish: Wish) -> Tensors:
    from fastsafetensors import SafeTensorsFileLoader

    loader = SafeTensorsFileLoader(None, "cpu", nogds=True)
    loader.add_filenames({0: [str(wish.path)]})
    buffers = loader.copy_files_to_device()
    try:
        return wish.deliver(((n, buffers.get_tensor(n)) for n in loader.get_keys()), owned=True)
    finally:
        buffers.close()
        loader.close()


def tensorizer_file(path: Path) -> Path:
    return path.with_suffix(".tensors")


def write_for_tensorizer(tensors: Tensors, path: Path) -> None:
    from tensorizer import TensorSerializer

    serializer = TensorSerializer(tensorizer_file(path))
    serializer.write_state_dict(tensors)
    serializer.close()


def by_tensorizer(wish: Wish, readers: int) -> Tensors:
    from tensorizer import TensorDeserializer

    with TensorDeserializer(tensorizer_file(wish.path), "cpu", num_readers=readers) as file:
        return wish.deliver(((name, t.detach()) for name, t in file.items()), owned=True)


@dataclass(frozen=True)
class Contestant:
    name: str
    load: Callable[..., Tensors]
    options: Mapping[str, Any] = field(default_factory=dict)
    environment: Mapping[str, str] = field(default_factory=dict)


OURS = Contestant("tensorhaul", by_tensorhaul)
OURS_BY_PREAD = Contestant("tensorhaul, pread only", by_tensorhaul_without_a_lease)
PEERS = [
    *(Contestant("safetensors", by_safetensors, {"backend": b}) for b in ("mmap", "pread")),
    *(Contestant("ztensor", by_ztensor, {"prefetch": p}) for p in (False, True)),
    *(
        Contestant("Run:ai Model Streamer", by_streamer, {}, {"RUNAI_STREAMER_FS_STRATEGY": s})
        for s in ("io_uring_direct,libaio_direct,sync_buffered", "sync_buffered")
    ),
    *(
        Contestant("fastsafetensors", by_fastsafetensors, {}, {"FASTSAFETENSORS_ODIRECT": d})
        for d in "01"
    ),
    *(Contestant("tensorizer", by_tensorizer, {"readers": r}) for r in (THREADS, 8)),
]
