"""The ways in which a new plan may have got its further filters.

A state does not hold a filter's code. So where a source has more filters than it had, any could be the new ones.
"""

from itertools import combinations, islice

from lazydata.plan.lineage import Lineage, Lineages, StepPlace

_MOST_WAYS = 64


def possible_additions(old: Lineages, new: Lineages, names: dict[str, str]) -> list[frozenset[StepPlace]]:
    """Return the sets of steps whose addition would explain the new plan, and always at least one set.

    `names` has the new name of each old source. Of very many sets, those with the top and the lowest steps are kept.
    """
    demands = [demand for was, now in names.items() for demand in _demands(old[was], new[now])]
    ways: list[frozenset[StepPlace]] = [frozenset()]
    decided: set[StepPlace] = set()  # A step above a mix is new for all of its sources or for none.
    for places, count in sorted(demands, key=lambda demand: demand[1]):
        free = [place for place in places if place not in decided]
        ways = [
            way.union(chosen)
            for way in ways
            if (missing := count - len(way.intersection(places))) >= 0
            for chosen in islice(combinations(free, missing), _MOST_WAYS)
        ]
        del ways[_MOST_WAYS // 2 : -_MOST_WAYS // 2]
        decided.update(places)
    return ways or [frozenset()]


def _demands(old: Lineage, new: Lineage) -> list[tuple[list[StepPlace], int]]:
    """For each kind of step that can only be added, return the places of such steps and how many of them are new."""
    places_by_name: dict[str, list[StepPlace]] = {}
    for place, step in reversed(new.by_place().items()):
        if step.stage.added_by and not step.stage.removed_by:
            places_by_name.setdefault(step.stage.name, []).append(place)
    return [(places, len(places) - len(old.named(name))) for name, places in places_by_name.items()]
