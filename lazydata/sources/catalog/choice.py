"""The options `data_files=` and `data_dir=`, which choose among the files of a repo or folder as in `datasets`."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from lazydata.base.errors import LazyDataError
from lazydata.sources.base.files import is_url, shown
from lazydata.sources.catalog.splits import ALL


class FileChoice(NamedTuple):
    patterns: tuple[str, ...] | None = None
    """The patterns of the wanted split's files."""
    folder: str | None = None

    @classmethod
    def checked(cls, data_files: Any, data_dir: Any, split: str) -> "FileChoice":
        folder = None if data_dir is None else _relative_path("data_dir", data_dir).rstrip("/")
        if data_files is None:
            return cls(None, folder)
        splits = data_files if isinstance(data_files, Mapping) else {ALL if split == ALL else "train": data_files}
        if split not in splits:
            raise LazyDataError(
                f"data_files has no split {split!r}, only {list(splits)}; pass split= with one of those, or name the "
                f"split, as in data_files={ {split: '*.parquet'} }"
            )
        patterns = splits[split] if isinstance(splits[split], list | tuple) and splits[split] else [splits[split]]
        return cls(tuple(_relative_path("data_files", pattern) for pattern in patterns), folder)


def _relative_path(option: str, path: Any) -> str:
    """Return the value of `option` as a relative path, or refuse it if it could lead out of the repo or folder."""
    text = os.fspath(path) if isinstance(path, os.PathLike) else path
    if not isinstance(text, str) or not text or re.search(r"^[/\\~]|:|\0|(^|/)\.\.(/|$)", text):
        told = shown(text) if isinstance(text, str) and is_url(text) else path
        raise LazyDataError(
            f"{option}={told!r:.80} is not usable; pass a path inside the repo or folder. Files that are elsewhere can "
            "be the source itself"
        )
    return text.removeprefix("./")
