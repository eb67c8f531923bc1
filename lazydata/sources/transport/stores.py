"""Lists and reads the stores that fsspec reaches, such as S3."""

import glob
import os
import posixpath
import re
from collections.abc import Callable
from contextlib import closing
from copy import deepcopy
from datetime import datetime
from fnmatch import fnmatchcase
from importlib.metadata import metadata
from itertools import takewhile
from typing import Any, TypeVar

import fsspec
from fsspec.utils import glob_translate

from lazydata.base.cache import Cache
from lazydata.base.errors import LazyDataError
from lazydata.sources.base.files import File, shown
from lazydata.sources.base.policy import Policy
from lazydata.sources.base.session import Session
from lazydata.sources.transport.http import Transient, retry

T = TypeVar("T")
Entry = dict[str, Any]

_SCHEMES = re.compile(r"(?:^|::)([\w+.-]+)(?=://|::)")  # Those of a chain too, as in zip://*.jsonl::s3://bucket/a.zip.
_S3_SCHEMES = ("s3", "s3a")
_VERSION_KEYS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "modify", "created")
_ADDRESS_OPTIONS = ("endpoint_url", "account_name", "host", "port")
# By name, because botocore and aiohttp are optional and their errors do not derive from Python's of the same meaning.
_PASSING_ERRORS = {
    *("ConnectionError", "TimeoutError", "gaierror"),
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),
    *("ClientConnectionError", "ClientPayloadError"),
}
_REFUSALS = {"PermissionError", "NoCredentialsError", "PartialCredentialsError"}
# botocore's own retries would outlast `patience`, and its ten connections are fewer than read ahead.
_S3_CONFIG = {"retries": {"total_max_attempts": 1}, "max_pool_connections": 32}


class Store:
    """The file system behind one URL, opened once in each process that uses it."""

    def __init__(self, url: str, policy: Policy) -> None:
        self._url = url
        self._policy = policy
        # A forked child keeps its parent's client: collecting it would close connections that they share.
        self._opened = Cache()

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._url, self._policy)

    @property
    def address(self) -> list[str]:
        """The options that tell one server from another with the same paths."""
        options = self._policy.storage_options or {}
        options = {**options.get("client_kwargs", {}), **options}
        return [shown(str(options[name])) for name in _ADDRESS_OPTIONS if name in options]

    def list_files(self) -> tuple[str, dict[str, File]]:
        """Return what kind of thing the URL is, and its files; those of a folder by their path inside it."""
        with closing(Session()) as session:
            kind, entries = self._attempt(entries_at, self._url, session, first_contact=True)
        filesystem, path = self._open()
        # fsspec's paths leave out what else the URL holds, such as a host, a user or a chained store.
        before, path_in_url, after = self._url.partition(path.lstrip("/"))
        tail = after if "::" in after else ""
        files = {}
        for name, entry in entries.items():
            if entry["type"] != "directory" and not name.endswith("/"):  # Consoles make such objects for folders.
                location = before + name.lstrip("/") + tail if path_in_url else filesystem.unstrip_protocol(name)
                inside = name.removeprefix(path).lstrip("/") if kind == "folder" else name
                stored = self, name
                files[inside] = File(location, entry["size"], posixpath.basename(name), _version(entry), stored=stored)
        return kind, files

    def read(self, file: File, path: str, start: int, stop: int, session: Session) -> bytes:
        """Return bytes `start:stop` of the file at `path`, and refuse them if the file has changed."""

        def fetch(filesystem: Any, _: str) -> bytes:
            session.check()
            session.count("requests")
            try:
                data = filesystem.cat_file(path, start=start, end=stop)
            except OSError as error:
                if _status(error) == 416:
                    raise file.changed() from None
                raise
            session.count("bytes_fetched", len(data))
            if file.version:
                # fsspec gives no version with the bytes. One that is unchanged afterwards was theirs too.
                session.count("requests")
                filesystem.invalidate_cache(path)
                entry = filesystem.info(path)
                if entry["size"] != file.size or _version(entry) not in (None, file.version):
                    raise file.changed()
            if len(data) != stop - start:
                raise file.changed()
            return data

        return self._attempt(fetch, file.location, session)

    def _attempt(
        self, work: Callable[[Any, str], T], location: str, session: Session, *, first_contact: bool = False
    ) -> T:
        """Return `work(filesystem, path)`, trying again after failures that may pass."""

        def attempt() -> T:
            try:
                return work(*self._open())
            except LazyDataError:
                raise
            except Exception as error:
                failure = _explain(error, location)
            raise failure  # Outside the handler, so that it does not carry the client's error along.

        return retry(attempt, shown(location), session, patience=self._policy.patience, first_contact=first_contact)

    def _open(self) -> tuple[Any, str]:
        return self._opened.load(os.getpid(), lambda: _connect(self._url, self._policy))


def _connect(url: str, policy: Policy) -> tuple[Any, str]:
    options = deepcopy(dict(policy.storage_options or {}))
    schemes = _SCHEMES.findall(url)
    for scheme in schemes:
        _require_package(scheme, url)
    if schemes and schemes[0] in _S3_SCHEMES:
        configured = fsspec.config.conf.get("s3", {}).get("config_kwargs", {})
        options["config_kwargs"] = _S3_CONFIG | configured | options.get("config_kwargs", {})
    # An instance that others have used may remember listings that are out of date.
    return fsspec.core.url_to_fs(url, **{"skip_instance_cache": True} | options)


def _require_package(scheme: str, url: str) -> None:
    try:
        fsspec.get_filesystem_class(scheme)
    except ValueError:
        raise LazyDataError(
            f"cannot open {shown(url)}: fsspec does not know {scheme!r}; check the URL's scheme, or install its package"
        ) from None
    except ImportError as error:
        extra = "abfs" if scheme == "az" else scheme
        if scheme in _S3_SCHEMES:
            remedy = 'run: pip install "lazydata[s3]"'
        elif extra in metadata("fsspec").get_all("Provides-Extra", []):
            remedy = f'run: pip install "fsspec[{extra}]"'
        else:
            remedy = f"fsspec says: {error}"
        raise LazyDataError(f"cannot open {shown(url)}: the package for {scheme}:// is missing; {remedy}") from None


def entries_at(filesystem: Any, path: str) -> tuple[str, dict[str, Entry]]:
    """Return what kind of thing a path is, and what is there."""
    # fsspec's `isfile`, `isdir` and `glob` are not used, because they take a failed request for "nothing there".
    try:
        entry = filesystem.info(path)
    except FileNotFoundError:
        return ("glob", _matches(filesystem, path)) if glob.has_magic(path) else ("missing", {})
    return ("folder", filesystem.find(path, detail=True)) if entry["type"] == "directory" else ("file", {path: entry})


def _matches(filesystem: Any, pattern: str) -> dict[str, Entry]:
    """Return the entries whose paths match the glob `pattern`, by path."""
    parts = pattern.split("/")
    plain = list(takewhile(lambda part: not glob.has_magic(part), parts))
    root = "/".join(plain)
    if "**" in parts:
        matches = re.compile(glob_translate(pattern)).match
        return {name: entry for name, entry in filesystem.find(root, detail=True).items() if matches(name)}
    entries: dict[str, Entry] = {root: {"type": "directory"}}
    for part in parts[len(plain) :]:
        folders = [name for name, entry in entries.items() if entry["type"] == "directory"]
        entries = {
            entry["name"].rstrip("/"): entry
            for folder in folders
            for entry in _children(filesystem, folder)
            if fnmatchcase(entry["name"].rstrip("/").rpartition("/")[2], part)
        }
    return entries


def _children(filesystem: Any, folder: str) -> list[Entry]:
    try:
        return [entry for entry in filesystem.ls(folder, detail=True) if entry["name"].rstrip("/") != folder]
    except FileNotFoundError:
        return []


def _version(entry: Entry) -> str | None:
    version = next((entry[key] for key in _VERSION_KEYS if entry.get(key)), None)
    # A listing and a question about one file may spell the same version differently.
    return version and str(version.timestamp() if isinstance(version, datetime) else version).strip('"')


def _status(error: BaseException) -> int | None:
    """Return the HTTP status behind an error, if there is one."""
    for cause in error, error.__cause__:
        response = getattr(cause, "response", None)
        status = getattr(response, "status_code", None)
        if isinstance(response, dict):
            status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        for value in status, *(getattr(cause, name, None) for name in ("status", "status_code", "code")):
            if isinstance(value, int):
                return value
    return None


def _explain(error: Exception, location: str) -> Exception:
    """Return the error to raise.

    The client's own message may quote a key or a signature, so only its kind is passed on.
    """
    status = _status(error)
    kinds = {kind.__name__ for cause in (error, error.__cause__) for kind in type(cause).__mro__}
    cause = f"HTTP {status}" if status else type(error).__name__
    if status and (status in (408, 429) or status >= 500):
        return Transient(cause)
    if kinds & _PASSING_ERRORS:
        return Transient(cause, None)
    if status in (401, 403) or kinds & _REFUSALS:
        remedy = (
            "access was refused; check the credentials in the environment, the profile or storage_options=, or for a "
            "public bucket pass storage_options={'anon': True} (in a recipe, 'storage_options: {anon: true}')"
        )
    elif "ProfileNotFound" in kinds:
        remedy = "this machine has no such AWS profile; check its name, or make it with: aws configure --profile NAME"
    elif isinstance(error, FileNotFoundError):
        remedy = "it does not exist; check the path, and restore the file if it was removed during the run"
    else:
        remedy = "check the URL, the names and values in storage_options=, and that the credentials have not expired"
    return LazyDataError(f"cannot read {shown(location)}: {cause}; {remedy}")
