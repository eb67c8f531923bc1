"""The same batches on any number of ranks, and states that move between them."""

import json
import random
import shutil
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest

import lazydata as ld
from corpus import assert_resumes_everywhere, ids, plain, seeds, stored, take, write_rows
from lazydata.order import in_memory
from lazydata.sources.formats.parquet import ParquetFile
from toy import toy_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:.*work is repeated")


@pytest.fixture
def rows(tmp_path):
    return ld.source(write_rows(tmp_path / "rows", [120, 80]))


def job(stream, world, batch_size=4, state=None, **options):
    loaders = [stream.batches(batch_size, rank=rank, world_size=world, **options) for rank in range(world)]
    for loader in loaders if state else ():
        loader.load_state_dict(stored(state))
    return loaders


def in_slot_order(loaders, steps, first=0):
    batches = [take(loader, steps) for loader in loaders]
    return [
        batches[slot % len(loaders)][(slot - first) // len(loaders)]
        for slot in range(first, first + steps * len(loaders))
    ]


def merged(loaders):
    return ld.merge_states([stored(loader.state_dict()) for loader in loaders])


@pytest.mark.parametrize("world", [2, 8, 3])
def test_a_state_of_four_ranks_resumes_on_any_number(rows, world):
    stream = rows.shuffle(50)
    unbroken = take(stream.batches(4, lanes=8), 20 + 5 * world)
    four = job(stream, 4)
    assert in_slot_order(four, 5) == unbroken[:20]
    assert in_slot_order(job(stream, world, state=merged(four)), 5, first=20) == unbroken[20:]


def test_a_missing_or_late_rank_is_refused(rows):
    four = job(rows, 4)
    in_slot_order(four, 2)
    with pytest.raises(ld.LazyDataError, match="rank 2 of 4 is missing"):
        merged(four[:2] + four[3:])
    with pytest.raises(ld.LazyDataError, match="missing"):
        rows.batches(4).load_state_dict(four[0].state_dict())
    take(four[1], 1)
    with pytest.raises(ld.LazyDataError, match="different steps"):
        merged(four)


@pytest.mark.parametrize("lanes", [2, 3])
@pytest.mark.parametrize("options", [{"steps": 12}, {"epochs": 1, "tail": "uneven"}, {"epochs": 1, "tail": "repeat"}])
def test_each_rank_resumes_from_its_own_state(tmp_path, lanes, options):
    stream = ld.source(write_rows(tmp_path, [10, 90], group=30)).shuffle(20)
    for rank in range(2):
        assert_resumes_everywhere(lambda: stream.batches(4, rank=rank, world_size=2, lanes=lanes, **options))  # noqa: B023


def test_repeat_resumes_from_a_merged_state(tmp_path):
    stream, options = ld.source(write_rows(tmp_path, [100], group=80)), {"epochs": 1, "tail": "repeat", "order": 1}
    unbroken = [take(loader) for loader in job(stream, 2, **options)]
    assert list(map(len, unbroken)) == [20, 20]  # Order 1 deals the row groups of 80 and 20 whole.
    for steps in 3, 12:
        loaders = job(stream, 2, **options)
        heads = [take(loader, steps) for loader in loaders]
        tails = [take(loader) for loader in job(stream, 2, state=merged(loaders), **options)]
        assert [head + tail for head, tail in zip(heads, tails, strict=True)] == unbroken


def test_repeat_gives_ranks_equally_many_samples(tmp_path):
    stream = ld.source(write_rows(tmp_path, [17], group=11))
    seen = [list(stream.samples(4, epochs=1, tail="repeat", rank=rank, world_size=2)) for rank in range(2)]
    assert list(map(len, seen)) == [12, 12]
    assert {int(sample["id"]) for sample in seen[0] + seen[1]} == set(range(17))


def test_finite_epochs_on_several_ranks_need_a_tail(rows):
    with pytest.raises(ld.LazyDataError, match="tail='repeat'"):
        rows.batches(4, epochs=1, rank=0, world_size=2)


def test_another_batch_size_loses_and_repeats_nothing(rows):
    stream, options = rows.shuffle(30), {"epochs": 1, "tail": "uneven"}
    before = job(stream, 2, 7, **options)
    head = ids(in_slot_order(before, 6))
    tail = [id for loader in job(stream, 3, 5, merged(before), **options) for id in ids(loader)]
    assert sorted(head + tail) == list(range(200))


def test_skip_after_a_restore(rows):
    stream = rows.shuffle(50)
    loader, resumed = stream.batches(2), stream.batches(2)
    take(loader, 100)
    resumed.load_state_dict(loader.state_dict())
    resumed.skip(20)
    expected = take(loader, 30)
    iterator = iter(resumed)
    assert plain(next(iterator)) == expected[20]
    resumed.skip(3)
    assert plain(next(iterator)) == expected[24]


def test_set_epoch_after_a_restore_keeps_the_position(rows):
    loader, resumed = (rows.shuffle(50).batches(4, steps=9) for _ in range(2))
    loader.set_epoch(2)
    unbroken = take(loader)
    loader.set_epoch(2)
    take(loader, 4)
    resumed.load_state_dict(loader.state_dict())
    resumed.set_epoch(0)
    assert take(resumed) == unbroken[4:]


def test_two_rows_on_64_lanes(tmp_path):
    stream = ld.source(write_rows(tmp_path, [2]))
    assert sorted(ids(stream.batches(4, epochs=1, lanes=64))) == [0, 1]
    assert Counter(ids(take(stream.shuffle(4, max_bytes=10**6).batches(4, lanes=64), 64))) == {0: 128, 1: 128}


@pytest.mark.parametrize("window", [None, 10])
def test_a_finite_mix_gives_every_row_of_every_source(tmp_path, window):
    sizes = {"a": (0, 3), "b": (3, 4), "c": (7, 100)}
    mixed = ld.mix(
        {name: ld.source(write_rows(tmp_path / name, [n], first=first)) for name, (first, n) in sizes.items()}
    )
    assert sorted(ids((mixed.shuffle(window) if window else mixed).batches(8, epochs=1))) == list(range(107))


def test_resume_after_every_step_of_a_shuffle(rows):
    assert_resumes_everywhere(lambda: rows.shuffle(50).batches(1, epochs=1, lanes=2))


@pytest.mark.parametrize(("order", "most"), [(1, 7000), (2, 50_000)])  # Order 2 may be between two rounds.
def test_a_resume_rereads_as_little_late_as_early(tmp_path, monkeypatch, order, most):
    monkeypatch.setattr(in_memory, "MEMORY_BYTES", 0)
    stream = ld.source(write_rows(tmp_path, [400_000], group=500)).shuffle(200)
    read, decoded, decode = [], [], ParquetFile.decode
    monkeypatch.setattr(ParquetFile, "decode", lambda self, block: decoded.append(block) or decode(self, block))
    for skipped in 4, 360:
        loader, resumed = stream.batches(1000, lanes=1, order=order), stream.batches(1000, lanes=1)
        loader.skip(skipped)
        resumed.load_state_dict(loader.state_dict())
        decoded.clear()
        with resumed:
            take(resumed, 1)
        read.append(500 * len(decoded))
    assert max(read) < most


def sop(folder, kind="wordpiece", length=64, weight=1, window=20, seed=0):
    mixed = ld.mix({name: ld.source(folder / name) for name in "ab"}, weights={"a": weight, "b": 3})
    return mixed.build(ld.SOP(toy_tokenizer(kind), max_length=length)).shuffle(window).batches(4, seed=seed)


@pytest.fixture
def corpus(tmp_path):
    write_rows(tmp_path / "corpus" / "a", [20], documents=True)
    write_rows(tmp_path / "corpus" / "b", [30, 30], first=20, documents=True)
    return tmp_path / "corpus"


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"kind": "unigram"}, "tokenizer"),
        ({"length": 32}, "max_length was 64 and is now 32"),
        ({"weight": 2}, "weights"),
        ({"window": 5}, "shuffle"),
    ],
)
def test_a_state_of_another_stream_is_refused(corpus, change, named):
    with pytest.raises(ld.LazyDataError, match=named):
        sop(corpus, **change).load_state_dict(sop(corpus).state_dict())


def test_moved_files_are_no_change_but_other_files_are(corpus, tmp_path):
    loader = sop(corpus)
    take(loader, 11)
    state, expected = stored(loader.state_dict()), take(loader, 10)
    assert len(json.dumps(state)) < 1000 * 2
    moved = Path(shutil.move(corpus, tmp_path / "elsewhere"))
    resumed = sop(moved)
    resumed.load_state_dict(state)
    assert take(resumed, 10) == expected
    write_rows(moved / "b", [31], documents=True)
    with pytest.raises(ld.LazyDataError, match=r"b data\.bytes"):
        sop(moved).load_state_dict(state)


def test_a_damaged_state_is_refused(rows):
    loader = rows.shuffle(9, max_bytes=10**6).batches(4)
    take(loader, 9)
    state = loader.state_dict()
    damaged = [None, [state], {}, state | {"version": 99}, state | {"lanes": [[0, 0, [[1], 2, 3]]]}]
    damaged += [{name: value for name, value in state.items() if name != lost} for lost in state.keys() - {"tally"}]
    damaged += [state | {name: "text"} for name in state]
    for each in damaged:
        with pytest.raises(ld.LazyDataError):
            loader.load_state_dict(each)
    assert loader.state_dict() == state


def random_stream(rng, folder):
    """A pipeline, and the ids that one epoch of it should give."""
    streams, expected = {}, []
    for number in range(rng.randint(1, 3)):
        sizes = [rng.choice([1, 2, 9, 40, 300]) for _ in range(rng.choice([1, 2, 13]))]
        first, format = 10_000 * number, rng.choice(["parquet", "jsonl", "jsonl.gz"])
        path = write_rows(folder / str(number), sizes, group=rng.choice([3, 50]), first=first, format=format)
        stream, own = ld.source(path, columns=["id"]), list(range(first, first + sum(sizes)))
        if rng.random() < 0.3:
            stream, own = stream.filter(lambda row: row["id"] % 4 != 1), [id for id in own if id % 4 != 1]
        streams[str(number)] = stream.shuffle(rng.choice([2, 30])) if rng.random() < 0.3 else stream
        expected += own
    stream = ld.mix(streams, weights={name: rng.choice([1, 2, 9]) for name in streams})
    if rng.random() < 0.3:
        stream, expected = stream.map(lambda row: {"id": -row["id"]}), [-id for id in expected]
    return stream.shuffle(rng.choice([1, 17, 400])) if rng.random() < 0.7 else stream, expected


@pytest.mark.parametrize("seed", seeds(range(25)))
def test_random_pipelines_keep_the_promises(tmp_path, seed):
    rng = random.Random(seed)
    stream, expected = random_stream(rng, tmp_path)
    size, lanes, steps = rng.choice([1, 5, 32]), rng.choice([1, 2, 3, 4]), rng.randint(1, 12)
    before, after = rng.randint(1, 4), rng.randint(1, 4)

    unbroken = take(stream.batches(size, seed=seed, lanes=lanes), before * steps + after * 4)
    loaders = job(stream, before, size, seed=seed, lanes=lanes)
    head = in_slot_order(loaders, steps)
    tail = in_slot_order(job(stream, after, size, merged(loaders), seed=seed), 4, first=len(head))
    assert head + tail == unbroken

    options = {"seed": seed, "epochs": 2, "tail": "uneven"}
    loaders = job(stream, before, size, lanes=lanes * before, **options)
    seen = [id for loader in loaders for id in ids(islice(loader, steps))]
    seen += [id for loader in job(stream, after, size + 2, merged(loaders), **options) for id in ids(loader)]
    assert sorted(seen) == sorted(2 * expected)
