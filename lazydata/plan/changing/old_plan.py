"""The stored run's plan in working order, with the data and code of the new stream in place of the stand-ins."""

from collections.abc import Collection, Mapping
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.order.stage import Stage, stage_kind
from lazydata.order.stages.read import Read
from lazydata.order.stages.transform import is_added, with_added
from lazydata.plan.build import Build
from lazydata.plan.changing.matching import pair_steps, releases_of
from lazydata.plan.changing.stored_plan import StandIn, StandInSource
from lazydata.plan.fingerprint import arguments_key
from lazydata.plan.lineage import Lineage, Lineages, Step, StepPlace, lineages
from lazydata.plan.sourcing import sourced_again


def old_plan(
    stored: Stage, new: Lineages, names: dict[str, str], arguments: Mapping[str, Any], added: Collection[StepPlace]
) -> Stage:
    """Return the stored plan in a form that can be read. `arguments` are those of `ld.source` for each of its sources.

    Stand-ins remain where a removed source cannot be had. They raise an error only if they are read.
    """
    old = lineages(stored)
    models: dict[int, Stage] = {}  # By the id of a stored stage.
    for name in sorted(old, key=lambda name: name not in names):
        counterpart = new[names[name]] if name in names else _removed_source(old[name], arguments.get(name))
        models[id(old[name].read)] = counterpart.read
        for before, after in pair_steps(old[name], counterpart, added if name in names else ()):
            if before and after:
                models.setdefault(id(before.stage), after.stage)
    needed = {id(step.stage) for name in names for step in old[name].steps}
    builds = list({id(stage): stage for lineage in new.values() for stage in lineage.named(Build.name)}.values())

    def working(stage: Stage) -> Stage:
        inputs = {name: working(below) for name, below in stage.inputs().items()}
        kind, settings = stage_kind(stage.name), stage.describe()
        if own := arguments.get(arguments_key(stage)):
            settings = settings | {"arguments": own}
        # A task's settings describe it fully, so that of a removed source can be made from any other of its kind.
        candidates = [models[id(stage)]] if id(stage) in models else builds if kind is Build else [None]
        for model in candidates:
            if remade := kind and kind.from_settings(settings, inputs, model):
                return with_added(remade, is_added(stage))
        if isinstance(stage, StandIn) and id(stage) in needed:
            raise LazyDataError(
                f"the change needs the {stage.name} step as it was, {settings!r:.300}, and that cannot be made from "
                "the new one. Only plain values can change, and a task of your own must keep each argument of its "
                "constructor in an attribute of the same name"
            )
        return stage.with_inputs(inputs)

    return working(stored)


def _removed_source(lineage: Lineage, arguments: Any) -> Lineage:
    """Return the stages of `ld.source` for a source that the new stream lacks."""
    description = lineage.read.describe()
    try:
        [source] = lineages(sourced_again(arguments)).values()
        if read := source.read.resumed(description).form_with_rows_of(description, releases_of(1)):
            return Lineage([source.steps[0]._replace(stage=read), *source.steps[1:]])
        source.read.describe()  # If the files cannot be listed, as without credentials, this says why.
        fault = "its files have changed"
    except (LazyDataError, TypeError) as error:
        fault = str(error)
    return Lineage([Step(lineage.path, Read(StandInSource(lineage.path, description, fault)), "")])
