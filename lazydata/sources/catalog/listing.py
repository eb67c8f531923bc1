"""Turns paths, globs, folders and URLs into a sorted list of files."""

import glob
import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from lazydata.errors import LazyDataError
from lazydata.sources.base.files import File, is_http, is_url, shown, store_errors
from lazydata.sources.base.names import format_of
from lazydata.sources.base.policy import Policy
from lazydata.sources.catalog.hub_repo import PREFIX, list_path
from lazydata.sources.catalog.saved_dataset import saved_shards
from lazydata.sources.catalog.seqio import cached_shards
from lazydata.sources.formats.registry import FORMATS
from lazydata.sources.formats.token_store import without_indexes

_log = logging.getLogger("lazydata")

_NOT_DATA = re.compile(
    r"(readme|licen[sc]e)(\.\w+)?|.*\.(md|crc)|(dataset_infos?|dataset_dict|state)\.json", re.IGNORECASE
)
_SPLIT_WORDS = {
    "train": {"train", "training"},
    "validation": {"validation", "valid", "val", "dev"},
    "test": {"test", "testing"},
}


@dataclass(frozen=True)
class Locations:
    """Absolute paths, globs and URLs. `split` chooses among the files of a folder."""

    locations: tuple[str, ...] = field(repr=False)
    split: str
    format: str | None
    policy: Policy = field(default_factory=Policy)
    token: str | bool | None = field(default=None, repr=False)
    revision: str | None = None
    """Like `token`, for paths on the Hub."""

    @property
    def has_revisions(self) -> bool:
        return any(is_hub_path(location, self.policy) for location in self.locations)

    @property
    def name(self) -> str:
        others = len(self.locations) - 1
        return shown(self.locations[0]) + (f" and {others} more" if others else "")

    def resolve(self) -> list[File]:
        files = []
        for location in self.locations:
            if not is_http(location):
                with store_errors(location):
                    files += self._expand(location)
        if urls := list(filter(is_http, self.locations)):
            from lazydata.sources.transport.http import probe

            files += probe(urls, self.policy.patience)
        # A backslash sorts after the digits and a slash before them, and the order must be the same on every system.
        return sorted(set(files), key=lambda file: file.location.replace(os.sep, "/"))

    def format_options(self) -> dict[str, Any]:
        return {}

    def _expand(self, location: str) -> list[File]:
        kind, found = _list(location, self.policy, self.token, self.revision)
        if kind == "file":
            return list(found.values())
        if kind == "missing":
            raise LazyDataError(
                f"{shown(location)} does not exist; check the path, or for a Hub dataset write 'owner/name'"
            )
        if kind == "folder" and not self.format and (shards := cached_shards(location, found, self.split)):
            return shards
        if kind == "folder" and (saved := saved_shards(location, found, self.split)) is not None:
            return saved
        names = [name for name in found if not _NOT_DATA.fullmatch(os.path.basename(name))]
        if kind == "glob":
            names = [name for name in names if not os.path.basename(name).startswith(".")]
            names = [name for name in names if format_of(name) or not os.path.basename(name).startswith("_")]
            names = without_indexes(names, location)
            if not names:
                raise LazyDataError(f"no file matches {shown(location)}; check the pattern")
        else:
            names = self._of_split(self._data_files(names, location), location)
        return [found[name] for name in names]

    def _data_files(self, names: list[str], folder: str) -> list[str]:
        names = [name for name in names if not re.search(r"(^|/)([._]|~\$)", name)]
        names = without_indexes(names, folder) if self.format in (None, "tokens") else names
        known = [name for name in names if format_of(name)]
        data = [name for name in known if self.format in (None, format_of(name))]
        if not self.format:
            data = _without_side_files(data)
        if self.format and not data:
            data = names
        if not data:
            raise LazyDataError(
                f"the folder {shown(folder)} has no data files; check the path, or if their extension is unusual "
                f"pass format= with one of {list(FORMATS)}"
            )
        if len(data) < len(names) and not self.format:
            _log.warning(
                "%s: leaving out files of unknown or other format: %s", shown(folder), sorted({*names} - {*data})[:5]
            )
        return data

    def _of_split(self, names: list[str], folder: str) -> list[str]:
        ours = next((words for words in _SPLIT_WORDS.values() if self.split in words), {self.split})
        chosen = _mentioning(names, ours)
        if self.split == "train":
            # Files named for no split are training data, and so is a folder without any that are named for it.
            held_out = _mentioning(names, _SPLIT_WORDS["validation"] | _SPLIT_WORDS["test"]) - chosen
            return [name for name in names if not chosen or name not in held_out]
        if not chosen:
            raise LazyDataError(
                f"no file in {shown(folder)} is named for the split {self.split!r}; its files include "
                f"{sorted(names)[:5]}. Leave split= out, or name the files with a glob"
            )
        return list(chosen)


def files_in(folder: str) -> dict[str, File]:
    """The files of a folder at any depth, by their path inside it."""
    with store_errors(folder):
        kind, found = _list(folder, Policy())
    if kind != "folder":
        raise LazyDataError(f"{shown(folder)} is not a folder; check the path")
    return found


def _without_side_files(names: list[str]) -> list[str]:
    """Beside data in a richer format, text files are taken for notes and tables for statistics."""
    for lesser in ({"text"}, {"csv", "tsv"}):
        names = [name for name in names if format_of(name) not in lesser] or names
    return names


def _mentioning(names: Sequence[str], words: set[str]) -> set[str]:
    pattern = re.compile(rf"(?<![a-z])({'|'.join(map(re.escape, words))})(?![a-z])", re.IGNORECASE)
    return set(filter(pattern.search, names))


def is_hub_path(location: str, policy: Policy) -> bool:
    """Other options than a token are for fsspec's own file system."""
    return location.startswith(PREFIX) and set(policy.storage_options or ()) <= {"token"}


def _list(
    path: str, policy: Policy, token: str | bool | None = None, revision: str | None = None
) -> tuple[str, dict[str, File]]:
    """What kind of thing a path or URL is, and its files; those of a folder by their path inside it."""
    if is_hub_path(path, policy):
        return list_path(path, policy, (policy.storage_options or {}).get("token", token), revision)
    if is_url(path):
        from lazydata.sources.transport.stores import Store

        return Store(path, policy).list_files()

    def file(path: str) -> File:
        status = os.stat(path)
        return File(path, status.st_size, os.path.basename(path), str(status.st_mtime_ns))

    if os.path.isdir(path):
        inside = glob.glob("**", root_dir=path, recursive=True)
        paths = {name.replace(os.sep, "/"): os.path.join(path, name) for name in inside}
        return "folder", {name: file(path) for name, path in paths.items() if not os.path.isdir(path)}
    if os.path.exists(path):
        return "file", {path: file(path)}
    if not glob.has_magic(path):
        return "missing", {}
    # Brackets in the name of a folder that exists are no pattern.
    root = os.path.dirname(path)
    while not os.path.isdir(root) and root != os.path.dirname(root):  # A drive may not exist either.
        root = os.path.dirname(root)
    matches = glob.glob(os.path.join(glob.escape(root), os.path.relpath(path, root)), recursive=True)
    return "glob", {match: file(match) for match in matches if not os.path.isdir(match)}
