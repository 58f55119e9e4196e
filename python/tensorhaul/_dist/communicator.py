"""Ranks that work together, and fail together.

Only point-to-point messages are used. They need no process group for a subset of the ranks, and a
message to or from a dead rank fails at once, where a collective would leave bystanders waiting.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from .. import _errors
from .._errors import Error, InvalidArgumentError

if TYPE_CHECKING:
    import torch

_Value = TypeVar("_Value")

_TAG = 0x7468
_FAN_OUT = 8


def _tree_links(members: Sequence[int], rank: int, fan_out: int) -> tuple[int | None, list[int]]:
    """A rank's parent and children in the tree whose root is the first member."""
    at = members.index(rank)
    children = list(members[at * fan_out + 1 : (at + 1) * fan_out + 1])
    return (members[(at - 1) // fan_out] if at else None), children


class _Failure(NamedTuple):
    rank: int
    kind: str
    message: str

    @classmethod
    def of(cls, rank: int, error: Exception) -> _Failure:
        name = type(error).__name__
        if isinstance(error, Error):
            return cls(rank, name, str(error))
        return cls(rank, "Error", f"{name}: {error}")

    def exception(self) -> Exception:
        kind: type[Error] = getattr(_errors, self.kind, Error)
        return kind(f"rank {self.rank} failed: {self.message}")


class Ranks:
    """Sets of global ranks that this one is in. With none, it works alone.

    An error inside `attempt` is kept until the next `agree`, which raises it on every rank.
    """

    def __init__(self, sets: Sequence[Sequence[int]] = (), group: Any = None) -> None:
        self.sets = [members for members in sets if len(members) > 1]
        self.error: Exception | None = None
        self.rank = 0
        self._group = group
        if self.sets:
            import torch.distributed as dist

            self.rank = dist.get_rank()
            self.device = _device_of(group)

    @classmethod
    def of_group(cls, group: Any, first: int = 0) -> Ranks:
        """All of a group, or of the world, led by its rank `first`."""
        import torch.distributed as dist

        if group is None and not (dist.is_available() and dist.is_initialized()):
            return cls()
        if dist.get_rank(group) < 0:
            raise InvalidArgumentError(f"rank {dist.get_rank()} is not in the group that it gave")
        members = dist.get_process_group_ranks(dist.group.WORLD if group is None else group)
        if not 0 <= first < len(members):
            raise InvalidArgumentError(f"a group of {len(members)} has no rank {first}")
        return cls([members[first:] + members[:first]], group)

    @classmethod
    def of_meshes(cls, meshes: Sequence[Any]) -> Ranks:
        own = (mesh for mesh in meshes if mesh.get_coordinate() is not None)
        sets = list(dict.fromkeys(frozenset(mesh.mesh.flatten().tolist()) for mesh in own))
        return cls([sorted(one) for one in sets if not any(one < other for other in sets)])

    @property
    def members(self) -> Sequence[int]:
        """The first set, which for a group is the only one."""
        return self.sets[0] if self.sets else [self.rank]

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def position(self) -> int:
        return self.members.index(self.rank)

    @contextmanager
    def attempt(self, peer: int | None = None) -> Iterator[None]:
        """`peer` says that the block only talks to that rank."""
        try:
            yield
        except Exception as error:
            if self.error is None:
                self.error = error if peer is None else lost(peer, error)

    def start_send(self, tensor: torch.Tensor, peer: int) -> Any:
        import torch.distributed as dist

        return dist.isend(tensor, peer, self._group, _TAG)

    def receive(self, tensor: torch.Tensor, peer: int) -> None:
        import torch.distributed as dist

        dist.recv(tensor, peer, self._group, _TAG)

    def send_object(self, value: Any, peer: int) -> None:
        import torch

        data = bytearray(b"" if value is None else pickle.dumps(value))
        with self.attempt(peer):
            self.start_send(torch.tensor([len(data)], device=self.device), peer).wait()
            if data:
                body = torch.frombuffer(data, dtype=torch.uint8).to(self.device)
                self.start_send(body, peer).wait()

    def receive_object(self, peer: int) -> Any:
        """None if the peer is lost."""
        import torch

        with self.attempt(peer):
            size = torch.zeros(1, dtype=torch.int64, device=self.device)
            self.receive(size, peer)
            if length := int(size.item()):
                body = torch.empty(length, dtype=torch.uint8, device=self.device)
                self.receive(body, peer)
                return pickle.loads(body.cpu().numpy().tobytes())
        return None

    def gather(self, value: _Value) -> Iterator[_Value | None]:
        """Yields each member's value to the first member, or None for one that is lost.

        Every member must run it to its end.
        """
        first, *others = self.members
        if self.rank != first:
            self.send_object(value, first)
            return
        yield value
        for peer in others:
            yield self.receive_object(peer)

    def scatter(self, values: Sequence[_Value] | None) -> _Value | None:
        """This member's own of the first member's values; None if that has none, or is lost."""
        first, *others = self.members
        if self.rank != first:
            received: _Value | None = self.receive_object(first)
            return received
        for position, peer in enumerate(others, 1):
            self.send_object(values[position] if values else None, peer)
        return values[0] if values else None

    def combine(self, value: _Value, merge: Callable[[_Value, _Value], _Value]) -> _Value:
        """All members' values merged into one, less those of the members that are lost."""
        for members in sorted(self.sets, key=list):
            parent, children = _tree_links(members, self.rank, _FAN_OUT)
            for child in children:
                if (theirs := self.receive_object(child)) is not None:
                    value = merge(value, theirs)
            if parent is not None:
                self.send_object(value or None, parent)
                value = self.receive_object(parent) or value
            for child in children:
                self.send_object(value or None, child)
        return value

    def agree(self, more: bool = False) -> bool:
        """Raises if any rank has an error; else says whether any has `more` to do."""
        failure: _Failure | None = None

        def hear(peer: int) -> None:
            nonlocal failure, more
            theirs, has_more = self.receive_object(peer) or (None, False)
            failure, more = failure or theirs, more or has_more

        def tell(peer: int) -> None:
            own = None if self.error is None else _Failure.of(self.rank, self.error)
            self.send_object((own or failure, more) if own or failure or more else None, peer)

        known = self.error
        # A second pass carries the news between meshes that only overlap. No rank knows how
        # many meshes the others are in, so all make two, and in one order.
        for members in sorted(self.sets, key=list) * 2:
            parent, children = _tree_links(members, self.rank, _FAN_OUT)
            for child in children:
                hear(child)
            if parent is not None:
                tell(parent)
                hear(parent)
            known = self.error
            for child in children:
                tell(child)
        # The other ranks have not heard of a child that died while it was told the outcome. This
        # one must act as they do, and the next message finds the loss again.
        self.error = known
        if self.error is not None:
            try:
                raise self.error
            finally:
                # Its traceback holds this object, and so would keep the targets alive.
                self.error = None
        if failure is not None:
            raise failure.exception()
        return more


def meshes_of(dtensors: Iterable[Any]) -> list[Any]:
    """Each of their meshes once."""
    return list({id(one.device_mesh): one.device_mesh for one in dtensors}.values())


def lost(peer: int, cause: Exception) -> Error:
    error = Error(f"lost contact with rank {peer}, which may have died: {cause}")
    error.__cause__ = cause
    return error


def _device_of(group: Any) -> torch.device:
    """Where the group's messages lie: on the CPU if it has a backend for that."""
    import torch
    import torch.distributed as dist

    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds:
        return torch.device("cpu")
    return torch.device(kinds[0], getattr(torch, kinds[0]).current_device())
