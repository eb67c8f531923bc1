"""The errors that lazydata raises, and the checks of arguments that every layer shares."""

from numbers import Integral


class LazyDataError(Exception):
    """Bad input, a bad state or a failed read. The message names the cause and the remedy."""


class RowError(LazyDataError):
    """A fault in row `index` of the batch at hand. The stage that knows the row's origin adds it to the message."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


class BadData(LazyDataError):
    """A fault in a file or a row, which every reading of it will meet."""


class RunChanged(LazyDataError):
    """The server has gone on with a changed recipe, so a peer must connect again."""


class Closed(LazyDataError):
    """The error that unwinds a background thread whose loader was closed."""


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    """Return the option `name` as an int, or refuse it."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise LazyDataError(f"{name}={value!r} is not usable; pass a whole number of at least {minimum}")
    return int(value)


def switch(name: str, value: object) -> bool:
    """Return the option `name` if it is True or False, or refuse it."""
    if not isinstance(value, bool):
        raise LazyDataError(f"{name}={value!r} is not usable; pass True or False")
    return value
