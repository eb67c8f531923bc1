"""Batches under a token budget. A lane sorts a pile of its next items by length, and divides that into batches.

The budget is no part of the plan, just as a batch size is not. The cursor names it, so a lane can go on under another:
`[TAG, the plan's cursor at the start of the pile, batches before the pile, turns, a check of the pile]`. Each of the
turns is a budget and the number of items given under it, from what the turns before had left.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
from numpy.typing import NDArray

from lazydata.base.buffers import Offsets
from lazydata.base.errors import LazyDataError
from lazydata.base.gather import Gatherer
from lazydata.base.rng import derive, fractions
from lazydata.base.values.schemas import of_one_schema
from lazydata.order.batcher import Batcher, Measure
from lazydata.order.budget import MOST_TOKENS, Budget, Shapes
from lazydata.order.carryover.front import PartWay
from lazydata.order.checks import MARK, check_of_items, check_of_numbers, split_check, verify
from lazydata.order.chunk import EPOCH, SOURCE, Chunk, Cursor, is_count, shifted
from lazydata.order.lane import Lane
from lazydata.order.stage import Stage, Unfinished, fits

TAG = "pile"
# These are part of order 3. A pile is measured in batches, and an item as its fraction of one.
PILE_BATCHES, _FEWEST_BATCHES = 128, 16
_PILE_TOKENS, _PILE_ITEMS = 4 << 20, 1 << 17
_ONE_BATCH = 1 << 40
_MUCH_PADDING = 0.1
# The multiples of each of these, and their sums, spread evenly modulo 1.
_BATCH_STRIDE, _LANE_STRIDE = 0.6180339887498949, 0.41421356237309515

Turn = list[int]
"""The three numbers of a budget, and the items that were given under it."""


def is_piled(cursor: Cursor) -> bool:
    return isinstance(cursor, list) and cursor[:1] == [TAG]


def top_stage(plan: Stage, cursor: Cursor) -> Stage:
    """Return the stage to which a lane's cursor belongs."""
    return Piled(plan) if is_piled(cursor) else plan


@dataclass(frozen=True)
class Piled(Stage):
    """Stands above a plan for whatever examines a cursor that a `PileCutter` gave. No state names it."""

    input: Stage

    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        """Yield what is left of the pile at `cursor`, in the batches that are due."""
        turns = cursor[3]
        return iter(PileCutter(self.input, lane, cursor, Budget(*turns[-1][:3])).rest_of_pile() if turns else ())

    def accepts(self, cursor: Cursor) -> bool:
        if len(cursor) != 4 or not (
            fits(self.input, cursor[1]) and is_count(cursor[2]) and isinstance(cursor[3], list)
        ):
            return False
        return self.input.is_built and all(map(_is_turn, cursor[3]))

    def inputs(self) -> dict[str, Stage]:
        return {"": self.input}

    def input_cursors(self, cursor: Cursor) -> dict[str, Cursor]:
        return {"": cursor[1]}

    def unfinished(self, lane: Lane, cursor: Cursor) -> Unfinished | None:
        if not (batches := list(self.read(lane, cursor))):
            return None
        left, given = sum(map(len, batches)), sum(turn[3] for turn in cursor[3])
        after = batches[-1].at(len(batches[-1]))[1]
        return Unfinished(np.concatenate([batch.members for batch in batches]), left / (left + given), after)


def _is_turn(turn: object) -> bool:
    if not (isinstance(turn, list) and len(turn) == 4 and all(map(is_count, turn))):
        return False
    items, tokens, multiple, given = turn
    return min(items, multiple, given) > 0 and max(tokens, multiple) <= MOST_TOKENS


class PileCutter:
    """Cuts a lane's items into batches under `budget`. With no tokens in that, it only ends the pile that is open."""

    def __init__(self, plan: Stage, lane: Lane, cursor: Cursor, budget: Budget) -> None:
        self._plan, self._lane, self._budget = plan, lane, budget
        (_, start, number, turns), check = split_check(cursor if is_piled(cursor) else [TAG, cursor, 0, []])
        self._number: int = number
        self._turns: list[Turn] = turns
        self._stored_check = check
        self.batcher = Batcher(plan.read(lane, start), start)
        self._coming = self._measure(self._first_budget)
        self._due: deque[Callable[[], Chunk]] = deque()
        self._pile_batches = 0
        self.usual_items = 1.0
        """The mean number of items in the batches of the latest pile."""

    def cut(self) -> Chunk | None:
        """Return the next batch, or None at the end."""
        if not self._due and (self._budget.tokens or self._turns):
            self._open_pile()
        if not self._due:
            return None
        with self._lane.timed("group"):
            batch = self._due.popleft()()
        if self._budget.tokens:  # The next pile fills as this one drains, so there is no pause between them.
            self._coming.fill(1 - len(self._due) / self._pile_batches)
        return batch

    @property
    def is_in_pile(self) -> bool:
        return bool(self._due or self._turns)

    def rest_of_pile(self) -> list[Chunk]:
        self._open_pile()
        return [make() for make in self._due]

    @property
    def _first_budget(self) -> Budget:
        """The budget under which the next pile was begun, or will be. It decides where that ends."""
        return Budget(*self._turns[0][:3]) if self._turns else self._budget

    def _open_pile(self) -> None:
        lane, batcher, count = self._lane, self.batcher, self._pile_size()
        with lane.timed("group"):
            before, chunks = batcher.cursor, batcher.take_chunks(count)
            pile = _Pile(chunks, lane, self._number)
            check = pile.check()
            if self._turns:
                verify(self._stored_check, check, lane, "batches")
            if chunks:
                self._number += len(pile.batches(self._first_budget, []))
                self.usual_items = count / len(pile.batches(self._budget, []))
                ends = _Ends(cache(before), cache(batcher.cursor), pile.number, self._number, check, count)
                self._due = deque(pile.due(self._budget, self._turns, ends))
        self._turns, self._pile_batches, self._coming = [], len(self._due), self._measure(self._budget)

    def _measure(self, budget: Budget) -> Measure:
        runtime = self._lane.runtime
        batches = min(max(_PILE_TOKENS // (budget.tokens or 1), _FEWEST_BATCHES), PILE_BATCHES)
        sizes = partial(_batch_fractions, self._lane, budget)
        return Measure(self.batcher, _PILE_ITEMS, batches * _ONE_BATCH, sizes, runtime.numbers.values())

    def _pile_size(self) -> int:
        """Return the number of items in the next pile.

        Sorting would bring a source's next epoch forward, so a pile ends before that. In a mix it still has
        `_FEWEST_BATCHES`, or else small sources would leave nothing to sort.
        """
        if not (chunks := self.batcher.peek(count := self._coming.fill())):
            return 0
        origins = np.concatenate([chunk.origins[:, [SOURCE, EPOCH]] for chunk in chunks])
        _, firsts, sources = np.unique(origins[:, 0], return_index=True, return_inverse=True)
        if (is_later := origins[:, 1] > origins[firsts, 1][sources]).any():
            sizes = np.concatenate([_batch_fractions(self._lane, self._first_budget, chunk) for chunk in chunks])
            fewest = int(np.cumsum(sizes).searchsorted(_FEWEST_BATCHES * _ONE_BATCH)) + 1
            count = min(count, max(int(is_later.argmax()), fewest))
        if self._plan.resumes_inside_chunks:
            return count
        ends = np.cumsum([len(chunk) for _, chunk in zip(chunks, self.batcher.upcoming(), strict=False)])
        return ends.item(ends.searchsorted(count))


def _batch_fractions(lane: Lane, budget: Budget, items: Chunk) -> Offsets:
    return -(-_ONE_BATCH // budget.capacities(budget.cells(lane.runtime.shapes(items))))


@dataclass(frozen=True)
class _Ends:
    """What the cursors in a pile are made of. It outlives the pile, so it holds no data."""

    before: Callable[[], Cursor]
    after: Callable[[], Cursor]
    number: int
    next_number: int
    check: str
    count: int

    def cursor(self, earlier: list[Turn], budget: Budget, given: int) -> Cursor:
        """Return the cursor once `given` items have followed the `earlier` turns."""
        turns = [*earlier, [*budget, given]] if given else earlier
        if (total := sum(turn[3] for turn in turns)) >= self.count:
            return [TAG, self.after(), self.next_number, []]
        start = [TAG, self.before(), self.number, turns]
        return PartWay([*start, self.check], self.after, total / self.count) if turns else start


class _TaskItems:
    """The items of a pile that may share batches."""

    def __init__(self, chunks: list[Chunk], shapes: list[Shapes]) -> None:
        self._gather, self._epoch = Gatherer(of_one_schema([chunk.data for chunk in chunks])), chunks[0].epoch
        self.origins = np.concatenate([chunk.origins for chunk in chunks])
        self.shapes = shapes[0]._replace(widths=np.concatenate([part.widths for part in shapes]))

    def chunk(self, picks: NDArray[np.intp], at: Callable[[int], Cursor]) -> Chunk:
        return Chunk(self._gather(picks), self.origins[picks], at, self._epoch)


_Batch = tuple[int, NDArray[np.intp]]
"""The number of a task in its pile, and some of its items."""


class _Pile:
    """Consecutive items of a lane, which has given `number` batches before them."""

    def __init__(self, chunks: list[Chunk], lane: Lane, number: int) -> None:
        self._chunks, self._lane, self.number = chunks, lane, number
        by_task: dict[str, list[tuple[Chunk, Shapes]]] = defaultdict(list)
        for chunk in chunks:
            shapes = lane.runtime.shapes(chunk)
            by_task[shapes.task or ""].append((chunk, shapes))
        self._tasks = [_TaskItems(*map(list, zip(*by_task[name], strict=True))) for name in sorted(by_task)]
        self._untouched: dict[Budget, list[_Batch]] = {}

    def check(self) -> str:
        """Return a digest of the items, and of the shapes by which they are divided."""
        of_items = int(check_of_items(self._chunks, self._lane, built=True).removeprefix(MARK), 16)
        shapes = (np.append(items.shapes.widths, items.shapes.rows) for items in self._tasks)
        return check_of_numbers(np.concatenate([[of_items], *shapes]))

    def _too_long(self, items: _TaskItems, index: int, cells: int, budget: Budget) -> LazyDataError:
        """Return the error for an item over the budget. The data is sound, as another budget may hold it."""
        rows = f" in its {items.shapes.rows} rows" * (items.shapes.rows > 1)
        return LazyDataError(
            f"{self._lane.runtime.locate(items.origins[index])}: an instance takes {cells:,} tokens{rows}, and "
            f"max_tokens is {budget.tokens:,}; raise that, lower the task's max_length, or leave such instances out "
            "with .filter_length"
        )

    def _warn_of_padding(self, budget: Budget, cells: list[Offsets]) -> None:
        """Warn if a lane's first pile is too small to sort well, and fewer lanes would help."""
        runtime, batches = self._lane.runtime, self.batches(budget, [])
        if self.number or runtime.lane_count <= runtime.consumers or len(batches) >= _FEWEST_BATCHES:
            return
        padded = sum(len(picks) * cells[task][picks[0]] for task, picks in batches)
        if (padding := 1 - sum(task_cells.sum() for task_cells in cells) / padded) > _MUCH_PADDING:
            runtime.warn(
                TAG,
                f"each of the {runtime.lane_count} lanes has only about {len(batches)} batches of {budget.tokens:,} "
                f"tokens to sort, so {padding:.0%} of their cells are padding; use fewer lanes or a lower max_tokens",
            )

    def due(self, budget: Budget, turns: list[Turn], ends: _Ends) -> Iterator[Callable[[], Chunk]]:
        """Yield a maker of each batch that is still to be given under `budget`."""
        earlier, skipped = (turns[:-1], turns[-1][3]) if turns and turns[-1][:3] == [*budget] else (turns, 0)
        at, given = partial(ends.cursor, earlier, budget), 0
        cells = [budget.cells(items.shapes) for items in self._tasks]
        if not turns:
            self._warn_of_padding(budget, cells)
        for task, picks in self.batches(budget, earlier):
            if len(rest := picks[max(skipped - given, 0) :]):
                if 0 < budget.tokens < cells[task][rest[0]]:
                    raise self._too_long(self._tasks[task], rest[0], cells[task][rest[0]], budget)
                yield partial(self._tasks[task].chunk, rest, shifted(at, max(given, skipped)))
            given += len(picks)

    def batches(self, budget: Budget, earlier: list[Turn]) -> list[_Batch]:
        """Return, in their order, the batches of the items that the `earlier` turns have left."""
        is_left = [np.ones(len(items.origins), np.bool_) for items in self._tasks]
        if not earlier:
            if budget not in self._untouched:
                self._untouched[budget] = self._divided(budget, is_left)
            return self._untouched[budget]
        for *numbers, given in earlier:
            for task, picks in self._divided(Budget(*numbers), is_left):
                is_left[task][picks[: max(given, 0)]] = False
                given -= len(picks)
        return self._divided(budget, is_left)

    def _divided(self, budget: Budget, is_left: list[NDArray[np.bool_]]) -> list[_Batch]:
        """Return the batches in an order in which any few, of this lane or of its neighbours, cover all lengths."""
        batches: list[_Batch] = []
        for task, items in enumerate(self._tasks):
            if len(left := np.flatnonzero(is_left[task])):
                cells = budget.cells(items.shapes)
                left = left[np.argsort(-cells[left], kind="stable")]
                batches += ((task, picks) for picks in np.split(left, budget.divide(cells[left])[1:-1]))
        seat = self._lane.seat
        first = fractions(derive(seat.key, TAG), 0).item() + seat.index * _LANE_STRIDE
        points = (first + (self.number + np.arange(len(batches))) * _BATCH_STRIDE) % 1
        return [batches[rank] for rank in points.argsort().argsort().tolist()]
