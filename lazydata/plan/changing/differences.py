"""What differs between a stored run and a new stream, and which word of `allow` covers each difference."""

import math
from collections.abc import Collection, Iterator
from itertools import zip_longest
from typing import Any, NamedTuple

from lazydata.base.rows import Source
from lazydata.order.stages.mix import Mix
from lazydata.plan.lineage import Lineage
from lazydata.plan.state import differing

ROW_STEPS = "where", "holdout", "rename", "filter", "map"
Lineages = dict[str, Lineage]


class Difference(NamedTuple):
    word: str | None
    """None if none allows it."""
    text: str


def has_rows_of(source: Source, description: dict[str, Any]) -> bool:
    return source.describe() == description or source.files_of(description) is not None


def matched(old: Lineages, new: Lineages) -> dict[str, str]:
    """The new name of each old source that is still there. One that is in no mix has no name, so its files tell."""
    if ("" in old) == ("" in new):
        return {name: name for name in old if name in new}
    pairs = [(was, now) for was in old for now in new if has_rows_of(new[now].read.source, old[was].read.describe())]
    # Sources with the same files may differ in their conditions.
    return dict(sorted(pairs, key=lambda pair: row_steps(old[pair[0]]) != row_steps(new[pair[1]]))[:1])


def row_steps(lineage: Lineage) -> list[Any]:
    return [(stage.name, stage.describe()) for stage in lineage.named(*ROW_STEPS)]


def differences(old: Lineages, new: Lineages, names: dict[str, str], idle: Collection[str]) -> Iterator[Difference]:
    """`names` are the `matched` ones, and `idle` those of the sources that the stored run gave no weight."""
    for name in (name for name in old if name not in names):
        yield Difference("sources", f"{_called(name)} was removed")
    for name in (name for name, own in new.items() if not own.is_idle and name not in names.values()):
        has = "now has a weight" if name in idle else "was added"
        yield Difference("weights" if name in idle else "sources", f"{_called(name)} {has}")
    for was, now in names.items():
        yield from _of_source(now, old[was], new[now])
        if new[now].is_idle:
            yield Difference("weights", f"{_called(now)} now has no weight")
    going_on = {now: (old[was], new[now]) for was, now in names.items() if not new[now].is_idle}
    starts = {start for pair in going_on.values() for own in pair for mix, _ in _mixes(own) for start in mix.schedule}
    for start in sorted(starts):
        before, after = (_shares({name: pair[side] for name, pair in going_on.items()}, start) for side in (0, 1))
        if not all(math.isclose(before[name], after[name], rel_tol=1e-9) for name in going_on):
            weights = f"weights from {start}" if start else "weights"
            yield Difference(
                "weights", f"the {weights} were {_rounded(before):.200} and are now {_rounded(after):.200}"
            )


def _of_source(name: str, old: Lineage, new: Lineage) -> Iterator[Difference]:
    before, after = old.read.describe(), new.read.describe()
    if before != after and has_rows_of(new.read.source, before):
        yield Difference("sources", f"{_called(name)} had {before['files']} files and now has {after['files']}")
    elif before != after:
        yield from (Difference(None, text) for text in differing(before, after, f"{new.path} data.".lstrip()))
    for kinds in ROW_STEPS, ("build",), ("lengths",), ("shuffle",):
        was, now = ([step for step in own.steps if step.stage.name in kinds] for own in (old, new))
        chains = [" > ".join(step.stage.name for step in steps) or "none" for steps in (was, now)]
        if chains[0] != chains[1]:
            is_free = kinds == ("lengths",) or (kinds == ("shuffle",) and was and now)
            text = f"the stages of {_called(name)} had {chains[0]} and now have {chains[1]}"
            yield Difference("task" if is_free else None, text)
            continue
        for (_, first, _), (path, second, _) in zip(was, now, strict=True):
            before, after = first.describe(), second.describe()
            for key in {**before, **after}:
                is_fixed = kinds == ROW_STEPS or key == "task" or key.startswith("tokenizer")
                texts = differing({key: before.get(key)}, {key: after.get(key)}, f"{path} {second.name}.".lstrip())
                yield from (Difference(None if is_fixed else "task", text) for text in texts)
    for one, other in zip_longest(*([step for step in own.steps if isinstance(step.stage, Mix)] for own in (old, new))):
        if one and other:
            before, after = ({key: own.stage.describe().get(key) for key in ("by", "until")} for own in (one, other))
            yield from (Difference(None, text) for text in differing(before, after, f"{other.path} mix.".lstrip()))


def _mixes(lineage: Lineage) -> list[tuple[Mix, str]]:
    return [(stage, branch) for _, stage, branch in lineage.steps if isinstance(stage, Mix)]


def _shares(lineages: Lineages, start: int) -> dict[str, float]:
    """What each has of the weight that they have together."""
    shares = dict.fromkeys(lineages, 1.0)
    for name, lineage in lineages.items():
        for mix, branch in _mixes(lineage):
            weights = mix.schedule[max(own for own in mix.schedule if own <= start)]
            shares[name] *= weights[list(mix.branches).index(branch)] / (sum(weights) or 1)
    total = sum(shares.values()) or 1
    return {name: share / total for name, share in shares.items()}


def _rounded(shares: dict[str, float]) -> str:
    return repr({name: float(f"{share:.6g}") for name, share in shares.items()})


def _called(name: str) -> str:
    return f"source {name!r}" if name else "the source"
