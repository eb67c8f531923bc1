"""Writes one epoch of a stream to disk: its rows, its text as a token store, or its instances."""

import json
import os
import tempfile
import uuid
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.lib import format as npy
from numpy.typing import NDArray

from lazydata.base.buffers import list_array, ragged
from lazydata.base.errors import LazyDataError
from lazydata.base.rng import Keys
from lazydata.base.values.column_facts import ClassNames, class_names_metadata, rows_by_facts
from lazydata.base.values.json_text import dicts_of, typed
from lazydata.base.values.schemas import common_schema, conformed
from lazydata.order.chunk import FACTS, Chunk
from lazydata.order.lane import counts_under
from lazydata.plan.build import tasks_of
from lazydata.plan.one_epoch import one_epoch
from lazydata.sources.base.files import is_url, shown
from lazydata.sources.base.names import COMPRESSIONS, IDS_ENDING, format_of
from lazydata.sources.base.session import MB
from lazydata.sources.formats.tfrecord.writer import write_tfrecord
from lazydata.sources.formats.token_store import COLUMN, VERSION, TokenStore, index_of, writer_arrays
from lazydata.stream import Stream
from lazydata.tasks.isolation import BATCH_KEYS
from lazydata.tasks.parts.stored_ids import record_of
from lazydata.tasks.parts.token_columns import count_rows
from lazydata.tasks.task import Task, text_column
from lazydata.text.chinese import SUFFIX_CHARACTERS, Words, word_finder
from lazydata.text.encoder import Encoder
from lazydata.text.vocabulary import Vocabulary

__all__ = ["Exported", "TokenStore", "export_instances", "export_rows", "export_tokens", "write_tfrecord"]

_FILE_NAMES = {"tokens": "tokens" + IDS_ENDING, "parquet": "instances.parquet", "tfrecord": "instances.tfrecord"}
_FILE_NAMES |= {"jsonl": "rows.jsonl"}
_NPY_HEADER_BYTES = 128  # NumPy pads the header of a flat array to this, whatever its length.
_ROW_GROUP_BYTES = 16 * MB


@dataclass
class Exported:
    """What an export has written. `path` is for `ld.source`, and `tokens` leaves out padding."""

    path: Path
    rows: int = 0
    tokens: int = 0
    dropped: dict[str, int] = field(default_factory=dict)


Progress = Callable[[Exported], object]


def export_tokens(
    rows: Stream,
    tokenizer: Any,
    out: str | os.PathLike[str],
    *,
    text: str = "text",
    words: str | Words | None = None,
    progress: Progress | None = None,
) -> Exported:
    """Tokenize column `text` of one epoch of `rows` into a token store. Rows without tokens are dropped and counted.

    `out` is a file named `*_ids.npy`, or else a folder that gets `tokens_ids.npy`. With `words` ("jieba", or a function
    from a text to its words), a Chinese character that continues a word is stored as its suffix id.
    """
    if not isinstance(rows, Stream) or tasks_of(rows._plan):
        raise LazyDataError("export_tokens needs a stream of rows, such as ld.source(...); leave out .build")
    done = Exported(_target(out, "tokens"))
    with _publishing(Path(index_of(str(done.path))), done.path) as (index, ids):
        task = _StoredIds(tokenizer, text, words)
        with (
            one_epoch(rows.build(task)._plan) as (runtime, chunks),
            ids.open("wb") as flat,
            tempfile.TemporaryFile(dir=ids.parent) as lens,
        ):
            flat.seek(_NPY_HEADER_BYTES)
            for chunk in chunks:
                values, bounds = ragged(chunk.data[COLUMN])
                flat.write(values.astype(task.dtype).data)
                lens.write(np.diff(bounds).astype(np.int32).data)
                done.rows, done.tokens = done.rows + len(chunk), done.tokens + len(values)
                if progress:
                    progress(done)
            done.dropped = counts_under("dropped.", +runtime.counts())
            if not done.rows:
                raise LazyDataError(f"there is nothing to export (dropped: {done.dropped}); check the source's text")
            flat.seek(0)
            npy.write_array_header_1_0(flat, {"descr": task.dtype.str, "fortran_order": False, "shape": (done.tokens,)})
            assert flat.tell() == _NPY_HEADER_BYTES
            lens.flush()
            with index.open("wb") as file:
                np.savez(file, lens=np.memmap(lens, np.int32, "r"), format_version=VERSION, **task.origin)
    return done


def export_instances(
    stream: Stream,
    out: str | os.PathLike[str],
    *,
    to: str = "parquet",
    batch_size: int = 256,
    seed: int = 0,
    progress: Progress | None = None,
) -> Exported:
    """Write `stream.batches(batch_size, seed=seed, epochs=1)` with a row for each instance, padded and masked.

    `to` is "parquet" or "tfrecord". `out` is a file with that extension, or else a folder that gets `instances.<to>`.
    """
    if to not in ("parquet", "tfrecord"):
        raise LazyDataError(f"to={to!r} is not known; pass 'parquet' or 'tfrecord', or call export_tokens")
    if not isinstance(stream, Stream) or not tasks_of(stream._plan):
        raise LazyDataError("there are no instances to export; call .build(task), or give the recipe a task")
    done = Exported(_target(out, to))

    def batches() -> Generator[pa.RecordBatch, None, None]:
        with Stream(stream._plan).batches(batch_size, seed=seed, epochs=1, rank=0, world_size=1) as loader:
            for values in loader:
                yield (batch := _record_batch(values))
                done.rows, done.tokens = done.rows + len(batch), loader.stats()["tokens"]
                if progress:
                    progress(done)
            done.dropped = loader.stats()["dropped"]

    with _publishing(done.path) as (partial,), closing(batches()) as made:
        if to == "parquet":
            _write_parquet(partial, made, _ROW_GROUP_BYTES)
        else:
            write_tfrecord(partial, made)
    return done


def export_rows(rows: Stream, out: str | os.PathLike[str], *, progress: Progress | None = None) -> Exported:
    """Write the rows of `iter(rows)` to the file `out`: Parquet, or JSON Lines that may be compressed, by its name."""
    if not isinstance(rows, Stream) or tasks_of(rows._plan):
        raise LazyDataError("export_rows needs a stream of rows; leave out .build (task:), or export instances")
    if (format := format_of(os.fspath(out))) not in ("parquet", "jsonl"):
        raise LazyDataError(f"{shown(os.fspath(out))} tells no format; name a file such as rows.parquet or rows.jsonl")
    done = Exported(_target(out, format))
    classes = _ClassesSeen()

    def batches() -> Generator[pa.RecordBatch, None, None]:
        with one_epoch(rows._plan) as (runtime, chunks):
            for chunk in chunks:
                classes.add(chunk)
                yield chunk.data
                done.rows += len(chunk)
                if progress:
                    progress(done)
            done.dropped = counts_under("dropped.", +runtime.counts())
        if not done.rows:
            raise LazyDataError(f"there is nothing to export (dropped: {done.dropped}); check any filter")

    with _publishing(done.path) as (partial,), closing(batches()) as made:
        if format == "parquet":  # Small row groups shuffle well.
            _write_parquet(partial, made, _ROW_GROUP_BYTES // 8, lambda: classes.metadata(done.rows))
        else:
            _write_json_lines(partial, made)
    return done


class _ClassesSeen:
    """The class names of the exported rows. A file can hold one list of them for each column."""

    def __init__(self) -> None:
        self._names: dict[str, ClassNames] = {}
        self._rows: Counter[str] = Counter()
        self._lists: set[str] = set()

    def add(self, rows: Chunk) -> None:
        for facts, indices in rows_by_facts(rows.origins[:, FACTS]):
            for column, fact in facts.items():
                if not isinstance(fact, ClassNames) or fact.is_doubtful or column not in rows.data.schema.names:
                    continue
                if (first := self._names.setdefault(column, fact)) != fact:
                    raise LazyDataError(
                        f"the numbers in column {column!r} stand for {list(first.names)!r:.200} in some rows and for "
                        f"{list(fact.names)!r:.200} in others; map them to their names, or export each source by itself"
                    )
                self._rows[column] += len(indices)
                if pa.types.is_nested(typed(rows.data[column]).type):
                    self._lists.add(column)

    def metadata(self, rows: int) -> dict[bytes, bytes]:
        """Return a file's metadata, with the names that hold for all of its `rows`."""
        classes = {column: names for column, names in self._names.items() if self._rows[column] == rows}
        return class_names_metadata(classes, self._lists) if classes else {}


class _StoredIds(Task):
    """Turns text into the rows of a token store. It is a task so that its faults name their source, file and row."""

    def __init__(self, tokenizer: Any, text: str, words: str | Words | None) -> None:
        self.columns = (text,)
        self._find_words = None if words is None else word_finder(words)
        self._encoder = Encoder(tokenizer)
        tokenizer = self._encoder.tokenizer
        size = Vocabulary(tokenizer).size
        self.origin = writer_arrays(record_of(tokenizer))
        self._continuing = np.arange(size, dtype=np.int32)  # What stands for each id inside a word.
        if words is not None:
            ids = tokenizer.ids_by_piece()
            marks = {ids[chr(code)]: size + place for place, code in enumerate(SUFFIX_CHARACTERS) if chr(code) in ids}
            if not marks:
                raise LazyDataError(
                    "word marks need a tokenizer with a token for each Chinese character, and this one has none; "
                    "use one like BERT's, or leave out words"
                )
            self._continuing[list(marks)] = list(marks.values())
        self.dtype = np.dtype(np.uint16 if self._continuing.max() < 1 << 16 else np.int32)

    def prepare(self) -> None:
        self._encoder.prepare()

    def build(self, rows: pa.RecordBatch, keys: Keys, counts: Counter[str]) -> tuple[pa.RecordBatch, NDArray[np.int64]]:
        texts = text_column(rows, self.columns[0])
        tokens = self._encoder.tokenize(texts, spans=self._find_words is not None)
        ids = tokens.ids
        if self._find_words is not None:
            ids = np.where(self._find_words(texts, tokens), self._continuing[ids], ids)
        filled = count_rows(rows, self.columns[0], tokens.bounds, counts)
        return pa.record_batch({COLUMN: list_array(ids, np.append(tokens.bounds[filled], len(ids)))}), filled


def _target(out: str | os.PathLike[str], format: str) -> Path:
    """Return the file to write, given a file or a folder, or refuse a name that does not suit the format."""
    if is_url(os.fspath(out)):
        raise LazyDataError(f"cannot write to {shown(os.fspath(out))}; export to a local path and upload the result")
    path = Path(os.path.expanduser(out))
    named = None if os.path.isdir(path) else format_of(path.name)
    if named is None:
        return path / _FILE_NAMES[format]
    suffix = path.suffix.lower()
    if named != format or (suffix in COMPRESSIONS and (format == "parquet" or suffix in (".zlib", ".xz", ".zip"))):
        raise LazyDataError(
            f"{shown(str(path))} is no name for {format}; name a folder, or a file such as {_FILE_NAMES[format]}"
        )
    return path


@contextmanager
def _publishing(*targets: Path) -> Iterator[list[Path]]:
    """Yield hidden files to write, which take the names of `targets`, in order, once all are complete and on disk."""

    def refuse_existing() -> None:
        for target in filter(os.path.lexists, targets):
            raise LazyDataError(f"{shown(str(target))} exists already; remove it or export to another place")

    refuse_existing()
    # Only the last suffix stays, for it chooses the compression.
    partials = [target.with_name(f".partial-{uuid.uuid4().hex}{target.suffix}") for target in targets]
    try:
        targets[0].parent.mkdir(parents=True, exist_ok=True)
        yield partials
        for partial in partials:
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
        refuse_existing()
        for partial, target in zip(partials, targets, strict=True):
            partial.rename(target)
    except OSError as error:
        raise LazyDataError(
            f"cannot write {shown(str(targets[-1]))}: {error.strerror or error}; "
            "name a folder that has room and that you may write to"
        ) from error
    finally:
        for partial in partials:
            with suppress(OSError):
                partial.unlink()


def _record_batch(values: dict[str, Any]) -> pa.RecordBatch:
    count = len(next(iter(values.values())))
    return pa.record_batch({name: _column(column, count) for name, column in values.items() if name not in BATCH_KEYS})


def _column(values: Any, count: int) -> pa.Array:
    """Return one value of a batch as an Arrow column of `count` rows."""
    if isinstance(values, str):  # The name of a batch's task.
        return pa.repeat(values, count)
    if isinstance(values, list):
        return pa.array(values)
    array = values.numpy()
    return pa.array(array) if array.ndim == 1 else list_array(array.ravel(), np.arange(count + 1) * array.shape[1])


def _write_json_lines(path: Path, batches: Iterable[pa.RecordBatch]) -> None:
    def as_text(value: Any) -> str:
        if isinstance(value, bytes):
            raise LazyDataError("JSON cannot hold bytes; remove that column, or export to Parquet")
        return value.isoformat() if hasattr(value, "isoformat") else str(value)

    encode = json.JSONEncoder(ensure_ascii=False, default=as_text).encode
    with pa.output_stream(str(path), COMPRESSIONS.get(path.suffix.lower())) as file:
        for batch in batches:
            file.write("".join(f"{encode(row)}\n" for row in dicts_of(batch)).encode())


def _write_parquet(
    path: Path, batches: Iterable[pa.RecordBatch], group_bytes: int, metadata: Callable[[], dict[bytes, bytes]] = dict
) -> None:
    """Write the batches to one Parquet file, which is written again if a later row needs a wider schema.

    `metadata` is called once `batches` have ended.
    """
    with ExitStack() as stack:
        writer = None
        for group in filter(None, _row_groups(batches, group_bytes)):
            schema = common_schema(group, writer and writer.schema)
            if writer is None or schema != writer.schema:
                stack.close()
                earlier = stack.enter_context(tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-"))
                before = writer and path.rename(Path(earlier, path.name))
                writer = stack.enter_context(
                    pq.ParquetWriter(path, schema, compression="zstd", write_page_checksum=True)
                )
                if before:
                    with pq.ParquetFile(before, arrow_extensions_enabled=True) as file:
                        for number in range(file.num_row_groups):
                            _write_group(writer, file.read_row_group(number).to_batches())
                    before.unlink()
            _write_group(writer, group)
        if writer:
            writer.add_key_value_metadata(metadata())


def _write_group(writer: pq.ParquetWriter, batches: list[pa.RecordBatch]) -> None:
    writer.write_table(pa.Table.from_batches([conformed(batch, writer.schema) for batch in batches]))


def _row_groups(batches: Iterable[pa.RecordBatch], group_bytes: int) -> Iterator[list[pa.RecordBatch]]:
    """Yield the batches in groups of about `group_bytes`. The last group may be empty."""
    group, size = [], 0
    for batch in batches:
        group.append(batch)
        if (size := size + batch.nbytes) >= group_bytes:
            yield group
            group, size = [], 0
    yield group
