"""Which source and stage of a new plan stands in the place of each stored one."""

import logging
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, zip_longest

from lazydata.base.errors import LazyDataError
from lazydata.order.carryover.history import Stop
from lazydata.order.stage import Settings, Stage, subpath
from lazydata.order.stages.mix import Mix
from lazydata.order.stages.read import Read
from lazydata.order.stages.transform import is_added, with_added
from lazydata.order.versions import NEWEST_ORDER
from lazydata.plan.fingerprint import settings_of
from lazydata.plan.lineage import Lineage, Lineages, Step, StepPlace, lineages
from lazydata.plan.mixing import in_order

Pair = tuple[Step | None, Step | None]
"""A stored step and the new one in its place. One of them is None if the step was added or removed."""


def match_sources(old: Lineages, new: Lineages, releases: Iterable[int] = ()) -> dict[str, str]:
    """Return the new name of each old source that is still there. One in no mix has no name, so its files tell."""
    if ("" in old) == ("" in new):
        return {name: name for name in old if name in new}
    candidates = [(was, now) for was in old for now in new if _form_with_rows(new[now].read, old[was].read, releases)]
    # Sources with the same files may differ in their conditions.
    candidates.sort(key=lambda names: old[names[0]].row_steps() != new[names[1]].row_steps())
    return dict(candidates[:1])


def pair_steps(old: Lineage, new: Lineage, added: Collection[StepPlace] = ()) -> list[Pair]:
    """Pair the steps above one source. Those at the places `added` are taken to be new."""
    pairs: list[Pair] = [(None, step) for place, step in new.by_place().items() if place in added]
    old_steps, new_steps = old.steps[1:], [step for place, step in new.by_place().items() if place not in added]
    for name in dict.fromkeys(map(_movable_name, old_steps + new_steps)):
        before, after = ([step for step in steps if _movable_name(step) == name] for steps in (old_steps, new_steps))
        pairs += _in_order(before, after) if name is None else zip_longest(before, after)
    return pairs


def _movable_name(step: Step) -> str | None:
    """Return the name among which a step is paired by its number alone. None for one that must keep its place."""
    if isinstance(step.stage, Mix):
        return Mix.name
    return step.stage.name if step.stage.added_by and step.stage.removed_by else None


def _in_order(before: list[Step], after: list[Step]) -> Iterator[Pair]:
    for stored in before:
        names = [step.stage.name for step in after]
        if stored.stage.name not in names:
            yield stored, None
            continue
        place = names.index(stored.stage.name)
        yield from ((None, step) for step in after[:place])
        yield stored, after[place]
        after = after[place + 1 :]
    yield from ((None, step) for step in after)


def releases_of(order: int) -> range:
    """Return the earlier releases under which a run in this order version may have begun, the latest first."""
    return range(NEWEST_ORDER - 1, order - 1, -1)


def as_stored(
    plan: Stage,
    stored: Stage,
    order: int,
    *,
    paused: Mapping[str, Stop] | None = None,
    added: Collection[StepPlace] = (),
) -> Stage:
    """Return `plan` with each stage in the form that the stored run had, where the user's stream leaves that open.

    That is the date that a task chose, say, or the files that an earlier release took from a folder.
    """
    plan, releases = in_order(plan, order), releases_of(order)
    old, new = lineages(stored), lineages(plan)
    forms: dict[tuple[str, int], Stage] = {}  # By the path and id of each new stage.
    additions: dict[tuple[str, int], Stage] = {}
    for was, now in match_sources(old, new, releases).items():
        forms[new[now].path, id(new[now].read)] = _stored_source(new[now], old[was].read, releases)
        for before, step in pair_steps(old[was], new[now], added):
            if step and before:
                forms.setdefault((step.path, id(step.stage)), _stored_form(step.stage, before.stage, releases))
            elif step and step.stage.added_by:
                additions[step.path, id(step.stage)] = with_added(step.stage, True)
    for name, stop in (paused or {}).items():
        for step in _steps_added_since(stop, new[name]) if name in new else ():
            additions[step.path, id(step.stage)] = with_added(step.stage, True)
    return _with_forms(plan, "", additions | forms)


def _steps_added_since(stop: Stop, lineage: Lineage) -> Sequence[Step]:
    """Return the steps that a source which was out of use has had added. Without them it is as it began."""
    addable = [step for step in lineage.steps if is_added(with_added(step.stage, bool(step.stage.added_by)))]
    for count in range(len(addable) + 1):
        for added in combinations(addable[::-1], count):
            others = [step for step in lineage.steps if not any(step is new for new in added)]
            if Lineage(others).steps_digest() == stop.steps:
                return added
    return ()


def _form_with_rows(read: Read, stored: Read, releases: Iterable[int]) -> Read | None:
    return read.resumed(stored.describe()).form_with_rows_of(stored.describe(), releases)


def _stored_source(lineage: Lineage, stored: Read, releases: Iterable[int]) -> Read:
    if (form := _form_with_rows(lineage.read, stored, ())) and form.describe() == stored.describe():
        return form
    if (earlier := _form_with_rows(lineage.read, stored, releases)) is None:
        return lineage.read
    if form is None or earlier.describe() != form.describe():
        logging.getLogger("lazydata").warning(
            "source %r goes on with the files and rows that its run began with. A new run would have others, "
            "or be refused, so check for held-out files, archive headers and text without line breaks",
            lineage.path or earlier.source.name,
        )
    return earlier


def _stored_form(stage: Stage, stored: Stage, releases: Iterable[int]) -> Stage:
    settings = stored.describe()
    stage = with_added(stage.resumed(settings), is_added(stored))
    if not releases or _has_settings(stage, settings):
        return stage
    return next((form for form in map(stage.as_released, releases) if _has_settings(form, settings)), stage)


def _has_settings(stage: Stage, settings: Settings) -> bool:
    with suppress(LazyDataError):
        return settings_of(stage) == settings
    return False


def _with_forms(stage: Stage, path: str, forms: dict[tuple[str, int], Stage]) -> Stage:
    """Return the plan with `forms` in place of its stages. It is the same object if nothing differs."""
    form = forms.get((path, id(stage)), stage)
    inputs = {name: _with_forms(below, subpath(path, name), forms) for name, below in stage.inputs().items()}
    if not all(map(operator.is_, inputs.values(), stage.inputs().values())):
        form = form.with_inputs(inputs)
    if isinstance(form, Mix) and form.idle:
        idle = {name: _with_forms(below, subpath(path, name), forms) for name, below in form.idle.items()}
        form = replace(form, idle=idle)
    return form
