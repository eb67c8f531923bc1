import json
import pickle
import shutil
from contextlib import closing

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tfrecord.reader import tfrecord_loader

import lazydata as ld
from corpus import assert_resumes_everywhere, ids, take
from lazydata.sources.base.session import Session
from lazydata.sources.source import make_source
from seqio_cache import write_metadata, write_numbers, write_split
from standin_hub import StandinHub

P3_FEATURES = {
    "inputs": ("int32", [None]),
    "inputs_pretokenized": ("string", []),
    "targets": ("int32", [None]),
    "targets_pretokenized": ("string", []),
}


def table_of(source):
    with closing(Session()) as session:
        reader = source.open(session, None)
        blocks = [(file, block) for file in range(reader.file_count) for block in range(len(reader.blocks(file)))]
        return pa.Table.from_batches([batch for at in blocks for batch in reader.read(*at, slice(0, None, 1))])


def read(what, **options):
    return table_of(make_source(what, **options))


def test_a_cache_has_the_columns_of_the_hubs_parquet(tmp_path):
    columns = {
        "answer_choices": pa.array([["হ্যাঁ", "no"], []], pa.list_(pa.string())),
        "idx": pa.array([[0, 0], [0, 1]], pa.list_(pa.int32())),
        "inputs": pa.array([[5, 32000], [7]], pa.list_(pa.int32())),
        "inputs_pretokenized": pa.array(["Is it?", ""]),
        "is_correct": pa.array([True, False]),
        "weight": pa.array([1.0, 0.5], pa.float32()),
    }
    features = {
        "weight": ("float32", []),
        "answer_choices": ("string", [None]),
        "idx": ("int32", [2]),
        "inputs": ("int32", [None]),
        "inputs_pretokenized": ("string", []),
        "is_correct": ("bool", []),
    }

    def stored(value):
        convert = {str: str.encode, bool: int, int: int, float: float}
        return [convert[type(item)](item) for item in (value if isinstance(value, list) else [value])]

    rows = pa.table(columns).to_pylist()
    records = [{"provenance/task": [b"x"]} | {name: stored(value) for name, value in row.items()} for row in rows]
    cached = read(write_split(tmp_path / "task", "validation", features, records), split="validation")
    (tmp_path / "hub").mkdir()
    pq.write_table(pa.table(columns), tmp_path / "hub" / "validation-00000-of-00001.parquet")
    script = """
        import json, sys
        from contextlib import closing
        from lazydata.sources.base.session import Session
        from lazydata.sources.source import make_source

        source = make_source("bigscience/P3", "rte_score_eval", split="validation")
        with closing(Session()) as session:
            [batch] = source.open(session, None).read(0, 0, slice(0, None, 1))
        print(json.dumps([source.count(), batch.to_pylist(), batch.schema.serialize().to_pybytes().hex()]))
    """
    with StandinHub() as hub:
        hub.add_repo("bigscience/P3", {"rte_score_eval": tmp_path / "hub"})
        count, hub_rows, schema = json.loads(hub.run(script))
    assert cached.to_pylist() == hub_rows == rows
    assert cached.schema == pa.ipc.read_schema(pa.py_buffer(bytes.fromhex(schema)))
    assert count == 2


def test_records_written_by_tensorflow(data, tmp_path):
    generated = data / "tfrecord" / "generated"
    expected = [json.loads(line) for line in (generated / "squad_t5.expected.jsonl").read_bytes().splitlines()]
    shutil.copy(generated / "squad_t5.tfrecord", tmp_path / "train.tfrecord-00000-of-00001")
    write_metadata(tmp_path, "train", P3_FEATURES, len(expected), 1)
    assert read(tmp_path).to_pylist() == expected


def test_seqios_own_caches_old_and_new(data):
    current, legacy = read(data / "seqio" / "cached_task"), read(data / "seqio" / "cached_plaintext_task")
    shards = sorted((data / "seqio" / "cached_task").glob("train.tfrecord*"))
    records = [record for shard in shards for record in tfrecord_loader(str(shard), None)]
    assert current["inputs"].to_pylist() == [record["inputs"].tolist() for record in records]
    assert current["targets_pretokenized"].to_pylist() == ["is a test", "was a test", "were tests"]
    assert legacy.equals(current)
    validation = read(data / "seqio" / "cached_task", split="validation")
    assert validation.schema.field("idx").type == pa.int64()
    assert len(validation) == make_source(data / "seqio" / "cached_task", split="validation").count()


@pytest.mark.parametrize(
    "shape", [[None], [3], [None, 3], [2, 2], [None, 2, 3], [None, None], [None, None, 2], [None, 2, None, None]]
)
def test_shapes_are_restored(tmp_path, shape):
    rng = np.random.default_rng(0)
    ragged = max((at for at, size in enumerate(shape) if size is None), default=0)

    def draw(depth, record):
        if depth == len(shape):
            record.setdefault("x", []).append(int(rng.integers(-99, 99)))
            return record["x"][-1]
        size = shape[depth] or int(rng.integers(4))
        if 0 < depth <= ragged:
            record.setdefault(f"_rl:{depth - 1}:x", []).append(size)
        return [draw(depth + 1, record) for _ in range(size)]

    records = [{"other": [1]} for _ in range(40)]
    expected = [draw(0, record) for record in records]
    write_split(tmp_path, "train", {"x": ("int16", shape)}, records, shards=20)
    assert read(tmp_path, columns={"x": "y"})["y"].to_pylist() == expected


@pytest.mark.parametrize(
    ("dtype", "shape", "good", "bad", "message"),
    [
        ("int32", [], {"x": [1]}, {"x": [1, 2]}, "declared shape"),
        ("int32", [], {"x": [1]}, {"y": [1]}, "declared shape"),
        ("int32", [2], {"x": [1, 2]}, {"x": [1]}, "declared shape"),
        ("int32", [None, 2], {"x": [1, 2]}, {"x": [1, 2, 3]}, "declared shape"),
        ("int32", [None, None], {"x": [1], "_rl:0:x": [1]}, {"x": [1], "_rl:0:x": [2]}, "declared shape"),
        ("int32", [None, None], {"x": [1], "_rl:0:x": [1]}, {"x": [1], "_rl:0:x": [2, -1]}, "holds -1"),
        ("int32", [None], {"x": [1]}, {"x": [2**31]}, "no int32"),
        ("int32", [None], {"y": [1]}, {"x": [b"a"]}, "declared as int32"),
        ("string", [], {"x": [b"a"]}, {"x": [b"\xff"]}, "UTF-8"),
        ("string", [None], {"x": [b"a"]}, {"x": [b"\xff"]}, "UTF-8"),
    ],
)
def test_a_record_that_does_not_fit_is_located(tmp_path, dtype, shape, good, bad, message):
    shard = write_split(tmp_path, "train", {"x": (dtype, shape)}, [good]) / "train.tfrecord-00000-of-00001"
    position = shard.stat().st_size
    write_split(tmp_path, "train", {"x": (dtype, shape)}, [good, bad, good])
    with pytest.raises(ld.LazyDataError, match=f"of-00001, byte {position}: .*{message}"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("COMPLETED", None, "no COMPLETED"),
        ("train.tfrecord-00001-of-00002", None, "lacks 'train.tfrecord-00001-of-00002'"),
        ("info.train.json", None, "lacks 'info.train.json'"),
        ("stats.train.json", None, "lacks 'stats.train.json'"),
        ("stats.train.json", "{}", "no examples in the split 'train'"),
        ("stats.train.json", '{"examples": "6"}', "not a number"),
        ("info.train.json", "{", "not JSON"),
        ("info.train.json", "[]", "not a JSON object"),
        ("info.train.json", "{}", "num_shards"),
        ("info.train.json", '{"num_shards": 2, "features": {"id": {"dtype": "int32"}}}', "'shape'"),
        ("info.train.json", '{"num_shards": 2, "features": {"id": {"dtype": "qint8", "shape": []}}}', "qint8"),
    ],
)
def test_a_damaged_cache_is_refused_when_it_is_read(tmp_path, name, content, message):
    path = write_numbers(tmp_path, shards=2) / name
    path.unlink() if content is None else path.write_text(content)
    source = make_source(tmp_path)
    with pytest.raises(ld.LazyDataError, match=message):
        table_of(source)


def test_only_the_declared_shards_of_the_exact_split_are_read(tmp_path):
    write_numbers(tmp_path, count=22, shards=11)
    for count, split in enumerate(["train", "train.v2", "train_eval", "dev [r1]"], 1):
        write_numbers(tmp_path, split, count=count)
    for count, split in enumerate(["train", "train.v2", "train_eval", "dev [r1]"], 1):
        assert read(tmp_path, split=split)["id"].to_pylist() == list(range(count))
    with pytest.raises(ld.LazyDataError, match=r"one of \['train', 'dev \[r1\]', 'train.v2', 'train_eval'\]"):
        read(tmp_path, split="validation")


def test_a_folder_of_tasks_and_an_unknown_column_are_refused(tmp_path):
    task = write_numbers(tmp_path / "a")
    with pytest.raises(ld.LazyDataError, match=r"\['a'\].*ld.mix"):
        read(tmp_path)
    with pytest.raises(ld.LazyDataError, match=r"no column 'text'; its columns are \['id'\]"):
        read(task, columns=["text"])
    assert read(task, format="tfrecord")["id"].to_pylist() == [[i] for i in range(6)]


def test_a_cache_in_a_store_is_read_after_pickling(tmp_path):
    store = fsspec.filesystem("memory")
    store.put(str(write_numbers(tmp_path, shards=2)), "/seqio-task", recursive=True)
    try:
        source = make_source("memory://seqio-task")
        assert source.count() == 6
        assert table_of(pickle.loads(pickle.dumps(source)))["id"].to_pylist() == list(range(6))
    finally:
        store.rm("/seqio-task", recursive=True)


def test_a_stream_gives_each_row_once_and_resumes(tmp_path):
    stream = ld.source(tmp_path / "task").shuffle(4, max_bytes=10**6)
    write_numbers(tmp_path / "task", count=12, shards=14)
    assert sorted(ids(take(stream.batches(3, epochs=1, lanes=2)))) == list(range(12))
    assert_resumes_everywhere(lambda: stream.batches(3, epochs=1, lanes=2))


def test_sources_count_their_rows_where_metadata_tells(tmp_path):
    import datasets

    assert make_source([write_numbers(tmp_path / "a", shards=3), write_numbers(tmp_path / "b")]).count() == 12
    for name in "xy":
        pq.write_table(pa.table({"id": range(7)}), tmp_path / f"{name}.parquet", row_group_size=3)
    assert make_source(tmp_path / "*.parquet").count() == 14
    (tmp_path / "z.jsonl").write_text('{"id": 1}\n')
    assert make_source([tmp_path / "x.parquet", tmp_path / "z.jsonl"]).count() is None
    dataset = datasets.Dataset.from_dict({"id": [1, 2, 3]})
    assert make_source(dataset).count() == 3
    assert make_source(dataset.to_iterable_dataset()).count() is None
