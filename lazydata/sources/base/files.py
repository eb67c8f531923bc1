"""A data file, wherever it is kept."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Protocol

from lazydata.base.errors import LazyDataError
from lazydata.base.values.column_facts import ClassNames
from lazydata.sources.base.names import COMPRESSIONS, TAR_COMPRESSIONS
from lazydata.sources.base.session import Session

Range = tuple[int, int]
XET_VERSION = "xet:"  # Begins a file's version that is the Hub's hash of its content, and no ETag.

# A password may hold slashes, as AWS secrets do. Other colons belong to a port, a chain or an S3 access point.
_USER = re.compile(
    r"(?:(?<=s3)|(?<=s3a))://(?!arn:)[^/:]*:[^@]*@(?:[^/]*@)?"
    r"|://[^/:\[]*:(?!\d*/|:)(?:(?!::)[^@])*@(?:[^/]*@)?"
    r"|://[^/]*@"
)
# Outside HTTP, a question mark may also be part of a glob.
_SIGNED_QUERY = re.compile(r"(?is)\?(?:[^?]*&)?[\w-]*(?:sig|signature|token|key|keyid|secret|password|credential)=.*")


def is_url(location: str) -> bool:
    return "://" in location


def is_http(location: str) -> bool:
    return location.lower().startswith(("http://", "https://"))


def shown(location: str) -> str:
    """Return a location as messages give it: without a password, a signed query or control characters."""
    if is_url(location):
        location = _SIGNED_QUERY.sub("", _USER.sub("://", location))
        location = re.sub(r"(?is)(https?://[^?#]*).*", r"\1", location)
    return location if location.isprintable() else repr(location)


class FileStore(Protocol):
    @property
    def address(self) -> list[str]: ...

    def read(self, file: "File", path: str, start: int, stop: int, session: Session) -> bytes: ...


@dataclass(frozen=True, slots=True)
class File:
    location: str = field(repr=False)
    size: int
    name: str
    """The base name, which tells the format."""
    version: str | None = None
    """An ETag or a modification time, by which a change during the run is noticed."""
    headers: Callable[[], dict[str, str]] | None = field(default=None, compare=False, repr=False)
    """A function that gives the credentials for the host of `location`."""
    stored: tuple[FileStore, str] | None = field(default=None, compare=False, repr=False)
    """For a file that is read through fsspec: its store, and its path there."""
    resolver: str | None = field(default=None, repr=False)
    """A URL that may redirect to a signed one with the bytes."""
    classes: Mapping[str, ClassNames] | None = field(default=None, compare=False, repr=False)
    """The class names that the card of the file's dataset gives to its columns."""
    companions: "Mapping[str, File] | None" = field(default=None, compare=False, repr=False)
    """For a token file: its index, metadata and loss mask, as far as it has them. None unless they were looked for."""

    @property
    def compression(self) -> str | None:
        ending = self.name[self.name.rfind(".", 1) :].lower()
        return COMPRESSIONS.get(ending) or TAR_COMPRESSIONS.get(ending)

    def check_unchanged(self) -> None:
        """Refuse a local file that was replaced or written to since it was listed. Remote reads check themselves."""
        if not is_url(self.location):
            status = os.stat(self.location)
            if status.st_size != self.size or self.version not in (None, str(status.st_mtime_ns)):
                raise self.changed()

    def changed(self) -> LazyDataError:
        """Return the error for a file that changed while it was being read."""
        return LazyDataError(f"{shown(self.location)} changed while it was being read; restore it, or start a new run")


@contextmanager
def store_errors(location: str) -> Iterator[None]:
    """Turn whatever a file system raises into an error that names `location`."""
    try:
        yield
    except LazyDataError:
        raise
    except Exception as error:
        cause = getattr(error, "strerror", None) or type(error).__name__
        raise LazyDataError(
            f"cannot read {shown(location)}: {cause}; check that it exists and that you may read it"
        ) from error


def zip_remedy(file: File) -> str:
    return f"unpack the archive, or choose among its files as in 'zip://**/*.csv::{shown(file.location)}'"
