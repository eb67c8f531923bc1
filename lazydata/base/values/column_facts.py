"""What a file says about the meaning of a column's numbers: the names of classes, or the tokenizer of ids.

Rows of different files meet in one batch, so each row carries the facts of its own. A format `stamps` them on its
batches, the order moves them into each row's origin as one number, and a task is handed that number for each row.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


@dataclass(frozen=True)
class ClassNames:
    """The number `i` in the column, or in its lists, stands for `names[i]`."""

    names: tuple[str, ...]
    is_doubtful: bool = False
    """Whether a user's code changed the numbers of other rows, and so may have given this one another meaning."""
    is_mapped: bool = field(default=False, compare=False)
    """Whether the number is one that a user's code returned."""


class StoreTokenizer(NamedTuple):
    """The tokenizer that wrote a token store. The last two fields are missing from stores of release 0.1."""

    fingerprint: str
    size: int
    base_digest: str | None = None
    """The `Tokenizer.base_digest` of all the tokenizer's tokens but `last_tokens`."""
    last_tokens: tuple[str, ...] = ()
    """The added tokens at the end of the tokenizer's vocabulary."""


@dataclass(frozen=True)
class TokenFileIds:
    """The ids are from another stack's token file, which names no tokenizer and has no suffix ids."""

    is_running: bool
    """Whether the file has no index. A row may then begin or end inside a document, so nothing may be added to it."""


Fact = ClassNames | StoreTokenizer | TokenFileIds
Facts = Mapping[str, Fact]
"""The fact of each column that has one, by the column's name."""
FactNumbers = NDArray[np.uint64]
"""The `number_of` the facts of each row."""

_STAMP = b"lazydata.facts"
_FEATURES = b"huggingface"  # Under this key `datasets` describes the columns of a Parquet or Arrow file.
_FACTS_BY_NUMBER: dict[int, Facts] = {0: {}}
_WHOLE_NUMBER = re.compile(r"\s*(\d{1,9})(\.0*)?\s*", re.ASCII)


def as_number(label: Any) -> Any:
    """Return the whole number that a text such as "1" or "1.0" spells, and any other label as it is."""
    return int(match[1]) if isinstance(label, str) and (match := _WHOLE_NUMBER.fullmatch(label)) else label


def number_of(facts: Facts) -> int:
    """Return a number that stands for `facts` in this process, and is 0 for none."""
    if not facts:
        return 0
    number = int.from_bytes(hashlib.sha256(repr(sorted(facts.items())).encode()).digest()[:8])
    _FACTS_BY_NUMBER.setdefault(number, dict(facts))
    return number


def rows_by_facts(numbers: FactNumbers) -> Iterator[tuple[Facts, NDArray[np.intp]]]:
    """Yield each set of facts that some rows have, with the indices of those rows."""
    for number in np.unique(numbers[numbers > 0]).tolist():
        yield _FACTS_BY_NUMBER[number], np.flatnonzero(numbers == number)


def stamped(batch: pa.RecordBatch, number: int) -> pa.RecordBatch:
    """Return `batch` with the number of its facts as its only metadata."""
    if number:
        return batch.replace_schema_metadata({_STAMP: str(number)})
    return batch.replace_schema_metadata() if batch.schema.metadata else batch


def stamp_of(batch: pa.RecordBatch) -> int:
    """Return the number of the facts that `stamped` put on `batch`, or 0 if it has none."""
    return int((batch.schema.metadata or {}).get(_STAMP, 0))


def with_class_names(batch: pa.RecordBatch, classes: Mapping[str, ClassNames] | None) -> pa.RecordBatch:
    """Return `batch` with the `classes` of a dataset's card, for the columns that have no facts yet."""
    if not classes:
        return batch
    texts = {column.name for column in batch.schema if column.type in (pa.string(), pa.large_string())}
    # Where the names are numbers themselves, a text is the name and not its index, as in `datasets`.
    facts: dict[str, Fact] = {
        column: fact
        for column, fact in classes.items()
        if not (column in texts and any(map(str.isdecimal, fact.names)))
    }
    return stamped(batch, number_of({**facts, **_FACTS_BY_NUMBER[stamp_of(batch)]}))


def renamed(number: int, pairs: Mapping[str, str]) -> int:
    """Return the number of the facts that are left when each new name in `pairs` is given to an old column."""
    facts = _FACTS_BY_NUMBER[number]
    return number_of({new: facts[old] for new, old in pairs.items() if old in facts})


def class_names_in(metadata: Mapping[bytes, bytes] | None) -> dict[str, ClassNames]:
    """Return the `ClassLabel` features in a file's metadata, also lists of them. Unreadable metadata says nothing."""
    try:
        features = json.loads((metadata or {}).get(_FEATURES, b"{}"))["info"]["features"]
        return {
            column: ClassNames(tuple(map(str, feature["names"])))
            for column, feature in zip(features, map(_item_feature, features.values()), strict=True)
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return {}


def _item_feature(feature: Any) -> Any:
    """Return the feature of a list's items, however `datasets` wrote the list. Any other feature stays as it is."""
    if isinstance(feature, list) and len(feature) == 1:
        return feature[0]
    is_list = isinstance(feature, dict) and feature.get("_type") in ("Sequence", "List", "LargeList")
    return feature.get("feature") if is_list else feature


def class_names_metadata(classes: Mapping[str, ClassNames], lists: Collection[str] = ()) -> dict[bytes, bytes]:
    """Return the metadata from which `class_names_in`, and `datasets` too, read `classes`.

    The columns in `lists` have a list of labels in each row.
    """
    labels = {column: {"names": fact.names, "_type": "ClassLabel"} for column, fact in classes.items()}
    features = {
        column: {"feature": label, "_type": "Sequence"} if column in lists else label
        for column, label in labels.items()
    }
    return {_FEATURES: json.dumps({"info": {"features": features}}).encode()}
