"""Nested SQuAD JSON, flattened to one row for each question, as the Hub has it."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lazydata.base.buffers import REFUSALS
from lazydata.sources.base.files import shown
from lazydata.sources.base.session import KB, MB
from lazydata.sources.formats.block_file import BlockFile
from lazydata.sources.formats.columns import require
from lazydata.sources.formats.damage import Damage
from lazydata.sources.formats.lines import NOT_UTF8
from lazydata.sources.transport.handle import Handle

MAX_BYTES = 256 * MB
COLUMNS = ("id", "title", "context", "question", "answers")


def _objects(**fields: pa.DataType) -> pa.DataType:
    return pa.list_(pa.struct(fields))


_ANSWERS = _objects(text=pa.string(), answer_start=pa.int32())
_QUESTIONS = _objects(id=pa.string(), question=pa.string(), answers=_ANSWERS, is_impossible=pa.bool_())
_PARAGRAPHS = _objects(context=pa.string(), qas=_QUESTIONS)
_DOCUMENT = pa.struct({"data": _objects(title=pa.string(), paragraphs=_PARAGRAPHS)})
_OPTIONAL = ("title", "answers", "is_impossible")

# Inside a JSON string a quote has a backslash before it, so these keys cannot be part of a row's text.
_HEAD = re.compile(
    rb'\s*\{(?>.*?"data"\s*:\s*\[\s*\{)(?>.*?"paragraphs"\s*:\s*\[).*?"(?:context|qas)"\s*:',
    re.DOTALL,
)
_FILLED = re.compile(r"\S")
SECOND_ROW = re.compile(rb"\}\s*\{\s*\"[^\"]*\"\s*:")


def is_squad(head: bytes) -> bool:
    """Return whether the first bytes of a JSON file are those of nested questions."""
    return b'"paragraphs"' in head and bool(_HEAD.match(head)) and not SECOND_ROW.search(head)


class SquadFile(BlockFile):
    """The whole file, parsed at once. A title or context is held once, however many questions share it."""

    _expansion = 3

    def __init__(self, handle: Handle, columns: Sequence[str] | None) -> None:
        require(columns, COLUMNS)
        self._handle = handle
        self._columns = list(dict.fromkeys(columns or COLUMNS))
        articles = _parse(read_whole(handle, "nested SQuAD JSON"), shown(handle.file.location))
        paragraphs, self._article_of = _children(articles.field("paragraphs"))
        questions, self._paragraph_of = _children(paragraphs.field("qas"))
        self._titles = articles.field("title").fill_null("")
        self._contexts = paragraphs.field("context")
        self._question_columns = {"id": questions.field("id"), "question": questions.field("question")}
        self._question_columns["answers"] = _answers(questions)
        self._block_rows = rows = handle.session.block_sizes.squad_rows
        self.blocks: list[int] = [min(rows, len(questions) - start) for start in range(0, len(questions), rows)]
        self.nbytes = 4 * KB + articles.get_total_buffer_size() + self._article_of.nbytes + self._paragraph_of.nbytes

    def decode(self, block: int) -> Iterator[pa.RecordBatch]:
        first, count = block * self._block_rows, self.blocks[block]
        sizes = pc.binary_length(self._contexts).take(self._paragraph_of[first : first + count])
        rows = max(1, self._handle.batch_bytes * count // max(pc.sum(sizes).as_py(), 1))
        for start in range(first, first + count, rows):
            span = slice(start, min(start + rows, first + count))
            paragraphs = self._paragraph_of[span]
            arrays = {name: array[span] for name, array in self._question_columns.items()}
            arrays["context"] = self._contexts.take(paragraphs)
            arrays["title"] = self._titles.take(self._article_of.take(paragraphs))
            yield pa.RecordBatch.from_arrays([arrays[name] for name in self._columns], self._columns)

    def decoder_bytes(self, block: int) -> int:
        return self._handle.batch_bytes

    def locate(self, block: int, row: int) -> str:
        paragraph, question = _parent_and_place(self._paragraph_of, block * self._block_rows + row)
        article, paragraph = _parent_and_place(self._article_of, paragraph)
        return f"data[{article}].paragraphs[{paragraph}].qas[{question}]"


def read_whole(handle: Handle, what: str) -> bytes:
    """Return all the decompressed bytes of a file, or refuse one that is too large. `what` names its layout."""
    parts, size = [], 0
    with handle.inflate([(0, handle.file.size)]) as stream:
        while max(size, handle.file.size) <= MAX_BYTES:
            handle.session.check()
            parts.append(stream.read(8 * MB))
            size += len(parts[-1])
            if not parts[-1]:
                return b"".join(parts)
    raise Damage(
        f"{shown(handle.file.location)} holds over {MAX_BYTES // MB} MB of {what}, which can only be "
        "parsed whole; split it into smaller files, or convert it to JSON Lines or Parquet"
    )


def _parse(text: bytes, file: str) -> pa.StructArray:
    """Return the articles, with every required field present."""
    try:
        # Arrow's own JSON parser refuses a single object of several megabytes.
        return (
            _convert_document(_add_missing_levels(_values(text.decode().removeprefix("\ufeff"))))
            .field("data")
            .flatten()
        )
    except UnicodeDecodeError as error:
        raise Damage(f"{file}, byte {error.start}: {NOT_UTF8}") from None
    except json.JSONDecodeError as error:
        raise Damage(
            f"{file}, line {error.lineno}, column {error.colno}: not valid JSON ({error.msg}); correct it, or "
            "replace the file if it is cut short"
        ) from None
    except (ValueError, RecursionError) as error:
        raise Damage(f"{file}: {error}; correct the file so that it has SQuAD's layout") from None


def _values(text: str) -> Any:
    """Return the JSON value of a file, or a list of them if it has several."""
    decoder, end = json.JSONDecoder(parse_float=_parse_float), 0
    values: list[Any] = []
    while (start := _FILLED.search(text, end)) or not values:
        value, end = decoder.raw_decode(text, start.start() if start else 0)
        values.append(value)
    return values if len(values) > 1 else values[0]


def _add_missing_levels(document: Any) -> Any:
    """Return `document` in SQuAD's full layout.

    Some files leave out the object around the articles, or the articles around the paragraphs.
    """
    if isinstance(document, dict) and "data" not in document and document.keys() & {"paragraphs", "qas"}:
        document = [document]
    items = document.get("data") if isinstance(document, dict) else document
    if not isinstance(items, list):
        return document
    is_paragraph = [isinstance(item, dict) and "qas" in item for item in items]
    return {
        "data": [
            {"title": item.get("title"), "paragraphs": [item]} if alone else item
            for item, alone in zip(items, is_paragraph, strict=True)
        ]
    }


def _parse_float(number: str) -> int | str:
    """Return a whole number as an int and any other as text, since Arrow would silently round a start of 1.5."""
    return int(float(number)) if float(number).is_integer() else number


def _convert_document(document: Any) -> pa.StructArray:
    with contextlib.suppress(*REFUSALS, OverflowError, TypeError, ValueError):
        if _is_complete(converted := pa.array([document], _DOCUMENT)):
            return converted
    # Arrow names no place, and also refuses ids that are numbers.
    return pa.array([_check_value(document, _DOCUMENT, "")], _DOCUMENT)


def _is_complete(values: pa.Array, *, optional: bool = False) -> bool:
    if values.null_count and not optional:
        return False
    if pa.types.is_struct(values.type):
        return all(_is_complete(values.field(field.name), optional=field.name in _OPTIONAL) for field in values.type)
    return not pa.types.is_list(values.type) or _is_complete(values.flatten())


def _check_value(value: Any, kind: pa.DataType, path: str) -> Any:
    """Return the part of a JSON value that `kind` describes. Raises `ValueError` with the path of the first misfit."""
    key = path.rpartition(".")[2]
    if value is None and key in _OPTIONAL:
        return None
    if pa.types.is_struct(kind):
        wanted = "an object"
        if isinstance(value, dict):
            return {
                field.name: _check_value(value.get(field.name), field.type, f"{path}.{field.name}".lstrip("."))
                for field in kind
            }
    elif pa.types.is_list(kind):
        wanted = "a list"
        if isinstance(value, list):
            return [_check_value(item, kind.value_type, f"{path}[{index}]") for index, item in enumerate(value)]
    elif pa.types.is_string(kind):
        wanted = "Unicode text"
        if key == "id" and type(value) is int:
            return str(value)
        if isinstance(value, str) and not re.search("[\ud800-\udfff]", value):
            return value
    elif pa.types.is_boolean(kind):
        wanted = "true or false"
        if value in (True, False):
            return bool(value)
    else:
        wanted = "a 32-bit integer"
        value = int(value) if isinstance(value, str) and re.fullmatch("[0-9]{1,10}", value) else value
        if type(value) is int and -(2**31) <= value < 2**31:
            return value
    actual = "missing" if value is None else ascii(value)[:60]
    raise ValueError(f"{path or 'the top level'} should be {wanted} but is {actual}")


def _children(lists: pa.ListArray) -> tuple[pa.StructArray, pa.Int64Array]:
    """Return the items of all the lists, and the index of the list that each came from."""
    return lists.flatten(), pc.list_parent_indices(lists)


def _answers(questions: pa.StructArray) -> pa.StructArray:
    """Return each question's list of answers as a struct of two lists, both empty if it is marked impossible."""
    nothing = pa.scalar([], _ANSWERS)
    lists = pc.if_else(questions.field("is_impossible").fill_null(False), nothing, questions.field("answers"))
    lists = lists.fill_null(nothing)
    names = ["text", "answer_start"]
    fields = [pa.ListArray.from_arrays(lists.offsets, lists.values.field(name)) for name in names]
    return pa.StructArray.from_arrays(fields, names)


def _parent_and_place(parents: pa.Int64Array, index: int) -> tuple[int, int]:
    """Return the index of an item's parent, and the item's place among that parent's children."""
    parent = parents[index].as_py()
    return parent, index - int(np.searchsorted(parents, parent))
