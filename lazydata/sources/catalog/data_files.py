"""Tells the data in a folder, or among the matches of a glob, from what else is there."""

import logging
import posixpath
import re
from collections.abc import Collection, Mapping, Sequence

from lazydata.base.errors import LazyDataError
from lazydata.sources.base.files import shown
from lazydata.sources.base.names import PROSE_ENDINGS, format_of, is_tar
from lazydata.sources.formats.registry import FORMATS
from lazydata.sources.formats.token_store import without_indexes

_NAMES_SHOWN = 10
# What tools leave behind is passed over in silence. Notes might be data after all, so they are named.
_HIDDEN = re.compile(r"(^|/)(\.|~\$|__MACOSX/|__pycache__/)")
_TOOLS_OWN = re.compile(r"readme(\.md)?|licen[sc]e|.*\.crc|dataset_(infos?|dict)\.json|_[^.]*", re.IGNORECASE)
_NOTES = re.compile(r"(readme|licen[sc]e)\.\w+|state\.json", re.IGNORECASE)


def candidates(names: Collection[str], format: str | None, place: str, *, in_folder: bool) -> list[str]:
    """Return the names that may be data: the `visible` ones, without the indexes of token stores."""
    kept = visible(names, in_folder=in_folder)
    return without_indexes(kept, place) if format in (None, "tokens") or not in_folder else kept


def visible(names: Collection[str], *, in_folder: bool) -> list[str]:
    """Return the names without the hidden files and others that tools leave behind."""
    kept = [name for name in names if not _HIDDEN.search(name if in_folder else posixpath.basename(name))]
    return [name for name in kept if not _TOOLS_OWN.fullmatch(posixpath.basename(name))]


def among_matches(names: Sequence[str], format: str | None, pattern: str) -> list[str]:
    """Return the data files among the matches of the glob `pattern`."""
    data = [name for name in names if format_of(name) or not posixpath.basename(name).startswith("_")]
    data = _without_notes(data)
    if format != "text":
        data = [name for name in data if not _is_prose(name)] or data
    if not data:
        raise LazyDataError(f"no file matches {shown(pattern)}; check the pattern")
    return data


def in_folder(names: Sequence[str], format: str | None, folder: str, *, is_former: bool = False) -> list[str]:
    """Return the data files among the `names` in a folder.

    Without `format`, lesser kinds count only where there is nothing else: they are notes, statistics or archives.
    """
    names = _without_notes([name for name in names if not re.search("(^|/)_", name)])
    prose = list(filter(_is_prose, names))
    names = [name for name in names if not _is_prose(name)]
    data = [name for name in names if format_of(name) and format in (None, format_of(name))]
    data = [name for name in data if not name.lower().endswith(".zip")] or data
    archives = [] if is_former else list(filter(is_tar, names))
    if format:
        data = (data or names) + (prose if format == "text" else [])
    else:
        for lesser in {"text"}, {"csv", "tsv"}, {"conll"}:
            data = [name for name in data if format_of(name) not in lesser] or data
    data = data or archives or (prose if format is None else [])
    if not data:
        raise LazyDataError(
            f"{shown(folder)} has no data files; check the path, or if their extension is unusual "
            f"pass format= with one of {list(FORMATS)}. A zip archive must be unpacked, or named by itself"
        )
    return data


def doubt_about(data: Collection[str], sizes: Mapping[str, int], folder: str) -> str | None:
    """Return the refusal of a folder in which files of a lesser format are too large to be mere notes on `data`."""
    lesser = [name for name in sizes.keys() - set(data) if _may_be_data(name)]
    if sum(map(sizes.__getitem__, lesser)) <= sum(map(sizes.__getitem__, data)):
        return None
    return (
        f"{shown(folder)} has data files of several formats, such as {min(data)!r} and "
        f"{max(sorted(lesser), key=sizes.__getitem__)!r}; choose with format=, or name the files with a glob"
    )


def _may_be_data(name: str) -> bool:
    is_note = _is_prose(name) or _NOTES.fullmatch(posixpath.basename(name)) or re.search("(^|/)_", name)
    return format_of(name) is not None and not is_note and not name.lower().endswith(".zip")


def of_known_formats(names: Sequence[str]) -> list[str]:
    """Return the names in a folder among which `in_folder` would find data without being told a format."""
    names = _without_notes([name for name in names if not re.search("(^|/)_", name)])
    return [name for name in names if format_of(name) or is_tar(name)]


def warn_of_other_formats(folder: str, names: set[str]) -> None:
    what = "leaving out files of unknown or other format, and notes"
    warn_of(folder, what, names, "If they are data, name them with a glob")


def warn_of(place: str, what: str, names: Collection[str], remedy: str) -> None:
    """Log a warning about some files of `place`, with the first few of their `names`, if there are any."""
    if names:
        more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
        logging.getLogger("lazydata").warning(
            "%s: %s: %s%s. %s", shown(place), what, sorted(names)[:_NAMES_SHOWN], more, remedy
        )


def _without_notes(names: list[str]) -> list[str]:
    return [name for name in names if not _NOTES.fullmatch(posixpath.basename(name))]


def _is_prose(name: str) -> bool:
    return name.lower().endswith(PROSE_ENDINGS)
