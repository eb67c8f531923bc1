"""The deal of order 2, which gives every lane the same amount and has it read many blocks side by side.

Lanes form teams, which are dealt whole files. A team's files fall into pools, and the blocks of a pool are dealt to
groups of its lanes. A group is one lane, unless that would get too few blocks: then its lanes each take a fraction of
the rows of the same blocks. A group reads its blocks in rounds that fit its memory.
"""

import math
from collections.abc import Sequence
from functools import cached_property, partial
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from lazydata.base.rng import derive, permutation
from lazydata.base.rows import Extents, Reader
from lazydata.order.deal.dividing import Division, Numbers, divide, effective_count, samples
from lazydata.order.deal.parts import DealOptions, Part, Round

MB = 1 << 20
POOL_FILES, _MOST_POOL_FILES = 32, 1024
_SMALL_FILES = 128  # Without a shuffle, this many make a pool and a round, so that they can be read together.
_POOL_BYTES = 32768 * MB  # Larger files have larger footers, so down to half as many make a pool.
OPEN_BYTES = 320 * MB  # For the open blocks of all lanes and sources together.
ROUND_BLOCKS, _MOST_ROUND_BLOCKS = 48, 256
WANTED_BLOCKS = 32  # With these, a batch of 32 sorted rows has about 90% of the labels that a full shuffle gives it.
ROUND_STORED_BYTES = 2048 * MB  # A resume reads a round again from its start.
EXTRA_STORED_BYTES = 16384 * MB  # What groups may add to an epoch's reading, if each lane is in a process of its own.
_LARGE_ROW_BYTES = 128 << 10
_LARGE_FILE_BYTES, _MOST_SHARING_LANES = 32 * MB, 8
# For the warning alone: too few blocks for all lanes and for one, and sizes that a window cannot make up for.
_FEW_BLOCKS, _FEW_LANE_BLOCKS, _LARGE_BLOCK_BYTES, _LONG_PART_BYTES = 16, 4, 4 * MB, 32 * MB


class _Pool(NamedTuple):
    """The blocks of some files, and their division among the groups of a team."""

    files: Numbers
    blocks: Numbers
    rows: list[int | None]
    extents: Extents
    group_lanes: list[int]
    division: Division
    effective_blocks: float
    lane_bytes: float
    """The memory for a lane's open blocks."""


class SizeDeal:
    def __init__(self, reader: Reader, options: DealOptions) -> None:
        self._reader, self._options = reader, options
        # Without a key, every rotation has the same portions.
        self._identity = reader, options.lanes, options.share, options.key, options.key and options.rotation
        self._team_lanes, self._teams = options.cache.load(self._identity, self._form_teams, _division_bytes)
        self._team, self._member = _place(options.hand, self._team_lanes)

    def pools(self) -> list[Sequence[int]]:
        files = np.flatnonzero(self._teams.owners == self._team)
        if (key := self._key("pools", self._team)) is None:
            if self._team_lanes[self._team] > 1:
                return [pool.tolist() for pool in np.array_split(files, max(len(files) // POOL_FILES, 1))]
            runs = [
                (_SMALL_FILES if small else 1, [*run]) for small, run in groupby(files.tolist(), self._reader.is_small)
            ]
            return [run[start : start + size] for size, run in runs for start in range(0, len(run), size)]
        form_pools = partial(self._form_pools, files, key)
        pools = self._options.cache.load((self._identity, self._team), form_pools, lambda _: 4096 + 40 * len(files))
        return [pools[index] for index in permutation(derive(key, self._options.epoch), len(pools))]

    def rounds(self, files: Sequence[int]) -> list[Round]:
        pool, options = self._pool(files), self._options
        group, member = _place(self._member, pool.group_lanes)
        lanes, parts, stored = pool.group_lanes[group], [], 0
        for index, (low, high) in pool.division.of(group):
            start, stop = (high if at == lanes else low + (high - low) * at / lanes for at in (member, member + 1))
            sizes = pool.rows[index], pool.extents.plain.item(index), pool.extents.held.item(index)
            parts.append(Part(pool.files.item(index), pool.blocks.item(index), 0, None, 1, (start, stop), *sizes))
            stored += pool.extents.stored.item(index)
        if not parts or (key := self._key("rounds", files[0], group, options.epoch)) is None:
            if parts and all(map(self._reader.is_small, files)):
                return [parts]
            return [[part] for part in parts]
        by_memory = math.ceil(sum(part.held for part in parts) / (pool.lane_bytes * lanes))
        by_number = max(round(_effective_parts(parts) / ROUND_BLOCKS), math.ceil(len(parts) / _MOST_ROUND_BLOCKS))
        count = min(max(by_memory, by_number, round(stored / ROUND_STORED_BYTES)), len(parts))
        return [[parts[index] for index in sample.tolist()] for sample in samples(len(parts), count, key)]

    def mixes_poorly(self, files: Sequence[int], rounds: list[Round]) -> bool:
        pool, teams = self._pool(files), len(self._team_lanes)
        if self._options.key is None or not rounds:
            return False
        file_sizes = self._file_sizes[files].tolist()
        if (
            sum(file_sizes) > _LARGE_BLOCK_BYTES
            and effective_count(file_sizes) * teams < min(_FEW_BLOCKS, self._effective_files) / 2
        ):
            return True  # Thousands of small files have parted the large ones.
        if pool.extents.plain.max() < _LARGE_BLOCK_BYTES:
            return False
        side_by_side = _effective_parts(rounds[0]) / self._options.share
        outlasts_windows = max(part.plain * part.width for part in rounds[0]) > _LONG_PART_BYTES
        return (
            pool.effective_blocks * teams < _FEW_BLOCKS
            or side_by_side * len(pool.group_lanes) * teams < _FEW_BLOCKS
            or (side_by_side < _FEW_LANE_BLOCKS and outlasts_windows)
        )

    @property
    def _effective_files(self) -> float:
        return self._options.cache.load(self._reader, lambda: effective_count(self._file_sizes.tolist()))

    @cached_property
    def _file_sizes(self) -> Numbers:
        return np.asarray(self._reader.file_sizes, np.int64)

    def _key(self, *purpose: object) -> int | None:
        """Return the random key for `purpose` in this rotation, or None without a shuffle."""
        return None if self._options.key is None else derive(self._options.key, self._options.rotation, *purpose)

    def _form_teams(self) -> tuple[list[int], Division]:
        """Return the number of lanes in each team, and the division of the files among the teams.

        Teams are as small as they can be while whole files still load them evenly.
        """
        sizes, lanes = self._file_sizes, self._options.lanes
        most = min(self._effective_files // POOL_FILES, int(sizes.sum()) // (2 * int(sizes.max()) + 1))
        team = math.ceil(lanes / max(most, 1))
        typical = int(np.argsort(sizes, kind="stable")[len(sizes) // 2])
        if team < min(lanes, _MOST_SHARING_LANES) and sizes[typical] >= _LARGE_FILE_BYTES:
            # Lanes that share files of many blocks fetch and hold each footer once.
            team = max(team, min(len(self._reader.blocks(typical)) // POOL_FILES, _MOST_SHARING_LANES))
        team_lanes = _even_sizes(lanes, max(1, lanes // team))
        return team_lanes, divide(sizes, team_lanes, self._key("files"), may_cut=False)

    def _form_pools(self, files: Numbers, key: int) -> list[list[int]]:
        """Divide a team's files into pools. Small files beside large ones add little mixing, so they hardly count."""
        sizes = self._file_sizes[files]
        effective = effective_count(sizes.tolist())
        by_bytes = min(int(sizes.sum()) // _POOL_BYTES, effective // (POOL_FILES // 2))
        count = int(max(effective // POOL_FILES, by_bytes, math.ceil(len(files) / _MOST_POOL_FILES), 1))
        owners = divide(sizes, [1] * count, key, may_cut=False).owners
        pools = np.split(files[np.argsort(owners, kind="stable")], np.cumsum(np.bincount(owners))[:-1])
        return [pool.tolist() for pool in pools]

    def _pool(self, files: Sequence[int]) -> _Pool:
        key = self._identity, self._team, tuple(files)
        return self._options.cache.load(key, lambda: self._divide_pool(files), lambda pool: 4096 + 96 * len(pool.rows))

    def _divide_pool(self, files: Sequence[int]) -> _Pool:
        """Open a pool's files, form the team's lanes into groups, and divide the blocks among those groups."""
        opened = [(self._reader.blocks(file), self._reader.extents(file)) for file in files]
        rows = [count for block_rows, _ in opened for count in block_rows]
        counts = [len(block_rows) for block_rows, _ in opened]
        file_extents = [extents for _, extents in opened]
        extents = Extents(*map(np.concatenate, zip(Extents.none(), *file_extents, strict=True)))
        blocks = np.array([block for count in counts for block in range(count)], np.int64)
        amounts = extents.plain if None in rows else np.array(rows, np.int64)
        effective, lanes = effective_count(amounts.tolist()), self._team_lanes[self._team]
        share = self._options.share
        groups, wanted, lane_bytes = lanes, max(WANTED_BLOCKS * share, 1), OPEN_BYTES * share / self._options.lanes
        if None not in rows and extents.plain.sum() > _LARGE_ROW_BYTES * amounts.sum():
            # The windows and batches of such rows need the memory, and hold few rows anyway.
            wanted, lane_bytes = 1, lane_bytes / 4
        if self._options.key is not None and effective:
            alone = min(effective / lanes, lane_bytes * len(rows) / max(int(extents.held.sum()), 1))
            allowed = 1 + int(EXTRA_STORED_BYTES * max(share, 1 / 16)) // max(int(self._file_sizes.sum()), 1)
            groups = max(lanes // math.ceil(wanted / alone), math.ceil(lanes / min(allowed, _MOST_SHARING_LANES)))
        group_lanes = _even_sizes(lanes, groups)
        division = divide(amounts, group_lanes, self._key("blocks", *files[:1]), may_cut=True)
        return _Pool(np.repeat(files, counts), blocks, rows, extents, group_lanes, division, effective, lane_bytes)


def _effective_parts(parts: Round) -> float:
    """Return how many parts of equal size would mix as well as `parts`."""
    return effective_count([int(part.plain * part.width) for part in parts])


def _even_sizes(total: int, count: int) -> list[int]:
    """Return `count` nearly equal whole numbers that add up to `total`."""
    return [high - low for low, high in pairwise(total * edge // count for edge in range(count + 1))]


def _place(index: int, sizes: list[int]) -> tuple[int, int]:
    """Return which of consecutive ranges with the even `sizes` holds `index`, and the place in that range."""
    number = ((index + 1) * len(sizes) - 1) // sum(sizes)
    return number, index - sum(sizes[:number])


def _division_bytes(teams: tuple[list[int], Division]) -> int:
    return 4096 + teams[1].owners.nbytes
