"""From a user's streams and weights to the stages of a mix."""

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import replace
from itertools import chain
from numbers import Real
from typing import Any

from lazydata.base.errors import LazyDataError, whole_number
from lazydata.order.stage import Stage
from lazydata.order.stages.mix import Mix, Turns
from lazydata.order.stages.shuffle import Shuffle
from lazydata.order.versions import ORDERS
from lazydata.plan.build import shuffled
from lazydata.plan.forms import decoder_kind_of, has_chat_and_text, kind_of, require_one_shift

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

    require_one_shift(plans)
    return _arranged({name: plans[name] for name in names}, shares, options, joins_decoders=True)


def _arranged(
    plans: dict[str, Stage], shares: dict[int, dict[str, float]], options: dict[str, Any], *, joins_decoders: bool
) -> Mix:
    """Return the mix of `plans`, which are sorted by name, with these `shares` from each amount on."""
    idle = {name: plan for name, plan in plans.items() if not any(phase.get(name) for phase in shares.values())}
    kinds: dict[Hashable, list[str]] = {}
    for name in plans:
        if name not in idle:
            kinds.setdefault(kind_of(plans[name]), []).append(name)
    if None in kinds and (len(kinds) > 1 or options["by_tokens"]):
        raise LazyDataError(
            f"{kinds[None]} are rows, which have no tokens and cannot mix with instances; call .build on each stream"
        )

    def mix_of(group: list[str]) -> Mix:
        group_shares = {start: tuple(phase[name] for name in group) for start, phase in shares.items()}
        return Mix({name: plans[name] for name in group}, group_shares, of_rows=None in kinds, **options)

    groups = _with_decoders_joined(list(kinds.values()), plans) if joins_decoders else list(kinds.values())
    if len(groups) == 1 and not isinstance(plans[groups[0][0]], Turns):
        return replace(mix_of(groups[0]), idle=idle)
    turns = {"+".join(group): mix_of(group) if len(group) > 1 else plans[group[0]] for group in groups}
    totals = {
        start: tuple(math.fsum(phase[name] for name in group) for group in groups) for start, phase in shares.items()
    }
    return Turns(turns, totals, idle=idle, **options)


def _with_decoders_joined(groups: list[list[str]], plans: dict[str, Stage]) -> list[list[str]]:
    """Return the groups of like streams, with those of packed chat and plain text of one length made one."""
    joined: list[list[str]] = []
    by_kind: dict[Hashable, list[list[str]]] = {}
    for group in groups:
        kinds = {decoder_kind_of(plans[name]) for name in group}
        by_kind.setdefault(kinds.pop() if len(kinds) == 1 else None, []).append(group)
    for kind, alike in by_kind.items():
        names = sorted(chain.from_iterable(alike))
        joined += [names] if kind is not None and has_chat_and_text(map(plans.__getitem__, names)) else alike
    return sorted(joined)


def in_order(plan: Stage, order: int) -> Stage:
    """Return the plan with its streams grouped into batches as an order version groups them."""
    return plan if ORDERS[order].joins_chat_and_text else _with_chat_apart(plan)


def _with_chat_apart(plan: Stage) -> Stage:
    if not has_chat_and_text([plan]):
        return plan
    if isinstance(plan, Shuffle):
        return shuffled(_with_chat_apart(plan.input), plan.size, plan.max_bytes)
    apart = plan.with_inputs({name: _with_chat_apart(below) for name, below in plan.inputs().items()})
    if isinstance(plan, Turns) and isinstance(apart, Turns):
        return _with_groups_dissolved(plan, apart)
    if not isinstance(apart, Mix):
        return apart
    shares = {start: dict(zip(apart.branches, phase, strict=True)) for start, phase in apart.schedule.items()}
    options = {"by_tokens": apart.by_tokens, "ends_with_first": apart.ends_with_first}
    return _arranged(apart.branches | apart.idle, shares, options, joins_decoders=False)


def _with_groups_dissolved(plan: Turns, apart: Turns) -> Turns:
    """Return `apart`, where each group of `plan` that has come apart gives way to its own branches."""
    members: list[tuple[str, Stage, list[float]]] = []
    for place, (name, branch) in enumerate(apart.branches.items()):
        if isinstance(branch, Turns) and Turns.streams_in(name, plan.branches[name])[1:]:
            weights = map(list, zip(*branch.schedule.values(), strict=True))
            members += zip(branch.branches, branch.branches.values(), weights, strict=True)
        else:
            members.append((name, branch, [phase[place] for phase in apart.schedule.values()]))
    names, branches, shares = zip(*sorted(members, key=lambda member: Turns.streams_in(*member[:2])), strict=True)
    schedule = dict(zip(apart.schedule, zip(*shares, strict=True), strict=True))
    return replace(apart, branches=dict(zip(names, branches, strict=True)), schedule=schedule)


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
