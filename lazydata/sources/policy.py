"""How a source's files are read, as opposed to what is in them."""

import os
from dataclasses import dataclass, fields
from numbers import Real

from lazydata.errors import LazyDataError, whole_number


@dataclass(frozen=True, kw_only=True)
class Policy:
    on_error: str = "raise"
    """With "skip", damage is skipped, counted and logged."""
    max_errors: int = 100
    """The most damaged places that are skipped in one block of a file."""
    patience: float = 600.0
    """Seconds for which a failing read is tried again."""
    cache: str | os.PathLike[str] | None = None
    """A folder that keeps fetched bytes."""
    cache_bytes: int = 20 << 30

    def __post_init__(self) -> None:
        if self.on_error not in ("raise", "skip"):
            raise LazyDataError(f"on_error={self.on_error!r} is not known; use 'raise' or 'skip'")
        if not isinstance(self.patience, Real) or not float(self.patience) >= 0:
            raise LazyDataError(f"patience={self.patience!r} is not usable; pass a number of seconds")
        if not isinstance(self.cache, str | os.PathLike | None):
            raise LazyDataError(f"cache={self.cache!r} is not usable; pass the path of a folder")
        whole_number("max_errors", self.max_errors, 0)
        whole_number("cache_bytes", self.cache_bytes)


POLICY_OPTIONS = tuple(field.name for field in fields(Policy))
