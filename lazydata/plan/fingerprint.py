"""Everything that decides a run's order, as plain JSON. States and ledgers store it under "recipe"."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.order.stage import Settings, Stage, subpath
from lazydata.order.stages.transform import is_added

Fingerprint = dict[str, Any]
"""The "seed", "epochs" and "peer" of a job, and its "plan" as a tree of `{name, settings, inputs}`."""
JOB_SETTINGS = "seed", "epochs", "peer"


def settings_of(stage: Stage) -> Settings:
    """Return a stage's settings as they come back from JSON."""
    return json.loads(json.dumps(stage.describe(), default=str))


def arguments_key(stage: Stage) -> str:
    """Return the key, among the sources of a state, of a stage's `stored_arguments`."""
    return f"{stage.name}:{stage.describe().get('digest')}"


def tree_of(stage: Stage) -> dict[str, Any]:
    inputs = {name: tree_of(below) for name, below in stage.inputs().items()}
    tree = {"name": stage.name, "settings": settings_of(stage), "inputs": inputs}
    return tree | {"is_added": True} if is_added(stage) else tree


def is_tree(value: Any) -> bool:
    """Return whether `value` has the shape that `tree_of` gives."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return False
    settings, inputs = value.get("settings"), value.get("inputs")
    return isinstance(settings, dict) and isinstance(inputs, dict) and all(map(is_tree, inputs.values()))


def check_fingerprint(saved: Fingerprint, current: Fingerprint, what: str = "the state") -> None:
    if saved != current:
        raise LazyDataError(
            f"{what} belongs to another stream: {'; '.join(fingerprint_differences(saved, current)[:6])}"
        )


def fingerprint_differences(saved: Fingerprint, current: Fingerprint) -> list[str]:
    """Return a sentence for each setting that is not the same."""
    return differing(_by_label(saved), _by_label(current))


def differing(saved: Mapping[str, Any], current: Mapping[str, Any], prefix: str = "") -> list[str]:
    """Return a sentence for each key whose value is not the same."""
    return [
        f"{prefix}{name} was {saved.get(name)!r:.200} and is now {current.get(name)!r:.200}"
        for name in {**saved, **current}
        if saved.get(name) != current.get(name)
    ]


def _by_label(fingerprint: Fingerprint) -> dict[str, Any]:
    """Return the settings under names that a message can quote, such as "web shuffle.size"."""
    labelled = {name: value for name, value in fingerprint.items() if name != "plan"}
    chains: dict[str, list[str]] = {}
    for path, node in _nodes(fingerprint["plan"], "") if is_tree(fingerprint.get("plan")) else ():
        chain = chains.setdefault(path, [])
        chain.append(node["name"])
        number = chain.count(node["name"])
        prefix = f"{path} {node['name']}{number if number > 1 else ''}.".lstrip()
        labelled |= {prefix + name: value for name, value in node["settings"].items()}
        labelled[f"{prefix}is_added"] = node.get("is_added")
    return labelled | {f"{path} stages".lstrip(): " > ".join(chain) for path, chain in chains.items()}


def _nodes(tree: dict[str, Any], path: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for name, below in tree["inputs"].items():
        yield from _nodes(below, subpath(path, name))
    yield path, tree
