"""From the arguments of `ld.source` to the stages that read it."""

import json
from contextlib import suppress
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.base.values.conditions import Conditions
from lazydata.order.stage import Stage
from lazydata.order.stages.read import Read
from lazydata.order.stages.where import HIDDEN, Where
from lazydata.sources.base.files import shown
from lazydata.sources.base.storage_options import checked_options, harmless_options
from lazydata.sources.formats.columns import Columns
from lazydata.sources.source import is_hub_repo, location_of, make_source

# These may be secret, or concern one machine, and change no row.
_UNSTORED = ("token", "cache", "cache_bytes", "patience")
_MOST_LOCATIONS, _MOST_CHARACTERS = 64, 2000


def sourced(what: Any, *, columns: Any = None, where: Any = None, **options: Any) -> Stage:
    """Return the stages that read the source which these arguments of `ld.source` describe."""
    arguments = _storable_arguments(what, options | {"columns": columns, "where": where})
    if where is None:
        return Read(make_source(what, columns=columns, **options), arguments)
    conditions, chosen = Conditions.parse(where), Columns.parse(columns)
    stored = conditions.renamed({new: old for old, new in chosen.pairs or ()})
    if chosen.pairs is not None:
        delivered = {name: HIDDEN + name for name in stored.columns} | dict(chosen.pairs)
        columns, conditions = delivered, stored.renamed(delivered)
    return Where(Read(make_source(what, columns=columns, where=stored, **options), arguments), conditions)


def sourced_again(arguments: Any) -> Stage:
    """Return the stages that read a source, given the arguments of `ld.source` as a state holds them."""
    if not isinstance(arguments, dict) or "what" not in arguments or arguments.keys() & set(_UNSTORED):
        raise LazyDataError("the state lacks its path, being in order 1 or unable to hold its options")
    if "storage_options" in arguments:
        try:
            arguments = arguments | {"storage_options": checked_options(arguments["storage_options"])}
        except LazyDataError:
            raise LazyDataError("the state has storage options that lazydata does not store") from None
    return sourced(**arguments)


def _storable_arguments(what: Any, options: dict[str, Any]) -> dict[str, Any] | None:
    """Return the arguments of `ld.source` as JSON, or None if that would be long or might hold credentials.

    Of the storage options, only the harmless ones are kept. Credentials must then come from the environment.
    """
    listed = what if isinstance(what, list | tuple) else [what]
    given = {name: value for name, value in options.items() if value is not None and name not in _UNSTORED}
    with suppress(LazyDataError, TypeError, ValueError):
        if storage_options := harmless_options(given.pop("storage_options", {})):
            given["storage_options"] = storage_options
        locations = [what] if is_hub_repo(what) else [location_of(place) for place in listed[: _MOST_LOCATIONS + 1]]
        text = json.dumps({"what": what if is_hub_repo(what) else locations, **given}, allow_nan=False)
        if len(listed) <= _MOST_LOCATIONS and len(text) <= _MOST_CHARACTERS and locations == [*map(shown, locations)]:
            return json.loads(text)
    return None
