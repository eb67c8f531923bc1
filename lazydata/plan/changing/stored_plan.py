"""The plan that a stored tree describes, with stand-ins for what it only names: data, tasks and users' code."""

from dataclasses import dataclass
from typing import Any, NoReturn

from lazydata.base.errors import LazyDataError
from lazydata.order.chunk import Chunk
from lazydata.order.lane import Lane
from lazydata.order.stage import Settings, Stage, Words, stage_kind, subpath
from lazydata.order.stages.read import Read
from lazydata.order.stages.transform import Transform, with_added
from lazydata.plan.fingerprint import settings_of, tree_of


@dataclass(eq=False)
class StandInSource:
    """Has a source's description. Reading it raises `fault`."""

    name: str
    description: Settings
    fault: str = "it is no longer there"

    may_skip = False

    def describe(self) -> Settings:
        return self.description

    def pin(self) -> None:
        pass

    def resumed(self, stored: object) -> "StandInSource":
        return self

    def with_all_blocks(self) -> "StandInSource":
        return self

    def as_released(self, release: int) -> "StandInSource":
        return self

    def open(self, *arguments: object) -> NoReturn:
        raise LazyDataError(self.fault)

    count = only = files_of = open


@dataclass(frozen=True)
class StandIn(Transform):
    """Has the name and settings of a stage whose code is missing. Running it raises an error."""

    stored_name: str
    settings: Settings

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.stored_name

    @property
    def is_built(self) -> bool:
        return getattr(stage_kind(self.name), "is_built", None) is True or self.input.is_built

    @property
    def added_by(self) -> Words:  # type: ignore[override]
        return getattr(stage_kind(self.name), "added_by", ())

    @property
    def removed_by(self) -> Words:  # type: ignore[override]
        return getattr(stage_kind(self.name), "removed_by", ())

    def describe(self) -> Settings:
        return self.settings

    def apply(self, rows: Chunk, lane: Lane) -> NoReturn:
        raise LazyDataError(f"the code of its .{self.name} is no longer there")


def stored_plan(tree: dict[str, Any]) -> Stage:
    """Return the plan of a stored run, as far as it can be made without the new one."""
    try:
        if tree_of(plan := _from_tree(tree, "")) == tree:
            return plan
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        pass
    raise LazyDataError("the stored description of the stream is damaged; use an earlier checkpoint")


def _from_tree(tree: dict[str, Any], path: str) -> Stage:
    name, settings = tree["name"], tree["settings"]
    if name == Read.name:
        return Read(StandInSource(path, settings))
    inputs = {branch: _from_tree(below, subpath(path, branch)) for branch, below in tree["inputs"].items()}
    kind = stage_kind(name)
    stage = kind.from_settings(settings, inputs, None) if kind else None
    if stage is None or settings_of(stage) != settings:
        stage = StandIn(inputs[""], name, settings)
    return with_added(stage, bool(tree.get("is_added")))
