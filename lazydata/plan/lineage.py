"""Each source of a plan by its name, with all that its rows pass through."""

from typing import NamedTuple, cast

from lazydata.base.rng import derive
from lazydata.order.stage import Settings, Stage, subpath
from lazydata.order.stages.mix import Mix, Turns
from lazydata.order.stages.read import Read
from lazydata.order.stages.shuffle import Shuffle
from lazydata.order.stages.transform import is_added


class Step(NamedTuple):
    path: str
    stage: Stage
    branch: str
    """The input of `stage` by which the rows come."""


StepPlace = tuple[str, int]
"""The path of a step, and the number of steps above it. It is the same for all sources that share the step."""


class Lineage(NamedTuple):
    steps: list[Step]
    """The stages that the source's rows pass through, from the source up."""
    is_idle: bool = False
    """Whether a mix never gives it any weight."""

    @property
    def path(self) -> str:
        return self.steps[0].path

    @property
    def read(self) -> Read:
        return cast(Read, self.steps[0].stage)

    def by_place(self) -> dict[StepPlace, Step]:
        """Return the steps above the source, from the lowest up."""
        return {(step.path, len(self.steps) - number): step for number, step in enumerate(self.steps[1:], 2)}

    def named(self, *names: str) -> list[Stage]:
        return [step.stage for step in self.steps if step.stage.name in names]

    def row_steps(self) -> list[tuple[str, Settings]]:
        """Return the name and settings of each step that decides which rows the source gives a task, and their keys."""
        stages = [step.stage for step in self.steps[1:] if not (step.stage.is_built or is_added(step.stage))]
        return [(stage.name, stage.describe()) for stage in stages if not isinstance(stage, Mix | Shuffle)]

    def steps_digest(self) -> str:
        """Return a digest of the row steps, and of whether the source is shuffled."""
        return f"{derive(self.row_steps(), bool(self.named(Shuffle.name))):x}"


Lineages = dict[str, Lineage]
"""The lineage of each source of a plan, by the source's name."""


def lineages(stage: Stage, path: str = "", name: str = "") -> Lineages:
    if isinstance(stage, Read):
        return {name: Lineage([Step(path, stage, "")])}
    idle = stage.idle if isinstance(stage, Mix) else {}
    return {
        source: Lineage([*below.steps, Step(path, stage, branch)], below.is_idle or branch in idle)
        for branch, input_stage in (stage.inputs() | idle).items()
        for source, below in lineages(input_stage, subpath(path, branch), input_name(stage, name, branch)).items()
    }


def names_of(plan: Stage) -> list[str]:
    """Return the name that the user gave each source, by its number. That of a source in no mix is empty."""
    return [name for name, lineage in lineages(plan).items() if not lineage.is_idle]


def input_name(stage: Stage, name: str, branch: str) -> str:
    """Return the name of a stage's input: its path, less the groups of like tasks, which come and go."""
    is_group = (
        isinstance(stage, Turns) and branch in stage.branches and stage.streams_in(branch, stage.branches[branch])[1:]
    )
    return name if is_group else subpath(name, branch)
