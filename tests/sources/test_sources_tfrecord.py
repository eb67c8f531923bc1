import gzip
import json
import random
import struct
import tracemalloc
import zlib

import numpy as np
import pyarrow as pa
import pytest
from google.protobuf.message import DecodeError
from tfrecord import example_pb2, reader
from tfrecord.writer import TFRecordWriter

import lazydata as ld
from corpus import assert_resumes_everywhere, take
from lazydata.base.rows import BlockSizes
from lazydata.sources.base.names import format_of
from lazydata.sources.base.session import Session
from lazydata.sources.formats.tfrecord.framing import masked_crc
from lazydata.sources.formats.tfrecord.writer import write_tfrecord
from lazydata.sources.source import make_source
from reading import force_block_sizes
from standin_hub import StandinHub

SMALL_BLOCK = 2048


@pytest.fixture
def small_blocks(monkeypatch):
    force_block_sizes(monkeypatch, BlockSizes(tfrecord_bytes=SMALL_BLOCK))


def header(length):
    packed = struct.pack("<Q", length)
    return packed + TFRecordWriter.masked_crc(packed)


def framed(payload):
    return header(len(payload)) + payload + TFRecordWriter.masked_crc(payload)


def example(**features):
    kinds = {int: "int", float: "float", bytes: "byte"}
    return TFRecordWriter.serialize_tf_example({name: (v, kinds[type(v[0])]) for name, v in features.items()})


def field(number, value):
    assert len(value) < 128
    return bytes([number << 3 | 2, len(value)]) + value


def entry(name, kind, values):
    return field(1, field(1, name) + field(2, field(kind, values)))


def store(path, payloads):
    path.write_bytes(b"".join(map(framed, payloads)))
    return path


def parsed(payload):
    """A record as protobuf reads it."""
    features = example_pb2.Example.FromString(bytes(payload)).features.feature
    kinds = {name: feature.WhichOneof("kind") for name, feature in features.items()}
    return {name: list(getattr(features[name], kind).value) for name, kind in kinds.items() if kind}


def reference(path):
    compression = "gzip" if path.suffix == ".gz" else None
    return [parsed(payload) for payload in reader.tfrecord_iterator(str(path), compression_type=compression)]


def batches(what, columns=None, *, blocks=None):
    """The batches of the chosen blocks of one file, read by a new reader."""
    session = Session()
    try:
        opened = make_source(str(what), columns=columns).open(session, None)
        chosen = range(len(opened.blocks(0))) if blocks is None else blocks
        return [batch for block in chosen for batch in opened.read(0, block, slice(0, None))]
    finally:
        session.close()


def rows(what, columns=None, **options):
    found = (row for batch in batches(what, columns, **options) for row in batch.to_pylist())
    return [{name: value for name, value in row.items() if value is not None} for row in found]


def test_checksums_equal_those_of_the_crc32c_package():
    data = random.Random(0).randbytes(100)
    for start in range(9):
        for stop in range(start, 100):
            found = masked_crc(np.frombuffer(data, np.uint8), start, stop)
            assert struct.pack("<I", found) == TFRecordWriter.masked_crc(data[start:stop])


@pytest.mark.parametrize("name", ["bert_squad_eval.tf_record", "tfx_penguin.tfrecord.gz", "tfx_taxi.tfrecord.gz"])
def test_real_files_read_as_protobuf_reads_them(data, name):
    expected = reference(data / "tfrecord" / name)
    assert expected and rows(data / "tfrecord" / name) == expected


@pytest.mark.parametrize("ending", ["", ".gz", ".zlib"])
def test_files_from_tensorflow_give_the_values_that_were_written(data, ending):
    folder = data / "tfrecord" / "generated"
    expected = [json.loads(line) for line in (folder / "squad_t5.expected.jsonl").read_bytes().splitlines()]
    expected = [{name: [v.encode()] if isinstance(v, str) else v for name, v in row.items()} for row in expected]
    assert rows(folder / f"squad_t5.tfrecord{ending}") == expected


def test_names_tell_the_format(tmp_path):
    for name in "a.tfrecords", "a.TF_RECORD", "train.tfrecord-00000-of-00002", "a.tfrecord-00001-of-00002.gz":
        assert format_of(name) == "tfrecord"
    record = framed(example(id=[1]))
    (tmp_path / "unnamed").write_bytes(record)
    (tmp_path / "a.tfrecord.zlib").write_bytes(zlib.compress(record))
    for stream in ld.source(tmp_path / "unnamed", format="tfrecord"), ld.source(tmp_path / "a.tfrecord.zlib"):
        assert take(stream.batches(2, epochs=1)) == [{"id": [[1]]}]


def test_columns_are_lists_and_missing_features_are_null(tmp_path):
    path = store(tmp_path / "a.tfrecord", [example(i=[-1, 2**63 - 1], f=[0.5]), b"", example(b=[b"", b"\xff"])])
    (batch,) = batches(path)
    assert batch.schema.types == [pa.list_(pa.binary()), pa.list_(pa.float32()), pa.list_(pa.int64())]
    assert batch.to_pydict() == {
        "b": [None, None, [b"", b"\xff"]],
        "f": [[0.5], None, None],
        "i": [[-1, 2**63 - 1], None, None],
    }
    assert batches(path, {"f": "weight"})[0].to_pydict() == {"weight": [[0.5], None, None]}
    with pytest.raises(ld.LazyDataError, match=r"no column 'text'.*\['b', 'f', 'i'\]"):
        batches(path, ["text"])
    assert rows(store(tmp_path / "empty.tfrecord", []), ["text"]) == []
    assert rows(store(tmp_path / "blank.tfrecord", [b"", b""])) == [{}, {}]


def test_features_may_first_occur_late(tmp_path):
    path = store(tmp_path / "a.tfrecord", [example(pad=[bytes(100_000)])] * 12 + [example(late=[7])])
    assert rows(path)[-1] == rows(path, ["late"])[-1] == {"late": [7]}
    assert {batch.schema.types[0] for batch in batches(path, ["late"])} == {pa.list_(pa.int64())}


UNUSUAL = [
    field(1, entry(b"i", 3, b"\x08\x05\x08\xac\x02" + field(1, b"\x01\x02") + b"\x10\x09")),  # Unpacked and packed.
    field(1, entry(b"f", 2, b"\x0d" + struct.pack("<f", 2.5) + field(1, struct.pack("<2f", 1, -1)))),
    field(1, field(1, field(2, field(1, field(1, b"value"))) + field(1, b"b"))),  # The name comes last.
    field(1, entry(b"i", 3, b"\x08\x01") + entry(b"i", 3, b"\x08\x02")),
    field(1, entry(b"i", 3, b"") + b"\x10\x01") + b"\x19" + bytes(8) + field(9, b"x") + field(1, entry(b"b", 1, b"")),
    field(1, field(1, field(1, b"i") + field(2, b""))),  # No kind.
]


def test_unusual_encodings_read_as_protobuf_reads_them(tmp_path):
    assert rows(store(tmp_path / "a.tfrecord", UNUSUAL)) == [parsed(payload) for payload in UNUSUAL]


def test_integers_of_every_length_and_alignment(tmp_path):
    rng = random.Random(0)
    widths = [0, 7] * 12 + [8, 14, 15, 35, 56, 63]
    lists = [[rng.getrandbits(rng.choice(widths)) for _ in range(rng.randrange(1, 40))] for _ in range(300)]
    lists += [[-(2**63), -1, *numbers] for numbers in lists]
    path = store(tmp_path / "a.tfrecord", [example(i=numbers) for numbers in lists])
    assert rows(path) == [{"i": numbers} for numbers in lists]
    for unfinished in b"\x01\x80", b"\x80" * 10 + b"\x01":
        with pytest.raises(ld.LazyDataError, match="byte 0: the record is not"):
            rows(store(path, [field(1, entry(b"i", 3, field(1, unfinished)))]))


def test_mutated_payloads_are_refused_or_agree_with_protobuf(tmp_path):
    rng = random.Random(0)
    outcomes = set()
    for _ in range(1000):
        payload = bytearray(rng.choice([*UNUSUAL, example(i=[-1, 300], b=[b"abc", b""], f=[1.0])]))
        at = rng.randrange(len(payload))
        payload[at : at + rng.choice([0, 1, 1, 1, 3])] = rng.choice([b"", b"\xff" * 9, b"\x80", rng.randbytes(1)])
        try:
            (found,) = rows(store(tmp_path / "a.tfrecord", [bytes(payload)]))
        except ld.LazyDataError as error:
            assert "byte 0: " in str(error)
            outcomes.add("refused")
            continue
        try:
            expected = parsed(payload)
        except DecodeError:  # Such as a field number out of range, in a field that is skipped.
            continue
        # protobuf sets aside a whole entry that has an unknown field.
        assert repr([found[name] for name in expected]) == repr(list(expected.values())), payload
        outcomes.add("read")
    assert outcomes == {"refused", "read"}


def test_only_needed_features_must_keep_their_kind(tmp_path):
    first = example(id=[0], mixed=[1])
    path = store(tmp_path / "a.tfrecord", [first, example(id=[1], mixed=[b"x"])])
    assert rows(path, ["id"]) == [{"id": [0]}, {"id": [1]}]
    with pytest.raises(ld.LazyDataError, match=f"byte {len(framed(first))}: feature 'mixed' holds binary"):
        rows(path)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda record: b"\x01" + record[1:], "length does not match"),
        (lambda record: record[:20] + b"?" + record[21:], "record does not match"),
        (lambda record: framed(b"plain text"), "not a tf.Example"),
        (lambda record: header(2**64 - 1), "over the limit of 256 MB"),
    ],
)
@pytest.mark.parametrize("ending", ["", ".gz"])
def test_damage_names_the_file_and_byte_wherever_it_is(tmp_path, small_blocks, spoil, cause, ending):
    records = [framed(example(id=[id], pad=[bytes(200)])) for id in range(30)]
    path = tmp_path / f"a.tfrecord{ending}"
    for bad in range(len(records)):
        content = b"".join([*records[:bad], spoil(records[bad]), *records[bad + 1 :]])
        path.write_bytes(gzip.compress(content) if ending else content)
        with pytest.raises(ld.LazyDataError, match=rf"{path.name}, byte {bad * len(records[0])}\b.*{cause}"):
            rows(path)


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_a_cut_file_is_an_error_and_its_declared_length_takes_no_memory(tmp_path, ending):
    record = framed(example(id=[1]))
    path = tmp_path / f"a.tfrecord{ending}"
    rows(store(tmp_path / "warm.tfrecord", [example(id=[1])]))
    for tail in *(record[:kept] for kept in range(1, len(record))), header(200 << 20):
        path.write_bytes(gzip.compress(record + tail) if ending else record + tail)
        tracemalloc.start()
        try:
            with pytest.raises(ld.LazyDataError, match=rf"byte {len(record)}\b.*ends inside"):
                rows(path)
            assert tracemalloc.get_traced_memory()[1] < 20 << 20
        finally:
            tracemalloc.stop()


def test_a_cut_gzip_stream_is_an_error(tmp_path):
    path = tmp_path / "a.tfrecord.gz"
    path.write_bytes(gzip.compress(framed(example(id=[1])) * 100)[:-12])
    with pytest.raises(ld.LazyDataError, match=path.name):
        rows(path)


DECOY = framed(example(id=[-1]))


@pytest.mark.parametrize(
    "padding",
    [
        lambda rng: rng.randbytes(rng.choice([0, 10, 300, 3 * SMALL_BLOCK])),
        lambda rng: DECOY * rng.randrange(50),
        lambda rng: rng.choice([header(rng.randrange(9000)), DECOY, b""]) * 20,
        lambda rng: header(len(example(id=[1], pad=[bytes(240)]))) * 20,  # Each points at its twin in the next record.
    ],
)
def test_each_record_is_in_one_block_whatever_the_payloads_look_like(tmp_path, small_blocks, padding):
    rng = random.Random(0)
    path = store(tmp_path / "a.tfrecord", [example(id=[id], pad=[padding(rng)]) for id in range(100)])
    count = -(-path.stat().st_size // SMALL_BLOCK)
    assert count > 5
    expected = [{"id": [id]} for id in range(100)]
    assert [row for block in range(count) for row in rows(path, ["id"], blocks=[block])] == expected
    assert rows(path, ["id"]) == expected


def test_a_record_with_blocks_of_records_inside_is_refused_unless_compressed(tmp_path, small_blocks):
    path = store(tmp_path / "a.tfrecord", [example(id=[0], pad=[DECOY * 500]), example(id=[1])])
    with pytest.raises(ld.LazyDataError, match=r"byte 0: .*compress it"):
        rows(path)
    (tmp_path / "a.tfrecord.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert rows(tmp_path / "a.tfrecord.gz", ["id"]) == [{"id": [0]}, {"id": [1]}]


def test_a_remote_block_is_read_without_the_rest_of_the_file(tmp_path):
    path = store(tmp_path / "a.tfrecord", [example(id=[id], pad=[bytes(10_000)]) for id in range(3000)])
    with StandinHub() as hub:
        url = hub.add_file(path)
        found = rows(url, ["id"], blocks=[4])
        assert sum(request.bytes_sent for request in hub.log) < 5 << 20
        assert len(found) > 400 and found == rows(path, ["id"], blocks=[4])
        assert rows(url, ["id"]) == [{"id": [id]} for id in range(3000)]


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_lanes_cover_each_row_once_and_resume(tmp_path, small_blocks, ending):
    for shard in range(2):
        batch = pa.record_batch({"id": range(60 * shard, 60 * shard + 60), "text": ["x" * 150] * 60})
        write_tfrecord(tmp_path / f"train.tfrecord-0000{shard}-of-00002{ending}", [batch])
    stream = ld.source(tmp_path).shuffle(20)
    ranks = [take(stream.batches(7, epochs=1, lanes=6, rank=rank, world_size=3, tail="uneven")) for rank in range(3)]
    assert sorted(id for rank in ranks for batch in rank for (id,) in batch["id"]) == list(range(120))
    assert_resumes_everywhere(lambda: stream.batches(7, lanes=3), count=24, every=3)


@pytest.mark.parametrize("ending", ["", ".gz"])
def test_written_records_equal_those_of_another_writer(tmp_path, ending):
    columns = {
        "int": pa.array([9, 0, None, -(2**63), 2**63 - 1]),
        "bool": pa.array([True, True, False, None, True]),
        "float": pa.array([9.0, 0.5, -2.0, None, float("inf")]),
        "পাঠ": pa.array(["skipped", "", "বাংলা" * 5000, None, "z"]),
        "category": pa.array(["a", "b", "a", None, "b"]).dictionary_encode(),
        "ints": pa.array([[9], [127, 128, 60000], [], None, [0]], pa.large_list(pa.uint16())),
        "floats": pa.array([[9, 9], [1, 2], None, [3, 4], [5, 6]], pa.list_(pa.float32(), 2)),
        "blobs": pa.array([[b"9"], [b"\xff", b""], None, [], [b"\0"]]),
        "nothing": pa.nulls(5),
    }
    batch = pa.record_batch(columns)[1:]
    path = tmp_path / f"a.tfrecord{ending}"
    assert write_tfrecord(path, [batch, batch[:0], batch]) == 8

    def stored(value):
        return value if isinstance(value, list) else [value.encode() if isinstance(value, str) else value]

    expected = 2 * [{name: stored(v) for name, v in row.items() if v is not None} for row in batch.to_pylist()]
    assert reference(path) == rows(path) == expected
    write_tfrecord(path, [pa.record_batch({"id": [[1, -300]]})])
    assert (gzip.decompress if ending else bytes)(path.read_bytes()) == framed(example(id=[1, -300]))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (pa.record_batch({"a": [[[1]]]}), "column 'a' holds list"),
        (pa.record_batch({"a": [[1, None]]}), "null inside a list"),
        (pa.record_batch({"a": pa.array([2**63], pa.uint64())}), "does not fit int64"),
        (pa.record_batch([[1], [2]], ["a", "a"]), "a name of its own"),
        ({"a": [1]}, "pass Arrow batches"),
    ],
)
def test_a_failed_write_leaves_the_old_file_alone(tmp_path, bad, cause):
    path = store(tmp_path / "a.tfrecord", [example(a=[7])])
    with pytest.raises(ld.LazyDataError, match=cause):
        write_tfrecord(path, [pa.record_batch({"a": [1]}), bad])
    assert list(tmp_path.iterdir()) == [path] and rows(path) == [{"a": [7]}]


@pytest.mark.parametrize("name", ["missing/a.tfrecord", "a.tfrecord.zlib", "a.tfrecord.xz", "."])
def test_unusable_targets_are_refused(tmp_path, name):
    with pytest.raises(ld.LazyDataError, match=tmp_path.name):
        write_tfrecord(tmp_path / name, [])
    assert not list(tmp_path.iterdir())


def test_a_target_below_a_file_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ld.LazyDataError, match="check that its folder exists"):
        write_tfrecord(tmp_path / "file" / "a.tfrecord", [])
