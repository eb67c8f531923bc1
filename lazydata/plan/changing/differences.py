"""What differs between a stored run and a new stream, and which words of `allow` cover each difference.

The stages answer for themselves. Only what no single stage can see is decided here: sources, and their shares.
"""

import math
from collections.abc import Collection, Iterator
from typing import NamedTuple

from lazydata.order.stage import Edit, Stage, Words
from lazydata.order.stages.holdout import Holdout
from lazydata.order.stages.mix import Mix
from lazydata.order.stages.rename import Rename
from lazydata.order.stages.shuffle import Shuffle
from lazydata.order.stages.transform import is_added, with_added
from lazydata.plan.changing.matching import pair_steps
from lazydata.plan.fingerprint import differing, settings_of
from lazydata.plan.lineage import Lineage, Lineages, Step, StepPlace


class Difference(NamedTuple):
    words: Words
    text: str


def differences(
    old: Lineages, new: Lineages, names: dict[str, str], idle: Collection[str], added: Collection[StepPlace]
) -> Iterator[Difference]:
    """Yield every difference between the sources of a stored run and those of a new stream.

    `names` has the new name of each old source, `idle` the sources that the stored run gave no weight, and `added` the
    steps that are taken to be new.
    """
    for name in old:
        if name not in names:
            yield Difference(("sources",), f"{_source_label(name)} was removed")
    for name, lineage in new.items():
        if lineage.is_idle or name in names.values():
            continue
        if name in idle:
            yield Difference(("weights",), f"{_source_label(name)} now has a weight")
        else:
            yield Difference(("sources",), f"{_source_label(name)} was added")
    for was, now in names.items():
        yield from _in_files(now, old[was], new[now])
        yield from _in_steps(now, old[was], new[now], added)
        if new[now].is_idle:
            yield Difference(("weights",), f"{_source_label(now)} now has no weight")
    going_on = {was: now for was, now in names.items() if not new[now].is_idle}
    yield from _in_shares(
        {now: old[was] for was, now in going_on.items()}, {now: new[now] for now in going_on.values()}
    )


def _in_files(name: str, old: Lineage, new: Lineage) -> Iterator[Difference]:
    before, after = old.read.describe(), settings_of(new.read)
    if before != after and new.read.has_rows_of(before):
        text = f"{_source_label(name)} had {before['files']} files and now has {after['files']}"
        yield Difference(("sources",), text)
    else:
        yield from (Difference((), text) for text in differing(before, after, f"{new.path} data.".lstrip()))


def _in_steps(name: str, old: Lineage, new: Lineage, added: Collection[StepPlace]) -> Iterator[Difference]:
    if bool(old.named(Shuffle.name)) != bool(new.named(Shuffle.name)):  # That decides how its rows are dealt.
        yield Difference((), f"{_source_label(name)} {'was' if old.named(Shuffle.name) else 'was not'} shuffled")
    if _edits_before_splits(old) != _edits_before_splits(new):
        yield Difference((), f"the text by which {_source_label(name)} is held out is edited in another way")
    for before, after in pair_steps(old, new, added):
        if before and after:
            yield from _in_settings(before.stage, after)
        elif before and not isinstance(before.stage, Mix):
            yield Difference(
                before.stage.removed_by, f"{_source_label(name)} no longer has its {before.stage.name} step"
            )
        elif after and not isinstance(after.stage, Mix):
            # A step that another source had before cannot also be new for this one.
            is_new_for_all = with_added(after.stage, True) is after.stage
            words = after.stage.added_by if is_new_for_all else ()
            yield Difference(words, f"{_source_label(name)} has a new {after.stage.name} step")


def _edits_before_splits(lineage: Lineage) -> list[Edit]:
    """Return the edits of the keys of holdouts. With others, held-out rows would be trained on."""
    stages, found = [step.stage for step in lineage.steps], []
    for place, stage in enumerate(stages):
        if edit := stage.edit():
            column = edit.column
            for later in stages[place:]:
                column = later.names.get(column) or column if isinstance(later, Rename) else column
                found += [edit] * (isinstance(later, Holdout) and later.key == column)
    return found


def _in_settings(stored: Stage, step: Step) -> Iterator[Difference]:
    before, after = stored.describe(), settings_of(step.stage)
    prefix = f"{step.path} {step.stage.name}.".lstrip()
    if is_added(stored) != is_added(step.stage):
        yield Difference((), f"a {stored.name} step has moved from one source to another")
    for setting in {**before, **after}:
        words = step.stage.words_for(setting)
        if isinstance(stored, Mix) and words:  # What matters is each source's share, through all of its mixes.
            continue
        for text in differing({setting: before.get(setting)}, {setting: after.get(setting)}, prefix):
            yield Difference(words, text)


def _in_shares(old: Lineages, new: Lineages) -> Iterator[Difference]:
    """Both have the same sources, by their new names."""
    mixes = [mix for lineage in (*old.values(), *new.values()) for mix, _ in _mixes(lineage)]
    for start in sorted({start for mix in mixes for start in mix.schedule}):
        before, after = _shares(old, start), _shares(new, start)
        if not all(math.isclose(before[name], after[name], rel_tol=1e-9) for name in new):
            weights = f"weights from {start}" if start else "weights"
            text = f"the {weights} were {_rounded(before):.200} and are now {_rounded(after):.200}"
            yield Difference(("weights",), text)


def _mixes(lineage: Lineage) -> list[tuple[Mix, str]]:
    """Return each mix above a source, with the branch that leads to the source."""
    return [(stage, branch) for _, stage, branch in lineage.steps if isinstance(stage, Mix)]


def _shares(sources: Lineages, start: int) -> dict[str, float]:
    """Return each source's fraction of the weight that `sources` have together, from the amount `start` on."""
    shares = dict.fromkeys(sources, 1.0)
    for name, lineage in sources.items():
        for mix, branch in _mixes(lineage):
            weights = mix.schedule[max(amount for amount in mix.schedule if amount <= start)]
            shares[name] *= weights[list(mix.branches).index(branch)] / (sum(weights) or 1)
    total = sum(shares.values()) or 1
    return {name: share / total for name, share in shares.items()}


def _rounded(shares: dict[str, float]) -> str:
    return repr({name: float(f"{share:.6g}") for name, share in shares.items()})


def _source_label(name: str) -> str:
    return f"source {name!r}" if name else "the source"
