"""Where this process stands in a `torch.distributed` job, and the few things that ranks tell each other."""

import os
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.data import get_worker_info

from lazydata.base.errors import LazyDataError, whole_number
from lazydata.feed.exchange import any_in_group, exchange_device, largest_in_group
from lazydata.order.slots import Consumer


def _has_process_group() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def world_rank() -> Consumer:
    """Return this process's rank in the whole job. torchrun's variables tell it before the process group exists."""
    if _has_process_group():
        return Consumer(dist.get_rank(), dist.get_world_size())
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return Consumer(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return Consumer(0, 1)


@dataclass(frozen=True)
class Ranks:
    """The user's `rank`, `world_size` and `group` options."""

    rank: int | None = None
    world_size: int | None = None
    group: Any = None

    def __post_init__(self) -> None:
        if (self.rank is None) != (self.world_size is None) or (self.rank is not None and self.group is not None):
            raise LazyDataError("pass both rank and world_size, or group, or none of the three")
        if self.rank is not None and whole_number("rank", self.rank, 0) >= whole_number("world_size", self.world_size):
            raise LazyDataError(f"rank={self.rank} is not below world_size={self.world_size}; ranks count from 0")
        if self.group is not None and not _has_process_group():
            raise LazyDataError("group= needs torch.distributed to be initialized; or pass rank and world_size")
        if self.group is not None and dist.get_rank(self.group) < 0:
            raise LazyDataError("this process is not in the given group; pass its own data-parallel group")

    @property
    def guessed(self) -> bool:
        return self.rank is None and self.group is None

    @property
    def consumer(self) -> Consumer:
        if self.rank is not None and self.world_size is not None:
            return Consumer(int(self.rank), int(self.world_size))
        return world_rank() if self.guessed else Consumer(dist.get_rank(self.group), dist.get_world_size(self.group))

    @property
    def connected(self) -> bool:
        """Whether the ranks that share the stream are exactly those of a live process group."""
        return _has_process_group() and (self.group is not None or self.consumer == world_rank())

    @property
    def can_ask(self) -> bool:
        """Whether this process can ask the other ranks, which a DataLoader worker never can."""
        return self.connected and get_worker_info() is None

    def any(self, flag: bool, *, device: Any = None) -> bool:
        """Return whether `flag` is true on any rank. Every rank must call it. `device` is the loader's."""
        return any_in_group(flag, self.group, device)

    def gather(self, text: str, *, device: Any = None) -> list[str]:
        """Return every rank's `text`. Every rank must call it. Bytes are sent, as `all_gather_object` unpickles."""
        if self.consumer.total == 1:
            return [text]
        if not _has_process_group():
            raise LazyDataError("there is no process group to gather from; collect the states and use ld.merge_states")
        encoded, device = text.encode(), exchange_device(self.group, device)
        padded = bytearray(encoded.ljust(largest_in_group(len(encoded), self.group, device), b"\0"))
        mine = torch.frombuffer(padded, dtype=torch.uint8).to(device)
        everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size(self.group))]
        dist.all_gather(everyone, mine, group=self.group)
        return [part.cpu().numpy().tobytes().rstrip(b"\0").decode() for part in everyone]
