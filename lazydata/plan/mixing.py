"""From a user's streams and weights to the stages of a mix."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

from lazydata.base.errors import LazyDataError, whole_number
from lazydata.order.stage import Stage
from lazydata.order.stages.mix import Mix, Turns
from lazydata.plan.forms import kind_of

Weights = Mapping[str, float]


def mixed(
    plans: dict[str, Stage], weights: Weights | None, by: str, schedule: Mapping[int, Weights] | None, until: str
) -> Stage:
    """Return the stage for `ld.mix`: a `Mix` of plans that can share batches, or else `Turns` between such mixes."""
    if until not in ("all", "first"):
        raise LazyDataError(f"until={until!r} is not known; use 'all' or 'first'")
    options: dict[str, Any] = {"by_tokens": by == "tokens", "ends_with_first": until == "first"}
    if by not in ("items", "tokens"):
        raise LazyDataError(f"by={by!r} is not known; use 'items' or 'tokens'")
    if not isinstance(schedule, Mapping | None):
        raise LazyDataError("schedule must map the amounts at which the weights change to the new weights")
    names = sorted(plans)
    changes = {_schedule_amount(start): later for start, later in (schedule or {}).items()}
    phases = {0: dict.fromkeys(names, 1.0) if weights is None else weights} | dict(sorted(changes.items()))
    shares = {start: _shares(phase, names) for start, phase in phases.items()}

    kinds: dict[Hashable, list[str]] = {}
    for name in names:
        if any(phase[name] for phase in shares.values()):
            kinds.setdefault(kind_of(plans[name]), []).append(name)
    if None in kinds and (len(kinds) > 1 or by == "tokens"):
        raise LazyDataError(
            f"{kinds[None]} are rows, which have no tokens and cannot mix with instances; call .build on each stream"
        )

    def mix_of(group: list[str]) -> Mix:
        group_shares = {start: tuple(phase[name] for name in group) for start, phase in shares.items()}
        return Mix({name: plans[name] for name in group}, group_shares, of_rows=None in kinds, **options)

    groups = list(kinds.values())
    idle = {name: plans[name] for name in names if not any(phase[name] for phase in shares.values())}
    if len(groups) == 1 and not isinstance(plans[groups[0][0]], Turns):
        return replace(mix_of(groups[0]), idle=idle)
    turns = {"+".join(group): mix_of(group) if len(group) > 1 else plans[group[0]] for group in groups}
    totals = {
        start: tuple(math.fsum(phase[name] for name in group) for group in groups) for start, phase in shares.items()
    }
    return Turns(turns, totals, idle=idle, **options)


def _shares(weights: Weights, names: list[str]) -> dict[str, float]:
    """Return the weights, scaled to sum to 1 and rounded so that 23:77 and 0.23:0.77 are the same mix."""
    if not isinstance(weights, Mapping) or set(weights) != set(names):
        raise LazyDataError(f"weights={weights!r} does not match the streams; give one weight for each of {names}")
    for name, weight in weights.items():
        if not isinstance(weight, Real) or not 0 <= float(weight) < math.inf:
            raise LazyDataError(f"the weight of '{name}' is {weight!r}; use a finite number that is not negative")
    total = math.fsum(weights.values())
    if not total:
        raise LazyDataError("all weights are 0; give at least one stream a positive weight")
    return {name: float(f"{weights[name] / total:.12g}") for name in names}


def _schedule_amount(start: object) -> int:
    """Return a key of a schedule as an int. A whole number may be written as a float, such as 1e9."""
    return whole_number("a schedule's amount", int(start) if isinstance(start, float) and start.is_integer() else start)


def tempered(sizes: Weights, temperature: float, cap: int | None, datasets: Mapping[str, str]) -> dict[str, float]:
    """Return the weights for `ld.weights_by_size`, given the size of each stream."""
    _shares(sizes, sorted(sizes))
    if not isinstance(temperature, Real) or not 0 < float(temperature) < math.inf:
        raise LazyDataError(f"temperature={temperature!r} is not usable; pass a positive number, such as 2")
    if unknown := set(datasets) - set(sizes):
        raise LazyDataError(f"datasets names {sorted(unknown)}, which are not among the streams {sorted(sizes)}")
    templates = Counter(datasets.values())
    rates = dict(sizes)
    for name, size in sizes.items():
        if cap is not None and size > whole_number("cap", cap):
            rates[name] = cap // templates[datasets[name]] if name in datasets else cap
    largest = max(rates.values()) or 1
    return _shares({name: (rate / largest) ** (1 / temperature) for name, rate in rates.items()}, list(rates))
