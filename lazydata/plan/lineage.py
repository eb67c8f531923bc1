"""Each source of a plan by its name, with all that its rows pass through."""

from typing import NamedTuple, cast

from lazydata.order.stage import Stage, subpath
from lazydata.order.stages.mix import Mix, Turns
from lazydata.order.stages.read import Read
from lazydata.order.stages.shuffle import Shuffle


class Step(NamedTuple):
    path: str
    stage: Stage
    branch: str
    """The input of `stage` by which the rows come."""


class Lineage(NamedTuple):
    steps: list[Step]
    """From the source up."""
    is_idle: bool = False
    """Whether a mix never gives it any weight."""

    @property
    def path(self) -> str:
        return self.steps[0].path

    @property
    def read(self) -> Read:
        return cast(Read, self.steps[0].stage)

    def named(self, *names: str) -> list[Stage]:
        return [step.stage for step in self.steps if step.stage.name in names]


def lineages(stage: Stage, path: str = "", name: str = "") -> dict[str, Lineage]:
    if isinstance(stage, Read):
        return {name: Lineage([Step(path, stage, "")])}
    idle = stage.idle if isinstance(stage, Mix) else {}
    return {
        source: Lineage([*below.steps, Step(path, stage, branch)], below.is_idle or branch in idle)
        for branch, own in (stage.inputs() | idle).items()
        for source, below in lineages(own, subpath(path, branch), input_name(stage, name, branch)).items()
    }


def input_name(stage: Stage, name: str, branch: str) -> str:
    """A name is a path without the groups that `ld.mix` forms of like tasks, which change as others come and go."""
    is_group = isinstance(stage, Turns) and branch in stage.branches and members(branch, stage.branches[branch])[1:]
    return name if is_group else subpath(name, branch)


def members(branch: str, stage: Stage) -> list[str]:
    """The names of the streams in a branch of tasks that take turns."""
    while isinstance(stage, Shuffle):
        stage = stage.input
    return [*stage.branches] if type(stage) is Mix and "+".join(stage.branches) == branch else [branch]
