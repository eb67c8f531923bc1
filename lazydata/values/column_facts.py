"""What a file says about the meaning of a column's numbers: the names of classes, or the tokenizer of ids.

Rows of different files meet in one batch, so each row carries the facts of its own. A format `stamps` them on its
batches, the order moves them into each row's origin as one number, and a task is handed that number for each row.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


class ClassNames(NamedTuple):
    """The number `i` in the column stands for `names[i]`."""

    names: tuple[str, ...]
    is_doubtful: bool = False
    """Whether a user's code may have given the number another meaning."""


class StoreTokenizer(NamedTuple):
    """The tokenizer that wrote a token store. The last two fields are missing from stores of release 0.1."""

    fingerprint: str
    size: int
    base_digest: str | None = None
    """The `Tokenizer.base_digest` of all its tokens but `last_tokens`."""
    last_tokens: tuple[str, ...] = ()
    """The added tokens at the end of its vocabulary."""


Fact = ClassNames | StoreTokenizer
Facts = Mapping[str, Fact]
"""By the name of the column."""
FactNumbers = NDArray[np.uint64]
"""The `number_of` the facts of each row."""

_STAMP = b"lazydata.facts"
_FEATURES = b"huggingface"  # Under this key `datasets` describes the columns of a Parquet or Arrow file.
_FACTS_BY_NUMBER: dict[int, Facts] = {0: {}}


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
    return int((batch.schema.metadata or {}).get(_STAMP, 0))


def renamed(number: int, pairs: Mapping[str, str]) -> int:
    """Return the number of the facts that are left when each new name in `pairs` is given to an old column."""
    facts = _FACTS_BY_NUMBER[number]
    return number_of({new: facts[old] for new, old in pairs.items() if old in facts})


def class_names_in(metadata: Mapping[bytes, bytes] | None) -> dict[str, ClassNames]:
    """Return the `ClassLabel` features in a file's metadata. Metadata that cannot be read says nothing."""
    try:
        features = json.loads((metadata or {}).get(_FEATURES, b"{}"))["info"]["features"]
        return {
            column: ClassNames(tuple(map(str, feature["names"])))
            for column, feature in features.items()
            if isinstance(feature, dict) and feature.get("_type") == "ClassLabel" and feature.get("names")
        }
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        return {}


def class_names_metadata(classes: Mapping[str, ClassNames]) -> dict[bytes, bytes]:
    """Return the metadata from which `class_names_in`, and `datasets` too, read `classes`."""
    features = {column: {"names": fact.names, "_type": "ClassLabel"} for column, fact in classes.items()}
    return {_FEATURES: json.dumps({"info": {"features": features}}).encode()}
