"""The deal that gives every lane the same amount and has it read many blocks side by side.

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
from lazydata.order.deal.dividing import SLACK, Division, Numbers, divide, effective_count, middling, samples
from lazydata.order.deal.parts import COARSE, FINE, WHOLE, DealOptions, Grid, Part, Round

MB = 1 << 20
POOL_FILES, _MOST_POOL_FILES = 32, 1024
_SMALL_FILES = 128  # Without a shuffle, this many make a pool and a round, so that they can be read together.
_POOL_BYTES = 32768 * MB  # Larger files have larger footers, so down to half as many make a pool.
OPEN_BYTES = 320 * MB  # For the open blocks of all lanes and sources together.
ROUND_BLOCKS, _MOST_ROUND_BLOCKS = 48, 256
WANTED_BLOCKS = 32  # With these, a batch of 32 sorted rows has about 90% of the labels that a full shuffle gives it.
ROUND_STORED_BYTES = 2048 * MB  # A resume reads a round again from its start.
EXTRA_STORED_BYTES = 16384 * MB  # What groups may add to an epoch's reading, if each lane is in a process of its own.
STREAM_BYTES = 1024 * MB  # What the open blocks of a mix may grow to, so that each lane has streams of its own.
_STREAM_SLACK = 0.02  # Even a sliver of a stream costs the reading of all of it.
_LONG_ROW_BYTES, _LARGE_ROW_BYTES = 32 << 10, 128 << 10
_LARGE_FILE_BYTES = 32 * MB
_LEAST_STEPS = 64  # Of the grid, in a lane's fraction of a block. Lanes differ by one step.
MOST_SHARING_LANES, _MANY_LANES = 8, 32
# For the warning alone: too few blocks for all lanes and for one, and sizes that a window cannot make up for.
_FEW_BLOCKS, _FEW_LANE_BLOCKS, _LARGE_BLOCK_BYTES, _LONG_PART_BYTES = 16, 4, 4 * MB, 32 * MB


class Blocks(NamedTuple):
    """The blocks of some files. Each has the number of its file, and its own number there."""

    files: Numbers
    numbers: Numbers
    rows: list[int | None]
    extents: Extents

    def has_rows_over(self, row_bytes: int) -> bool:
        """Return whether the rows are known to be larger than `row_bytes` on average."""
        return None not in self.rows and self.extents.plain.sum() > row_bytes * sum(filter(None, self.rows))

    @property
    def are_streams(self) -> bool:
        """Whether the blocks are mostly streams: whole files that take a paused decoder to read."""
        is_only_block = np.bincount(self.files)[self.files] == 1
        plain = self.extents.plain
        return 2 * plain[is_only_block & (self.extents.held < plain)].sum() > plain.sum()


class _Pool(NamedTuple):
    """The blocks of some files, and their division among the groups of a team."""

    blocks: Blocks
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
        self._team, self._member = place_among(options.hand, self._team_lanes)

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
        group, member = self._place_in_group(pool.group_lanes)
        blocks, lanes, parts, cut, stored = pool.blocks, pool.group_lanes[group], [], [], 0
        grid = self._grid(pool.effective_blocks / sum(pool.group_lanes))
        for index, (low, high) in pool.division.of(group):
            start, stop = (high if at == lanes else low + (high - low) * at / lanes for at in (member, member + 1))
            sizes = blocks.rows[index], blocks.extents.plain.item(index), blocks.extents.held.item(index)
            file, block = blocks.files.item(index), blocks.numbers.item(index)
            parts.append(Part(file, block, 0, None, 1, (start, stop), *sizes, grid))
            if (low, high) != WHOLE:
                cut.append(parts[-1])
            stored += blocks.extents.stored.item(index)
        if not parts or (key := self._key("rounds", files[0], group, options.epoch)) is None:
            if parts and all(map(self._reader.is_small, files)):
                return [parts]
            return [[part] for part in parts]
        by_memory = math.ceil(sum(part.held for part in parts) / (pool.lane_bytes * lanes))
        by_number = max(round(_effective_parts(parts) / ROUND_BLOCKS), math.ceil(len(parts) / _MOST_ROUND_BLOCKS))
        count = min(max(by_memory, by_number, round(stored / ROUND_STORED_BYTES)), len(parts))
        return self._form_rounds(blocks, parts, cut, count, key)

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
        if pool.blocks.extents.plain.max() < _LARGE_BLOCK_BYTES:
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

    @property
    def _least_sharing(self) -> int:
        """How many lanes must read the same streams for those of a whole mix to fit in one process.

        More lanes than the default are taken to be spread over as many processes.
        """
        lanes, share, files = self._options.lanes, self._options.share, len(self._file_sizes)
        if share == 1 or not 1 < lanes <= MOST_SHARING_LANES:
            return 1
        if not (typical := self._blocks_of([middling(self._file_sizes)])).are_streams:
            return 1
        fitting = STREAM_BYTES * share / typical.extents.held.item(0)
        for sharing in 1, 2, 4:
            groups = max(lanes // sharing, 1)
            # A group has one whole stream open, and those that are cut besides, which matter if there are few files.
            if (files if files < 2 * groups else groups) <= fitting:
                return min(sharing, lanes)
        return lanes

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
        team, typical = max(team, self._least_sharing), middling(sizes)
        if team < min(lanes, MOST_SHARING_LANES) and sizes[typical] >= _LARGE_FILE_BYTES:
            # Lanes that share files of many blocks fetch and hold each footer once.
            team = max(team, min(len(self._reader.blocks(typical)) // POOL_FILES, MOST_SHARING_LANES))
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
        key, divide_pool = (self._identity, self._team, tuple(files)), partial(self._divide_pool, files)
        return self._options.cache.load(key, divide_pool, lambda pool: 4096 + 96 * len(pool.blocks.rows))

    def _blocks_of(self, files: Sequence[int]) -> Blocks:
        opened = [(self._reader.blocks(file), self._reader.extents(file)) for file in files]
        rows = [count for block_rows, _ in opened for count in block_rows]
        counts = [len(block_rows) for block_rows, _ in opened]
        file_extents = [extents for _, extents in opened]
        extents = Extents(*map(np.concatenate, zip(Extents.none(), *file_extents, strict=True)))
        numbers = np.array([block for count in counts for block in range(count)], np.int64)
        return Blocks(np.repeat(np.array(files, np.int64), counts), numbers, rows, extents)

    def _divide_pool(self, files: Sequence[int]) -> _Pool:
        """Open a pool's files, form the team's lanes into groups, and divide the blocks among those groups."""
        blocks, share, lanes = self._blocks_of(files), self._options.share, self._team_lanes[self._team]
        amounts = self._amounts(blocks)
        effective = effective_count(amounts.tolist())
        groups, wanted, lane_bytes = lanes, max(WANTED_BLOCKS * share, 1), OPEN_BYTES * share / self._options.lanes
        if blocks.has_rows_over(_LARGE_ROW_BYTES):
            # The windows and batches of such rows need the memory, and hold few rows anyway.
            wanted, lane_bytes = 1, lane_bytes / 4
        if self._options.key is not None and effective:
            alone = min(effective / lanes, lane_bytes * len(amounts) / max(int(blocks.extents.held.sum()), 1))
            allowed = 1 + int(EXTRA_STORED_BYTES * max(share, 1 / 16)) // max(int(self._file_sizes.sum()), 1)
            sharing = self._wanted_sharing(blocks, wanted, alone)
            groups = max(lanes // sharing, math.ceil(lanes / min(allowed, self._most_sharing)))
        group_lanes = _even_sizes(lanes, min(groups, max(lanes // self._least_sharing, 1)))
        division = self._divide_blocks(blocks, amounts, group_lanes, self._key("blocks", *files[:1]))
        return _Pool(blocks, group_lanes, division, effective, lane_bytes)

    def _amounts(self, blocks: Blocks) -> Numbers:
        """Return what each block counts for: its rows, or its bytes if those are long and so make many instances."""
        is_by_bytes = None in blocks.rows or blocks.has_rows_over(_LONG_ROW_BYTES)
        return blocks.extents.plain if is_by_bytes else np.array(blocks.rows, np.int64)

    @property
    def _most_sharing(self) -> int:
        """How many lanes may share blocks in order to mix them. A step of many lanes is mixed by their number."""
        return MOST_SHARING_LANES if self._options.lanes <= _MANY_LANES else MOST_SHARING_LANES // 2

    def _wanted_sharing(self, blocks: Blocks, wanted: float, alone: float) -> int:
        """Return how many lanes must share to have `wanted` blocks open, if one by itself would have `alone`."""
        # Each process would decompress the whole of a shared stream, so a lane has one beyond its memory.
        return math.ceil(int(wanted) / max(alone, 1) if blocks.are_streams else wanted / alone)

    def _divide_blocks(self, blocks: Blocks, amounts: Numbers, group_lanes: list[int], key: int | None) -> Division:
        return divide(amounts, group_lanes, key, may_cut=True, slack=_STREAM_SLACK if blocks.are_streams else SLACK)

    def _grid(self, blocks_per_lane: float) -> Grid:
        """Return a grid that is fine enough for lanes to get as many rows. The coarse one is quicker."""
        return FINE if blocks_per_lane * COARSE.period < _LEAST_STEPS else COARSE

    def _place_in_group(self, group_lanes: list[int]) -> tuple[int, int]:
        """Return the lane's group and its place there. Neighbours fill one step, so they are in different groups."""
        member, group = divmod(self._member, len(group_lanes))
        return sorted(range(len(group_lanes)), key=lambda other: -group_lanes[other])[group], member

    def _form_rounds(self, blocks: Blocks, parts: Round, cut: Round, count: int, key: int) -> list[Round]:
        """Divide a lane's parts into up to `count` rounds. Other groups have pieces of the `cut` parts' blocks."""
        if not (cut and blocks.are_streams):
            return sampled_rounds(parts, count, key)
        # All groups read their pieces at about the same time, so that a process decompresses those streams once.
        whole = [part for part in parts if part not in cut]
        rounds = sampled_rounds(whole, max(min(count, len(whole)), 1), key)
        when = derive(self._key("cut streams", self._options.epoch)) / 2**64
        rounds[int(when * len(rounds))] += cut
        return rounds


def sampled_rounds(parts: Round, count: int, key: int) -> list[Round]:
    """Divide `parts` into `count` rounds, each with a random sample from all over them."""
    return [[parts[index] for index in sample.tolist()] for sample in samples(len(parts), count, key)]


def _effective_parts(parts: Round) -> float:
    """Return how many parts of equal size would mix as well as `parts`."""
    return effective_count([int(part.plain * part.width) for part in parts])


def _even_sizes(total: int, count: int) -> list[int]:
    """Return `count` nearly equal whole numbers that add up to `total`."""
    return [high - low for low, high in pairwise(total * edge // count for edge in range(count + 1))]


def place_among(index: int, sizes: list[int]) -> tuple[int, int]:
    """Return which of consecutive ranges with the even `sizes` holds `index`, and the place in that range."""
    number = ((index + 1) * len(sizes) - 1) // sum(sizes)
    return number, index - sum(sizes[:number])


def _division_bytes(teams: tuple[list[int], Division]) -> int:
    return 4096 + teams[1].owners.nbytes
