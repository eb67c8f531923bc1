"""A rank saves, sends and changes only its own lanes, and all ranks still arrive at the run of one process."""

import json
import pickle
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from threading import Barrier

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import lazydata as ld
from corpus import ids, stored, take, write_jsonl, write_rows
from counted import Corpus, counting_tokenizer, tokens_in
from lazydata.plan.state import gathered

ALL = ["weights", "sources", "task", "filters", "lanes"]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The ids of a, b and tiny count from 0, 10,000 and 20,000."""
    folder, sizes = tmp_path_factory.mktemp("sources"), {"a": [2000] * 2, "b": [2000] * 2, "tiny": [7]}
    return {
        name: ld.source(write_rows(folder / name, sizes[name], group=500, first=10_000 * number))
        for number, name in enumerate(sizes)
    }


def mix(sources, **weights):
    return ld.mix({name: sources[name] for name in weights}, weights=weights)


def state_after(loader, count):
    with loader:
        return take(loader, count), stored(loader.state_dict())


def on_rank(stream, state, rank=0, ranks=1, allow=ALL, **options):
    loader = stream.batches(4, rank=rank, world_size=ranks, **options)
    loader.load_state_dict(stored(state), allow=allow)
    return loader


def on_ranks(stream, state, ranks, **options):
    return [on_rank(stream, state, rank, ranks, **options) for rank in range(ranks)]


def gather_in_threads(states):
    """Return what each rank gets from the gathering, and the characters that the ranks have sent."""
    barrier, texts, sent = Barrier(len(states), timeout=60), [""] * len(states), []

    def gather_on(rank):
        def exchange(text):
            texts[rank] = text
            sent.append(len(text))
            barrier.wait()
            received = list(texts)
            barrier.wait()
            return received

        return gathered(states[rank], exchange)

    with ThreadPoolExecutor(len(states)) as pool:
        return list(pool.map(gather_on, range(len(states)))), sum(sent)


def test_a_ranks_state_is_as_small_among_many_ranks_as_among_few(sources):
    def size(ranks):
        _, state = state_after(mix(sources, a=1, b=1).shuffle(10).batches(4, lanes=ranks // 2), ranks // 2)
        stream = mix(sources, a=1, b=0).shuffle(10)
        merged = on_rank(stream, state, lanes=ranks).state_dict()
        assert merged["history"]["paused"]["b"]["past"]["splits"]
        return len(json.dumps(state_after(on_rank(stream, merged, 1, ranks), 1)[1]))

    assert size(64) < size(4) + 40


def test_each_count_of_repeats_is_in_one_ranks_state_and_survives_other_topologies(sources):
    options = {"epochs": 1, "tail": "repeat", "lanes": 12}
    loaders = [sources["tiny"].batches(4, rank=rank, world_size=12, **options) for rank in range(12)]
    merged = ld.merge_states(state_after(loader, None)[1] for loader in loaders)
    assert len(merged["repeats"]) == 5
    for ranks in 12, 3:
        states = [loader.state_dict() for loader in on_ranks(sources["tiny"], merged, ranks, **options)]
        assert sum(len(state["repeats"]) for state in states) == 5
        assert ld.merge_states(states)["repeats"] == merged["repeats"]


@pytest.mark.filterwarnings("ignore:.*(worker processes in total|set_vital|fork)")
def test_a_worker_saves_only_its_own_lanes(sources):
    stream = sources["a"].shuffle(10)
    _, state = state_after(stream.batches(4, lanes=8), 8)
    batches = StatefulDataLoader(on_rank(stream, state, 1, 2), batch_size=None, num_workers=2)
    take(batches, 4)
    snapshots = batches.state_dict()["_snapshot"]["_worker_snapshots"].values()
    lanes = [[slot % 8 for slot, _, _ in snapshot["dataset_state"]["lanes"]] for snapshot in snapshots]
    assert sorted(lanes) == [[1, 5], [3, 7]]


def test_gathering_sends_no_plan_and_names_a_difference(sources):
    stream = mix(sources, a=1, b=1, tiny=1).shuffle(10)
    _, state = state_after(mix(sources, a=2, b=1, tiny=1).shuffle(10).batches(4, lanes=4), 4)
    states = [state_after(loader, 9)[1] for loader in on_ranks(stream, state, 4)]
    merged, sent = gather_in_threads(states)
    assert merged == [ld.merge_states([state_after(on_rank(stream, state), 36)[1]])] * 4
    assert sent < sum(len(json.dumps(state)) - len(json.dumps(state["recipe"])) for state in states)
    states[2] = stream.batches(4, seed=1, lanes=4, rank=2, world_size=4).state_dict()
    with pytest.raises(ld.LazyDataError, match="seed was 1 and is now 0"):
        gather_in_threads(states)


@pytest.mark.parametrize("word", ALL)
def test_a_change_reads_only_the_ranks_own_windows(sources, word):
    seen = []

    def stream(is_changed):
        def when(changed_word, old, new):
            return new if is_changed and word == changed_word else old

        rows = mix(sources, a=when("weights", 1, 3), b=1, **when("sources", {}, {"tiny": 1}))
        rows = rows.filter(lambda row: seen.append(row["id"]) or row["id"] % 5)
        return when("filters", rows, rows.filter(lambda row: row["id"] % 7)).shuffle(when("task", 20, 30))

    _, state = state_after(stream(False).batches(4, lanes=16), 16)
    seen.clear()
    ranks = 32 if word == "lanes" else 16
    on_rank(stream(True), state, 5, ranks, allow=[word])
    # A lane has 500 rows, in groups of 256. Which filter is new is decided on the first lane, once for each way.
    assert len(set(seen)) <= 256 * (2 if word == "filters" else 1)


@pytest.mark.filterwarnings("ignore:.*(work is repeated|no multiple of)")
@pytest.mark.parametrize("order", [2, 3])
@pytest.mark.parametrize(("lanes", "ranks"), [(4, 4), (4, 6), (8, 8), (6, 2)])
def test_ranks_arrive_at_the_run_of_one_process(sources, order, lanes, ranks):
    """A window holds several epochs of the tiny source, and more of them in some lanes than in others."""
    _, state = state_after(mix(sources, a=3, b=1, tiny=1).shuffle(40).batches(4, lanes=4, order=order), 24)
    stream = mix(sources, a=1, tiny=2).shuffle(40)
    alone, loaders = on_rank(stream, state, lanes=lanes), on_ranks(stream, state, ranks, lanes=lanes)
    assert ld.merge_states(loader.state_dict() for loader in loaders) == alone.state_dict()
    batches, last = state_after(alone, 4 * ranks)
    found, states = zip(*(state_after(loader, 4) for loader in loaders), strict=True)
    assert [found[slot % ranks][slot // ranks] for slot in range(4 * ranks)] == batches
    assert ld.merge_states(states) == ld.merge_states([last])


@pytest.mark.parametrize("step", ["shuffle", "filter", "cut"])
@pytest.mark.parametrize("is_pickled", [False, True])
def test_an_epoch_that_only_a_window_or_group_has_begun_ends_in_its_old_deal(tmp_path, step, is_pickled):
    """What a lane has open reaches beyond the epoch in its cursor."""
    corpus = Corpus(tmp_path)
    corpus.add("small", [[5] * 5])
    corpus.add("large", [[5] * 200])

    def stream(weight):
        rows = mix({name: ld.source(corpus.path(name)) for name in corpus.rows}, small=1, large=weight)
        rows = rows.filter(lambda row: True) if step == "filter" else rows
        rows = rows.shuffle(30) if step != "filter" else rows
        return rows.build(ld.Causal(counting_tokenizer(), max_length=3)) if step == "cut" else rows

    options = {"epochs": 3, "tail": "uneven"}
    with stream(1).batches(4, lanes=2, **options) as first:
        seen = tokens_in(islice(first, 5))
        state = (pickle.loads(pickle.dumps(first)) if is_pickled else first).state_dict()
    for loader in on_ranks(stream(3), state, 4, **options):
        seen += tokens_in(loader)
    assert seen == Counter(dict.fromkeys(corpus.tokens("small", "large"), 3))


def test_an_epoch_that_only_a_half_cut_document_has_begun_ends_in_its_old_deal(tmp_path):
    corpus = Corpus(tmp_path)
    corpus.add("a", [[17, 2], [1, 30]])
    stream = ld.source(corpus.path("a")).build(ld.Causal(counting_tokenizer(), max_length=3))
    for steps in range(1, 8):
        with stream.batches(4, lanes=2, epochs=2) as first:
            seen, state = tokens_in(islice(first, steps)), first.state_dict()
        for loader in on_ranks(stream, state, 4, epochs=2, tail="uneven"):
            seen += tokens_in(loader)
        assert seen == Counter(dict.fromkeys(corpus.tokens("a"), 2))


def test_new_files_join_the_epoch_in_which_the_lanes_stand(tmp_path):
    write_rows(tmp_path / "rows", [40] * 4)
    before, state = state_after(ld.source(tmp_path / "rows").shuffle(30).batches(4, lanes=2, epochs=3), 50)
    write_jsonl(tmp_path / "rows" / "part-new.jsonl", [{"id": 999, "text": ""}])
    stream = ld.source(sorted((tmp_path / "rows").iterdir())).shuffle(30)
    after = [batch for loader in on_ranks(stream, state, 2, epochs=3, tail="uneven") for batch in loader]
    assert Counter(ids(before + after)) == dict.fromkeys(range(160), 3) | {999: 2}


def test_each_rank_counts_its_half_used_rows_and_the_merged_state_all(tmp_path):
    corpus = Corpus(tmp_path)
    rows = corpus.add("a", [[25, 3, 60] * 20] * 2)

    def stream(length):
        return ld.source(corpus.path("a")).build(ld.MLM(counting_tokenizer(), max_length=length)).shuffle(30)

    with stream(12).batches(4, lanes=4) as first:
        given = tokens_in(islice(first, 12))
    half_used = sum(0 < sum(token in given for token in row) < len(row) for row in rows)
    with pytest.warns(UserWarning, match=r"in the lanes of rank \d, \d+ rows were half used"):
        loaders = on_ranks(stream(40), first.state_dict(), 6, allow=["task"])
    assert sum(loader.stats()["dropped"].get("half_used_rows", 0) for loader in loaders) == half_used
    merged = ld.merge_states(loader.state_dict() for loader in loaders)
    assert merged["history"]["changes"][-1]["counts"] == {"half_used_rows": half_used}


def test_a_new_filter_may_rely_on_an_old_one(sources):
    old = sources["a"].filter(lambda row: row["id"] % 5)
    before, state = state_after(old.shuffle(20).batches(4, lanes=2, epochs=1), 4)
    new = old.filter(lambda row: 4 // (row["id"] % 5) > 1).shuffle(20)
    after = [id for loader in on_ranks(new, state, 2, epochs=1, tail="uneven") for id in ids(loader)]
    assert sorted(after) == [id for id in range(4000) if id % 5 in (1, 2) and id not in ids(before)]


def test_an_edit_that_one_lane_shows_stops_that_rank(sources):
    def stream(weight, banned=None):
        return mix(sources, a=weight, b=1).filter(lambda row: row["id"] != banned).shuffle(20)

    batches, state = state_after(stream(1).batches(4, lanes=4), 4)
    edited = stream(2, banned=ids(batches[2:3])[0])
    on_rank(edited, state, 1, 4)
    with pytest.raises(ld.LazyDataError, match="not those that the state was saved with"):
        on_rank(edited, state, 2, 4)
    with pytest.warns(UserWarning, match="1 lanes give rows of their open window again"):
        loaders = on_ranks(edited, state, 4, allow=["weights", "repeats"])
    assert ld.merge_states(loader.state_dict() for loader in loaders)["history"]["changes"][-1]["counts"]


@pytest.mark.parametrize("since", ["the start", "a resume", "a change"])
@pytest.mark.parametrize("is_saved", [False, True])
def test_ranks_that_count_their_repeats_still_know_all_lanes(tmp_path, since, is_saved):
    rows, options = ld.source(write_rows(tmp_path, [50, 9], group=50)), {"epochs": 1, "tail": "repeat"}
    before, state = state_after(rows.batches(4, lanes=3, **options), 0 if since == "the start" else 3)
    stream = ld.mix({"a": rows}) if since == "a change" else rows
    loaders = on_ranks(stream, state, 3, **options)
    if is_saved:
        loaders = [on_rank(stream, loader.state_dict(), rank, 3, **options) for rank, loader in enumerate(loaders)]
    after = [take(pickle.loads(pickle.dumps(loader))) for loader in loaders]
    assert len(set(map(len, after))) == 1
    assert {id for batches in (before, *after) for id in ids(batches)} == set(range(59))
