import json
from contextlib import closing

import datasets
import pyarrow as pa
import pyarrow.csv
import pytest

from lazydata.base.rows import BlockSizes
from lazydata.sources.base.session import KB, Session
from lazydata.sources.formats.tfrecord.writer import write_tfrecord
from lazydata.sources.source import make_source
from lazydata.sources.survey import survey
from reading import read, rows_of, write
from standin_hub import StandinHub
from test_sources_formats import as_arrow
from test_sources_squad import document

SMALL = BlockSizes(stream_bytes=512 * KB, tfrecord_bytes=512 * KB, squad_rows=7, dataset_rows=100)
TABLE = pa.table({"text": [f"row {number} " * 100 for number in range(3000)]})
WRITERS = {
    "a.jsonl": lambda path: write(path, TABLE.to_pylist()),
    "a.txt": lambda path: path.write_text("\n".join(TABLE["text"].to_pylist())),
    "a.csv": lambda path: pyarrow.csv.write_csv(TABLE, path),
    "a.arrow": lambda path: path.write_bytes(as_arrow(TABLE)),
    "a.tfrecord": lambda path: write_tfrecord(path, TABLE.to_batches()),
    "squad.json": lambda path: path.write_text(json.dumps(document())),
}


def assert_only_the_blocks_differ(what):
    with closing(Session()) as usual, closing(Session(block_sizes=SMALL)) as small:
        whole, divided = make_source(what).open(usual, None), make_source(what).open(small, None)
        assert len(divided.blocks(0)) > len(whole.blocks(0))
        assert rows_of(divided) == rows_of(whole)
        first_block = sum(map(len, divided.read(0, 0, slice(None))))
        assert divided.locate(0, 1, 2) == whole.locate(0, 0, first_block + 2)


@pytest.mark.parametrize("name", WRITERS)
def test_smaller_blocks_of_a_file_give_the_same_rows_and_places(tmp_path, name):
    WRITERS[name](tmp_path / name)
    assert_only_the_blocks_differ(tmp_path / name)
    with StandinHub() as hub:
        assert_only_the_blocks_differ(hub.add_file(tmp_path / name))


def test_smaller_blocks_of_a_dataset_give_the_same_rows_and_places():
    assert_only_the_blocks_differ(datasets.Dataset(TABLE))


@pytest.mark.parametrize("name", ["a.jsonl", "a.tfrecord"])
def test_a_column_is_looked_for_beyond_a_small_first_block(tmp_path, name):
    late = TABLE.append_column("late", pa.array([None] * 2999 + [1]))
    if name == "a.jsonl":
        write(tmp_path / name, [*TABLE[:-1].to_pylist(), {"late": 1}])
    else:
        write_tfrecord(tmp_path / name, late.to_batches())
    assert read(tmp_path / name, columns=["late"], sizes=SMALL) == read(tmp_path / name, columns=["late"])


def test_a_survey_counts_and_scales_by_the_given_blocks(tmp_path):
    found = survey(make_source(write(tmp_path / "a.jsonl", TABLE.to_pylist())), None, 600 * KB, SMALL)
    assert found.blocks == -(-found.stored_bytes // SMALL.stream_bytes)
    assert not found.counted and found.rows == pytest.approx(len(TABLE), rel=0.1)
