"""The option `where=`: conditions on columns in Arrow's filter notation, for rows and for a block's statistics."""

import datetime
import operator
from collections.abc import Callable, Mapping
from decimal import Decimal
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lazydata.base.errors import LazyDataError, RowError
from lazydata.base.values.json_text import JSON, NOT_CONVERTIBLE, typed, values_of

_COMPARISONS = {"==": "equal", "!=": "not_equal", "<": "less", "<=": "less_equal", ">": "greater"}
_COMPARISONS |= {">=": "greater_equal"}
_OPERATORS = (*_COMPARISONS, "in", "not in")
_VALUES = str | bytes | int | float | Decimal | datetime.date | datetime.time
Verdicts = NDArray[np.bool_]


class Condition(NamedTuple):
    column: str
    operator: str
    value: Any

    def holds(self, column: pa.Array) -> Verdicts:
        """Return whether each value of `column` meets the condition.

        A null meets no comparison. A column of text, such as any of a CSV file, is converted to the value's type.
        """
        if column.null_count == len(column):
            return np.full(
                len(column), self.operator.endswith("in") and (None in self.value) == (self.operator == "in")
            )
        try:
            column, values = self._convert_to_one_type(typed(column))
            if self.operator in _COMPARISONS:
                return _verdicts(pc.call_function(_COMPARISONS[self.operator], [column, values[0]]))
            return _verdicts(pc.is_in(column, values)) == (self.operator == "in")
        except NOT_CONVERTIBLE as error:
            if len(column) > 1:  # To name the row.
                half = len(column) // 2
                first = self.holds(column[:half])
                try:
                    return np.append(first, self.holds(column[half:]))
                except RowError as inner:
                    raise RowError(str(inner), half + inner.index) from error
            raise RowError(
                f"where= cannot test {list(self)!r:.200} on the value {values_of(column)[0]!r:.80}; "
                "give a value of the column's type, or use .filter"
            ) from error

    def may_hold(self, lows: pa.Array, highs: pa.Array) -> Verdicts:
        """Return whether each block may have a row that meets the condition.

        `lows` and `highs` are the least and greatest value of each block, and are null where unknown.
        """

        def possible(operator: str, value: Any, bounds: pa.Array) -> Verdicts:
            return Condition(self.column, operator, value).holds(bounds) | _verdicts(bounds.is_null())

        all_blocks = np.ones(len(lows), bool)
        is_text = pa.types.is_string(lows.type) or pa.types.is_large_string(lows.type)
        if self.operator in ("!=", "not in") or (
            not all(isinstance(wanted, str) for wanted in self._values) and is_text
        ):
            return all_blocks
        if self.operator not in ("==", "in"):
            return possible(self.operator, self.value, lows if "<" in self.operator else highs)
        if None in self._values or (self.operator == "in" and pa.types.is_floating(lows.type)):
            return all_blocks
        ends = (
            [(min(self._values), max(self._values))]
            if len(self._values) > 64
            else zip(*[self._values] * 2, strict=True)
        )
        return reduce(
            np.logical_or,
            (possible("<=", greatest, lows) & possible(">=", least, highs) for least, greatest in ends),
            ~all_blocks,
        )

    @property
    def _values(self) -> list[Any]:
        return [self.value] if self.operator in _COMPARISONS else self.value

    def _convert_to_one_type(self, column: pa.Array) -> tuple[pa.Array, pa.Array]:
        """Return `column` and the condition's values, converted so that Arrow can compare them."""
        values = pa.array(self._values)
        if column.type == JSON:
            raise TypeError
        if values.type in (pa.string(), pa.null()):
            return column, values.cast(column.type)
        if column.type == pa.large_string() and values.type != pa.binary():
            texts = pc.utf8_trim_whitespace(column)
            texts = pc.if_else(pc.equal(texts, ""), pa.scalar(None, texts.type), texts)
            if pa.types.is_integer(values.type) and pc.any(pc.match_substring_regex(texts, r"[^\d-]")).as_py():
                values = values.cast(pa.float64())
            column = texts.cast(values.type)
        return column, values


class Conditions(NamedTuple):
    """A row is kept if it meets all the conditions of any one alternative."""

    alternatives: tuple[tuple[Condition, ...], ...]

    @classmethod
    def parse(cls, where: Any) -> "Conditions":
        def is_list(value: Any) -> bool:
            return isinstance(value, list | tuple) and len(value) > 0

        if not (is_list(where) and all(map(is_list, where))):
            raise _unusable_error(where)
        alternatives = [where] if isinstance(where[0][0], str) else where
        return cls(tuple(tuple(map(_parse_condition, alternative)) for alternative in alternatives))

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(condition.column for alternative in self.alternatives for condition in alternative))

    def renamed(self, names: Mapping[str, str]) -> "Conditions":
        def rename(condition: Condition) -> Condition:
            return condition._replace(column=names.get(condition.column, condition.column))

        return Conditions(tuple(tuple(map(rename, alternative)) for alternative in self.alternatives))

    def verdicts(self, of: Callable[[Condition], Verdicts]) -> Verdicts:
        """Combine the verdicts that `of` gives for single conditions into those of the whole."""
        return reduce(operator.or_, (reduce(operator.and_, map(of, alternative)) for alternative in self.alternatives))

    def __repr__(self) -> str:
        alternatives = [[list(condition) for condition in alternative] for alternative in self.alternatives]
        return repr(alternatives if len(alternatives) > 1 else alternatives[0])


def _parse_condition(triple: Any) -> Condition:
    """Return the condition for a user's `[column, operator, value]`, or refuse it."""
    if not (isinstance(triple, list | tuple) and len(triple) == 3 and isinstance(triple[0], str)):
        raise _unusable_error(triple)
    column, name, value = triple
    if name == "=":
        name = "=="
    if name not in _OPERATORS:
        raise LazyDataError(f"where= has the unknown operator {name!r:.40}; use one of {list(_OPERATORS)}")
    if name in _COMPARISONS:
        if not isinstance(value := _python_value(value), _VALUES):
            raise LazyDataError(
                f"where= cannot compare with {value!r:.80}; for nulls, write [{column!r}, 'in', [None]]"
            )
        return Condition(column, name, value)
    if not isinstance(value, list | tuple | set | frozenset | range | np.ndarray):
        raise LazyDataError(f"where= needs a list after {name!r}, not {value!r:.80}")
    try:
        values = sorted(set(map(_python_value, value)), key=repr)
        pa.array(values)  # Arrow refuses values of several types.
    except NOT_CONVERTIBLE:
        raise LazyDataError(f"where= needs values of one type after {name!r}, not {value!r:.80}") from None
    return Condition(column, name, values)


def _python_value(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _verdicts(booleans: pa.Array) -> Verdicts:
    return booleans.fill_null(False).to_numpy(zero_copy_only=False)


def _unusable_error(where: Any) -> LazyDataError:
    return LazyDataError(
        f"where={where!r:.200} is not usable; pass a list of conditions, such as [['score', '>', 0.5], "
        "['lang', 'in', ['bn', 'en']]], or a list of such lists for alternatives"
    )
