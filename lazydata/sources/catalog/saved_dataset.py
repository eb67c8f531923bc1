"""Folders that `datasets` wrote with `save_to_disk`."""

import json
from collections.abc import Mapping

from lazydata.base.errors import LazyDataError
from lazydata.sources.base.files import File, shown
from lazydata.sources.transport.handle import read_metadata


def saved_shards(folder: str, files: Mapping[str, File], split: str) -> list[File] | None:
    """Return the shards that a saved folder lists, without the caches and older shards beside them.

    None for other folders.
    """
    prefix = f"{split}/" if "dataset_dict.json" in files else ""
    state = files.get(f"{prefix}state.json")
    if state is None and prefix:
        splits = sorted(name.removesuffix("/state.json") for name in files if name.endswith("/state.json"))
        raise LazyDataError(f"{shown(folder)} has no split {split!r}; pass split= with one of {splits}")
    if state is None or not (prefix or "dataset_info.json" in files):
        return None
    text = read_metadata(state)
    try:
        names = [prefix + entry["filename"] for entry in json.loads(text)["_data_files"]]
    except (ValueError, LookupError, TypeError, RecursionError):
        raise LazyDataError(
            f"{shown(state.location)} lists no data files; save the dataset again, or name its files with a glob"
        ) from None
    if missing := [name for name in names if name not in files]:
        raise LazyDataError(f"{shown(folder)} lacks its shard {missing[0]!r}; copy or save the dataset again")
    return [files[name] for name in names]
