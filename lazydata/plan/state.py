"""Positions as plain JSON: writing, checking, reading and merging loader states."""

import copy
import json
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.base.rng import derive
from lazydata.legacy import flat_keys
from lazydata.order.budget import Budget
from lazydata.order.carryover.history import History
from lazydata.order.checks import MARK
from lazydata.order.chunk import is_count
from lazydata.order.piles import top_stage
from lazydata.order.slots import ALONE, ELSEWHERE, Consumer, LanePosition, Position
from lazydata.order.stage import Stage, fits
from lazydata.order.tally import Tally
from lazydata.order.versions import ORDERS, is_known
from lazydata.plan.fingerprint import JOB_SETTINGS, check_fingerprint, is_tree
from lazydata.plan.lineage import names_of

STATE_VERSION = 3
STATE_FILE = "lazydata_state.json"  # Its name in a checkpoint folder.

State = dict[str, Any]

_CHECKS = re.compile(f"(, '{MARK}[0-9a-f]+')")
_COUNTS = ("epoch", "batch_size", "slot", "step", "reader", "readers")


def dump(
    position: Position,
    *,
    fingerprint: str,
    budget: Budget,
    sources: str = "",
    epochs_begun: list[int] | None = None,
    tally: Tally | None = None,
    all_lanes: bool = False,
) -> State:
    """Return the state of a position: that of its consumer's lanes, unless `all_lanes` are asked for.

    `fingerprint` and `sources`, the arguments of a mix's sources, are JSON text.
    """
    consumer, count = position.consumer, len(position.places)
    held = range(count) if all_lanes else position.own_lanes
    places = (position.places[lane] for lane in held)
    # One parse for all lanes, since a state may be asked for at every batch.
    lanes = ",".join(f"[{place.slot},{place.taken},{place.cursor_json()}]" for place in places)
    state = {
        "version": STATE_VERSION,
        "order": position.order,
        "recipe": json.loads(fingerprint),
        "epoch": position.epoch,
        "batch_size": budget.items,
        "reader": consumer.number,
        "readers": consumer.total,
        "slot": position.slot,
        "step": position.step,
        "ended": position.ended,
        "repeats": {name: batches for name, batches in position.repeats.items() if consumer.keeps(name)},
        "owed": position.owed,
        "lanes": json.loads(f"[{lanes}]"),
    }
    if budget.tokens:
        state["budget"] = [budget.tokens, budget.multiple]
    if len(held) < count:
        state["lane_count"] = count
    if epochs_begun is not None:
        state["epochs_begun"] = epochs_begun
    if tally is not None:
        state["tally"] = tally.to_json(is_alone=consumer == ALONE)
    if position.pass_slot:
        state["pass_slot"] = position.pass_slot
    if sources:
        state["sources"] = json.loads(sources)
    if position.history:
        state["history"] = json.loads(position.history.text(None if consumer == ALONE else held))
    return state | _checksums(state)


def lane_count(state: State) -> int:
    """Return the number of the run's lanes, of which a rank's state may hold only some."""
    return state.get("lane_count", len(state["lanes"]))


def budget_of(state: State) -> Budget:
    """Return the budget with which a sound state was saved."""
    return Budget(state["batch_size"], *state.get("budget", ()))


def restore(state: State, plan: Stage, budget: Budget, rank: Consumer = ALONE) -> Position:
    """Return the position in a sound `state` with the fingerprint of this plan.

    Of a merged state, only the cursors that `rank` goes on from are examined.
    """
    consumer, count = Consumer(state["reader"], state["readers"]), lane_count(state)
    used = (rank if consumer == ALONE else consumer).lanes(count)
    if not all(fits(top_stage(plan, cursor), cursor) for slot, _, cursor in state["lanes"] if slot % count in used):
        raise _damaged("a cursor does not match the stream")
    if count % consumer.total and budget_of(state) != (budget if budget.tokens else Budget(budget.items)):
        raise LazyDataError(
            f"this state of one rank was saved with .batches({budget_of(state)}) on lanes that ranks shared; "
            "to change the batch size, load ld.merge_states([...]) of all ranks"
        )
    places = [ELSEWHERE] * count
    for place in state["lanes"]:
        places[place[0] % count] = LanePosition.of(*place)
    progress = {name: state[name] for name in ("order", "epoch", "slot", "step", "ended", "owed")}
    progress["pass_slot"] = state.get("pass_slot", 0)
    progress["earlier_epochs"] = tuple(state["epochs_begun"]) if "epochs_begun" in state else None
    history = History.from_json(state["history"]) if "history" in state else None
    progress["tally"] = Tally.from_json(state.get("tally", {"first_slot": state["slot"]}), names_of(plan))
    return Position(places, consumer=consumer, repeats=dict(state["repeats"]), history=history, **progress)


def read_state(path: Path) -> State:
    """Return the state in a JSON file, or in a checkpoint folder."""
    path = path / STATE_FILE if path.is_dir() else path
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise LazyDataError(
            f"{path} is no readable JSON ({getattr(error, 'strerror', error)!s:.100}); use a checkpoint folder of "
            "lazydata's Trainer, or a file written with json.dump(loader.state_dict(), file)"
        ) from error


def merge_states(states: Iterable[State]) -> State:
    """Combine the states of all ranks, taken at the same step, into one that resumes on any number of ranks."""
    states = list(states) if isinstance(states, Iterable) else []
    if not states:
        raise LazyDataError("there are no states to merge; pass a list with the state of every rank")
    states = list(map(sound_state, states))
    first = states[0]
    for state in states[1:]:
        check_fingerprint(state["recipe"], first["recipe"])
        for name in ("order", "epoch", "batch_size", "budget", "readers", "pass_slot"):
            if (value := state.get(name, 0)) != first.get(name, 0):
                raise LazyDataError(f"the states come from different runs: {name} is {first.get(name, 0)} and {value}")
        if lane_count(state) != lane_count(first):
            raise LazyDataError("the states come from different runs: their lane counts differ")
    history = _merged_history(states)
    present = {state["reader"] for state in states}
    if len(present) < first["readers"]:
        missing = next(rank for rank in range(first["readers"]) if rank not in present)
        raise LazyDataError(
            f"the state of rank {missing} of {first['readers']} is missing ({len(present)} were given); "
            "merge the states of all ranks"
        )
    merged = first | {"reader": ALONE.number, "readers": ALONE.total, "step": 0, "owed": None}
    merged |= {"slot": _common_slot(states), "ended": all(state["ended"] for state in states)}
    merged |= {"lanes": _furthest_places(states), "repeats": _most_repeats(states)}
    for name in "checks", "lane_count", "epochs_begun", "tally":
        merged.pop(name, None)
    if all("tally" in state for state in states):
        tallies = {state["reader"]: Tally.from_json(state["tally"], []) for state in states}
        merged["tally"] = Tally.of_all([*tallies.values()]).to_json(is_alone=True)
    if all("epochs_begun" in state for state in states):
        merged["epochs_begun"] = list(map(max, zip(*(state["epochs_begun"] for state in states), strict=True)))
    if history:
        merged["history"] = json.loads(history.text())
    return copy.deepcopy(merged) | _checksums(merged)


def gathered(state: State, gather: Callable[[str], list[str]]) -> State:
    """Return the merged state, given this rank's. `gather` sends a text to all ranks, and returns theirs.

    What all ranks have in common, such as the plan, is sent only as a digest.
    """
    common = {name: state[name] for name in ("recipe", "sources") if name in state}
    own = {name: value for name, value in state.items() if name not in common}
    changes = {"changes": state["history"]["changes"]} if "history" in state else {}
    if changes:
        own["history"] = state["history"] | {"changes": None}
    digest = derive(json.dumps([common, changes], sort_keys=True))
    digests, states = zip(*map(json.loads, gather(json.dumps([digest, own]))), strict=True)
    if len(set(digests)) > 1:  # All ranks see that. The whole states tell what differs, and whether it matters.
        return merge_states(map(json.loads, gather(json.dumps(state))))
    return merge_states(
        other | common | ({"history": other["history"] | changes} if changes else {}) for other in states
    )


def _merged_history(states: list[State]) -> History | None:
    if not any("history" in state for state in states):
        return None
    # The list of changes is the longest part, and one copy of it is enough.
    stored = [state.get("history") for state in states]
    parts = [
        History.from_json(part | {"changes": []} if number else part) for number, part in enumerate(stored) if part
    ]
    common = [(bare.pasts, bare.paused) for bare in (part.of_lanes(()) for part in parts)]
    if common.count(common[0]) < len(states):
        raise LazyDataError("the states come from different runs: they were changed at different steps")
    return History.merged(parts)


def _furthest_places(states: list[State]) -> list[Any]:
    count = lane_count(states[0])
    furthest: dict[int, Any] = {}
    for place in chain.from_iterable(state["lanes"] for state in states):
        lane = place[0] % count
        if lane not in furthest or place[:2] > furthest[lane][:2]:
            furthest[lane] = place
    return [furthest[lane] for lane in range(count)]


def _most_repeats(states: list[State]) -> dict[str, int]:
    repeats: dict[str, int] = {}
    for name, batches in chain.from_iterable(state["repeats"].items() for state in states):
        repeats[name] = max(repeats.get(name, 0), batches)
    return repeats


def _common_slot(states: list[State]) -> int:
    running = [state for state in states if not state["ended"]]
    if not running:
        return max(state["slot"] for state in states)
    slot = min(state["slot"] for state in running)
    # The ranks of a finite stream pass dry lanes at different times, so only their steps need agree.
    in_rounds = states[0]["recipe"].get("epochs") is None
    if len({state["slot" if in_rounds else "step"] for state in running}) > 1:
        steps = {state["reader"]: state["step"] for state in running}
        raise LazyDataError(f"the ranks are at different steps ({steps}); save every rank's state at the same step")
    lanes, readers = lane_count(states[0]), states[0]["readers"]
    if lanes % readers and any(s["slot"] > slot or any(place[1] for place in s["lanes"]) for s in states):
        raise LazyDataError(
            f"{readers} ranks that share {lanes} lanes are at different points of one lane; give each rank its own "
            "state back, or use a lane count that is a multiple of the number of ranks"
        )
    return slot


def sound_state(state: State) -> State:
    """Return a state in today's format, or refuse what is damaged or no state."""
    if not isinstance(state, Mapping) or "version" not in state or "order" not in state:
        hint = (
            "combine a list of states with ld.merge_states" if isinstance(state, list) else "pass loader.state_dict()"
        )
        raise LazyDataError(f"this is not the state of a lazydata loader; {hint}")
    if state["version"] not in (*flat_keys.FORMATS, STATE_VERSION) or not is_known(state["order"]):
        raise LazyDataError(
            f"the state has version {state['version']!r} and order version {state['order']!r}, but this release reads "
            f"up to {STATE_VERSION} and {max(ORDERS)}; upgrade lazydata"
        )
    lanes, repeats, begun = state.get("lanes"), state.get("repeats"), state.get("epochs_begun", [])
    budget = state.get("budget", [1, 1])
    sound = {name: is_count(state.get(name)) for name in _COUNTS} | {
        "recipe": isinstance(state.get("recipe"), Mapping),
        "history": isinstance(state.get("history", {}), dict),
        "pass_slot": is_count(state.get("pass_slot", 0)),
        "ended": isinstance(state.get("ended"), bool),
        "repeats": isinstance(repeats, Mapping) and all(map(is_count, repeats.values())),
        "owed": state.get("owed", -1) is None or is_count(state.get("owed")),
        "lanes": isinstance(lanes, list) and bool(lanes) and all(map(_is_place, lanes)),
        "budget": isinstance(budget, list) and len(budget) == 2 and all(map(is_count, budget)),
        "tally": Tally.is_sound(state.get("tally", {})),
        "lane_count": is_count(state.get("lane_count", 0)),
        "epochs_begun": isinstance(begun, list) and all(map(is_count, begun)),
    }
    for name, is_sound in sound.items():
        if not is_sound:
            raise _damaged(f"'{name}' is missing or wrong")
    if state["reader"] >= state["readers"]:
        raise _damaged("'reader' is not below 'readers'")
    if not _has_its_lanes(state):
        raise _damaged("'lanes' is missing or wrong")
    if {name: state[name] for name in ("checksum", "checks") if name in state} != _checksums(state):
        raise _damaged("its position does not match its checksum")
    if state["version"] in flat_keys.FORMATS:
        return dict(state) | {"version": STATE_VERSION, "recipe": flat_keys.fingerprint_from(state["recipe"])}
    if not (state["recipe"].keys() >= {*JOB_SETTINGS} and is_tree(state["recipe"].get("plan"))):
        raise _damaged("'recipe' is missing or wrong")
    return state


def _checksums(state: State) -> dict[str, int]:
    """Return a sum of the position, as any number is a possible one, and a sum of the checks in its cursors."""
    position = [state[name] for name in (*_COUNTS, "ended", "owed", "lanes")]
    position += [state["order"]] * (state["order"] != 1)  # Order 1 is left out.
    position += [state[name] for name in ("pass_slot", "lane_count", "epochs_begun", "budget") if name in state]
    position += [json.dumps(state["history"], sort_keys=True)] if "history" in state else []
    parts = _CHECKS.split(repr([position, sorted(state["repeats"].items())]))
    position_sum, checks_sum = (zlib.crc32("".join(parts[first::2]).encode()) for first in (0, 1))
    return {"checksum": position_sum} | ({"checks": checks_sum} if parts[1:] else {})


def _is_place(place: Any) -> bool:
    return isinstance(place, list) and len(place) == 3 and all(map(is_count, place[:2]))


def _has_its_lanes(state: State) -> bool:
    """Return whether the state holds all lanes in their order, or else just those of its consumer."""
    count, places = lane_count(state), state["lanes"]
    held = range(count) if len(places) == count else Consumer(state["reader"], state["readers"]).lanes(count)
    return len(held) == len(places) and [place[0] % count for place in places] == list(held)


def _damaged(reason: str) -> LazyDataError:
    return LazyDataError(f"the state is damaged: {reason}; use an earlier checkpoint")
