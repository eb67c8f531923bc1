"""`loader.progress()`, against counts of what the batches held."""

import json
from collections import Counter

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

import lazydata as ld
from corpus import stored, take, write_rows
from toy import toy_documents, toy_tokenizer

TOKENIZER = toy_tokenizer()
ROWS = {"books": 150, "web": 900}
SIZES = {
    name: sum(len(ids) + 1 for ids in TOKENIZER(toy_documents(rows), add_special_tokens=False)["input_ids"])
    for name, rows in ROWS.items()
}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    formats = {"books": "jsonl", "web": "parquet"}
    return {
        name: ld.source(write_rows(folder / name, [rows], format=formats[name], documents=True))
        for name, rows in ROWS.items()
    }


def mixed(sources, window=1000, **weights):
    built = {name: sources[name].build(ld.Causal(TOKENIZER, max_length=64)) for name in weights}
    stream = ld.mix(built, weights=weights, by="tokens")
    return stream.shuffle(window) if window else stream


def counted(loader, batches, names=None):
    names = names or loader.source_names
    return Counter(names[n] for batch in take(loader, batches) for row in batch["source_ids"] for n in row if n >= 0)


def assert_matches(progress, tokens, within=0.08):
    assert {name: own["tokens"] for name, own in progress["sources"].items()} == tokens
    assert progress["tokens"] == tokens.total()
    for name, own in progress["sources"].items():
        assert own["epochs"] == pytest.approx(tokens[name] / SIZES[name], abs=within), name


@pytest.mark.parametrize("window", [0, 100, 10_000])
def test_it_goes_on_through_resumes_and_changes(sources, window):
    tokens, state = Counter(), None
    stages = [({"books": 1, "web": 1}, 2), ({"books": 1, "web": 1}, 2), ({"books": 1, "web": 4}, 4), ({"web": 1}, 4)]
    for weights, lanes in [*stages, ({"books": 0, "web": 1}, 4), ({"books": 2, "web": 1}, 4)]:
        loader = mixed(sources, window, **weights).batches(8, lanes=lanes, source_ids=True)
        if state:
            loader.load_state_dict(state, allow=["weights", "sources", "lanes"])
            assert_matches(loader.progress(), tokens)
        for _ in range(2):
            tokens += counted(loader, 36)
            assert_matches(loader.progress(), tokens)
        state = stored(loader.state_dict())
    assert tokens["books"] > 2 * SIZES["books"]


def test_merged_states_have_the_sum_of_the_ranks(sources):
    stream, tokens, state = mixed(sources, books=1, web=2), Counter(), None
    for ranks in 2, 4, 1:
        loaders = [stream.batches(8, lanes=4, rank=rank, world_size=ranks, source_ids=True) for rank in range(ranks)]
        for loader in loaders:
            if state:
                loader.load_state_dict(state)
        for loader in loaders:
            tokens += counted(loader, 10)
            loader.load_state_dict(stored(loader.state_dict()))
            tokens += counted(loader, 10)
        if ranks > 1:
            with pytest.warns(UserWarning, match="lacks the other ranks"):
                loaders[0].progress()
        state = stored(ld.merge_states([loader.state_dict() for loader in [*loaders, loaders[0]]]))
        whole = stream.batches(8, lanes=4, rank=1, world_size=2)
        whole.load_state_dict(state)
        assert_matches(whole.progress(), tokens)


@pytest.mark.parametrize("window", [0, 100])
def test_whole_passes_add_up_and_a_look_at_one_batch_does_not(sources, window):
    loader = mixed(sources, window, books=1).batches(8, epochs=1)
    for passes in 1, 2, 3:
        take(loader)
        assert loader.progress()["sources"]["books"] == {"tokens": passes * SIZES["books"], "epochs": passes}
    for _ in range(20):
        take(loader, 5)
    again = mixed(sources, window, books=1).batches(8, epochs=1)
    again.load_state_dict(stored(loader.state_dict()))
    assert 3 < again.progress()["sources"]["books"]["epochs"] < 3.2


def test_set_epoch_and_skip_keep_the_counts(sources):
    loader, tokens = mixed(sources, books=1, web=1).batches(8, lanes=2, source_ids=True), Counter()
    for epoch in range(3):
        loader.set_epoch(epoch)
        tokens += counted(loader, 30)
    assert_matches(loader.progress(), tokens)
    loader.skip(4)
    assert loader.progress()["tokens"] == tokens.total() + 4 * 8 * 64


def test_a_lone_source_keeps_its_counts_when_it_joins_a_mix(sources):
    alone = sources["web"].build(ld.Causal(TOKENIZER, max_length=64)).shuffle(1000).batches(8, source_ids=True)
    tokens = counted(alone, 80, ["web"])
    assert list(alone.progress()["sources"]) == alone.source_names
    loader = mixed(sources, books=1, web=1).batches(8, source_ids=True)
    loader.load_state_dict(stored(alone.state_dict()), allow=["sources"])
    tokens += counted(loader, 40)
    assert_matches(loader.progress(), tokens)


@pytest.mark.parametrize("is_shuffled", [False, True])
def test_an_epoch_of_take_is_one_of_its_items(sources, is_shuffled):
    rows = sources["web"].take(40)
    loader = (rows.shuffle() if is_shuffled else rows).batches(5, lanes=2)
    take(loader, 44)
    assert [own["epochs"] for own in loader.progress()["sources"].values()] == [pytest.approx(5.5, abs=0.03)]


def test_samples_count_one_by_one(sources):
    loader = ld.mix(sources).build(ld.Causal(TOKENIZER, max_length=64)).samples(8, source_ids=True)
    tokens = Counter(loader.source_names[n] for sample in take(loader, 21) for n in sample["source_ids"])
    assert {name: own["tokens"] for name, own in loader.progress()["sources"].items()} == tokens


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_states_of_workers_count_each_token_once(sources):
    loader = mixed(sources, books=1, web=1).batches(8, lanes=2)
    take(loader, 4)
    workers = StatefulDataLoader(loader, batch_size=None, num_workers=2, multiprocessing_context="fork")
    take(workers, 6)
    snapshots = workers.state_dict()["_snapshot"]["_worker_snapshots"].values()
    loader = mixed(sources, books=1, web=1).batches(8, lanes=2)
    loader.load_state_dict(ld.merge_states(snapshot["dataset_state"] for snapshot in snapshots))
    assert loader.progress()["tokens"] == 10 * 8 * 64


def test_a_state_without_counts_says_from_where_they_are_known(sources):
    loader = mixed(sources, books=1, web=1).batches(8, lanes=2)
    take(loader, 20)
    before, state = loader.progress(), stored(loader.state_dict())
    with pytest.raises(ld.LazyDataError, match="'tally' is missing or wrong"):
        loader.load_state_dict(state | {"tally": {"tokens": {"web": "many"}}})
    del state["tally"]
    loader.load_state_dict(state)
    after = json.loads(json.dumps(loader.progress()))
    assert (after["tokens"], after["tokens_counted_from_batch"]) == (0, 20)
    assert after["sources"]["web"]["epochs"] == pytest.approx(before["sources"]["web"]["epochs"])
