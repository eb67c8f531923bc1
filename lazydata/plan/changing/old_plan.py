"""The stored run's plan in working order, with the data and code of the new stream in place of the stand-ins."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.order.stage import Stage
from lazydata.order.stages.cut import Cut
from lazydata.order.stages.read import Read
from lazydata.order.versions import NEWEST_ORDER
from lazydata.plan.build import Build, Pack
from lazydata.plan.changing.differences import Lineages
from lazydata.plan.changing.stored_plan import StandIn, StandInSource
from lazydata.plan.lineage import Lineage, Step, lineages
from lazydata.plan.sourcing import sourced_again
from lazydata.tasks.task import Task


class OldPlan:
    """Stand-ins remain where a removed source cannot be had. They raise an error only if they are read."""

    def __init__(self, stored: Stage, new: Lineages, names: dict[str, str], arguments: Mapping[str, Any]) -> None:
        self._builds = list({id(stage): stage for own in new.values() for stage in own.named(Build.name)}.values())
        self._tasks: dict[tuple[int, str], Task] = {}
        self._counterparts: dict[int, Stage] = {}  # By the id of a stored stage.
        self._going_on: set[int] = set()
        for name, lineage in sorted(lineages(stored).items(), key=lambda pair: pair[0] not in names):
            other = new[names[name]] if name in names else _removed(lineage, arguments.get(name))
            self._going_on.update(id(step.stage) for step in lineage.steps if name in names)
            for kind in {step.stage.name for step in lineage.steps}:
                for stage, counterpart in zip(lineage.named(kind), other.named(kind), strict=False):
                    self._counterparts.setdefault(id(stage), counterpart)
        self.plan = self._working(stored)

    def _working(self, stored: Stage) -> Stage:
        other = self._counterparts.get(id(stored))
        if isinstance(other, Read):
            files = None if other.describe() == stored.describe() else other.source.files_of(stored.describe())
            return other if files is None else replace(other, source=other.source.only(files))
        inputs = {name: self._working(own) for name, own in stored.inputs().items()}
        if not isinstance(stored, StandIn):
            return stored.with_inputs(inputs)
        if stored.name == Build.name:
            return self._build(stored, other).with_inputs(inputs)
        builds = [stage for _, stage in inputs[""].walk() if isinstance(stage, Build)]
        if stored.name in (Cut.name, Pack.name) and builds:
            task = builds[0].task
            return Cut(inputs[""], task._cut_length) if task._cut_length else Pack(inputs[""], task)
        return (other or stored).with_inputs(inputs)

    def _build(self, stored: StandIn, counterpart: Stage | None) -> Stage:
        """That of a removed source is made after any task of the same kind."""
        for build in [counterpart] if counterpart else self._builds:
            assert isinstance(build, Build)
            if build.describe().get("task") == stored.settings.get("task") and (found := self._remade(build, stored)):
                if counterpart and tuple(found.task.columns) != tuple(build.task.columns):
                    raise LazyDataError(
                        f"the task read the columns {found.task.columns} and now reads {build.task.columns}, which no "
                        "word allows; add the source under a new name to read it anew"
                    )
                return found
        if id(stored) in self._going_on:
            raise LazyDataError(
                f"the change needs the task as it was, {stored.settings!r:.300}, and that cannot be made from the new "
                "one. Only plain values can change, and a task of your own must keep each argument of its "
                "constructor in an attribute of the same name"
            )
        return stored

    def _remade(self, build: Build, stored: StandIn) -> Build | None:
        if (key := (id(build.task), repr(stored.settings))) not in self._tasks:
            own = {name: value for name, value in stored.settings.items() if not name.startswith("tokenizer in ")}
            try:
                self._tasks[key] = build.task if build.task.describe() == own else build.task._as_described(own)
            except (TypeError, ValueError, LazyDataError):
                return None
        remade = replace(build, task=self._tasks[key])
        return next((own for own in (remade, remade.as_released(1)) if own.describe() == stored.settings), None)


def _removed(lineage: Lineage, arguments: Any) -> Lineage:
    """The stages of `ld.source` for a source that the new stream lacks."""
    description = lineage.read.describe()
    try:
        [found] = lineages(sourced_again(arguments)).values()
        if read := found.read.resumed(description).form_with_rows_of(description, range(NEWEST_ORDER - 1, 0, -1)):
            return Lineage([found.steps[0]._replace(stage=read), *found.steps[1:]])
        fault = "its files have changed"
    except (LazyDataError, TypeError) as error:
        fault = str(error)
    return Lineage([Step(lineage.path, Read(StandInSource(lineage.path, description, fault)), "")])
