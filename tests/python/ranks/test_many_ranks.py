"""Loading on real gloo ranks. Each `on_` function runs on every rank."""

import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from rank_support import (
    assert_gathers_to,
    blank,
    fuse,
    run_ranks,
    small_llama,
    split_experts,
    write_fp8,
)
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, ReadItem
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import tensorhaul
import tensorhaul.transformers
from support import HUB_MODEL, assert_same_bits, assert_same_tensors, write_folder
from tensorhaul._arrays import device_copy, transfer
from tensorhaul._dist import communicator
from tensorhaul.dcp import BroadcastingTorchSaveReader, DynamicMetaLoadPlanner


class Net(torch.nn.Module):
    """No size divides evenly, and `tiny` leaves ranks with nothing."""

    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(13, 7)
        self.up = torch.nn.Linear(7, 13)
        self.down = torch.nn.Linear(13, 7, bias=False)
        self.head = torch.nn.Linear(7, 13, bias=False)
        self.head.weight = self.embed.weight
        self.tiny, self.twin = torch.nn.Linear(7, 1, bias=False), torch.nn.Linear(7, 1, bias=False)
        self.twin.weight = self.tiny.weight
        self.register_buffer("steps", torch.randint(1000, ()))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Net in three formats, and experts in FP8."""
    folder = tmp_path_factory.mktemp("checkpoints")
    state = Net().state_dict()
    torch.save({"model": state, "epoch": 3}, folder / "net.pt")
    dcp.save(state, checkpoint_id=folder / "dcp", no_dist=True)
    write_folder(folder / "hf", {k: v for k, v in state.items() if k[:4] not in ("head", "twin")})
    torch.save(fuse(write_fp8(folder / "moe", split_experts(5, 14, 11), (4, 3))), folder / "moe.pt")
    return folder


def use_small_batches():
    """So that small tensors take every path: many batches, many rounds and a deep tree."""
    device_copy.BATCH_BYTES, transfer.ROUND_BYTES, communicator._FAN_OUT = 256, 500, 2


def only_first(path):
    return path if dist.get_rank() == 0 else "/no/such/file"


def parallel_net(dp, tp):
    net = Net()
    if tp is not None:
        parallelize_module(net, tp, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return net if dp is None else fully_shard(net, mesh=dp)


def on_loading(folder):
    use_small_batches()
    size = dist.get_world_size()
    line = init_device_mesh("cpu", (size,))
    layouts = [(line, None), (None, line)]
    gate_up = _StridedShard(1, split_factor=2)
    experts = [(line, [p], [q]) for p, q in [(Shard(0), Shard(0)), (gate_up, Shard(2))]]
    if size == 4:
        square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        layouts += [(square["dp"], square["tp"]), (square, None)]
        experts += [(square, [Shard(0), Shard(1)], [Replicate(), Shard(0)])]
    expected = torch.load(folder / "net.pt")["model"]
    for dp, tp in layouts:
        for name, select in ("hf", None), ("dcp", None), ("net.pt", "model"):
            for broadcast in False, True:
                net = parallel_net(dp, tp)
                path = only_first(folder / name) if broadcast else folder / name
                assert tensorhaul.load_into(net, path, True, select, broadcast) == ([], [])
                assert_gathers_to(net.state_dict(), expected)
    fused = torch.load(folder / "moe.pt")
    for mesh, *placements in experts:
        for broadcast in False, True:
            pairs = list(zip(fused.items(), placements, strict=True))
            target = {name: blank(t, mesh, p, torch.bfloat16) for (name, t), p in pairs}
            assert tensorhaul.load_into(target, folder / "moe", broadcast=broadcast) == ([], [])
            for (name, whole), p in pairs:
                own = distribute_tensor(whole.bfloat16(), mesh, p, src_data_rank=None)
                assert_same_bits(target[name].to_local(), own.to_local(), name)


@pytest.mark.parametrize("size", [2, 3, 4])
def test_every_layout_gathers_to_the_unsharded_load(folder, size):
    run_ranks(size, on_loading, folder)


def on_broadcasting(folder):
    use_small_batches()
    rank = dist.get_rank()
    saved = torch.load(folder / "net.pt")["model"]
    # Ranks differ in names, dtypes, strides and frameworks.
    dtype = [torch.float32, torch.float16, torch.float32][rank]
    target = {"up.weight": torch.zeros(7, 13, dtype=dtype).T, "absent": torch.zeros(1)}
    target |= {"up.bias": torch.zeros(13).numpy()} if rank == 2 else {}
    result = tensorhaul.load_into(target, only_first(folder / "hf"), strict=False, broadcast=True)
    assert result.missing_keys == ["absent"]
    assert ("up.bias" in result.unexpected_keys) == (rank != 2)
    assert_same_bits(target["up.weight"], saved["up.weight"].to(dtype))
    assert rank != 2 or (target["up.bias"] == saved["up.bias"].numpy()).all()

    received = []
    receive = communicator.Ranks.receive
    communicator.Ranks.receive = lambda *a: (received.append(a[1].nbytes), receive(*a))
    device_copy.BATCH_BYTES = 1 << 16
    mesh = init_device_mesh("cpu", (3,))
    big = torch.load(folder / "big.pt")
    target = {"big": blank(big["big"], mesh, [Shard(1)])}
    tensorhaul.load_into(target, only_first(folder / "big.pt"), broadcast=True)
    assert_gathers_to(target, big)
    assert sum(received) < 1.02 * big["big"].nbytes / 3

    def load(state, path, **options):
        reader = BroadcastingTorchSaveReader(**options)
        more = {"process_group": options.get("group"), "planner": DynamicMetaLoadPlanner()}
        dcp.load(state, storage_reader=reader, checkpoint_id=path, **more)

    state = {"model": parallel_net(mesh, None).state_dict()}
    state["model"]["up.bias"] = torch.zeros(13, dtype=torch.float64)
    load(state, folder / "net.pt" if rank == 0 else None)
    assert_gathers_to(state["model"], saved)
    placements = [_StridedShard(0, split_factor=2)]
    state = {"big": blank(big["big"], mesh, placements)}
    load(state, folder / "big.pt" if rank == 1 else None, coordinator_rank=1)
    own = distribute_tensor(big["big"], mesh, placements, src_data_rank=None)
    assert_same_bits(state["big"].to_local(), own.to_local())
    with pytest.raises(CheckpointException, match="no tensor 'absent'"):
        load({"absent" if rank == 2 else "big": torch.zeros(300, 300)}, folder / "big.pt")
    pair = dist.new_group([1, 2])
    if rank > 0:
        state = {"big": torch.zeros(300, 300)}
        load(state, folder / "big.pt" if rank == 1 else None, group=pair)
        assert_same_tensors(state, big)


def test_broadcast(folder):
    torch.save({"big": torch.randn(300, 300)}, folder / "big.pt")
    run_ranks(3, on_broadcasting, folder)


def test_the_broadcasting_reader_alone(tmp_path):
    reader = BroadcastingTorchSaveReader(checkpoint_id="unused.pt")
    assert isinstance(reader.read_metadata(), Metadata)
    assert reader.read_metadata().state_dict_metadata == {}
    plans = [LoadPlan([], storage_data={"rank": rank}) for rank in range(2)]
    assert reader.prepare_local_plan(plans[0]) is plans[0]
    assert reader.prepare_global_plan(plans) is plans

    saved = {"weight": torch.randn(2, 3), "bias": torch.randn(2)}
    torch.save({"model": saved, "payload": ["step", 1]}, tmp_path / "a.pt")
    state = {"model": {name: torch.zeros_like(tensor) for name, tensor in saved.items()}}
    options = {"planner": DynamicMetaLoadPlanner(), "checkpoint_id": tmp_path / "a.pt"}
    dcp.load(state, storage_reader=reader, no_dist=True, **options)
    assert_same_tensors(state["model"], saved)
    index, zero = MetadataIndex("payload"), torch.Size([0])
    item = ReadItem(LoadItemType.BYTE_IO, index, zero, index, zero, zero)
    with pytest.raises(RuntimeError, match="only supports loading Tensors"):
        reader.read_data(LoadPlan([item]), object())


def on_failing(folder, damaged):
    use_small_batches()
    rank = dist.get_rank()
    square = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    saved = torch.load(folder / "net.pt")["model"]

    def sharded(name="up.weight", mesh=square):
        return {name: blank(saved[name], mesh, [Shard(0)] * mesh.ndim)}

    wrong = {"absent": torch.zeros(1), "up.bias": torch.zeros(2)}
    for broadcast in False, True:
        for bad, extra, path, kind, words in [
            (3, {"absent": torch.zeros(1)}, "hf", KeyError, "no tensor 'absent'"),
            (1, wrong, "hf", ValueError, r"(?s)'up.bias' has shape \[13\].*'absent'"),
            (2, {"up.bias": torch.zeros(13, device="meta")}, "hf", ValueError, "to_empty"),
            (0, {}, "gone", FileNotFoundError, "gone"),
        ]:
            target = sharded() | (extra if rank == bad else {})
            own_path = folder / (path if rank == bad else "hf")
            with pytest.raises(kind, match=words):
                tensorhaul.load_into(target, own_path, broadcast=broadcast)
            assert target["up.weight"].to_local().isnan().all()
        # This one shows only while reading, and the checksum spans many batches.
        target = {"big": torch.zeros(40, 40)} if rank == 2 else {}
        with pytest.raises(tensorhaul.CorruptError, match="checksum"):
            tensorhaul.load_into(target, damaged, broadcast=broadcast, group=dist.group.WORLD)

    for option in {"rename": f"layers.{rank}.*=layers.0.*"}, {"select": f"stage{rank}"}:
        with pytest.raises(ValueError, match="counts for all"):
            tensorhaul.load_into(sharded(), folder / "hf", broadcast=True, **option)

    # Meshes that only overlap.
    target = sharded(mesh=square["dp"]) | sharded("down.weight", square["tp"])
    with pytest.raises(FileNotFoundError, match="gone"):
        tensorhaul.load_into(target, folder / ("gone" if rank == 3 else "hf"))
    with pytest.raises(ValueError, match="pass group="):
        tensorhaul.load_into(target, folder / "hf", broadcast=True)
    # One pipeline stage loads alone, and a rank outside a mesh has nothing to do.
    stage = DeviceMesh("cpu", [1, 3])
    for broadcast in False, True:
        target = sharded(mesh=stage)
        if rank != 0:
            tensorhaul.load_into(target, folder / "hf" if rank % 2 else None, broadcast=broadcast)
        if rank % 2:
            assert_gathers_to(target, {"up.weight": saved["up.weight"]})
    dist.barrier()


def test_ranks_fail_together(folder, tmp_path):
    big = torch.randn(40, 40)
    torch.save({"big": big}, tmp_path / "a.pt")
    data = (tmp_path / "a.pt").read_bytes()
    (tmp_path / "a.pt").write_bytes(data.replace(big[20].numpy().tobytes(), bytes(160)))
    run_ranks(4, on_failing, folder, tmp_path / "a.pt")


def on_overlapping_meshes(folder):
    meshes = {"a": DeviceMesh("cpu", [0, 1]), "b": DeviceMesh("cpu", [1, 2])}
    target = {
        name: distribute_tensor(torch.zeros(4), mesh, [Shard(0)], src_data_rank=None)
        for name, mesh in meshes.items()
        if mesh.get_coordinate() is not None
    }
    tensorhaul.load_into(target, folder)
    assert all(tensor.to_local().tolist() == [1, 1] for tensor in target.values())
    with pytest.raises(tensorhaul.Error, match="pass group="):
        tensorhaul.load_into(target, folder, broadcast=True)

    class Broken:
        def state_dict(self):
            raise ValueError("no state")

    with pytest.raises((ValueError, tensorhaul.Error), match="no state"):
        tensorhaul.load_into(({"x": Broken()} if dist.get_rank() == 2 else {}) | target, folder)


def test_meshes_that_only_overlap_load_and_fail_together(tmp_path):
    run_ranks(
        3, on_overlapping_meshes, write_folder(tmp_path, {"a": torch.ones(4), "b": torch.ones(4)})
    )


def on_dying(folder, victim, broadcast, midway):
    use_small_batches()
    target = Net()
    dist.barrier()
    calls = iter(range(2, -1, -1))
    owner, name = (device_copy.BatchPump, "_move") if broadcast else (transfer, "fill")
    original = getattr(owner, name)

    def dying(*arguments):
        if not midway or next(calls) == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments)

    if dist.get_rank() == victim:
        setattr(owner, name, dying)
        if not midway:
            dying()
    with pytest.raises(tensorhaul.Error, match=f"lost contact with rank {victim}"):
        tensorhaul.load_into(target, folder / "hf", broadcast=broadcast, group=dist.group.WORLD)


@pytest.mark.parametrize(
    ("victim", "broadcast", "midway"),
    [(3, False, False), (1, False, True), (2, True, False), (1, True, True), (0, True, True)],
)
def test_a_killed_rank_stops_the_others(folder, victim, broadcast, midway):
    run_ranks(4, on_dying, folder, victim, broadcast, midway, dying=[victim])


def logits(model):
    with torch.no_grad():
        return model(torch.arange(1, 12).unsqueeze(0)).logits


def on_running_a_model(path, reference):
    whole = transformers.AutoModelForCausalLM.from_pretrained(reference, dtype="float32")
    expected = logits(whole)
    config = transformers.AutoConfig.from_pretrained(reference)
    model = fully_shard(transformers.AutoModelForCausalLM.from_config(config, dtype="float32"))
    assert tensorhaul.load_into(model, path) == ([], [])
    assert_same_bits(logits(model.eval()), expected)
    settings = transformers.distributed.DistributedConfig(tp_size=dist.get_world_size())
    model = tensorhaul.transformers.from_pretrained(
        path, dtype="float32", distributed_config=settings
    )
    assert any(hasattr(parameter, "placements") for parameter in model.parameters())
    assert_gathers_to(model.state_dict(), whole.state_dict())
    # Tensor parallelism sums in another order, so the oracle is transformers' own sharded model.
    theirs = type(whole).from_pretrained(reference, dtype="float32", distributed_config=settings)
    assert_same_bits(logits(model), logits(theirs))


def test_a_model_in_fp8_gives_the_same_logits_sharded(tmp_path):
    model = small_llama()
    state = model.state_dict()
    values = write_fp8(tmp_path / "q", {k: v for k, v in state.items() if "proj" in k}, (3, 7))
    stored = tensorhaul.load(tmp_path / "q", dequantize=False)
    for name, tensor in values.items():
        stored[name] = stored[name].float().nan_to_num().to(torch.float8_e4m3fn)
        state[name].copy_(tensor.nan_to_num())
    model.save_pretrained(tmp_path / "reference")
    quantization = {"quant_method": "fp8", "weight_block_size": [3, 7]}
    config = model.config.to_dict() | {"quantization_config": quantization, "dtype": "bfloat16"}
    write_folder(tmp_path / "fp8", state | stored, config=config)
    run_ranks(2, on_running_a_model, tmp_path / "fp8", tmp_path / "reference")
    loaded = tensorhaul.transformers.from_pretrained(tmp_path / "fp8", dtype=torch.float32)
    assert_same_tensors(loaded.state_dict(), state)


@pytest.mark.full
def test_a_hub_model_gives_the_same_logits_sharded():
    from huggingface_hub import snapshot_download

    path = snapshot_download(HUB_MODEL, allow_patterns=["*config.json", "model.safetensors"])
    run_ranks(3, on_running_a_model, path, path)


def test_from_pretrained_takes_any_format(tmp_path):
    model = small_llama()
    model.generation_config.max_length = 77
    model.save_pretrained(tmp_path / "hf")
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "dcp", no_dist=True)
    load = tensorhaul.transformers.from_pretrained
    loaded = load(tmp_path / "dcp", select="model", config=tmp_path / "hf", use_cache=False)
    assert_same_tensors(loaded.state_dict(), model.state_dict())
    assert (loaded.generation_config.max_length, loaded.config.use_cache) == (77, False)
    torch.save(model.state_dict(), tmp_path / "a.pt")
    config = small_llama().config
    loaded = load(tmp_path / "a.pt", config=config, model_class=type(model))
    assert_same_tensors(loaded.state_dict(), model.state_dict())
    with pytest.raises(FileNotFoundError, match="pass config="):
        load(tmp_path / "a.pt")
    with pytest.raises(ValueError, match="pass model_class="):
        load(tmp_path / "a.pt", config=config)
