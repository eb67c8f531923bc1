"""Reads the flat keys in which formats 1 and 2 of states and ledgers describe a plan.

"web stages": "data > filter > filter" lists the stages at the path "web", and "web filter2.x" is the setting x of the
second filter there.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.order.stage import subpath

FORMATS = (1, 2)
_OF_THE_JOB = "seed", "epochs", "peer"
_MIXES = "mix", "turns"
_LATER_WEIGHTS = "weights from "


def fingerprint_from(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fingerprint of format 3, in which the plan is a tree."""
    try:
        return {name: flat[name] for name in _OF_THE_JOB} | {"plan": _tree(flat, "")}
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise LazyDataError(f"the stored description of the stream is damaged ({error!r:.100})") from error


def _tree(flat: Mapping[str, Any], path: str) -> dict[str, Any]:
    seen: Counter[str] = Counter()
    inputs: dict[str, Any] = {}
    max_length = None
    for name in flat[f"{path} stages".lstrip()].split(" > "):
        seen[name] += 1
        prefix = f"{path} {name}{seen[name] if seen[name] > 1 else ''}.".lstrip()
        settings = _settings(flat, prefix)
        if name in _MIXES:
            settings = _mix_settings(settings)
            inputs = {branch: _tree(flat, subpath(path, branch)) for branch in settings["weights"]}
        elif name == "build":
            max_length = settings.get("max_length")
        elif name == "cut":
            settings = {"length": max_length}
        inputs = {"": {"name": name, "settings": settings, "inputs": inputs}}
    return inputs[""]


def _settings(flat: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Return the settings under `prefix`, without those of a branch whose name begins like it, such as "mix.v2"."""
    keys = [key for key in flat if key.startswith(prefix)]
    branches = tuple(key.removesuffix("stages") for key in keys if key.endswith(" stages"))
    return {key.removeprefix(prefix): flat[key] for key in keys if not key.startswith(branches)}


def _mix_settings(flat: dict[str, Any]) -> dict[str, Any]:
    schedule = {key.removeprefix(_LATER_WEIGHTS): flat[key] for key in flat if key.startswith(_LATER_WEIGHTS)}
    others = {key: value for key, value in flat.items() if not key.startswith(_LATER_WEIGHTS)}
    return others | ({"schedule": schedule} if schedule else {})
