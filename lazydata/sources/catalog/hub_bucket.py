"""Lists a Hub bucket. A bucket has no commits, so a file's version is the hash of its content."""

import posixpath
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import quote

from lazydata.base.errors import LazyDataError
from lazydata.sources.base.files import XET_VERSION, File, shown
from lazydata.sources.base.policy import Policy
from lazydata.sources.base.session import Session
from lazydata.sources.catalog.hub_repo import Entry, hub_headers

BUCKET_PREFIX = "hf://buckets/"
_URL = re.compile(r"hf://buckets/(\w[\w.-]*/\w[\w.-]*)(?:/(.*))?", re.ASCII | re.DOTALL)


@dataclass(frozen=True)
class _Bucket:
    """It lists like a file system."""

    name: str
    endpoint: str
    token: str | bool | None = field(repr=False)
    patience: float
    session: Session

    def ls(self, folder: str, detail: bool = True) -> list[Entry]:
        return list(self._tree(folder, recursive=False))

    def find(self, folder: str, detail: bool = True) -> dict[str, Entry]:
        return {entry["name"]: entry for entry in self._tree(folder, recursive=True) if entry["type"] == "file"}

    def info(self, path: str) -> Entry:
        if not path:
            return {"name": path, "type": "directory"}
        for entry in self._tree(path, recursive=False):
            return entry if entry["name"] == path else {"name": path, "type": "directory"}
        raise FileNotFoundError(path)

    def file(self, entry: Entry) -> File:
        path = entry["name"]
        return File(
            f"{BUCKET_PREFIX}{self.name}/{path}",
            entry["size"],
            posixpath.basename(path),
            XET_VERSION + entry["xetHash"],
            headers=partial(hub_headers, self.token),
            resolver=f"{self.endpoint}/buckets/{self.name}/resolve/{quote(path, safe='')}",
        )

    def _tree(self, path: str, *, recursive: bool) -> Iterator[Entry]:
        """Yield the entries at or below `path`. The Hub also lists `logs-old` for `logs`, which is left out here."""
        from lazydata.sources.transport.http import HttpClient

        prefix = f"/{quote(path, safe='')}" if path else ""
        url = f"{self.endpoint}/api/buckets/{self.name}/tree{prefix}?recursive={str(recursive).lower()}"
        location = f"{BUCKET_PREFIX}{self.name}/{path}"
        for entry in self.session.client(HttpClient).listed(url, location, hub_headers(self.token), self.patience):
            if not path or entry["path"] == path or entry["path"].startswith(f"{path}/"):
                yield entry | {"name": entry["path"]}


def list_bucket(url: str, policy: Policy, token: str | bool | None) -> tuple[str, dict[str, File]]:
    """Return the kind of thing that an `hf://buckets/` URL is, and its files; those of a folder by their path in it."""
    from huggingface_hub import constants, is_offline_mode

    from lazydata.sources.transport.stores import entries_at

    if (parts := _URL.fullmatch(url.rstrip("/"))) is None:
        raise LazyDataError(f"{shown(url)} is not of the form {BUCKET_PREFIX}owner/name/path")
    if is_offline_mode():
        raise LazyDataError(f"cannot read {shown(url)}: the Hub is switched off; unset HF_HUB_OFFLINE")
    name, path = parts.groups("")
    with closing(Session()) as session:
        bucket = _Bucket(name, constants.ENDPOINT, token, policy.patience, session)
        kind, entries = entries_at(bucket, path)
    skipped = len(path) if kind == "folder" else 0
    files = {name: bucket.file(entry) for name, entry in entries.items() if entry["type"] == "file"}
    return kind, {name[skipped:].lstrip("/"): file for name, file in files.items()}
