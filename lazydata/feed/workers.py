"""The few numbers that a loader shares with its copies in DataLoader workers."""

import ctypes
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data import get_worker_info

from lazydata.base.rng import derive

# Two cells hold the epochs of the workers' even and odd passes. From `_MARKS` on, each worker has one cell.
_EPOCH, _EPOCH_CALLS, _LOADS, _ANY_STARTED, _PASSES_AT_SET_EPOCH, _PASS_EPOCHS = range(6)
_MARKS = _PASS_EPOCHS + 2
_MOST_WORKERS = 1024


class _Mark(NamedTuple):
    """What a worker says of its latest pass. It fills one cell, so that no other worker reads half of it."""

    number: int
    """Passes are numbered from 1, since the parent last moved or took over the position."""
    team: int
    """The workers that a DataLoader started together have the same team."""

    @classmethod
    def unpack(cls, cell: int) -> "_Mark":
        return cls(*divmod(cell, 1 << 32))

    def pack(self) -> int:
        return self.number << 32 | self.team


class WorkerPass(NamedTuple):
    """A pass that all workers of a DataLoader agree on."""

    is_first: bool
    """Whether no workers have gone on from the parent's position before."""
    epoch: int
    """The pass should be in this epoch, if the loader moves on from pass to pass."""


class WorkerMemory:
    """Shared memory. The parent posts `set_epoch` and loads; each worker posts the passes that it begins."""

    def __init__(self) -> None:
        self._shared = torch.zeros(_MARKS + _MOST_WORKERS, dtype=torch.int64, device="cpu").share_memory_()
        self._epoch_calls = self._loads = 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._shared.share_memory_()  # A plain pickle made a private copy. One sent to a worker is shared already.

    @property
    def _cells(self) -> NDArray[np.int64]:
        return self._shared.numpy()

    def post_epoch(self, epoch: int) -> None:
        self._epoch_calls += 1
        cells = self._cells
        cells[_EPOCH], cells[_EPOCH_CALLS] = epoch, self._epoch_calls
        cells[_PASSES_AT_SET_EPOCH] = _Mark.unpack(int(cells[_MARKS:].max())).number

    def new_epoch(self) -> int | None:
        """Return the epoch that the parent has set since this copy was made or last asked, if it has set one."""
        known, self._epoch_calls = self._epoch_calls, int(self._cells[_EPOCH_CALLS])
        return None if known == self._epoch_calls else int(self._cells[_EPOCH])

    def post_load(self) -> None:
        self._loads += 1
        self._cells[_LOADS] = self._loads
        self.forget_passes()

    @property
    def missed_load(self) -> bool:
        return self._loads != int(self._cells[_LOADS])

    def join_pass(self, first_epoch: int) -> WorkerPass:
        """Begin a pass in this worker: the one that another of its team has begun, or else the next.

        Workers that come at the same moment read the same marks, and so come to the same result without a lock.
        """
        worker, cells = get_worker_info(), self._cells
        team, marks = derive(worker.seed - worker.id, worker.num_workers) >> 32, self._marks()
        latest = max(marks)
        if latest.team == team and latest.number > marks[worker.id].number:
            number, epoch = latest.number, int(cells[_PASS_EPOCHS + latest.number % 2])
        else:
            number, later = latest.number + 1, self._epoch_after(latest.number)
            epoch = first_epoch if later is None else later
            cells[_PASS_EPOCHS + number % 2] = epoch
        cells[_MARKS + worker.id], cells[_ANY_STARTED] = _Mark(number, team).pack(), 1
        return WorkerPass(number == 1, epoch)

    def post_pass_epoch(self, epoch: int) -> None:
        """Say in which epoch this worker's pass is. A state that the worker has loaded may have decided that."""
        mark = self._marks()[get_worker_info().id]
        self._cells[_PASS_EPOCHS + mark.number % 2] = epoch

    def next_epoch(self) -> int | None:
        """Return the epoch after the workers' last pass, or None if there was none or `set_epoch` came since."""
        return self._epoch_after(max(self._marks()).number) if self._any_started.value else None

    def _epoch_after(self, number: int) -> int | None:
        return None if number == self._cells[_PASSES_AT_SET_EPOCH] else int(self._cells[_PASS_EPOCHS + number % 2]) + 1

    def _marks(self) -> list[_Mark]:
        return [_Mark.unpack(cell) for cell in self._cells[_MARKS:].tolist()]

    @property
    def _any_started(self) -> ctypes.c_int64:
        """The cell that says whether a worker has started. Torch's indexing would be much of `state_dict()`."""
        return ctypes.c_int64.from_address(self._shared.data_ptr() + 8 * _ANY_STARTED)

    @property
    def hold_position(self) -> bool:
        """Whether this is the parent, and workers have gone on from its position."""
        return get_worker_info() is None and self._any_started.value != 0

    def forget_passes(self) -> None:
        self._cells[_ANY_STARTED:] = 0
