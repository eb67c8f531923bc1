"""Tells when a folder's token files are its data, and finds the files that belong to each."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import quote, unquote

from lazydata.base.errors import LazyDataError
from lazydata.sources.base.files import File, is_http, is_url, shown
from lazydata.sources.base.names import INDEX, TOKEN_FORMATS, companion_names, indexed_name, token_format_of
from lazydata.sources.catalog import data_files, splits

ListFiles = Callable[[str], Collection[File]]
"""Returns the files at a path, URL or glob, and none if it is missing."""

_FEW_LOOKUPS = 8  # For more names in a remote folder, listing it takes fewer requests.
_LOOKUP_THREADS = 16
# These belong to no one file: the total of datatrove's merger, and NeMo's list of the places of BOS.
_SPARE_ENDINGS = (".ds.metadata", ".bos.idx")


class Choice(NamedTuple):
    format: str | None
    """The format of the token files that are the folder's data, or None if other files are."""
    names: list[str]
    """The names among which the split's files are to be chosen."""
    doubt: str | None = None


def in_folder(sizes: Mapping[str, int], format: str | None, folder: str, *, is_former: bool) -> Choice:
    """Return what is data in a folder, whose files have `sizes`.

    Unless `format` says so, token files count only where there is no other data, as `.bin` and `.npy` may be anything.
    """
    names = list(sizes)
    tokens = {name: token_format_of(name, format) for name in names if not re.search("(^|/)_", name)}
    if format in TOKEN_FORMATS and any(name.endswith(f".{format}") for name in names):
        tokens = {name: format for name in tokens if name.endswith(f".{format}")}
    belonging = {other for name, kind in tokens.items() if kind for other in companion_names(name, kind).values()}
    formats = {name: kind for name, kind in tokens.items() if kind and name not in belonging}
    # Earlier releases took OLMo's lists of documents for data.
    rest = [name for name in names if name not in formats and (is_former or name not in belonging)]
    indexed = [name for name, kind in formats.items() if kind == "ds" or companion_names(name, kind)[INDEX] in sizes]
    if not formats:
        return Choice(None, names)
    if not format and (data := data_files.of_known_formats(rest)):
        likely = {*indexed, *splits.named_for("train", [name for name in formats if formats[name] == "bin"])}
        if sum(map(sizes.__getitem__, likely)) <= sum(map(sizes.__getitem__, data)):
            return Choice(None, names)
        doubt = (
            f"{shown(folder)} has token files such as {min(likely)!r} beside other data such as {min(data)!r}; "
            f"choose with format=, such as format={formats[min(likely)]!r}, or name the files with a glob"
        )
        return Choice(None, names, doubt)
    if len(kinds := {formats[name] for name in indexed}) > 1 and not format:
        raise LazyDataError(
            f"{shown(folder)} has token files of the formats {sorted(kinds)}; choose one with format=, or mix a source "
            "for each"
        )
    chosen_format = min(map(formats.__getitem__, indexed or formats), key=TOKEN_FORMATS.index)
    for name in names:
        if (ids := indexed_name(name)) and ids not in sizes and token_format_of(ids) == chosen_format:
            raise _lacking_ids(folder, name, ids)
    chosen = [name for name, kind in formats.items() if kind == chosen_format]
    left_out = {name for name in names if not name.endswith(_SPARE_ENDINGS)} - {*chosen} - belonging
    data_files.warn_of_other_formats(folder, left_out)
    return Choice(chosen_format, chosen)


def with_companions(files: Sequence[File], format: str | None, list_files: ListFiles) -> list[File]:
    """Return `files` with each token file's index, metadata and loss mask moved into it, or else looked for beside it.

    An index stands for its file of ids.
    """
    if format not in (None, *TOKEN_FORMATS) or not any(
        token_format_of(file.name, format) or indexed_name(file.name) for file in files
    ):
        return list(files)
    known = {_identity(file.location): file for file in files}

    def look_up(locations: Iterable[str]) -> None:
        missing = [location for location in locations if _identity(location) not in known]
        for file in _files_at(missing, list_files):
            known.setdefault(_identity(file.location), file)

    indexed = {file: name for file in files if (name := indexed_name(file.name))}
    look_up(_beside(index, name) for index, name in indexed.items())
    data = {file: None for file in files if file not in indexed and not file.name.endswith(_SPARE_ENDINGS)}
    for index, name in indexed.items():
        if (ids := known.get(_identity(_beside(index, name)))) is None:
            raise _lacking_ids(_parts(index.location)[0], index.name, name)
        data[ids] = None
    places = {file: _companion_locations(file, format).values() for file in data}
    belonging = {_identity(location) for locations in places.values() for location in locations}
    kept = [file for file in data if _identity(file.location) not in belonging]
    look_up(location for file in kept if file.companions is None for location in places[file])
    return with_listed_companions(kept, format, known.values())


def with_listed_companions(files: Sequence[File], format: str | None, listed: Iterable[File]) -> list[File]:
    """Return `files`, in which each token file that has no companions yet has those that are among `listed`."""
    known = {_identity(file.location): file for file in listed}

    def companions_of(file: File) -> dict[str, File]:
        found = {role: known.get(_identity(place)) for role, place in _companion_locations(file, format).items()}
        return {role: companion for role, companion in found.items() if companion}

    return [
        replace(file, companions=companions_of(file))
        if file.companions is None and token_format_of(file.name, format)
        else file
        for file in files
    ]


def _companion_locations(file: File, format: str | None) -> dict[str, str]:
    if (token_format := token_format_of(file.name, format)) is None:
        return {}
    return {role: _beside(file, name) for role, name in companion_names(file.name, token_format).items()}


def _lacking_ids(folder: str, index: str, ids: str) -> LazyDataError:
    return LazyDataError(f"{shown(folder)} has {index!r} without {ids!r}; add the ids, or remove the index")


def _parts(location: str) -> tuple[str, str, str]:
    """Return a location's folder with the separator, its base name, and any query or chained URL behind that."""
    end = re.search("[?#]|$" if is_http(location) else "::|$" if is_url(location) else r"\Z", location)
    path = location[: end.start()] if end else location
    folder = path[: max(path.rfind("/"), path.rfind("\\")) + 1]
    return folder, path[len(folder) :], location[len(path) :]


def _beside(file: File, name: str) -> str:
    """Return the location of the file `name` in the folder of `file`."""
    folder, _, tail = _parts(file.location)
    return folder + (quote(name) if is_http(folder) else name) + tail


def _identity(location: str) -> str:
    """Return a location without its query, since each signed URL has another."""
    folder, name, _ = _parts(location)
    return folder + unquote(name) if is_http(location) else location


def _files_at(locations: Sequence[str], list_files: ListFiles) -> list[File]:
    """Return the files that exist at `locations`, and perhaps others of their folders."""
    by_folder = defaultdict(list)
    for location in locations:
        folder, _, tail = _parts(location)
        by_folder[f"{folder}*{tail}"].append(location)
    local = [location for location in locations if not is_url(location)]
    remote = [
        place
        for pattern, inside in by_folder.items()
        if is_url(pattern)
        for place in (inside if is_http(pattern) or len(inside) <= _FEW_LOOKUPS else [pattern])
    ]
    with ThreadPoolExecutor(_LOOKUP_THREADS, "lazydata-list") as pool:
        return [file for files in [*map(list_files, local), *pool.map(list_files, remote)] for file in files]
