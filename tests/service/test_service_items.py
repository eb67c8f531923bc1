"""The bytes in which batches travel: what survives them, what is refused, and how many they are."""

import zlib
from datetime import date
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from lazydata.base.buffers import list_array
from lazydata.base.compact import Writer
from lazydata.base.values.json_text import json_column
from lazydata.service import items as codec
from lazydata.service.items import Items, decode, encode

INTEGERS = "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8"
OTHERS = {
    "text": pa.array(["é", "", None], pa.large_string()),
    "views": pa.array(["a" * 20, "", None], pa.string_view()),
    "bytes": pa.array([b"\0", b"", b"abc"]),
    "float": pa.array([0.5, -0.0, float("inf")], pa.float32()),
    "bool": pa.array([True, False, None]),
    "null": pa.nulls(3),
    "gaps": pa.array([1, None, 3], pa.int32()),
    "missing lists": pa.array([[1], None, []], pa.large_list(pa.int32())),
    "lists with gaps": pa.array([[1, None], [2], []], pa.large_list(pa.int32())),
    "named items": pa.array([[1], [2], []], pa.large_list(pa.field("element", pa.int32()))),
    "short lists": pa.array([[1], [2, 3], []], pa.list_(pa.uint16())),
    "vectors": pa.array([[1, 2], [3, 4], [5, 6]], pa.list_(pa.int8(), 2)),
    "nested": pa.array([[{"a": [1]}], [], None]),
    "map": pa.array([[("a", 1)], [], None], pa.map_(pa.string(), pa.int8())),
    "classes": pa.array(["x", "y", "x"]).dictionary_encode(),
    "date": pa.array([date(2000, 1, 1), None, date(1900, 1, 1)]),
    "decimal": pa.array([Decimal("1.5"), None, Decimal("2.5")]),
    "json": json_column([{"a": 1}, None, 2**70]),
}


def items_of(data, rng):
    return Items(data, rng.integers(0, 2**64, len(data), np.uint64), rng.integers(0, 3, len(data)))


def integers(rng, kind, count):
    """Integers in one of the shapes that have a coding of their own."""
    limits = np.iinfo(kind)
    anything = rng.integers(limits.min, limits.max, count, kind, endpoint=True)
    runs = anything[np.arange(count) // 40]
    shapes = [anything, runs, runs ^ (anything & 1), np.full(count, limits.min, kind), rng.zipf(1.2, count) % 100_000]
    return shapes[rng.integers(len(shapes))].astype(kind)


def random_batch(rng, kinds, others):
    count = int(rng.choice([0, 1, 3, 90]))
    offsets, own = (np.append(0, rng.integers(0, rng.choice([1, 4, 60]), count + 1).cumsum()) for _ in range(2))
    ids = integers(rng, kinds[0], offsets[-1])
    echo = np.where(rng.random(len(ids)) < 0.5, ids.astype(kinds[1]), integers(rng, kinds[1], len(ids)))
    columns = {name: OTHERS[name].take(rng.integers(0, 3, count + 1)) for name in others if name != "views"}
    columns |= {
        "input_ids": list_array(ids, offsets),
        "labels": list_array(echo, offsets),
        "flags": list_array(integers(rng, kinds[2], len(ids)), offsets),
        "ভিন্ন": list_array(integers(rng, kinds[3], own[-1]), own),
        "number": pa.array(integers(rng, kinds[4], count + 1)),
    }
    return items_of(pa.record_batch(dict(sorted(columns.items()))).slice(1), rng)


def assert_survive(batches):
    decoded = decode([pa.py_buffer(buffer.to_pybytes()) for buffer in encode(batches)])
    for got, sent in zip(decoded, batches, strict=True):
        assert got.data.equals(sent.data, check_metadata=True) and len(got.data) == len(sent.data)
        assert got.data.schema.serialize() == sent.data.schema.serialize()
        assert (got.keys.dtype, got.keys.tolist()) == (np.uint64, sent.keys.tolist())
        assert (got.sources.dtype, got.sources.tolist()) == (np.intp, sent.sources.tolist())


@pytest.mark.parametrize("seed", range(60))
def test_batches_of_changing_schemas_survive(seed):
    rng, batches = np.random.default_rng(seed), []
    for _ in range(3):
        kinds, others = rng.choice(INTEGERS, 5).tolist(), rng.choice(list(OTHERS), rng.integers(3)).tolist()
        batches += [random_batch(rng, kinds, others) for _ in range(rng.integers(1, 4))]
    assert_survive(batches)


@pytest.mark.parametrize("name", OTHERS)
def test_any_type_survives(name):
    data, rng = pa.record_batch({name: OTHERS[name]}), np.random.default_rng(0)
    assert_survive([items_of(part, rng) for part in (data, data[:1], data[1:])])


def test_unusual_batches_survive():
    rng, numbers = np.random.default_rng(0), pa.array([1, 2])
    plain = pa.record_batch({"a": numbers})
    fields = pa.field("a", pa.int64(), nullable=False), pa.field("a", pa.int64(), metadata={"tokenizer": "t"})
    batches = [
        plain,
        plain.replace_schema_metadata({"k": "v"}),
        *(pa.record_batch([numbers], schema=pa.schema([field])) for field in fields),
        plain.select([]),
        pa.RecordBatch.from_arrays([numbers, numbers], ["", ""]),
        *(pa.record_batch({"a": pa.array([word]).dictionary_encode()}) for word in "xy"),
    ]
    assert_survive([items_of(batch, rng) for batch in batches])
    assert encode([]) == decode([]) == []


def test_batches_that_compress_without_limit_survive():
    zeros = list_array(np.zeros(1 << 20, np.int64), np.array([0, 1 << 20]))
    for columns in {"input_ids": zeros, "labels": zeros}, {"text": ["a" * (1 << 22)]}:
        assert_survive([items_of(pa.record_batch(columns), np.random.default_rng(0))])


def zipf_batch(rng, count, length, vocabulary):
    """Ids with the entropy of real text, scattered over the vocabulary, with flags and labels that repeat them."""
    weights = np.arange(2, vocabulary + 2) ** -1.15
    ids = rng.choice(rng.permutation(vocabulary), count * length, p=weights / weights.sum())
    offsets, in_second_half = np.arange(count + 1) * length, np.arange(len(ids)) % length >= length // 2
    columns = {
        "input_ids": ids.astype(np.uint16 if vocabulary <= 1 << 16 else np.int32),
        "token_flags": (ids % 2 | in_second_half << 3).astype(np.uint8),
        "labels": np.where(in_second_half, ids, -100).astype(np.int32),
    }
    return items_of(pa.record_batch({name: list_array(values, offsets) for name, values in columns.items()}), rng)


@pytest.mark.parametrize("vocabulary", [32_000, 128_000])
@pytest.mark.parametrize("length", [128, 512])
def test_a_token_takes_at_most_1_8_bytes(vocabulary, length):
    batch = zipf_batch(np.random.default_rng(0), 32, length, vocabulary)
    assert sum(buffer.size for buffer in encode([batch])) <= 1.8 * 32 * length
    assert_survive([batch])


def frame_of_every_coding():
    batch = zipf_batch(np.random.default_rng(0), 3, 64, 100_000)
    data = batch.data.append_column("text", OTHERS["text"]).append_column("number", pa.array([1, 2, 3]))
    return encode([batch._replace(data=data)] * 2)[0].to_pybytes()


def test_every_changed_byte_and_every_cut_is_refused():
    frame = frame_of_every_coding()
    for place in range(len(frame)):
        for damaged in frame[:place], frame[:place] + bytes([frame[place] ^ 16]) + frame[place + 1 :]:
            with pytest.raises(ValueError, match="damaged"):
                decode([pa.py_buffer(damaged)])


def test_damage_under_a_right_checksum_is_refused_or_gives_valid_arrays():
    content, rng = frame_of_every_coding()[:-4], np.random.default_rng(0)
    for place in list(range(len(content))) * 4:
        damaged = content[:place] + rng.bytes(rng.integers(3)) + content[place + 1 :]
        try:
            batches = decode([pa.py_buffer(damaged + zlib.crc32(damaged).to_bytes(4, "little"))])
        except ValueError:
            continue
        for data, keys, sources in batches:
            data.validate(full=True)
            assert len(data) == len(keys) == len(sources)


@pytest.mark.parametrize("lengths", [[1 << 40, 0], [5, -1], [2**63 - 1, 2**63 - 1], [1 << 62] * 4])
def test_impossible_lengths_are_refused(lengths):
    writer = Writer()
    writer.number(1)
    writer.number(1)
    writer.integers(np.array([len(lengths)]))
    writer.blob(bytes(8 * len(lengths)))
    writer.integers(np.zeros(len(lengths), np.int64))
    codec._write_heading(writer, codec._Form.LISTS, np.dtype("u2"), "input_ids")
    writer.integers(np.array(lengths))
    writer.integers(np.zeros(4, np.uint16))
    writer.blob(b"")
    with pytest.raises(ValueError, match="damaged"):
        decode([writer.finish()])


def test_a_frame_that_grows_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(Writer, "allow", lambda *_: None)
    buffers = encode([items_of(pa.record_batch({"text": ["a" * (1 << 22)]}), np.random.default_rng(0))])
    with pytest.raises(ValueError, match="damaged"):
        decode(buffers)


@pytest.mark.parametrize("name", ["text", "classes"])
def test_arrows_own_compression_is_refused(monkeypatch, name):
    options, new_stream = pa.ipc.IpcWriteOptions(compression="zstd"), pa.ipc.new_stream
    monkeypatch.setattr(pa.ipc, "new_stream", lambda sink, schema: new_stream(sink, schema, options=options))
    buffers = encode([items_of(pa.record_batch({name: OTHERS[name]}), np.random.default_rng(0))])
    with pytest.raises(ValueError, match="damaged"):
        decode(buffers)
