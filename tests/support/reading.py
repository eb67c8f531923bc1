"""Writing a few rows, and reading a source back without a loader."""

import json
from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq

from lazydata.base.rows import BlockSizes
from lazydata.base.values.json_text import dicts_of
from lazydata.sources.base.session import Session
from lazydata.sources.source import make_source

ALL = slice(0, None)
ROWS = [{"id": i, "text": f"বাক্য {i}। " * (i % 17)} for i in range(500)]


def rows_of(reader, rows=ALL):
    found = []
    for file in range(reader.file_count):
        for block in range(len(reader.blocks(file))):
            reader.prefetch_blocks([(file, block)], 1)
            for batch in reader.read(file, block, rows):
                assert len(batch)
                assert not {pa.string(), pa.string_view()} & set(batch.schema.types)
                found += dicts_of(batch)
    return found


def read(what, *arguments, only=None, batch_bytes=None, sizes=BlockSizes(), **options):
    with closing(Session(block_sizes=sizes)) as session:
        session.batch_bytes = batch_bytes or session.batch_bytes
        return rows_of(make_source(what, *arguments, **options).open(session, only))


def force_block_sizes(monkeypatch, sizes):
    """For a loader, which makes its own session."""
    create = Session.__init__
    monkeypatch.setattr(Session, "__init__", lambda self, **options: create(self, **options | {"block_sizes": sizes}))


def write(path, rows=ROWS, group=100):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=group)
    else:
        with pa.output_stream(path) as stream:
            stream.write("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode())
    return path
