"""Taking up a state: as it is, or through the changes that the user allows, or not at all and saying why."""

import math
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

from lazydata.base.errors import LazyDataError
from lazydata.order.carryover.history import History
from lazydata.order.checks import ItemsChanged
from lazydata.order.slots import ALONE, Consumer, Position
from lazydata.order.stage import Stage, Words
from lazydata.plan.changing.additions import possible_additions
from lazydata.plan.changing.carrying import Carrying
from lazydata.plan.changing.differences import Difference, differences
from lazydata.plan.changing.matching import as_stored, match_sources, releases_of
from lazydata.plan.changing.old_plan import old_plan
from lazydata.plan.changing.stored_plan import stored_plan
from lazydata.plan.fingerprint import JOB_SETTINGS, differing, fingerprint_differences
from lazydata.plan.job import Job
from lazydata.plan.lineage import StepPlace, lineages
from lazydata.plan.mixing import in_order
from lazydata.plan.state import State, budget_of, lane_count, restore, sound_state

WORDS = "weights", "sources", "task", "filters", "lanes", "repeats"
_DIFFERENCES_SHOWN = 8
LOSSES = {
    "half_used_rows": "rows were half used, and lose the rest, as the new task divides rows in another way",
    "rewound_lanes": "lanes give rows of their open window again, or of their epoch if a file's rows have moved, "
    "as nothing could tell which of those they had given",
}
_HINTS = {
    "is held out is edited": ". Put the new step after .holdout",
    "data.digest": ". The source's files have other names or sizes than they had, and it can only gain files whose "
    "names sort next to each other. To read it from its first row, give it a new name in a mix and allow 'sources'",
    "data.running_text": ". Plain text that a run began as running text has no rows to filter or change",
}


class Wording(NamedTuple):
    """How a refusal speaks of the state and of the remedies."""

    what: str = "the state"
    allowing: Callable[[list[str]], str] = lambda words: f"pass allow={words} to go on with the change"
    otherwise: str = "start without it"


def allowed_words(allow: object) -> Words:
    words = (allow,) if isinstance(allow, str) else tuple(allow) if isinstance(allow, Iterable) else (allow,)
    if not all(isinstance(word, str) and word in WORDS for word in words):
        raise LazyDataError(f"allow={allow!r:.200} is not usable; pass a list with some of {list(WORDS)}")
    return words


def resumed(
    job: Job, state: State, allow: object = (), *, rank: Consumer = ALONE, wording: Wording | None = None
) -> tuple[Job, Position]:
    """Return the job as the stored run needs it, and the position from which it goes on, at least in `rank`'s lanes."""
    words, state = allowed_words(allow), sound_state(state)
    if (plan := in_order(job.plan, state["order"])) is not job.plan:
        job = replace(job, plan=plan)
    stored, stored_lanes = stored_plan(state["recipe"]["plan"]), lane_count(state)
    may_add_lanes = "lanes" in words and state["readers"] == 1
    lanes = job.lanes or (math.lcm(stored_lanes, rank.total) if may_add_lanes else stored_lanes)
    matched = lineages(stored), lineages(job.plan)
    ways = possible_additions(*matched, match_sources(*matched, releases_of(state["order"])))
    changes = [_Change(job, state, stored, lanes, words, added, rank) for added in ways]
    if lanes == stored_lanes and changes[0].job.fingerprint == state["recipe"]:
        return changes[0].job, changes[0].unchanged_position()
    changes = [change for change in changes if change.is_possible] or changes[:1]
    changes[0].refuse_unless_allowed(wording or Wording())
    change, position = _the_change_that_fits(changes, may_repeat="repeats" in words)
    change.warn_of_costs(position)
    return change.job, position


def _the_change_that_fits(changes: list["_Change"], *, may_repeat: bool) -> tuple["_Change", Position]:
    """Return the one of `changes` that passes the state's checks. They differ in which filters they take to be new."""
    if len(changes) == 1:
        return changes[0], changes[0].position(may_repeat=may_repeat)
    try:
        change = _first_not_ruled_out(changes)
        return change, change.position(may_repeat=False, needs_checks=True)
    except ItemsChanged:
        if not may_repeat:
            raise
    return changes[0], changes[0].position(may_repeat=True, needs_checks=True)


def _first_not_ruled_out(changes: list["_Change"]) -> "_Change":
    """Try the changes on more and more of the first lanes, so that all ranks choose alike, until only one is left."""
    lanes, tried = range(lane_count(changes[0].state)), 0
    while len(changes) > 1 and (next_lanes := lanes[tried : 2 * tried + 1]):
        left = []
        for change in changes:
            try:
                change.carrying.verify(next_lanes)
                left.append(change)
            except LazyDataError as error:  # A new filter may fail on rows that an old one keeps from it.
                if not left and (change is changes[-1] or not isinstance(error, ItemsChanged)):
                    raise
        changes, tried = left, next_lanes.stop
    return changes[0]


@dataclass
class _Change:
    """A new job beside the stored run from which it is to go on."""

    given_job: Job
    state: State
    stored: Stage
    lanes: int
    words: Words
    added: frozenset[StepPlace]
    """The steps of the new job that are taken to be new."""
    rank: Consumer

    def __post_init__(self) -> None:
        paused = History.from_json(self.state["history"]).paused if "history" in self.state else {}
        plan = as_stored(self.given_job.plan, self.stored, self.state["order"], paused=paused, added=self.added)
        self.job = self.given_job if plan is self.given_job.plan else replace(self.given_job, plan=plan)
        self._old, self._new = lineages(self.stored), lineages(plan)
        self._names = match_sources(self._old, self._new)
        self._arguments = self.state["sources"] if isinstance(self.state.get("sources"), dict) else {}

    @property
    def is_possible(self) -> bool:
        """Whether some word covers each difference."""
        return all(difference.words for difference in self._differences)

    def unchanged_position(self) -> Position:
        """Return the stored position. If that fails its checks and the user allows repeats, return an earlier one."""
        if "repeats" in self.words and self.state["readers"] == 1:
            try:
                self.position(may_repeat=False)
            except ItemsChanged:
                self.warn_of_costs(position := self.position(may_repeat=True))
                return position
            except LazyDataError:  # The stream cannot be changed, which it need not be.
                pass
        return restore(self.state, self.job.plan, self.job.budget, self.rank)

    def position(self, *, may_repeat: bool, needs_checks: bool = False) -> Position:
        """Return the position from which the new job gives just what the stored run had not."""
        entry = {"words": self._words_used(self._differences), "differences": _texts(self._differences)}
        carried = partial(self.carrying.carried, entry=entry, may_repeat=may_repeat, needs_checks=needs_checks)
        if self._replayed_for == ALONE:
            return carried(ALONE)
        return replace(carried(self.rank), whole=partial(carried, ALONE))

    @cached_property
    def carrying(self) -> Carrying:
        if (readers := self.state["readers"]) > 1:
            raise LazyDataError(
                f"a change needs to know where all ranks stand, and this is the state of one of {readers}; load "
                "ld.merge_states([...]) of all of them, or one from loader.gather_state()"
            )
        plan = old_plan(self.stored, self._new, self._names, self._arguments, self.added)
        stored_position = restore(self.state, plan, budget_of(self.state), self.rank)
        return Carrying(replace(self.job, plan=plan), stored_position, self.job, self.lanes, self._names)

    @property
    def _replayed_for(self) -> Consumer:
        """The consumer whose lanes are read again. Under "repeats", what one lane finds can decide for all others."""
        return self.rank if "epochs_begun" in self.state and "repeats" not in self.words else ALONE

    def refuse_unless_allowed(self, wording: Wording) -> None:
        found = self._differences
        if not (refused := [difference for difference in found if set(difference.words).isdisjoint(self.words)]):
            return
        refused.sort(key=lambda difference: bool(difference.words))
        listed = [Difference((), f"{text} ({words[0] if words else 'no word allows that'})") for words, text in refused]
        remedy = wording.allowing(self._words_used(found)) if self.is_possible else wording.otherwise
        remedy += "".join(hint for setting, hint in _HINTS.items() if any(setting in text for _, text in refused))
        causes = "; ".join(_texts(listed))
        raise LazyDataError(f"{wording.what} belongs to another stream: {causes}. Restore those settings, or {remedy}")

    def warn_of_costs(self, position: Position) -> None:
        for message in self._costs(position):
            warnings.warn(message, stacklevel=4)

    @cached_property
    def _differences(self) -> list[Difference]:
        saved, current = self.state["recipe"], self.job.fingerprint
        idle = self._arguments.keys() - self._old.keys()
        found = list(dict.fromkeys(differences(self._old, self._new, self._names, idle, self.added)))
        before, after = ({name: fingerprint[name] for name in JOB_SETTINGS} for fingerprint in (saved, current))
        found += [Difference((), text) for text in differing(before, after)]
        if (was_shuffled := replace(self.job, plan=self.stored).is_shuffled) != self.job.is_shuffled:
            found.append(Difference((), f"the stream {'was' if was_shuffled else 'was not'} shuffled"))
        if not found:  # Each source passes through the same steps, which are arranged in another way.
            texts = fingerprint_differences(saved, current)
            if ("" in self._old) != ("" in self._new):
                texts = [f"the source {'was not' if '' in self._old else 'was'} in a mix, as those of a recipe are"]
            word = "weights" if all(".weights" in text or ".schedule" in text for text in texts) else "task"
            found += [Difference((word,), text) for text in texts]
        if self.lanes != (stored_lanes := lane_count(self.state)):
            words = ("lanes",) if self.lanes > stored_lanes else ()
            found.append(Difference(words, f"lanes was {stored_lanes} and is now {self.lanes}"))
        return found

    def _words_used(self, found: list[Difference]) -> list[str]:
        """Return one word for each difference, which is an allowed one if possible."""
        used = {min(words, key=lambda word: word not in self.words) for words, _ in found if words}
        return [word for word in WORDS if word in used]

    def _costs(self, position: Position) -> Iterator[str]:
        assert position.history
        where = "" if self._replayed_for == ALONE else f", in the lanes of rank {self.rank.number},"
        for name, count in position.history.summed().changes[-1]["counts"].items():
            yield f"at this change{where} {count:,} {LOSSES[name]}"
        if self.lanes % (stored_lanes := lane_count(self.state)):
            yield (
                f"{self.lanes} lanes are no multiple of the {stored_lanes} before, so some will reach the next epoch "
                "long before the others have ended this one; choose a multiple"
            )
        for now, lineage in self._new.items():
            if lineage.is_idle or now in self._names.values() or lineage.path in position.history.pasts:
                continue
            for was, stop in position.history.paused.items():
                if lineage.read.has_rows_of(stop.data):
                    yield f"source {now!r} has the files of {was!r} but not its name, so it starts from its first row"


def _texts(found: list[Difference]) -> list[str]:
    texts = [difference.text for difference in found[:_DIFFERENCES_SHOWN]]
    return texts if len(found) == len(texts) else [*texts, f"and {len(found) - len(texts)} more"]
