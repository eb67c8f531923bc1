"""Which facts about columns still hold after a user's map, as far as its results show."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lazydata.base.values.column_facts import (
    ClassNames,
    Fact,
    FactNumbers,
    as_number,
    number_of,
    rows_by_facts,
)
from lazydata.base.values.json_text import values_of

_COMPARED_ROWS = 4


def facts_after_map(
    before: pa.RecordBatch, after: pa.RecordBatch, parents: NDArray[np.integer], numbers: FactNumbers
) -> FactNumbers:
    """Return the facts of each row of `after`, given the `numbers` of those of `before`."""
    results = np.zeros(len(after), np.uint64)
    new_columns = [name for name in after.schema.names if name not in before.schema.names]
    for facts, rows in rows_by_facts(numbers[parents]):
        held: dict[str, Fact] = {}
        is_kept = {}
        for column in facts.keys() & set(before.schema.names):
            fact, old = facts[column], before[column].take(parents[rows])
            for name in {column, *new_columns}.intersection(after.schema.names):
                new = after[name].take(rows)
                if not isinstance(fact, ClassNames):
                    is_kept[name] = np.full(len(rows), _has_same_ids(old, new))
                    held[name] = fact
                    continue
                if name != column and not _are_same_labels(old[:1], new[:1]).all():
                    continue
                is_same = _are_same_labels(old, new)
                if len(after) != len(before):  # The parents are guesses, so nothing shows what became of a number.
                    if name == column:
                        held[name], is_kept[name] = ClassNames(fact.names, True, True), np.ones(len(rows), bool)
                elif name == column or is_same.all():
                    # A number that the map changed is the user's. One that it left among those may be either's.
                    is_mapped = fact.is_mapped or not _is_untouched(before[column], after[name])
                    held[name] = ClassNames(fact.names, fact.is_doubtful or not is_same.all(), is_mapped)
                    # A list may only have been cut or filtered, so its numbers stay in doubt.
                    is_kept[name] = is_same | pa.types.is_nested(new.type)
        if held:
            kinds, kind_of_row = np.unique([is_kept[name] for name in held], axis=1, return_inverse=True)
            choices = [
                number_of({name: held[name] for name in np.array(list(held))[kind].tolist()}) for kind in kinds.T
            ]
            results[rows] = np.array(choices, np.uint64)[kind_of_row.ravel()]
    return results


def _are_same_labels(old: pa.Array, new: pa.Array) -> NDArray[np.bool_]:
    """Return whether each row has the same label in both columns, be it spelled 1, 1.0 or "1"."""
    pairs = zip(values_of(old), values_of(new), strict=True)
    return np.array([first == second or as_number(first) == as_number(second) for first, second in pairs])


def _is_untouched(old: pa.Array, new: pa.Array) -> bool:
    """Return whether `new` is the very memory of `old`, as when a function does not return that column."""
    old_memory, new_memory = ([part.address for part in column.buffers() if part] for column in (old, new))
    return old_memory == new_memory


def _has_same_ids(old: pa.Array, new: pa.Array) -> bool:
    """Return whether `new` is cut or joined from the ids of `old`, and not another tokenizer's translation of them."""
    if not all(pa.types.is_list(column.type) or pa.types.is_large_list(column.type) for column in (old, new)):
        return False
    if not pa.types.is_integer(new.type.value_type):
        return False
    old_pairs, new_pairs = (set(pairwise(column[:_COMPARED_ROWS].flatten().to_pylist())) for column in (old, new))
    return 4 * len(new_pairs & old_pairs) >= min(len(new_pairs), len(old_pairs))
