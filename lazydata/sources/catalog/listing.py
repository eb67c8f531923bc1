"""Turns paths, globs, folders and URLs into a sorted list of files."""

import glob
import os
import posixpath
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from lazydata.base.errors import LazyDataError
from lazydata.sources.base.files import File, is_http, is_url, shown, store_errors
from lazydata.sources.base.names import LATER_FORMATS, format_of, is_tar
from lazydata.sources.base.policy import Policy
from lazydata.sources.catalog import cards, data_files, first_release, splits, token_files
from lazydata.sources.catalog.hub_bucket import BUCKET_PREFIX, list_bucket
from lazydata.sources.catalog.hub_repo import PREFIX, list_path
from lazydata.sources.catalog.saved_dataset import saved_shards
from lazydata.sources.catalog.seqio import cached_shards

_LEFT_OUT = "leaving out files"


class Listing(NamedTuple):
    files: list[File]
    settings: dict[str, Any]
    """How their card says to read them, in the terms of `datasets`."""
    doubt: str | None = None
    """Why it is unclear whether these files were meant. A new run stops with this, and a stored one goes on."""


@dataclass(frozen=True)
class Locations:
    """Absolute paths, globs and URLs. `config` and `split` choose among the files of a folder."""

    locations: tuple[str, ...] = field(repr=False)
    split: str
    format: str | None
    policy: Policy = field(default_factory=Policy)
    token: str | bool | None = field(default=None, repr=False)
    revision: str | None = None
    """The revision of any paths on the Hub. `token` too applies only to those."""
    config: str | None = None
    card_folder: str | None = field(default=None, repr=False)
    """The folder in which the locations were chosen, whose card still says how to read them."""
    split_of_matches: str | None = None
    """The split that takes the place of `split` for the globs of `data_files`."""
    release: int | None = None
    """The earlier release whose choice of files a stored run goes on with."""

    @property
    def has_revisions(self) -> bool:
        return any(is_hub_path(location, self.policy) for location in self.locations)

    @property
    def name(self) -> str:
        others = len(self.locations) - 1
        return shown(self.locations[0]) + (f" and {others} more" if others else "")

    def resolve(self) -> Listing:
        if self.card_folder:
            listing, card = replace(self, card_folder=None, config=None).resolve(), self.card_in(self.card_folder)
            config = cards.config_of(card, self.config, self.card_folder, needs_one=False)
            files = cards.with_classes(listing.files, card, self.config, is_chosen=True)
            return Listing(files, (config.settings if config else {}) | listing.settings, listing.doubt)
        listings = []
        for location in self.locations:
            if not is_http(location):
                with store_errors(location):
                    listings.append(self._expand(location))
        if urls := list(filter(is_http, self.locations)):
            from lazydata.sources.transport.http import probe

            listings.append(self._list_unfiltered(probe(urls, self.policy.patience)))
        if any(expanded.settings != listings[0].settings for expanded in listings):
            raise LazyDataError(f"the cards of {self.name} differ in how to read their files; make each a source")
        listed = [file for expanded in listings for file in expanded.files]
        distinct_files = set(token_files.with_companions(listed, self.format, self._files_at))
        # A backslash sorts after the digits and a slash before them, and the order must be the same on every system.
        files = sorted(distinct_files, key=lambda file: file.location.replace(os.sep, "/"))
        return Listing(files, listings[0].settings, next(filter(None, (part.doubt for part in listings)), None))

    def as_released(self, release: int) -> "Locations":
        return replace(self, release=release)

    def _files_at(self, location: str) -> list[File]:
        """Return the files at a path, URL or glob that may well be missing."""
        if not is_http(location):
            with store_errors(location):
                return list(_list(location, self.policy, self.token, self.revision)[1].values())
        from lazydata.sources.transport.http import probe

        try:
            return probe([location], self.policy.patience)
        except LazyDataError as error:
            if re.search(r"HTTP 40[134];", str(error)):  # S3 and the Hub deny access to what they do not have.
                return []
            raise

    def _expand(self, location: str) -> Listing:
        """Return the data files of one path, glob or folder."""
        kind, files_by_name = _list(location, self.policy, self.token, self.revision)
        if kind == "file":
            return self._list_unfiltered(list(files_by_name.values()))
        if kind == "missing":
            raise LazyDataError(
                f"{shown(location)} does not exist; check the path, or for a Hub dataset write 'owner/name'"
            )
        in_folder = kind == "folder"
        if in_folder and not self.format and (shards := cached_shards(location, files_by_name, self.split)):
            return Listing(shards, {})
        if in_folder and (saved := saved_shards(location, files_by_name, self.split)) is not None:
            return Listing(saved, {})
        if in_folder and (tokens := self._token_files_in(location, files_by_name)).files:
            return tokens
        if self.release == 1:
            names = first_release.chosen_files(files_by_name, location, self.format, self.split, in_folder=in_folder)
            return Listing([files_by_name[name] for name in names], {})
        names = data_files.candidates(files_by_name, self.format, location, in_folder=in_folder)
        if in_folder:
            listing = self._choose_in_folder(location, files_by_name, names)
            return listing._replace(doubt=tokens.doubt or listing.doubt)
        if self.release:
            names = [name for name in names if posixpath.basename(name)[0] != "_" or not _is_of_later_format(name)]
        data = data_files.among_matches(names, self.format, location)
        data_files.warn_of(location, f"{_LEFT_OUT} that look like notes", {*names} - {*data}, "List any that are data")
        split, subject = self.split_of_matches or self.split, shown(location)
        chosen = data if self.release else splits.among_matches(data, split, subject)
        listing = self._list_unfiltered([files_by_name[name] for name in chosen])
        return listing._replace(doubt=listing.doubt or splits.doubt_about(chosen, split, subject, of_glob=True))

    def _token_files_in(self, folder: str, files_by_name: dict[str, File]) -> Listing:
        """Return the split's token files if those are the folder's data, and else only any doubt about that."""
        sizes = {name: files_by_name[name].size for name in data_files.visible(files_by_name, in_folder=True)}
        format, names, doubt = token_files.in_folder(sizes, self.format, folder, is_former=bool(self.release))
        if format is None:
            return Listing([], {}, doubt)
        listing = replace(self, format=format)._choose_in_folder(folder, files_by_name, names)
        return listing._replace(files=token_files.with_listed_companions(listing.files, format, files_by_name.values()))

    def _list_unfiltered(self, files: list[File]) -> Listing:
        """Return a listing of all `files`, with a doubt if one is not named for the split that was asked for."""
        if self.config:
            raise LazyDataError(f"config= does not apply to {self.name}, which is no Hub dataset or folder with a card")
        # The members of an archive may be named for the split.
        paths = (
            [] if self.split in ("train", splits.ALL) else [_path_of(file) for file in files if not is_tar(file.name)]
        )
        if (stray := next((path for path in paths if not splits.is_named_for(self.split, path)), None)) is None:
            return Listing(files, {})
        doubt = (
            f"split={self.split!r} chooses files by their names, and {stray} is not named for it. Leave split= out to "
            "read all its rows, or hold some of them out with .holdout"
        )
        return Listing(files, {}, doubt)

    def _choose_in_folder(self, folder: str, files_by_name: dict[str, File], names: list[str]) -> Listing:
        """Return the split's files among the `names` in a folder, chosen by its card or else by their names."""
        card = cards.yaml_of(files_by_name)
        if (config := cards.config_of(card, self.config, folder)) is None and self.config:
            raise LazyDataError(f"{shown(folder)} has no card with configs, so none is {self.config!r}; leave it out")
        patterns, inside, settings = config or (None, "", {})
        prefix = posixpath.normpath(inside) + "/" if inside.strip("./") else ""
        sizes = {name.removeprefix(prefix): files_by_name[name].size for name in names if name.startswith(prefix)}
        if patterns:
            chosen, doubt = self._choose_by_card(folder, list(sizes), patterns), None
        else:
            sizes = {name: sizes[name] for name in self._known_to_release(list(sizes))}
            chosen, doubt = _choose_by_names(sizes, self.format, self.split, folder, is_former=bool(self.release))
        return Listing(
            cards.with_classes([files_by_name[prefix + name] for name in chosen], card, self.config), settings, doubt
        )

    def _choose_by_card(self, folder: str, names: list[str], patterns: dict[str, list[str]]) -> list[str]:
        """Return the data files among `names` that a card's `patterns` give to the split."""
        if self.split == splits.ALL:
            patterns = {splits.ALL: list(chain.from_iterable(patterns.values()))} | patterns
        names = self._known_to_release(splits.of_card(names, patterns, self.split, shown(folder)))
        data = data_files.in_folder(names, self.format, folder, is_former=bool(self.release))
        # A file that the card names by itself is data, whatever stands beside it.
        named = {posixpath.normpath(pattern) for pattern in patterns[self.split]}
        data = list({*data, *(name for name in named & {*names} if format_of(name) and not self.format)})
        data_files.warn_of_other_formats(folder, {*names} - {*data})
        return data

    def _known_to_release(self, names: list[str]) -> list[str]:
        """Return the names in a folder without those whose format the release of a stored run could not tell."""
        return [name for name in names if not _is_of_later_format(name)] if self.release and not self.format else names

    def card_in(self, folder: str) -> list[str]:
        """Return the YAML of the cards of a folder, without listing the folder."""
        with store_errors(folder):
            listed = {
                card: _list(f"{folder}/{card}", self.policy, self.token, self.revision) for card in cards.CARD_FILES
            }
        return cards.yaml_of({card: file for card, (_, files) in listed.items() for file in files.values()})


def data_members(archive: File, format: str | None, split: str, sizes: Mapping[str, int]) -> list[str]:
    """Return the paths of the members of an archive that are data of `split`, as in a folder without a card."""
    paths = splits.below_common_folder(data_files.candidates(sizes, "text", archive.location, in_folder=True))
    if split not in ("train", splits.ALL) and not splits.has_split(split, list(paths)):
        folder = posixpath.dirname(posixpath.commonprefix(list(paths.values())))
        if any(splits.is_named_for(split, path) for path in (_path_of(archive), folder)):
            split = splits.DEFAULT_SPLIT
    chosen, doubt = _choose_by_names(
        {name: sizes[path] for name, path in paths.items()}, format, split, archive.location
    )
    if doubt:
        raise LazyDataError(doubt)
    return [paths[name] for name in chosen]


def _choose_by_names(
    sizes: Mapping[str, int], format: str | None, split: str, folder: str, *, is_former: bool = False
) -> tuple[list[str], str | None]:
    """Return the files of a split in a folder whose card names none, and any doubt about that choice."""
    names, doubt = list(sizes), None
    data = data_files.in_folder(names, format, folder, is_former=is_former)
    if not format and not splits.plainly_named(split, data):
        if plain_format := next(filter(None, map(format_of, splits.plainly_named(split, names))), None):
            data = data_files.in_folder(names, plain_format, folder)
        elif not splits.named_for("train", data):
            doubt = data_files.doubt_about(data, sizes, folder)
    data_files.warn_of_other_formats(folder, {*names} - {*data})
    chosen, unnamed = splits.by_name(data, split, shown(folder), is_former=is_former)
    if not splits.is_named(split) or (split == "train" and unnamed):
        warn_of_other_splits(folder, {*data} - {*chosen})
    return chosen, doubt or splits.doubt_about(chosen, split, shown(folder))


def warn_of_other_splits(place: str, names: set[str]) -> None:
    remedy = f"Pass split= to choose, or split={splits.ALL!r} to read them all"
    data_files.warn_of(place, f"{_LEFT_OUT} that are not named for training", names, remedy)


def _is_of_later_format(name: str) -> bool:
    return format_of(name) in LATER_FORMATS


def _path_of(file: File) -> str:
    return shown(file.location).replace(os.sep, "/")


def files_in(folder: str) -> dict[str, File]:
    """Return the files of a folder at any depth, by their path inside it."""
    with store_errors(folder):
        kind, files_by_name = _list(folder, Policy())
    if kind != "folder":
        raise LazyDataError(f"{shown(folder)} is not a folder; check the path")
    return files_by_name


def is_hub_path(location: str, policy: Policy) -> bool:
    """Return whether lazydata lists `location` through the Hub's API. Options other than a token need fsspec."""
    return location.startswith((PREFIX, BUCKET_PREFIX)) and set(policy.storage_options or ()) <= {"token"}


def _list(
    path: str, policy: Policy, token: str | bool | None = None, revision: str | None = None
) -> tuple[str, dict[str, File]]:
    """Return what kind of thing a path or URL is, and its files; those of a folder by their path inside it."""
    if is_hub_path(path, policy):
        token = (policy.storage_options or {}).get("token", token)
        if path.startswith(BUCKET_PREFIX):
            return list_bucket(path, policy, token)
        return list_path(path, policy, token, revision)
    if is_url(path):
        from lazydata.sources.transport.stores import Store

        return Store(path, policy).list_files()

    if os.path.isdir(path):
        inside = glob.glob("**", root_dir=path, recursive=True) + glob.glob(cards.CARD_FILES[1], root_dir=path)
        return "folder", _local_files({name.replace(os.sep, "/"): os.path.join(path, name) for name in inside})
    if os.path.exists(path):
        return "file", _local_files({path: path})
    if not glob.has_magic(path):
        return "missing", {}
    # Brackets in the name of a folder that exists are no pattern.
    root = os.path.dirname(path)
    while not os.path.isdir(root) and root != os.path.dirname(root):  # A drive may not exist either.
        root = os.path.dirname(root)
    matches = glob.glob(os.path.join(glob.escape(root), os.path.relpath(path, root)), recursive=True)
    return "glob", _local_files({match.replace(os.sep, "/"): match for match in matches})


def _local_files(paths: dict[str, str]) -> dict[str, File]:
    return {
        name: File(path, status.st_size, os.path.basename(path), str(status.st_mtime_ns))
        for name, path in paths.items()
        if not stat.S_ISDIR((status := os.stat(path)).st_mode)
    }
