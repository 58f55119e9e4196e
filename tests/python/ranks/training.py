"""A small training run, in each kind of parallelism."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tensorhaul

WIDTH = 7
BATCH = 12


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up = nn.Linear(WIDTH, 12)
        self.drop = nn.Dropout(dropout)
        self.down = nn.Linear(12, WIDTH)

    def forward(self, x):
        return x + self.drop(self.down(self.up(x).tanh()))


class Net(nn.Module):
    """A stage holds some of the blocks, under the numbers that they have in the whole."""

    def __init__(self, dropout=0.0, blocks=range(4)):
        super().__init__()
        made = [Block(dropout) for _ in range(4)]
        made[1].up.requires_grad_(False)
        self.blocks = nn.ModuleDict({str(i): made[i] for i in blocks})

    def forward(self, x):
        for block in self.blocks.values():
            x = block(x)
        return x


def _shard(model, mesh):
    for module in [*model.blocks.values(), model]:
        fully_shard(module, mesh=mesh)


def _split(model, mesh):
    for block in model.blocks.values():
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})


class Run:
    """`seed` gives the first weights, so a run that is not restored differs from the one before."""

    def __init__(self, kind, seed, dropout=0.0, device="cpu"):
        torch.manual_seed(seed)
        rank, ranks = dist.get_rank(), dist.get_world_size()
        self.is_pipeline = kind == "pipeline"
        # This rank's part of each batch, and the number of parts.
        self.part, self.parts = rank, ranks
        blocks = (
            torch.arange(4).tensor_split(ranks)[rank].tolist() if self.is_pipeline else range(4)
        )
        self.model = Net(dropout, blocks).to(device)
        self.device = device
        if kind == "fsdp":
            _shard(self.model, init_device_mesh(device, (ranks,)))
        elif kind == "hsdp":
            _shard(self.model, init_device_mesh(device, (ranks // 2, 2), mesh_dim_names=("a", "b")))
        elif kind == "fsdp+tp":
            mesh = init_device_mesh(device, (ranks // 2, 2), mesh_dim_names=("dp", "tp"))
            _split(self.model, mesh["tp"])
            _shard(self.model, mesh["dp"])
            self.part, self.parts = rank // 2, ranks // 2
        elif kind == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.model)
        else:
            self.part, self.parts = 0, 1
            if kind == "tp":
                _split(self.model, init_device_mesh(device, (ranks,)))
        matrices = [p for p in self.model.parameters() if p.ndim > 1]
        others = [p for p in self.model.parameters() if p.ndim == 1]
        groups = [{"params": matrices}, {"params": others, "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, lr=0.02)
        self.scheduler = torch.optim.lr_scheduler.OneCycleLR(self.optimizer, 0.05, total_steps=12)
        torch.manual_seed(seed + 100 * self.part)
        generator = torch.default_generator
        if device == "cuda":
            generator = torch.cuda.default_generators[torch.cuda.current_device()]
        self.state = {
            "model": self.model,
            "optimizer": self.optimizer,
            "scheduler": self.scheduler,
            "rng": tensorhaul.PerRank(generator),
            "step": 0,
        }

    def _pipelined(self, x, target):
        rank, last = dist.get_rank(), dist.get_world_size() - 1
        if rank > 0:
            dist.recv(x, rank - 1)
        out = self.model(x.requires_grad_())
        loss = torch.zeros(())
        if rank < last:
            dist.send(out.detach(), rank + 1)
            dist.recv(gradient := torch.empty_like(out), rank + 1)
            out.backward(gradient)
        else:
            loss = (out - target).square().mean()
            loss.backward()
        if rank > 0:
            dist.send(x.grad, rank - 1)
        return loss * (last + 1)

    def train(self, steps):
        """Returns each step's loss over the whole batch."""
        losses = []
        for _ in range(steps):
            data = torch.Generator().manual_seed(self.state["step"])
            batch = torch.randn(2, BATCH, WIDTH, generator=data).to(self.device)
            x, target = batch.chunk(self.parts, 1)[self.part].contiguous()
            if self.is_pipeline:
                loss = self._pipelined(x.clone(), target)
            else:
                loss = (self.model(x) - target).square().mean()
                loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            self.state["step"] += 1
            dist.all_reduce(total := loss.detach().clone())
            losses.append(total.item() / dist.get_world_size())
        return losses


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
