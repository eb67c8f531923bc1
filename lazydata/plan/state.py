"""Positions as plain JSON: writing, checking, reading and merging loader states."""

import copy
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.legacy import flat_keys
from lazydata.order.carryover.history import History
from lazydata.order.checks import MARK
from lazydata.order.chunk import is_count
from lazydata.order.slots import ALONE, Consumer, LanePosition, Position
from lazydata.order.stage import Stage, fits
from lazydata.order.versions import ORDERS, is_known
from lazydata.plan.fingerprint import JOB_SETTINGS, check_fingerprint, is_tree

STATE_VERSION = 3
STATE_FILE = "lazydata_state.json"  # Its name in a checkpoint folder.

State = dict[str, Any]

_CHECKS = re.compile(f"(, '{MARK}[0-9a-f]+')")
_COUNTS = ("epoch", "batch_size", "slot", "step", "reader", "readers")


def dump(position: Position, *, fingerprint: str, batch_size: int, sources: str = "") -> State:
    """Return the state of a position. `fingerprint` and `sources`, the arguments of a mix's sources, are JSON text."""
    # One parse for all lanes, since a state may be asked for at every batch.
    lanes = ",".join(f"[{place.slot},{place.taken},{place.cursor_json()}]" for place in position.places)
    state = {
        "version": STATE_VERSION,
        "order": position.order,
        "recipe": json.loads(fingerprint),
        "epoch": position.epoch,
        "batch_size": batch_size,
        "reader": position.consumer.number,
        "readers": position.consumer.total,
        "slot": position.slot,
        "step": position.step,
        "ended": position.ended,
        "repeats": dict(position.repeats),
        "owed": position.owed,
        "lanes": json.loads(f"[{lanes}]"),
    }
    if position.pass_slot:
        state["pass_slot"] = position.pass_slot
    if sources:
        state["sources"] = json.loads(sources)
    if position.history:
        state["history"] = json.loads(position.history.text)
    return state | _checksums(state)


def restore(state: State, plan: Stage, batch_size: int) -> Position:
    """Return the position in a sound `state` with the fingerprint of this plan."""
    if not all(fits(plan, cursor) for _, _, cursor in state["lanes"]):
        raise _damaged("a cursor does not match the stream")
    if len(state["lanes"]) % state["readers"] and state["batch_size"] != batch_size:
        raise LazyDataError(
            f"this state of one rank was saved with batch_size={state['batch_size']} on lanes that ranks shared; "
            "to change the batch size, load ld.merge_states([...]) of all ranks"
        )
    places = [LanePosition.of(*place) for place in state["lanes"]]
    progress = {name: state[name] for name in ("order", "epoch", "slot", "step", "ended", "owed")}
    progress["pass_slot"] = state.get("pass_slot", 0)
    consumer = Consumer(state["reader"], state["readers"])
    history = History.from_json(state["history"]) if "history" in state else None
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
        for name in ("order", "epoch", "batch_size", "readers", "pass_slot"):
            if (value := state.get(name, 0)) != first.get(name, 0):
                raise LazyDataError(f"the states come from different runs: {name} is {first.get(name, 0)} and {value}")
        if len(state["lanes"]) != len(first["lanes"]):
            raise LazyDataError("the states come from different runs: their lane counts differ")
        if state.get("history", {}).get("pasts") != first.get("history", {}).get("pasts"):
            raise LazyDataError("the states come from different runs: they were changed at different steps")
    present = {state["reader"] for state in states}
    if len(present) < first["readers"]:
        missing = next(rank for rank in range(first["readers"]) if rank not in present)
        raise LazyDataError(
            f"the state of rank {missing} of {first['readers']} is missing ({len(present)} were given); "
            "merge the states of all ranks"
        )
    repeats: Counter[str] = Counter()
    for state in states:
        repeats |= Counter(state["repeats"])
    lanes = [max(places, key=lambda place: place[:2]) for places in zip(*(s["lanes"] for s in states), strict=True)]
    merged = first | {"reader": ALONE.number, "readers": ALONE.total, "step": 0, "owed": None, "lanes": lanes}
    merged |= {"slot": _common_slot(states), "ended": all(s["ended"] for s in states), "repeats": dict(repeats)}
    merged.pop("checks", None)
    return copy.deepcopy(merged) | _checksums(merged)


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
    lanes, readers = len(states[0]["lanes"]), states[0]["readers"]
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
    lanes, repeats = state.get("lanes"), state.get("repeats")
    sound = {name: is_count(state.get(name)) for name in _COUNTS} | {
        "recipe": isinstance(state.get("recipe"), Mapping),
        "history": isinstance(state.get("history", {}), dict),
        "pass_slot": is_count(state.get("pass_slot", 0)),
        "ended": isinstance(state.get("ended"), bool),
        "repeats": isinstance(repeats, Mapping) and all(map(is_count, repeats.values())),
        "owed": state.get("owed", -1) is None or is_count(state.get("owed")),
        "lanes": isinstance(lanes, list)
        and bool(lanes)
        and all(_is_place(p, i, len(lanes)) for i, p in enumerate(lanes)),
    }
    for name, is_sound in sound.items():
        if not is_sound:
            raise _damaged(f"'{name}' is missing or wrong")
    if state["reader"] >= state["readers"]:
        raise _damaged("'reader' is not below 'readers'")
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
    position += [state["pass_slot"]] if "pass_slot" in state else []
    position += [json.dumps(state["history"], sort_keys=True)] if "history" in state else []
    parts = _CHECKS.split(repr([position, sorted(state["repeats"].items())]))
    position_sum, checks_sum = (zlib.crc32("".join(parts[first::2]).encode()) for first in (0, 1))
    return {"checksum": position_sum} | ({"checks": checks_sum} if parts[1:] else {})


def _is_place(place: Any, lane: int, lanes: int) -> bool:
    return isinstance(place, list) and len(place) == 3 and all(map(is_count, place[:2])) and place[0] % lanes == lane


def _damaged(reason: str) -> LazyDataError:
    return LazyDataError(f"the state is damaged: {reason}; use an earlier checkpoint")
