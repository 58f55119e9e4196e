"""What the tests share: comparing bits, making folders, and running the program."""

import json
import subprocess
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parents[3]
HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def raw_bytes(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype)
    if tensor.dtype.itemsize == 1:
        dense.view(torch.uint8).copy_(tensor.detach().view(torch.uint8))
    else:
        dense.copy_(tensor.detach())
    return dense.view(-1).view(torch.uint8).view(tensor.numel(), tensor.dtype.itemsize)


def assert_same_bits(actual, expected, name=""):
    """Equal in dtype, shape and bits, where all NaNs count as one value."""
    assert (actual.dtype, tuple(actual.shape)) == (expected.dtype, tuple(expected.shape)), name
    if actual.numel() == 0:
        return
    same = (raw_bytes(actual) == raw_bytes(expected)).all(dim=1)
    if actual.is_floating_point() and not same.all():
        same |= (actual.double().isnan() & expected.double().isnan()).reshape(-1)
    assert same.all(), f"{name}: {(~same).sum()} differ, first at {(~same).nonzero()[0].item()}"


def assert_same_tensors(actual, expected):
    assert sorted(actual) == sorted(expected)
    for name, tensor in expected.items():
        assert_same_bits(actual[name], tensor, name)


def random_bits(shape, dtype):
    """Any bit patterns, the special values among them."""
    if dtype == torch.bool:
        return torch.rand(shape) < 0.5
    count = torch.Size(shape).numel()
    octets = torch.randint(256, (max(count, 1) * dtype.itemsize,), dtype=torch.uint8)
    return octets.view(dtype)[:count].reshape(shape)


def write_folder(folder, *shards, config=None, stem="model"):
    """A Hugging Face folder with one file for each dict, and an index if there are several."""
    folder.mkdir(parents=True, exist_ok=True)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    if len(shards) == 1:
        save_file(shards[0], folder / f"{stem}.safetensors", {"format": "pt"})
        return folder
    weight_map = {}
    for number, shard in enumerate(shards, 1):
        file = f"{stem}-{number:05}-of-{len(shards):05}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    index = {"metadata": {}, "weight_map": weight_map}
    (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index))
    return folder


def read_folder(folder, stem="model"):
    """Reads a folder that we wrote, by its index and with the real reader."""
    weight_map = json.loads((folder / f"{stem}.safetensors.index.json").read_text())["weight_map"]
    tensors = {}
    for file in set(weight_map.values()):
        for name, tensor in load_file(folder / file).items():
            assert weight_map[name] == file
            tensors[name] = tensor
    assert sorted(tensors) == sorted(weight_map)
    return tensors


def cli(*arguments, status=0, **options):
    """Runs the native program, and checks its exit status."""
    result = subprocess.run(
        ["tensorhaul", *map(str, arguments)], capture_output=True, text=True, **options
    )
    assert result.returncode == status, result.stderr
    return result


def peak_memory(*arguments, program="tensorhaul"):
    """Runs the program, and returns its largest resident size in bytes."""
    # A child's figure starts from its parent's, so a small program must be the parent.
    result = subprocess.run(
        ["/usr/bin/time", "-f", "%M", program, *map(str, arguments)],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return int(result.stderr.split()[-1]) * 1024


def bytes_read():
    """What this process has read through system calls so far."""
    return int(Path("/proc/self/io").read_text().split()[1])
