"""What a rank reads and holds does not grow with the number of ranks or sources."""

import json
import lzma
import os
import warnings
from collections import Counter, defaultdict
from contextlib import closing

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lazydata as ld
from corpus import ids, take, write_rows
from lazydata.base.cache import Cache
from lazydata.base.rows import Extents
from lazydata.base.values.column_facts import stamp_of, stamped
from lazydata.order import in_memory
from lazydata.order.deal.by_size import MB, SizeDeal
from lazydata.order.deal.parts import DealOptions
from lazydata.order.versions import ORDERS
from lazydata.sources.base.session import Session
from lazydata.sources.base.shared_block import SharedBlock
from lazydata.sources.formats.json.jsonl import JsonLinesFile
from lazydata.sources.formats.parquet import ParquetFile
from lazydata.sources.transport.handle import Handle

pytestmark = pytest.mark.filterwarnings("ignore:.*work is repeated")
RANKS = [56, 64, 256, 512, 1024]
SIZES = {
    "equal": [20 * MB] * 30,
    "unequal": (np.random.default_rng(0).lognormal(0, 0.5, 30) * 20 * MB).astype(int).tolist(),
}


@pytest.fixture(autouse=True)
def nothing_is_held(monkeypatch):
    monkeypatch.setattr(in_memory, "MEMORY_BYTES", 0)
    monkeypatch.setattr(in_memory, "_LEAST_BYTES", 0)


class Streams:
    """Files of one block each. With `row_bytes` they tell their rows, as Parquet does."""

    def __init__(self, sizes, row_bytes=None, held=5 * MB // 2):
        self.file_sizes, self._row_bytes, self._held = sizes, row_bytes, held

    def blocks(self, file):
        return [self._row_bytes and 4 * self.file_sizes[file] // self._row_bytes]

    def is_small(self, file):
        return False

    def extents(self, file):
        return Extents(*np.array([[self.file_sizes[file]], [4 * self.file_sizes[file]], [self._held]]))


def rounds_by_lane(reader, lanes, key=1, share=1.0):
    cache = Cache()
    deals = [SizeDeal(reader, DealOptions(lane, lanes, 0, key, share, cache)) for lane in range(lanes)]
    return [[parts for pool in deal.pools() for parts in deal.rounds(pool)] for deal in deals]


def parts_by_lane(*arguments, **options):
    return [[part for parts in rounds for part in parts] for rounds in rounds_by_lane(*arguments, **options)]


def write_copies(folder, files, rows, ending):
    write_rows(folder, [rows], format=ending)
    for number in range(1, files):
        os.link(folder / f"part-000.{ending}", folder / f"part-{number:03}.{ending}")
    return folder


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("ranks", RANKS)
def test_a_rank_opens_only_a_few_of_30_compressed_files(tmp_path, monkeypatch, ranks, shuffled):
    opened, inflate = set(), Handle.inflate
    monkeypatch.setattr(Handle, "inflate", lambda self, *rest: opened.add(self.file.name) or inflate(self, *rest))
    stream = ld.source(write_copies(tmp_path, 30, 300, "jsonl.zst"))
    stream = stream.shuffle(100) if shuffled else stream
    found = ids(stream.batches(8, epochs=1, tail="uneven", rank=ranks // 3, world_size=ranks))
    assert len(found) == pytest.approx(9000 / ranks, rel=0.05, abs=2)
    assert len(opened) <= 4


@pytest.mark.parametrize("key", [None, 1])
@pytest.mark.parametrize("row_bytes", [None, 1000])
@pytest.mark.parametrize("shape", SIZES)
@pytest.mark.parametrize("lanes", RANKS)
def test_many_lanes_read_few_files_each_and_all_files_together(lanes, shape, row_bytes, key):
    sizes = np.array(SIZES[shape])
    hands, fractions = parts_by_lane(Streams(SIZES[shape], row_bytes), lanes, key), defaultdict(list)
    for hand in hands:
        assert sum(sizes[part.file] for part in hand) < 0.2 * sizes.sum()
        assert sum(sizes[part.file] * part.width for part in hand) <= 1.021 * sizes.sum() / lanes
        for part in hand:
            fractions[part.file].append(part.fraction)
    for file in range(30):
        starts, stops = zip(*sorted(fractions[file]), strict=True)
        assert [*starts, 1] == [0, *stops]
    if key or lanes > 64:  # Eight ranks would fill a step from eight lanes in a row.
        steps = [{part.file for hand in hands[first : first + 8] for part in hand} for first in range(0, lanes, 8)]
        assert min(map(len, steps)) >= 6


@pytest.mark.parametrize("lanes", [8, 256])
@pytest.mark.parametrize("dominant", [1, 2])
def test_files_that_dwarf_the_others_leave_every_lane_its_share_of_those(lanes, dominant):
    sizes = [400 * MB] * dominant + [10 * MB] * 20
    for hand in parts_by_lane(Streams(sizes), lanes, key=None):
        small = sum(sizes[part.file] * part.width for part in hand if part.file >= dominant)
        assert small == pytest.approx(200 * MB / lanes, rel=0.1)


@pytest.mark.parametrize("files", [4, 8, 12, 30, 300])
@pytest.mark.parametrize(("sources", "held"), [(30, 5 * MB // 2), (100, 5 * MB // 2), (100, 8 * MB), (300, 3 * MB)])
def test_the_open_streams_of_a_mix_fit_in_one_process(sources, held, files):
    lanes = rounds_by_lane(Streams([500 * MB] * files, held=held), 8, share=1 / sources)
    assert len({part.file for rounds in lanes for part in rounds[0]}) * held * sources <= 2048 * MB


@pytest.mark.parametrize(("sources", "lanes", "files"), [(30, 8, 8), (30, 8, 32), (100, 16, 64), (100, 256, 1000)])
def test_a_rank_of_a_mix_has_streams_of_its_own(sources, lanes, files):
    sizes = np.random.default_rng(0).integers(3.95 * MB, 4.05 * MB, files).tolist()
    hands = parts_by_lane(Streams(sizes), lanes, share=1 / sources)
    assert sum(map(len, hands)) < 1.5 * files


def test_lanes_read_their_pieces_of_a_stream_in_the_same_round():
    lanes = rounds_by_lane(Streams([500 * MB] * 27), 8, share=1 / 30)
    turns = {turn for rounds in lanes for turn, parts in enumerate(rounds) if any(part.width < 1 for part in parts)}
    assert len(turns) == 1 and {len(rounds) for rounds in lanes} == {3}


@pytest.mark.slow
@pytest.mark.parametrize(("order", "ending"), [(2, "jsonl.zst"), (3, "jsonl.gz")])
def test_hundreds_of_streams_are_each_decoded_once_with_few_open_files(tmp_path, monkeypatch, order, ending):
    starts, decode, start = Counter(), JsonLinesFile.decode, Session.__init__
    monkeypatch.setattr(JsonLinesFile, "decode", lambda self, block: starts.update([self]) or decode(self, block))
    monkeypatch.setattr(Session, "__init__", lambda self, **o: start(self, **o) or setattr(self, "batch_bytes", 500))
    monkeypatch.setattr("lazydata.sources.file_reader._TINY_SOURCE_BYTES", 0)
    write_copies(tmp_path, 8, 40, ending)
    mix, open_before = ld.mix({f"s{number}": ld.source(tmp_path) for number in range(60)}), psutil.Process().num_fds()
    most_open = max(psutil.Process().num_fds() for _ in mix.batches(60, lanes=8, order=order, epochs=1))
    assert most_open < open_before + 50
    assert len(starts) == 480 and starts.total() <= 480 + 60  # A mix first looks at a row of each source.


def test_lanes_get_equally_many_bytes_of_books(tmp_path):
    lengths = [20_000] * 96 + [200_000] * 32
    for number in range(2):
        table = pa.table({"text": ["x" * length for length in lengths[number * 64 : number * 64 + 64]]})
        pq.write_table(table, tmp_path / f"{number}.parquet", row_group_size=48 - 46 * number, use_dictionary=False)
    stream = ld.source(tmp_path)
    with warnings.catch_warnings(action="ignore"):
        ranks = [take(stream.batches(8, epochs=1, tail="uneven", rank=rank, world_size=4)) for rank in range(4)]
    amounts = [sum(len(text) for batch in batches for text in batch["text"]) for batches in ranks]
    assert sum(amounts) == sum(lengths) and max(amounts) < 1.1 * sum(lengths) / 4


@pytest.mark.parametrize("key", [None, 1])
@pytest.mark.parametrize("lanes", [200, 1024])
def test_many_lanes_get_equal_shares_of_one_compressed_file(lanes, key):
    rows = np.arange(200 * lanes)
    patterns = [part.pattern() for (part,) in parts_by_lane(Streams([900 * MB]), lanes, key)]
    assert np.sum(patterns, 0).tolist() == [1] * len(patterns[0])
    assert [pattern[rows % len(pattern)].sum() for pattern in patterns] == pytest.approx([200] * lanes, rel=0.02)


@pytest.mark.parametrize("key", [None, 1])
@pytest.mark.parametrize("lanes", [8, 64])
def test_every_lane_has_as_much_of_each_of_two_files_whose_stored_sizes_may_mislead(lanes, key):
    for parts in parts_by_lane(Streams([260 * MB, 100 * MB]), lanes, key)[:: lanes // 8]:
        assert {part.file: part.width for part in parts} == pytest.approx({0: 1 / lanes, 1: 1 / lanes})


def test_the_deal_allows_for_the_window_of_a_decompressor(tmp_path):
    with lzma.open(tmp_path / "rows.jsonl.xz", "wt", preset=0) as file:
        file.write(json.dumps({"text": np.random.default_rng(0).bytes(3 * MB).hex()}))
    with closing(Session(block_sizes=ORDERS[3].block_sizes)) as session:
        assert ld.source(tmp_path)._plan.source.open(session, None).extents(0).held.tolist() == [8 * MB]


@pytest.mark.parametrize("threads", [2, 3])
def test_a_held_source_is_read_once_and_gives_the_same_batches_on_any_threads(tmp_path, monkeypatch, threads):
    monkeypatch.undo()
    for file in range(3):
        pq.write_table(
            pa.table({"id": range(file * 70, file * 70 + 70)}), tmp_path / f"{file}.parquet", row_group_size=9
        )
    stream = ld.source(tmp_path).shuffle(20)
    alone = ids(stream.batches(7, epochs=1, threads=1))
    decoded, decode = Counter(), ParquetFile.decode

    def counted(self, block):
        decoded[self._handle.file, block] += 1
        return decode(self, block)

    monkeypatch.setattr(ParquetFile, "decode", counted)

    assert ids(ld.source(tmp_path).shuffle(20).batches(7, epochs=1, threads=threads)) == alone
    assert sorted(alone) == list(range(210))
    assert list(decoded.values()) == [1] * 24


@pytest.mark.parametrize("lanes", [2, 3, 8])
def test_lanes_that_share_a_block_get_their_rows_from_one_decoding_though_its_columns_change(lanes):
    passes = []

    def decode():
        passes.append(1)
        for start in range(0, 110, 10):
            extra = {"late": ["x"] * 10} if start >= 50 else {}
            yield pa.record_batch({"id": range(start, start + 10), **extra})
            yield pa.record_batch({"id": pa.array([], pa.int64())})

    with closing(Session()) as session:
        block = SharedBlock(session, decode, name="rows", rows=None, decoder_bytes=100, keep=False)
        for lane in range(lanes):
            rows = [row for batch in block.read(slice(lane, None, lanes)) for row in batch.to_pylist()]
            assert rows == [{"id": n} | ({"late": "x"} if n >= 50 else {}) for n in range(lane, 110, lanes)]
    assert len(passes) == 1


def test_batches_of_a_shared_block_keep_their_own_facts():
    def decode():
        for stamp in 1, 2:
            yield stamped(pa.record_batch({"stamp": [stamp] * 4}), stamp)

    with closing(Session()) as session:
        block = SharedBlock(session, decode, name="rows", rows=None, decoder_bytes=100, keep=False)
        found = [(stamp_of(batch), batch["stamp"].to_pylist()) for batch in block.read(slice(0, None, 2))]
    assert found == [(1, [1, 1]), (2, [2, 2])]


@pytest.mark.parametrize("lanes", [1, 2, 4, 8])
def test_the_cache_has_room_for_a_group_of_batches_from_each_of_60_streams(lanes):
    with closing(Session(open_blocks=lanes, interleaved=True)) as session:
        for stream in range(60):
            session.batches.put(stream, "group", session.most_joined_batches * session.batch_bytes)
        assert session.batches.get(0) == "group"


def test_categorical_text_is_not_decoded_row_by_row(tmp_path, monkeypatch):
    texts = [f"{number} " * 200 for number in range(1500)]
    pq.write_table(pa.table({"text": pa.array(texts).dictionary_encode()}), tmp_path / "a.parquet")
    sizes, decode = [], ParquetFile.decode

    def measured(self, block):
        for batch in decode(self, block):
            sizes.append(batch.get_total_buffer_size())
            yield batch

    monkeypatch.setattr(ParquetFile, "decode", measured)
    batches = ld.source(tmp_path).shuffle(100).batches(50, epochs=1, lanes=1)

    assert sorted(text for batch in batches for text in batch["text"]) == sorted(texts)
    assert sum(sizes) < 3 * sum(map(len, texts))
