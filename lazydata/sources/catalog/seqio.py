"""The folder of a task cached by seqio: its splits, their declared features and their shards."""

import json
import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lazydata.base.errors import LazyDataError
from lazydata.sources.base.files import File, shown
from lazydata.sources.formats.tfrecord.seqio_features import Feature
from lazydata.sources.transport.handle import read_metadata

_MARKER = "COMPLETED"
_METADATA = re.compile(r"(?:info|stats)\.(.+)\.json")
_SHARD = re.compile(r"(.+)\.tfrecord-([0-9]+)-of-([0-9]+)")
_SPLIT_ORDER = {"train": 0, "validation": 1, "test": 2}
_REMEDY = "copy the task's folder again, or cache the task again"


@dataclass(frozen=True)
class Split:
    examples: int
    shard_count: int
    features: Mapping[str, Feature]


@dataclass(frozen=True, kw_only=True)
class Shard(File):
    index: int
    split: Split = field(compare=False, repr=False)


@dataclass(frozen=True)
class CachedTask:
    """A task's folder with its files by base name. Metadata is read when it is asked for."""

    folder: str = field(repr=False)
    files: Mapping[str, File]

    @property
    def is_complete(self) -> bool:
        return _MARKER in self.files

    def splits(self) -> dict[str, Split]:
        """Return the splits that have examples: train, validation, test, and then the others by name."""
        names = {match[1] for name in self.files if (match := _METADATA.fullmatch(name))}
        ordered = sorted(names, key=lambda name: (_SPLIT_ORDER.get(name, len(_SPLIT_ORDER)), name))
        return {name: split for name in ordered if (split := self._split(name))}

    def shards(self, name: str) -> list[File]:
        """Return every shard of a split, in order. Those left by a job with another number of shards are ignored."""
        if not self.is_complete:
            raise LazyDataError(
                f"the seqio cache {shown(self.folder)} has no {_MARKER} file, so it may be unfinished; "
                f"wait for the caching job, {_REMEDY}"
            )
        split = self._split(name) if f"stats.{name}.json" in self.files else None
        if split is None:
            raise LazyDataError(
                f"the seqio cache {shown(self.folder)} has no examples in the split {name!r}; "
                f"pass split= with one of {list(self.splits())}"
            )
        present = {
            int(match[2]): file
            for file in self.files.values()
            if (match := _SHARD.fullmatch(file.name)) and match[1] == name and int(match[3]) == split.shard_count
        }
        shards: list[File] = []
        for index in range(split.shard_count):
            if (file := present.get(index)) is None:
                raise self._missing_file_error(f"{name}.tfrecord-{index:05}-of-{split.shard_count:05}")
            shards.append(
                Shard(file.location, file.size, file.name, file.version, stored=file.stored, index=index, split=split)
            )
        if not any(shard.size for shard in shards):
            raise LazyDataError(f"the shards of {name!r} in {shown(self.folder)} are all empty; {_REMEDY}")
        return shards

    def _split(self, name: str) -> Split | None:
        """Read a split's metadata. Return None for an empty split, for which seqio may write `{}` into either file."""
        stats_file, info_file = f"stats.{name}.json", f"info.{name}.json"
        examples = self._read(stats_file).get("examples", 0)
        if not _is_count(examples, 0):
            raise self._malformed_error(stats_file, "'examples' is not a number of rows")
        if not examples:
            return None
        info = self._read(info_file)
        shard_count, declared = info.get("num_shards"), info.get("features")
        if not _is_count(shard_count, 1) or not isinstance(declared, dict) or not declared:
            raise self._malformed_error(info_file, "it needs a positive 'num_shards' and some 'features'")
        features = {}
        for stored, entry in declared.items():
            dtype, shape = (entry.get("dtype"), entry.get("shape")) if isinstance(entry, dict) else (None, None)
            sizes_fit = isinstance(shape, list) and all(size is None or _is_count(size, 1) for size in shape)
            if not isinstance(dtype, str) or not sizes_fit:
                raise self._malformed_error(info_file, f"feature {stored!r} has no usable 'dtype' and 'shape'")
            # Caches from before seqio had versions declare the type of storage, and name the text differently.
            if dtype == "int64" and "seqio_version" not in info:
                dtype = "int32"
            current = re.sub("_plaintext$", "_pretokenized", stored)
            features[stored if current in declared else current] = Feature(stored, dtype, tuple(entry["shape"]))
        return Split(examples, info["num_shards"], dict(sorted(features.items())))

    def _read(self, name: str) -> dict[str, Any]:
        if (file := self.files.get(name)) is None:
            raise self._missing_file_error(name)
        text = read_metadata(file)
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self._malformed_error(name, f"it is not JSON ({error})") from None
        if not isinstance(content, dict):
            raise self._malformed_error(name, "it is not a JSON object")
        return content

    def _missing_file_error(self, name: str) -> LazyDataError:
        return LazyDataError(f"the seqio cache {shown(self.folder)} lacks {name!r}; {_REMEDY}")

    def _malformed_error(self, name: str, cause: str) -> LazyDataError:
        return LazyDataError(f"cannot use {shown(self.files[name].location)}: {cause}; {_REMEDY}")


def cached_tasks(folder: str, files: Mapping[str, File]) -> dict[str, CachedTask]:
    """Return the tasks, finished or not, among a folder's files.

    Both go by their path inside it; the folder itself is "".
    """
    folders: dict[str, dict[str, File]] = {}
    for path, file in files.items():
        folders.setdefault(posixpath.dirname(path), {})[file.name] = file
    return {
        path: CachedTask(posixpath.join(folder, path) if path else folder, inside)
        for path, inside in sorted(folders.items())
        if not re.search(r"(^|/)\.", path)
        and any(map(_METADATA.fullmatch, inside))
        and (_MARKER in inside or any(map(_SHARD.fullmatch, inside)))
    }


def cached_shards(folder: str, files: Mapping[str, File], split: str) -> list[File] | None:
    """Return the shards of `split` if the folder is a cached task, and None if it has nothing to do with seqio."""
    tasks = cached_tasks(folder, files)
    if tasks and "" not in tasks:
        raise LazyDataError(
            f"{shown(folder)} holds seqio caches such as {list(tasks)[:5]}; "
            "pass the folder of one task, and join several with ld.mix"
        )
    return tasks[""].shards(split) if tasks else None


def declared_rows(files: Sequence[File]) -> int | None:
    """Return the number of rows by the stats files, if all of `files` are shards."""
    shards = [file for file in files if isinstance(file, Shard)]
    return sum(shard.split.examples for shard in shards if shard.index == 0) if len(shards) == len(files) else None


def _is_count(value: object, minimum: int) -> bool:
    return type(value) is int and minimum <= value < 2**63
