"""The path that fills devices: on the CPU, with a pretended queue, and on a GPU if there is one."""

import pytest
import torch
from rank_support import write_fp8

import tensorhaul
from support import assert_same_bits, assert_same_tensors, random_bits
from tensorhaul._arrays import device_copy, transfer

GPU = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))


@pytest.fixture(params=["cpu", GPU])
def device(request, monkeypatch, either_device_path):
    monkeypatch.setattr(device_copy, "BATCH_BYTES", 1024)
    monkeypatch.setattr(transfer, "is_staged", lambda _: True)
    return request.param


def test_staging_gives_the_same_bits(tmp_path, device):
    shapes = [(), (0, 3), (5,), (3, 7), (100, 33), (2, 3, 700)]
    dtypes = [torch.bool, torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.complex64]
    saved = {f"{s} {d}": random_bits(s, d) for s in shapes for d in dtypes}
    torch.save(saved, tmp_path / "a.pt")
    loaded = tensorhaul.load(tmp_path / "a.pt", device=device)
    assert_same_tensors({name: tensor.cpu() for name, tensor in loaded.items()}, saved)


def test_staging_dequantizes_parts_into_strided_destinations(tmp_path, device):
    values = write_fp8(tmp_path, {"m.weight": torch.empty(70, 90)}, (16, 8))["m.weight"]
    out = torch.zeros(60, 45, dtype=torch.float16, device=device).T
    lazy = tensorhaul.open(tmp_path)["m.weight"]
    lazy.read(shard=[[(3, 18), (40, 70)], [(5, 65)]], out=out)
    assert_same_bits(out.cpu(), torch.cat([values[3:18], values[40:]])[:, 5:65].half())
    with pytest.raises(ValueError, match="destination has shape"):
        lazy.read(out=out)


def test_staging_checks_a_checksum_that_spans_batches(tmp_path, device):
    tensor = torch.randn(50, 50)
    torch.save({"a": tensor}, tmp_path / "a.pt")
    data = (tmp_path / "a.pt").read_bytes()
    (tmp_path / "a.pt").write_bytes(data.replace(tensor[9].numpy().tobytes(), bytes(200)))
    with pytest.raises(tensorhaul.CorruptError, match="checksum"):
        tensorhaul.load(tmp_path / "a.pt", device=device)


class LateQueue:
    """Runs copies as late as a device may: when an event after them is waited for."""

    def __init__(self):
        self.copies = []
        self.done = self.most_waiting = 0

    def record_event(self):
        queue, end = self, len(self.copies)
        self.most_waiting = max(self.most_waiting, end - self.done)

        class Event:
            def synchronize(self):
                for destination, source in queue.copies[queue.done : end]:
                    destination[...] = source
                queue.done = max(queue.done, end)

        return Event()


def test_a_buffer_is_reused_only_after_its_copy(tmp_path, monkeypatch):
    saved = {"a": torch.randn(64, 64)}
    torch.save(saved, tmp_path / "a.pt")
    queue, buffers = LateQueue(), []

    def pinned(size):
        buffers.append(size)
        return torch.empty(size, dtype=torch.uint8)

    monkeypatch.setattr(device_copy, "BATCH_BYTES", 1024)
    monkeypatch.setattr(transfer, "is_staged", lambda _: True)
    monkeypatch.setattr(device_copy, "device_stream", lambda _: queue)
    monkeypatch.setattr(device_copy, "pinned", pinned)
    monkeypatch.setattr(torch.Tensor, "copy_", lambda *pair, **_: queue.copies.append(pair))
    loaded = tensorhaul.load(tmp_path / "a.pt")
    monkeypatch.undo()
    assert_same_tensors(loaded, saved)
    assert (buffers, len(queue.copies), queue.most_waiting) == ([1024] * 8, 16, 2)
