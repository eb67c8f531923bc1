"""Gives batches from different places one schema: types widen, and missing columns are null."""

from collections.abc import Sequence
from contextlib import suppress

import pyarrow as pa

from lazydata.base.buffers import REFUSALS
from lazydata.base.errors import LazyDataError
from lazydata.base.values.json_text import JSON, NOT_CONVERTIBLE, json_column

TEXT_COLUMNS = {
    *("text", "question", "context", "instruction", "input", "output"),
    *("prompt", "completion", "chosen", "rejected"),
}
CONTENT_COLUMNS = {
    *TEXT_COLUMNS,
    "messages",
    "conversations",
    "conversation",
    "answers",
    "label",
    "labels",
    "input_ids",
}
"""The columns that tasks read by default. Any other may be metadata, whose values need not be of one kind."""
TEXT_OR_IDS = pa.struct({"text": pa.large_string(), "ids": pa.large_list(pa.int64())})
"""The type of a column where rows of raw text and of token files meet. Each row has one of the two fields."""


def of_one_schema(batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Return `batches`, converted where needed so that all have the same schema."""
    if all(batch.schema == batches[0].schema for batch in batches):
        return batches
    schema = common_schema(batches)
    return [conformed(batch, schema) for batch in batches]


def common_schema(batches: Sequence[pa.RecordBatch], known: pa.Schema | None = None) -> pa.Schema:
    """Return a schema that holds `batches`, and whatever the schema `known` holds."""
    schemas = [known or pa.schema([]), *(batch.schema for batch in batches)]
    with suppress(*REFUSALS):
        return pa.unify_schemas(schemas, promote_options="permissive")
    types: dict[str, list[pa.DataType]] = {field.name: [field.type] for field in schemas[0]}
    for batch in batches:
        for name, column in zip(batch.schema.names, batch.columns, strict=True):
            # Writers give a column without values any type: pandas makes it double.
            types.setdefault(name, []).append(pa.null() if column.null_count == len(column) else column.type)
    return pa.schema({name: _common_type(name, column_types) for name, column_types in types.items()})


def _common_type(name: str, types: list[pa.DataType]) -> pa.DataType:
    try:
        return pa.unify_schemas([pa.schema({name: kind}) for kind in types], promote_options="permissive").types[0]
    except REFUSALS as error:
        if name in ("text", "input_ids") and all(
            kind in (pa.null(), TEXT_OR_IDS) or _field_for(kind) for kind in types
        ):
            return TEXT_OR_IDS
        if (
            name not in CONTENT_COLUMNS
            or JSON in types
            or all(pa.types.is_list(kind) or kind == pa.null() for kind in types)
        ):
            return JSON
        raise _disagreement_error(error) from error


def _field_for(kind: pa.DataType) -> str | None:
    """Return the field of `TEXT_OR_IDS` that takes values of this type, if either does."""
    if pa.types.is_large_list(kind) and pa.types.is_integer(kind.value_type):
        return "ids"
    return "text" if kind == pa.large_string() else None


def conformed(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Return `batch` converted to `schema`, with nulls for the columns that it lacks."""

    def column(name: str, kind: pa.DataType) -> pa.Array:
        if name not in present or batch[name].null_count == len(batch):
            return pa.nulls(len(batch), kind)
        if kind == TEXT_OR_IDS and (filled := _field_for(batch[name].type)):
            fields = [
                batch[name].cast(field.type) if field.name == filled else pa.nulls(len(batch), field.type)
                for field in kind
            ]
            return pa.StructArray.from_arrays(fields, fields=list(kind))
        return json_column(batch[name].to_pylist()) if kind == JSON != batch[name].type else batch[name].cast(kind)

    present = set(batch.schema.names)
    try:
        return pa.RecordBatch.from_arrays(list(map(column, schema.names, schema.types)), schema.names)
    except NOT_CONVERTIBLE as error:
        raise _disagreement_error(error) from error


def _disagreement_error(error: Exception) -> LazyDataError:
    return LazyDataError(
        f"rows of one stream disagree on a column's type ({error}); name only the columns you need with "
        "ld.source(..., columns=[...]), convert it with .map, or for JSON files name it in json_columns=[...]"
    )
