"""The protocol that turns rows into training instances."""

import inspect
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError
from lazydata.base.rng import Keys
from lazydata.order.chunk import Chunk
from lazydata.order.versions import Order
from lazydata.tasks.joining import Joining
from lazydata.tasks.layout import Layout
from lazydata.tasks.reading import Reading


class Task(ABC):
    """Base class of everything that `.build` accepts. A subclass sets `columns` and defines `build`.

    A task must pickle, and `build` is called from several threads at once.
    """

    columns: tuple[str, ...]
    """The columns that `build` reads."""

    keep: tuple[str, ...] = ()
    """Row columns to copy onto each instance, besides those that the user names in `.build`."""

    layout: Layout = Layout()
    """How instances become a batch."""

    _reading: Reading = Reading()
    """How the task takes its rows: as typed columns, as whole rows, or as running text."""

    _joining: Joining = Joining()
    """How instances fill the rows of a batch: apart, end to end, or packed."""

    _cuts_rows_at: int = 1024
    """About the tokens in an instance, or 0 if a long row does not give many. Lanes may share a row that does."""

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in self.describe().items() if name != "task")
        return f"{type(self).__name__}({', '.join(options)})"

    @abstractmethod
    def build(self, rows: pa.RecordBatch, keys: Keys, counts: Counter[str]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        """Return the instances of `rows` and, ascending, the index of the row that each came from.

        A row's instances may depend only on that row and its random key in `keys`, never on its neighbours.
        Add to `counts["tokens"]` and, for whatever is left out, to `counts["dropped.<reason>_<unit>"]`.
        Raise `RowError(message, index)` for a bad row.
        """

    def describe(self) -> dict[str, Any]:
        """Return flat JSON of whatever shapes the instances. A saved state is refused when this differs.

        The default is the class's name and the public attributes that are numbers or strings.
        """
        options = {
            name: value
            for name, value in vars(self).items()
            if not name.startswith("_") and isinstance(value, str | int | float)
        }
        return {"task": type(self).__name__, **options}

    def prepare(self) -> None:
        """Build tables and load kernels. This is called before any thread starts, possibly more than once."""
        self.layout.prepare()

    def info(self) -> dict[str, Any]:
        """Return the facts for `stats()` that are not counts."""
        return {}

    # The plan asks a task the following. The defaults suit any task that defines only the public members.

    def _build_chunk(
        self, rows: Chunk, order: Order, keep: tuple[str, ...], counts: Counter[str]
    ) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        """Do as `build` for a chunk of a run in this `order` version, where the user named `keep` in `.build`."""
        return self.build(rows.data, rows.keys, counts)

    def _has_equal_epochs(self) -> bool:
        """Tell whether a row gives the same number of instances whatever its key, so that all epochs are as long."""
        return False

    def _division(self) -> dict[str, Any]:
        """Return the part of `describe()` that bears on what `build` returns, and not just on joining or collating."""
        return self.describe()

    def _resumed(self, stored: Mapping[str, Any]) -> "Task":
        """Return the task with what it chose by itself, such as the date, as in the `describe()` of a stored run."""
        return self

    def _as_released(self) -> "Task":
        """Return the task with the `describe()` that it had before order 3."""
        return self

    def _as_described(self, stored: Mapping[str, Any]) -> "Task":
        """Return a task of this class with the options in a stored `describe()`, which its constructor must take."""
        arguments, current = self._constructor_arguments(), self.describe()
        for name in constructor_parameters(type(self)):
            if name not in stored and name in current:
                arguments.pop(name, None)
            elif stored.get(name) != current.get(name):
                arguments[name] = stored[name]
        return type(self)(**arguments)._resumed(stored)

    def _constructor_arguments(self) -> dict[str, Any]:
        """Return the arguments that made the task, as far as it keeps them under their names."""
        return {name: vars(self)[name] for name in constructor_parameters(type(self)) if name in vars(self)}


def constructor_parameters(kind: type[Task]) -> dict[str, inspect.Parameter]:
    """Return the named parameters of a task's constructor, with those that it passes on by `*args` or `**kwargs`."""
    named: dict[str, inspect.Parameter] = {}
    for base in kind.__mro__[:-1]:
        if "__init__" in vars(base):
            _, *parameters = inspect.signature(vars(base)["__init__"]).parameters.values()
            own = {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
            named |= {name: parameter for name, parameter in own.items() if name not in named}
            if len(own) == len(parameters):
                break
    return named


def text_column(rows: pa.RecordBatch, name: str) -> pa.Array:
    """Return column `name` as `large_string`, or refuse it if it holds anything but text and nulls."""
    if name not in rows.schema.names:
        raise LazyDataError(f"there is no column {name!r}, only {rows.schema.names}; pass the task one of those names")
    column = rows.column(name)
    if column.type == pa.large_string():
        return column
    if column.null_count == len(column):
        return pa.nulls(len(column), pa.large_string())
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if column.type not in (pa.string(), pa.large_string(), pa.string_view()):
        raise LazyDataError(
            f"column {name!r} holds {column.type}, not text; name a column of strings or convert this one with .map"
        )
    return column.cast(pa.large_string())
