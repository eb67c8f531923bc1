"""The protocol of a stage. A tree of stages is a plan."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazydata.order.batcher import Batcher
from lazydata.order.chunk import Chunk, Cursor, is_count
from lazydata.order.lane import Lane


class Unfinished(NamedTuple):
    """What a stage has taken from its input and not yet given out: the rest of a window, a group or a row."""

    members: NDArray[np.uint64]
    share: float
    """Of all that it took for them."""
    after: Cursor
    """The input's cursor behind them."""


class Stage(ABC):
    """An immutable step of a plan. Positions live in the generators that `read` makes."""

    name: ClassVar[str]
    """Stored in states and ledgers, so it can never change."""

    @abstractmethod
    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        """The lane's items from `cursor` on, in non-empty chunks."""

    @abstractmethod
    def accepts(self, cursor: Cursor) -> bool:
        """Whether a cursor other than None has the shape that `read` expects."""

    def describe(self) -> dict[str, Any]:
        """The stage's own settings that decide the order, as plain JSON.

        Stored states lack a setting that is added later, so leave it out while it has the value that they ran with.
        """
        return {}

    def inputs(self) -> dict[str, "Stage"]:
        """The stages that feed this one. Only a mix gives them names."""
        return {}

    def with_inputs(self, inputs: dict[str, "Stage"]) -> "Stage":
        """A copy that is fed by others in their place."""
        return replace(self, input=inputs[""]) if inputs else self  # type: ignore[type-var]

    def resumed(self, stored: Mapping[str, Any]) -> "Stage":
        """The stage with what it chose by itself as in the `describe()` of a stored run."""
        return self

    def as_released(self, release: int) -> "Stage":
        """The stage as an earlier release ran it. A release is numbered by its newest order version.

        A stored run gets this form only if its `describe()` fits the run and that of today's form does not.
        """
        return self

    def input_cursors(self, cursor: Cursor) -> dict[str, Cursor]:
        """Those inside its own."""
        return dict.fromkeys(self.inputs(), cursor and cursor[0])

    def unfinished(self, lane: Lane, cursor: Cursor) -> Unfinished | None:
        """What lies between `cursor` and the input's next item, if anything. It reads that again."""
        return None

    def input_lane(self, lane: Lane, name: str = "") -> Lane:
        """What this stage asks of one of its inputs."""
        return lane

    @property
    def is_built(self) -> bool:
        """Whether its items are instances, and not rows."""
        return any(stage.is_built for stage in self.inputs().values())

    def open(self, lane: Lane, cursor: Cursor) -> Batcher:
        return Batcher(self.read(lane, cursor), cursor)

    def walk(self, path: str = "") -> Iterator[tuple[str, "Stage"]]:
        """Every stage up to this one, inputs first, with the names of the mixes' branches that lead to it."""
        for name, stage in self.inputs().items():
            yield from stage.walk(subpath(path, name))
        yield path, self


@dataclass(frozen=True)
class Subdividing(Stage):
    """A stage whose cursor is `[its one input's cursor, an offset into what it makes from there]`."""

    input: Stage

    def accepts(self, cursor: Cursor) -> bool:
        return len(cursor) == 2 and fits(self.input, cursor[0]) and is_count(cursor[1])

    def inputs(self) -> dict[str, Stage]:
        return {"": self.input}


def subpath(path: str, name: str) -> str:
    return f"{path}/{name}" if path and name else path or name


def fits(stage: Stage, cursor: Cursor) -> bool:
    return cursor is None or (isinstance(cursor, list) and stage.accepts(cursor))
