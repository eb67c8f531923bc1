"""The few numbers that a loader shares with its copies in DataLoader workers."""

import ctypes
from typing import Any

import torch
from torch.utils.data import get_worker_info

_EPOCH, _EPOCH_CALLS, _LOADS, _ANY_STARTED, _STARTED = range(5)
_MOST_WORKERS = 1024


class WorkerMemory:
    """Shared memory. The parent posts `set_epoch` and loads; each worker posts that it has taken over the position."""

    def __init__(self) -> None:
        self._cells = torch.zeros(_STARTED + _MOST_WORKERS, dtype=torch.int64, device="cpu").share_memory_()
        self._epoch_calls = self._loads = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._cells.share_memory_()  # A plain pickle made a private copy. One sent to a worker is shared already.

    def post_epoch(self, epoch: int) -> None:
        self._epoch_calls += 1
        self._cells[_EPOCH], self._cells[_EPOCH_CALLS] = epoch, self._epoch_calls

    def new_epoch(self) -> int | None:
        """The epoch that the parent has set since this copy was made or last asked."""
        known, self._epoch_calls = self._epoch_calls, int(self._cells[_EPOCH_CALLS])
        return None if known == self._epoch_calls else int(self._cells[_EPOCH])

    def post_load(self) -> None:
        self._loads += 1
        self._cells[_LOADS] = self._loads
        self.forget_starts()

    @property
    def missed_load(self) -> bool:
        return self._loads != int(self._cells[_LOADS])

    def post_start(self, worker: int) -> bool:
        """Returns whether a worker of this number had already started from the parent's position."""
        before = bool(self._cells[_STARTED + worker])
        self._cells[_ANY_STARTED] = self._cells[_STARTED + worker] = 1
        return before

    @property
    def _any_started(self) -> ctypes.c_int64:
        """Read without torch, whose indexing would be a large part of `state_dict()`."""
        return ctypes.c_int64.from_address(self._cells.data_ptr() + 8 * _ANY_STARTED)

    @property
    def hold_position(self) -> bool:
        """Whether this is the parent, and workers have gone on from its position."""
        return get_worker_info() is None and self._any_started.value != 0

    def forget_starts(self) -> None:
        self._cells[_ANY_STARTED:] = 0
