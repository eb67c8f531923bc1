"""Positions as plain JSON: writing, checking, reading and merging loader states."""

import copy
import json
import logging
import operator
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.order.carryover.history import History
from lazydata.order.chunk import is_count
from lazydata.order.slots import ALONE, Consumer, LanePosition, Position
from lazydata.order.stage import Stage, fits, subpath
from lazydata.order.stages.mix import Mix
from lazydata.order.stages.read import Read, sources_of
from lazydata.order.versions import NEWEST_ORDER, ORDERS, is_known

STATE_VERSION, CHANGED_STATE_VERSION = 1, 2  # The first release would overlook a history, so it must not read that.
STATE_FILE = "lazydata_state.json"  # Its name in a checkpoint folder.

State = dict[str, Any]

_COUNTS = ("epoch", "batch_size", "slot", "step", "reader", "readers")


def fingerprint_of(plan: Stage, **settings: Any) -> dict[str, Any]:
    """Everything that decides the order, under flat names that a message can quote. It is stored as "recipe"."""
    found = dict(settings)
    chains: dict[str, list[str]] = {}
    for path, stage in plan.walk():
        prefix = prefix_of(path, stage.name, chains)
        found |= {prefix + name: value for name, value in stage.describe().items()}
    return found | {f"{path} stages".lstrip(): " > ".join(chain) for path, chain in chains.items()}


def prefix_of(path: str, stage: str, chains: dict[str, list[str]]) -> str:
    """That of a stage's settings in a fingerprint. `chains` has the stages before it, and gains this one."""
    chain = chains.setdefault(path, [])
    chain.append(stage)
    return f"{path} {stage}{count if (count := chain.count(stage)) > 1 else ''}.".lstrip()


def settings_under(prefix: str, fingerprint: Mapping[str, Any]) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in fingerprint.items() if name.startswith(prefix)}


def as_stored(plan: Stage, saved: Mapping[str, Any], order: int) -> Stage:
    """The plan for a run with the fingerprint `saved`. A stage is as an earlier release had it if only that fits."""
    releases = range(NEWEST_ORDER - 1, order - 1, -1)  # A run may have begun under any release that knew its order.
    chains: dict[str, list[str]] = {}
    stored_paths = (name.removesuffix("stages").rstrip() for name in saved if f" {name}".endswith(" stages"))
    stored_sources = {path: found for path in stored_paths if (found := settings_under(_source_prefix(path), saved))}
    vacated_paths = sorted(stored_sources.keys() - sources_of(plan).keys())
    moved_from: dict[str, str] = {}  # The stored path of each source that has moved into a mix, or out of one.

    def fitted_source(read: Read, path: str) -> Read:
        for stored_path in [path] if path in stored_sources else vacated_paths:
            # Sources that both have a name are the same only if it is, whatever group of tasks they are in.
            if path and stored_path and path.rpartition("/")[2] != stored_path.rpartition("/")[2]:
                continue
            today = read.resumed(stored := stored_sources[stored_path])
            if (form := today.form_with_rows_of(stored, releases)) is None:
                continue
            if form is not today:
                logging.getLogger("lazydata").warning(
                    "source %r goes on with the files and rows that its run began with. A new run would have others, "
                    "or be refused, so check for held-out files, archive headers and text without line breaks",
                    path or form.source.name,
                )
            moved_from[path] = stored_path
            return form
        return read

    def fitted(stage: Stage, path: str) -> Stage:
        if isinstance(stage, Read):
            return fitted_source(stage, path)
        inputs = {name: fitted(source, subpath(path, name)) for name, source in stage.inputs().items()}
        stage = stage if all(map(operator.is_, inputs.values(), stage.inputs().values())) else stage.with_inputs(inputs)
        if isinstance(stage, Mix) and stage.idle:
            stage = replace(stage, idle={name: fitted(idle, subpath(path, name)) for name, idle in stage.idle.items()})
        prefix = prefix_of(path, stage.name, chains)
        moved_prefix = f"{moved_from.get(path, path)} {prefix.removeprefix(path).lstrip()}".lstrip()
        stored = settings_under(prefix, saved) or settings_under(moved_prefix, saved)
        stage = stage.resumed(stored)
        if not releases or _is_described_by(stage, stored):
            return stage
        return next((form for form in map(stage.as_released, releases) if _is_described_by(form, stored)), stage)

    return fitted(plan, "")


def _source_prefix(path: str) -> str:
    return prefix_of(path, Read.name, {})


def _is_described_by(stage: Stage, stored: dict[str, Any]) -> bool:
    with suppress(LazyDataError):
        return stage.describe() == stored
    return False


def dump(position: Position, *, fingerprint: dict[str, Any], batch_size: int, sources: str = "") -> State:
    """`sources` is JSON with the arguments of each source of a mix."""
    # One parse for all lanes, since a state may be asked for at every batch.
    lanes = ",".join(f"[{place.slot},{place.taken},{place.cursor_json()}]" for place in position.places)
    state = {
        "version": STATE_VERSION,
        "order": position.order,
        "recipe": dict(fingerprint),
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
    if sources and (position.order > 1 or position.history):  # Other states are just as the first release wrote them.
        state["sources"] = json.loads(sources)
    if position.history:
        state |= {"version": CHANGED_STATE_VERSION, "history": json.loads(position.history.text)}
    return state | {"checksum": _checksum(state)}


def restore(state: State, plan: Stage, batch_size: int) -> Position:
    """The position in a sound `state` with the fingerprint of this plan."""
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
    """The state in a JSON file, or in a checkpoint folder."""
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
    for state in states:
        check_shape(state)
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
    return copy.deepcopy(merged) | {"checksum": _checksum(merged)}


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


def check_shape(state: State) -> None:
    if not isinstance(state, Mapping) or "version" not in state or "order" not in state:
        hint = (
            "combine a list of states with ld.merge_states" if isinstance(state, list) else "pass loader.state_dict()"
        )
        raise LazyDataError(f"this is not the state of a lazydata loader; {hint}")
    if state["version"] not in (STATE_VERSION, CHANGED_STATE_VERSION) or not is_known(state["order"]):
        raise LazyDataError(
            f"the state has version {state['version']!r} and order version {state['order']!r}, but this release reads "
            f"up to {CHANGED_STATE_VERSION} and {max(ORDERS)}; upgrade lazydata"
        )
    lanes, repeats = state.get("lanes"), state.get("repeats")
    sound = {name: is_count(state.get(name)) for name in _COUNTS} | {
        "recipe": isinstance(state.get("recipe"), Mapping),
        "history": isinstance(state.get("history"), dict)
        if state["version"] == CHANGED_STATE_VERSION
        else "history" not in state,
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
    if state.get("checksum") != _checksum(state):
        raise _damaged("its position does not match its checksum")


def _checksum(state: State) -> int:
    """Any number is a possible position, so only this tells an altered one."""
    position = [state[name] for name in (*_COUNTS, "ended", "owed", "lanes")]
    position += [state["order"]] * (state["order"] != 1)  # The first release left it out.
    position += [state["pass_slot"]] if "pass_slot" in state else []
    position += [json.dumps(state["history"], sort_keys=True)] if "history" in state else []
    return zlib.crc32(repr([position, sorted(state["repeats"].items())]).encode())


def _is_place(place: Any, lane: int, lanes: int) -> bool:
    return isinstance(place, list) and len(place) == 3 and all(map(is_count, place[:2])) and place[0] % lanes == lane


def _damaged(reason: str) -> LazyDataError:
    return LazyDataError(f"the state is damaged: {reason}; use an earlier checkpoint")


def check_fingerprint(saved: Mapping[str, Any], current: Mapping[str, Any], what: str = "the state") -> None:
    if changes := differing(saved, current):
        raise LazyDataError(f"{what} belongs to another stream: {'; '.join(changes[:6])}")


def differing(saved: Mapping[str, Any], current: Mapping[str, Any], prefix: str = "") -> list[str]:
    """A sentence for each setting that is not the same."""
    return [
        f"{prefix}{name} was {saved.get(name)!r:.200} and is now {current.get(name)!r:.200}"
        for name in {**saved, **current}
        if saved.get(name) != current.get(name)
    ]
