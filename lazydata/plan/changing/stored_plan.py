"""The plan that a fingerprint describes, with stand-ins for what it only names: data, tasks and users' code."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from lazydata.base.errors import LazyDataError
from lazydata.order.chunk import Chunk
from lazydata.order.lane import Lane
from lazydata.order.stage import Stage, subpath
from lazydata.order.stages.choices import Holdout, Lengths
from lazydata.order.stages.mix import Mix, Turns
from lazydata.order.stages.read import Read
from lazydata.order.stages.rename import Rename
from lazydata.order.stages.shuffle import Shuffle
from lazydata.order.stages.take import Take
from lazydata.order.stages.transform import Transform
from lazydata.plan.lineage import members
from lazydata.plan.state import prefix_of, settings_under


@dataclass(eq=False)
class StandInSource:
    name: str
    description: dict[str, Any]
    fault: str = "it is no longer there"

    may_skip = False

    def describe(self) -> dict[str, Any]:
        return self.description

    def pin(self) -> None:
        pass

    def resumed(self, stored: object) -> "StandInSource":
        return self

    def as_released(self, release: int) -> "StandInSource":
        return self

    def open(self, *arguments: object) -> NoReturn:
        raise LazyDataError(self.fault)

    count = only = files_of = open


@dataclass(frozen=True)
class StandIn(Transform):
    kind: str
    settings: dict[str, Any]

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.kind

    @property
    def is_built(self) -> bool:
        return self.kind == "build" or self.input.is_built

    def describe(self) -> dict[str, Any]:
        return self.settings

    def apply(self, rows: Chunk, lane: Lane) -> NoReturn:
        raise LazyDataError(f"the code of its .{self.kind} is no longer there")


def stored_plan(fingerprint: Mapping[str, Any], path: str = "") -> Stage:
    """One that is not well formed raises any of the errors of a wrong key, type or value."""
    chains: dict[str, list[str]] = {}
    (first, settings), *later = (
        (name, settings_under(prefix_of(path, name, chains), fingerprint))
        for name in fingerprint[f"{path} stages".lstrip()].split(" > ")
    )
    stage = Read(StandInSource(path, settings)) if first == Read.name else _mix(first, settings, fingerprint, path)
    for name, settings in later:
        stage = _above(stage, name, settings)
    return stage


def _above(stage: Stage, name: str, settings: dict[str, Any]) -> Stage:
    plain: dict[str, Any] = {kind.name: kind for kind in (Shuffle, Rename, Take)}
    if name == Lengths.name:
        return Lengths(stage, settings["min_tokens"], settings["max_tokens"])
    if name == Holdout.name:
        return replace(Holdout(stage, **settings), is_independent="is_independent" in settings)
    return plain[name](stage, **settings) if name in plain else StandIn(stage, name, settings)


def _mix(kind: str, settings: dict[str, Any], fingerprint: Mapping[str, Any], path: str) -> Stage:
    found = {name: stored_plan(fingerprint, subpath(path, name)) for name in settings["weights"] if name}
    # As `ld.mix` orders them. JSON need not have kept that.
    names = sorted(found, key=lambda name: members(name, found[name])[0] if kind == Turns.name else name)
    phases = {
        int(name.removeprefix("weights").removeprefix(" from ") or 0): tuple(float(own[branch]) for branch in names)
        for name, own in settings.items()
        if name.startswith("weights")
    }
    return {Mix.name: Mix, Turns.name: Turns}[kind](
        {name: found[name] for name in names},
        dict(sorted(phases.items())),
        of_rows=not found[names[0]].is_built,
        by_tokens="by" in settings,
        ends_with_first="until" in settings,
    )
