"""The protocol of a stage. A tree of stages is a plan."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import MISSING, Field, dataclass, fields, is_dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError
from lazydata.order.batcher import Batcher
from lazydata.order.checks import split_check
from lazydata.order.chunk import Chunk, Cursor, is_count
from lazydata.order.lane import Lane

Settings = dict[str, Any]
Words = tuple[str, ...]
"""The words of `allow`, any one of which covers a change. With none, the change is refused."""

_KINDS: dict[str, type["Stage"]] = {}


class Unfinished(NamedTuple):
    """What a stage has taken from its input and not yet given out: the rest of a window, a group or a row."""

    members: NDArray[np.uint64]
    """The origins of the rows that those items came from."""
    share: float
    """The fraction of the window, group or row that is still to be given."""
    after: Cursor
    """The input's cursor behind the window, group or row."""


class Progress(NamedTuple):
    """What a change has found out about the stored run, for one stage in one lane."""

    source_cursor: Cursor
    """Where the source at the stage's path goes on. None if there is none, or if it starts from its first row."""
    mix_time: float
    """How far the mix at the stage's path is into its schedule."""
    next_window: int
    """A number that no shuffle window of the stored run has had."""


class Edit(NamedTuple):
    column: str
    settings: list[Any]
    moves_tokens: bool
    """Whether it alters usual texts so much that a half-used row cannot go on from the same token."""


class Stage(ABC):
    """An immutable step of a plan, as a frozen dataclass. Positions live in the generators that `read` makes.

    Most stages subclass `Transform`, which leaves them only `name` and `apply` to define.
    """

    name: ClassVar[str]
    """States and ledgers know a stage by this, so it can never change."""

    resumes_inside_chunks: ClassVar[bool] = True
    """Whether `read` goes on with the same items from a cursor in the middle of one of its chunks."""

    takes_running_text: ClassVar[bool] = False
    """Whether a step on rows does to the pieces of a text just what it would do to the whole."""

    def __init_subclass__(cls) -> None:
        if isinstance(name := vars(cls).get("name"), str):
            if (other := _KINDS.get(name, cls)).__qualname__ != cls.__qualname__:
                raise TypeError(f"{other.__qualname__} already has the name {name!r}; give {cls.__qualname__} another")
            _KINDS[name] = cls

    @abstractmethod
    def read(self, lane: Lane, cursor: Cursor) -> Iterator[Chunk]:
        """Yield the lane's items from `cursor` on, in non-empty chunks."""

    @abstractmethod
    def accepts(self, cursor: Cursor) -> bool:
        """Return whether a cursor other than None, less its check, has the shape that `read` expects."""

    def inputs(self) -> dict[str, "Stage"]:
        """Return the stages that feed this one. Only a mix gives them names."""
        return {}

    def with_inputs(self, inputs: dict[str, "Stage"]) -> "Stage":
        """Return a copy that is fed by `inputs`."""
        return replace(self, input=inputs[""]) if inputs else self  # type: ignore[type-var]

    def input_lane(self, lane: Lane, name: str = "") -> Lane:
        """Return the lane as the input `name` should see it."""
        return lane

    def input_cursors(self, cursor: Cursor) -> dict[str, Cursor]:
        """Return the cursor of each input, by the input's name."""
        return dict.fromkeys(self.inputs(), cursor and cursor[0])

    @property
    def is_built(self) -> bool:
        """Whether its items are instances, and not rows."""
        return any(stage.is_built for stage in self.inputs().values())

    def prepare(self) -> None:  # noqa: B027
        """Build tables and load kernels, before any thread starts."""

    def open(self, lane: Lane, cursor: Cursor) -> Batcher:
        return Batcher(self.read(lane, cursor), cursor)

    def own_epochs(self, cursor: Cursor) -> list[float] | None:
        """For a stage with epochs of its own, return those before `cursor` as `a + b * lanes`, given as `[a, b]`."""
        return None

    def walk(self, path: str = "") -> Iterator[tuple[str, "Stage"]]:
        """Yield every stage up to this one, inputs first, with the names of the mixes' branches that lead to it."""
        for name, stage in self.inputs().items():
            yield from stage.walk(subpath(path, name))
        yield path, self

    # How is it stored, and made again?

    def describe(self) -> Settings:
        """Return the settings that decide the stage's items, as plain JSON. By default they are its fields, less code.

        Stored states lack a setting that is added later, so leave it out while it has the value that they ran with.
        """
        values = {field.name: getattr(self, field.name) for field in _setting_fields(type(self))}
        return {name: value for name, value in values.items() if not callable(value)}

    @classmethod
    def from_settings(cls, settings: Settings, inputs: dict[str, "Stage"], model: "Stage | None") -> "Stage | None":
        """Return the stage of a stored run, or None if that needs code which `model` cannot lend.

        `model` is the stage in its place in the new plan, if there is one.
        """
        arguments = {}
        for field in _setting_fields(cls):
            if field.name in settings:
                arguments[field.name] = settings[field.name]
            elif callable(code := getattr(model, field.name, None)):
                arguments[field.name] = code
            elif field.default is MISSING and field.default_factory is MISSING:
                return None
        return cls(input=inputs[""], **arguments)  # type: ignore[call-arg]

    def stored_arguments(self) -> dict[str, Any] | None:
        """Return what a state should hold to read the stage's own data again, as `from_settings` may have to.

        A change passes it as the setting "arguments". It is no part of `describe()`, which must have a "digest".
        """
        return None

    def resumed(self, stored: Mapping[str, Any]) -> "Stage":
        """Return the stage with whatever it chose by itself, such as a date, as the `stored` settings have it."""
        return self

    def as_released(self, release: int) -> "Stage":
        """Return the stage as an earlier release ran it. A release is numbered by its newest order version.

        A stored run gets this form only if its `describe()` fits the run and that of today's form does not.
        """
        return self

    # How may it differ from a stored stage?

    added_by: ClassVar[Words] = ()
    removed_by: ClassVar[Words] = ()
    """A stage that may be both added and removed may also change places with others."""

    def words_for(self, setting: str) -> Words:
        """Return the words that allow `setting` to differ from the stored one."""
        return ()

    def edit(self) -> Edit | None:
        """Return how the stage rewrites a column of text, if it does and a change may add it."""
        return None

    # What is its cursor after a change?

    def unfinished(self, lane: Lane, cursor: Cursor) -> Unfinished | None:
        """Return what lies between `cursor` and the input's next item, if anything, by reading it again."""
        raise LazyDataError(
            f"a stream with .{self.name} cannot be changed, as that cannot tell which rows it has given"
        )

    def cursor_after_change(self, lane: Lane, inputs: dict[str, Cursor], progress: Progress) -> Cursor:
        """Return the cursor from which the stage starts afresh, above inputs with the cursors `inputs`."""
        return [inputs[""], 0]


@dataclass(frozen=True)
class Subdividing(Stage):
    """A stage whose cursor is `[its one input's cursor, an offset into what it makes from there]`."""

    input: Stage

    def accepts(self, cursor: Cursor) -> bool:
        return len(cursor) == 2 and fits(self.input, cursor[0]) and is_count(cursor[1])

    def inputs(self) -> dict[str, Stage]:
        return {"": self.input}


def stage_kind(name: str) -> type[Stage] | None:
    """Return the class of the stages that are stored under `name`."""
    return _KINDS.get(name)


def _setting_fields(kind: type[Stage]) -> list[Field[Any]]:
    return [field for field in fields(kind) if field.name not in ("input", "is_added")] if is_dataclass(kind) else []


def subpath(path: str, name: str) -> str:
    return f"{path}/{name}" if path and name else path or name


def fits(stage: Stage, cursor: Cursor) -> bool:
    """Return whether `cursor` has the shape of one of the stage's."""
    return cursor is None or (isinstance(cursor, list) and stage.accepts(split_check(cursor)[0]))
