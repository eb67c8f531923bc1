"""How a source's files are read, as opposed to what is in them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any

from lazydata.base.errors import LazyDataError, whole_number


@dataclass(frozen=True, kw_only=True)
class Policy:
    on_error: str = "raise"
    """With "skip", damage is skipped, counted and logged."""
    max_errors: int = 100
    """The most damaged places that are skipped in one block of a file, and the most files among 256."""
    patience: float = 600.0
    """Seconds for which a failing read is tried again."""
    cache: str | os.PathLike[str] | None = None
    """A folder that keeps fetched bytes."""
    cache_bytes: int = 20 << 30
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False, hash=False)
    """Goes to fsspec, and may hold secrets."""

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "skip"):
            raise LazyDataError(f"on_error={self.on_error!r} is not known; use 'raise' or 'skip'")
        check_patience(self.patience)
        if not isinstance(self.cache, str | os.PathLike | None) or self.cache == "":
            raise LazyDataError(f"cache={self.cache!r} is not usable; pass the path of a folder")
        if not isinstance(self.storage_options, Mapping | None):
            raise LazyDataError("storage_options= is not usable; pass a dict of options for the URL's fsspec package")
        whole_number("max_errors", self.max_errors, 0)
        whole_number("cache_bytes", self.cache_bytes)


POLICY_OPTIONS = tuple(option.name for option in fields(Policy))


def check_patience(seconds: object) -> None:
    if not isinstance(seconds, Real) or not float(seconds) >= 0:
        raise LazyDataError(f"patience={seconds!r} is not usable; pass a number of seconds")
