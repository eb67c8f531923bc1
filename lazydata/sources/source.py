"""Tells what kind of source a user means, and checks its options."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from lazydata.base.errors import LazyDataError
from lazydata.base.rows import Source
from lazydata.base.values.conditions import Conditions
from lazydata.sources.base.files import is_http, is_url, shown
from lazydata.sources.base.names import COMPRESSIONS, is_data_name, is_tar
from lazydata.sources.base.policy import POLICY_OPTIONS, Policy
from lazydata.sources.base.session import Session
from lazydata.sources.catalog.choice import FileChoice
from lazydata.sources.catalog.hub import HubSplit
from lazydata.sources.catalog.hub_bucket import BUCKET_PREFIX
from lazydata.sources.catalog.hub_repo import HubRepo
from lazydata.sources.catalog.listing import Locations, is_hub_path
from lazydata.sources.catalog.splits import ALL, DEFAULT_SPLIT
from lazydata.sources.file_source import FileSource
from lazydata.sources.formats.columns import ColumnChoice, Columns
from lazydata.sources.formats.registry import check_options, format_named

_REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def make_source(
    what: Any,
    config: str | None = None,
    *,
    split: str = DEFAULT_SPLIT,
    columns: ColumnChoice = None,
    format: str | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    data_files: Any = None,
    data_dir: Any = None,
    where: Conditions | None = None,
    **format_options: Any,
) -> Source:
    """Return a source for a Hub repo, a path, glob, folder or URL, a list of those, or a `datasets` object.

    Nothing is opened yet.

    Opens nothing.

    `where` only lets blocks be passed over: the rows of the others still have to be checked.
    """
    for option, value in ("config", config), ("split", split), ("revision", revision):
        if (value is not None or option == "split") and not (isinstance(value, str) and value):
            raise LazyDataError(f"{option}={value!r} is not usable; pass its name as a string")
    if re.search(r"\[[^\]]*[:%]|\+", split):
        raise LazyDataError(
            f"split={split!r} is not usable; pass one split's name. Then .take(n) gives its first rows, "
            ".holdout(fraction, key=...) a share of them, and ld.mix joins it to another. A run that began with "
            "this on single files read them whole, and resumes without split="
        )
    if not isinstance(token, str | bool | None) or (isinstance(token, str) and not re.fullmatch(r"[!-~]+", token)):
        raise LazyDataError("token= is not usable; pass a Hub access token as a string without spaces or line breaks")
    chosen_columns = Columns.parse(columns)
    format = None if format is None else format_named(format)
    policy_options = {name: format_options.pop(name) for name in POLICY_OPTIONS if name in format_options}
    policy = Policy(**policy_options)
    check_options(format_options, format)
    hub_options = {"config": config, "revision": revision, "token": token}
    choice = FileChoice.checked(data_files, data_dir, split)

    if _is_datasets_object(what):
        from lazydata.sources.objects import ObjectSource

        file_options = {"format": format, "data_files": data_files, "data_dir": data_dir}
        _refuse({**hub_options, **file_options, **format_options, **policy_options}, "a datasets object")
        return ObjectSource(what, split, chosen_columns)
    if is_hub_repo(what):
        origin = HubSplit(HubRepo(what, revision, token, policy), config, split, choice)
        return FileSource(origin, chosen_columns, format, format_options, policy, where)
    locations = tuple(map(location_of, what if isinstance(what, list | tuple) else [what]))
    if not locations:
        raise LazyDataError("the list of files is empty; check the code that made it")
    if all(location.startswith(BUCKET_PREFIX) for location in locations):
        _refuse({"revision": revision}, "a Hub bucket, which has no revisions")
    if not any(is_hub_path(location, policy) for location in locations):
        subject = f"{shown(locations[0])}, which is not a Hub dataset (those are named 'owner/name')"
        _refuse({"revision": revision, "token": token}, subject)
    card_folder, split_of_matches = None, None
    if choice != FileChoice():
        card_folder = locations[0].rstrip("/")
        is_file = is_http(locations[0]) or (is_data_name(locations[0]) and not os.path.isdir(locations[0]))
        if len(locations) > 1 or is_file:
            raise LazyDataError("data_files= and data_dir= choose inside one repo or folder; name that as the source")
        folder = "/".join(filter(None, [card_folder, choice.folder]))
        locations = tuple(f"{folder}/{pattern}" for pattern in choice.patterns or ()) or (folder,)
        if choice.patterns:
            split, split_of_matches = DEFAULT_SPLIT, split if split == "train" else ALL
    listed = Locations(locations, split, format, policy, token, revision, config, card_folder, split_of_matches)
    return FileSource(listed, chosen_columns, format, format_options, policy, where)


def read_in_order(source: Source, columns: Sequence[str] | None = None) -> Iterator[pa.RecordBatch]:
    """Yield every row once, file after file, without lanes."""
    with closing(Session()) as session:
        reader = source.open(session, columns)
        for file in range(reader.file_count):
            for block in range(len(reader.blocks(file))):
                yield from reader.read(file, block, slice(None))


def is_hub_repo(what: object) -> bool:
    """Return whether `what` is an `owner/name` that is neither on disk nor plainly the name of a file."""
    return (
        isinstance(what, str)
        and _REPO_ID.fullmatch(what) is not None
        and not (is_data_name(what) or is_tar(what) or what.lower().endswith(tuple(COMPRESSIONS)))
        and not os.path.lexists(what)
    )


def _is_datasets_object(what: object) -> bool:
    datasets = sys.modules.get("datasets")  # Whoever has such an object has imported the library.
    return datasets is not None and isinstance(
        what, datasets.Dataset | datasets.IterableDataset | datasets.DatasetDict | datasets.IterableDatasetDict
    )


def location_of(what: object) -> str:
    """Return a URL as it is, or else an absolute path."""
    location = os.fspath(what) if isinstance(what, os.PathLike) else what
    if isinstance(location, str) and location.startswith("file://"):
        location = _path_in(location)
    if not isinstance(location, str) or not location or "\0" in location:
        described = shown(location) or "''" if isinstance(location, str) else f"a {type(what).__name__}"
        raise LazyDataError(
            f"{described} is not a source; pass a Hub repo, a path, a glob, a URL, a list of paths or a datasets "
            "object (datasets.Dataset.from_list wraps rows, datasets.IterableDataset.from_generator a generator)"
        )
    return location if is_url(location) else os.path.abspath(os.path.expanduser(location))


def _path_in(file_url: str) -> str:
    """Return the path in a `file://` URL. `urlsplit` would take the `?` of a glob for a query."""
    path = unquote(re.sub("^file://(localhost(?=/))?", "", file_url), errors="surrogateescape")
    return re.sub("^/(?=[A-Za-z]:)", "", path) if sys.platform == "win32" else path


def _refuse(options: dict[str, Any], subject: str) -> None:
    """Raise an error if any of `options` is set, as none applies to `subject`."""
    for option, value in options.items():
        if value is not None:
            raise LazyDataError(f"{option}= does not apply to {subject}; leave it out")
