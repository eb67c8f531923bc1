"""Taking up a state: as it is, or through the changes that the user allows, or not at all and saying why."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from lazydata.base.errors import LazyDataError
from lazydata.order.slots import Position
from lazydata.order.stage import Stage
from lazydata.plan.changing.carrying import carried
from lazydata.plan.changing.differences import Difference, Lineages, differences, has_rows_of, matched
from lazydata.plan.changing.old_plan import OldPlan
from lazydata.plan.changing.stored_plan import stored_plan
from lazydata.plan.job import Job
from lazydata.plan.lineage import lineages
from lazydata.plan.state import State, check_shape, differing, fingerprint_of, restore

WORDS = "weights", "sources", "task", "lanes", "repeats"
_SETTINGS = "seed", "epochs", "peer"
_SHOWN = 8
LOSSES = {
    "half_used_rows": "rows were half used, and lose the rest, as the new task divides rows in another way",
    "regrouped_rows": "rows are lost, as a batched map that changes the number of rows hides which of them were given",
    "rewound_lanes": "lanes give rows of their open window again, as a removed source could not be read to tell which",
}


class Wording(NamedTuple):
    """For a refusal."""

    what: str = "the state"
    allowing: Callable[[list[str]], str] = lambda words: f"pass allow={words} to go on with the change"
    otherwise: str = "start without it"


def allowed_words(allow: object) -> tuple[str, ...]:
    words = (allow,) if isinstance(allow, str) else tuple(allow) if isinstance(allow, Iterable) else (allow,)
    if not all(isinstance(word, str) and word in WORDS for word in words):
        raise LazyDataError(f"allow={allow!r:.200} is not usable; pass a list with some of {list(WORDS)}")
    return words


def resumed(
    job: Job, state: State, allow: object = (), *, ranks: int = 1, wording: Wording | None = None
) -> tuple[Job, Position]:
    """The job as the stored run needs it, and the position from which it goes on."""
    words, wording = allowed_words(allow), wording or Wording()
    check_shape(state)
    saved, count = state["recipe"], len(state["lanes"])
    job = job.as_stored(saved, state["order"])
    lanes = job.lanes or (math.lcm(count, ranks) if "lanes" in words and state["readers"] == 1 else count)
    if lanes == count and not differing(saved, job.fingerprint):
        return job, restore(state, job.plan, job.batch_size)

    if (stored := _plan_in(saved)) is None:
        raise _refusal([Difference(None, text) for text in differing(saved, job.fingerprint)], words, wording)
    old, new = lineages(stored), lineages(job.plan)
    arguments = state["sources"] if isinstance(state.get("sources"), dict) else {}
    names = matched(old, new)
    found = list(dict.fromkeys(differences(old, new, names, arguments.keys() - old.keys())))
    found += _of_job(replace(job, plan=stored), saved, job, is_explained=bool(found))
    if lanes != count:
        found.append(Difference("lanes" if lanes > count else None, f"lanes was {count} and is now {lanes}"))
    if any(own.word not in words for own in found):
        raise _refusal(found, words, wording)
    _check_possible(state, old)

    before = replace(job, plan=OldPlan(stored, new, names, arguments).plan)
    position = restore(state, before.plan, state["batch_size"])
    entry = {"words": _words_of(found), "differences": _texts(found)}
    position = carried(before, position, job, lanes, names, entry, repeats="repeats" in words)
    for message in _cautions(position, count, new, names):
        warnings.warn(message, stacklevel=3)
    return job, position


def _plan_in(saved: dict[str, Any]) -> Stage | None:
    try:
        plan = stored_plan(saved)
        return None if differing(saved, fingerprint_of(plan, **{name: saved[name] for name in _SETTINGS})) else plan
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError):
        return None


def _of_job(old: Job, saved: dict[str, Any], new: Job, *, is_explained: bool) -> Iterator[Difference]:
    before, after = ({name: own[name] for name in _SETTINGS} for own in (saved, new.fingerprint))
    texts = differing(before, after)
    yield from (Difference(None, text) for text in texts)
    if old.is_shuffled != new.is_shuffled:
        yield Difference(None, f"the stream {'was' if old.is_shuffled else 'was not'} shuffled")
    if not (is_explained or texts):  # Each source passes through the same steps, which are arranged in another way.
        texts = differing(saved, new.fingerprint)
        word = "weights" if all(".weights" in text for text in texts) else "task"
        yield from (Difference(word, text) for text in texts)


def _check_possible(state: State, old: Lineages) -> None:
    if state["readers"] > 1:
        raise LazyDataError(
            f"a change needs to know where all ranks stand, and this is the state of one of {state['readers']}; load "
            "ld.merge_states([...]) of all of them, or one from loader.gather_state()"
        )
    if any(own.named("take") for own in old.values()):
        raise LazyDataError("a stream with .take cannot be changed; to use part of a source, choose it with .holdout")


def _refusal(found: list[Difference], allowed: tuple[str, ...], wording: Wording) -> LazyDataError:
    refused = sorted((own for own in found if own.word not in allowed), key=lambda own: own.word is not None)
    listed = [own._replace(text=f"{own.text} ({own.word or 'no word allows that'})") for own in refused]
    remedy = wording.allowing(_words_of(found)) if all(own.word for own in refused) else wording.otherwise
    if any(own.word is None and "data." in own.text for own in refused):
        remedy += ". A source can gain files whose names sort next to each other; give any other files a new name"
    return LazyDataError(
        f"{wording.what} belongs to another stream: {'; '.join(_texts(listed))}. Restore those settings, or {remedy}"
    )


def _words_of(found: list[Difference]) -> list[str]:
    return [word for word in WORDS if any(own.word == word for own in found)]


def _texts(found: list[Difference]) -> list[str]:
    return [own.text for own in found[:_SHOWN]] + [f"and {len(found) - _SHOWN} more"] * (len(found) > _SHOWN)


def _cautions(position: Position, lanes: int, new: Lineages, names: dict[str, str]) -> Iterator[str]:
    assert position.history
    for name, count in position.history.changes[-1]["counts"].items():
        yield f"at this change {count:,} {LOSSES[name]}"
    if len(position.places) % lanes:
        yield (
            f"{len(position.places)} lanes are no multiple of the {lanes} before, so some will reach the next epoch "
            "long before the others have ended this one; choose a multiple"
        )
    for now, lineage in new.items():
        if not lineage.is_idle and now not in names.values() and lineage.path not in position.history.pasts:
            for was, stop in position.history.paused.items():
                if has_rows_of(lineage.read.source, stop.data):
                    yield f"source {now!r} has the files of {was!r} but not its name, so it starts from its first row"
