"""`lazydata inspect --by-step`, against the batches that the loaders of all ranks give."""

import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from typer.testing import CliRunner

import lazydata as ld
from lazydata.cli.main import app
from lazydata.order.stages.shuffle import Shuffle
from test_inspect import Page, printed, write
from toy import toy_tokenizer

# Each source has one word, which is one token, so a batch tells whose tokens it holds.
WORDS = {"a": "ba", "b": "ko", "c": "mi"}
WEIGHTS = {"a": 6, "b": 3, "c": 1}
TOKENIZER = toy_tokenizer()
NAMES = {TOKENIZER.convert_tokens_to_ids(word): name for name, word in WORDS.items()}
EOS = TOKENIZER.eos_token_id


def rows_of(name, count=2000):
    lengths = random.Random(name).choices(range(2, 6 if name == "a" else 14), k=count)
    texts = (" ".join([WORDS[name]] * length) for length in lengths)
    return [{"text": text, "inputs": text, "targets": WORDS[name]} for text in texts]


@pytest.fixture
def sources(tmp_path):
    write(tmp_path, **{name: rows_of(name) for name in WORDS})
    return {name: ld.source(tmp_path / f"{name}.jsonl") for name in WORDS}


def built_apart(sources, tasks, **options):
    return ld.mix(
        {name: rows.build(task) for (name, rows), task in zip(sources.items(), tasks, strict=True)}, **options
    )


def causal(**options):
    return ld.Causal(TOKENIZER, max_length=32, **options)


STREAMS = {
    "rows": lambda sources: ld.mix(sources, weights=WEIGHTS),
    "shuffled rows": lambda sources: ld.mix(sources, weights=WEIGHTS).shuffle(20),
    "instances": lambda sources: ld.mix(sources, weights=WEIGHTS).build(ld.MLM(TOKENIZER, max_length=32)).shuffle(20),
    "packed": lambda sources: ld.mix(sources, weights=WEIGHTS).build(causal(packing="best_fit")).shuffle(20),
    "packed pairs": lambda sources: ld.mix(sources, weights=WEIGHTS).build(
        ld.Seq2Seq(TOKENIZER, max_input=32, max_target=16, pack=True)
    ),
    "by tokens": lambda sources: built_apart(sources, [causal()] * 3, weights=WEIGHTS, by="tokens").shuffle(20),
    "turns": lambda sources: built_apart(
        sources, [causal(), causal(), ld.MLM(TOKENIZER, max_length=32)], weights=WEIGHTS
    ).shuffle(20),
}


def members_in(batch):
    """Return the source and the number of tokens of each row or document in a batch."""
    if "text" in batch:
        return [(NAMES[TOKENIZER.convert_tokens_to_ids(text[:2])], 0) for text in batch["text"]]
    ids = batch["input_ids"]
    if (ids == TOKENIZER.cls_token_id).any():
        ids = ids.where(batch["labels"] == -100, batch["labels"])
    members = []
    for row in ids.numpy():
        row = row[row != TOKENIZER.pad_token_id]
        name = NAMES[next(token for token in row if token in NAMES)]
        for part in filter(len, np.split(row, np.flatnonzero(row == EOS) + 1)):
            members.append((NAMES.get(part[0], name), len(part)))
    return members


@pytest.fixture(autouse=True)
def little_reading_ahead(monkeypatch):
    """Loaders would otherwise build hundreds of batches that no test takes."""
    monkeypatch.setattr("lazydata.feed.slot_producer.MOST_BATCHES_AHEAD", 2)


def loaders_of(stream, ranks, **options):
    return [stream.batches(4, rank=rank, world_size=ranks, threads=1, **options) for rank in range(ranks)]


def assert_same_shares(report, loaders, steps):
    expected = list(zip(*(list(islice(loader, steps)) for loader in loaders), strict=True))
    assert len(report.steps.items.totals) == len(expected) == steps
    for step, batches in enumerate(expected):
        items, tokens = Counter(), Counter()
        for name, length in (member for batch in batches for member in members_in(batch)):
            items[name] += 1
            tokens[name] += length
        for shares, amounts in (report.steps.items, items), (report.steps.tokens, +tokens):
            found = {
                source.name.rpartition("/")[2]: round(source.by_step[step] * shares.totals[step])
                for source in (shares.sources if shares else [])
            }
            assert +Counter(found) == amounts


@pytest.mark.parametrize("kind", STREAMS)
@pytest.mark.parametrize(("ranks", "lanes"), [(3, None), (4, 6)])
@pytest.mark.filterwarnings("ignore:.*the work is repeated")
def test_the_shares_of_each_step_are_those_of_the_ranks_batches(sources, kind, ranks, lanes):
    stream = STREAMS[kind](sources)
    report = ld.inspect(stream, 4, world_size=ranks, lanes=lanes, seed=5, by_step=7).report
    assert report.steps.takes_turns == (kind == "turns")
    assert_same_shares(report, loaders_of(stream, ranks, lanes=lanes, seed=5), 7)


def test_sequences_that_are_cut_from_several_sources_count_by_their_documents(sources):
    """A sequence may begin with the EOS of a document, whose source only the sequence before it tells."""
    stream = ld.mix(sources, weights=WEIGHTS).build(causal())
    shares = ld.inspect(stream, 4, world_size=2, by_step=6).report.steps.tokens
    expected = [Counter() for _ in range(6)]
    for loader in loaders_of(stream, 2):
        name = None
        for step, batch in enumerate(islice(loader, 6)):
            for token in batch["input_ids"].flatten().tolist():
                expected[step][name := NAMES.get(token, name)] += 1
    for source in shares.sources:
        assert source.by_step == [tokens[source.name] / tokens.total() for tokens in expected]


@pytest.mark.parametrize("ranks_after", [2, 4])
def test_steps_go_on_from_a_merged_state_on_any_number_of_ranks(sources, ranks_after):
    stream = STREAMS["by tokens"](sources)
    before = loaders_of(stream, 2, seed=3)
    for loader in before:
        loader.skip(5)
    state = ld.merge_states([loader.state_dict() for loader in before])
    after = loaders_of(stream, ranks_after, seed=3)
    for loader in after:
        loader.load_state_dict(state)
        loader.skip(2)
    report = ld.inspect(stream, state=state, world_size=ranks_after, skip=2, by_step=5).report
    assert (report.steps.first_step, report.steps.first_batch) == (2, 10 + 2 * ranks_after)
    assert_same_shares(report, after, 5)
    for given, world_size, cause in (before[0].state_dict(), None, "merge_states"), (state, None, "--world-size"):
        with pytest.raises(ld.LazyDataError, match=cause):
            ld.inspect(stream, state=given, world_size=world_size, by_step=5)


def test_the_steps_end_with_the_stream(sources):
    stream = STREAMS["rows"](sources)
    state = stream.batches(4, epochs=1, lanes=2).state_dict()
    assert sum(ld.inspect(stream, state=state, world_size=2, by_step=10**9).report.steps.items.totals) == 6000
    with pytest.raises(ld.LazyDataError, match="ends before"):
        ld.inspect(stream, state=state, world_size=2, skip=1000, by_step=1)


@pytest.mark.parametrize("kind", ["instances", "turns"])
def test_the_spreads_are_those_of_the_steps_and_of_the_same_items_shuffled(sources, kind):
    stream = STREAMS[kind](sources)
    shares = ld.inspect(stream, 4, world_size=2, by_step=60).report.steps.tokens
    batches = [
        batch for step in zip(*(islice(one, 60) for one in loaders_of(stream, 2)), strict=True) for batch in step
    ]
    members = list(map(members_in, batches))
    draws = members if kind == "turns" else [[member] for batch in members for member in batch]
    amounts = np.array([[sum(n for owner, n in draw if owner == name) for name in WORDS] for draw in draws])

    def variances(amounts):
        by_step = amounts.reshape(60, -1, 3).sum(1)
        excess = by_step - by_step.sum(1, keepdims=True) * by_step.sum(0) / by_step.sum()
        return excess.var(0, ddof=1) / by_step.sum(1).mean() ** 2

    generator = np.random.default_rng(0)
    shuffled = np.mean([variances(generator.permutation(amounts)) for _ in range(500)], 0)
    assert [source.spread for source in shares.sources] == pytest.approx(variances(amounts) ** 0.5)
    assert [source.independent_spread for source in shares.sources] == pytest.approx(shuffled**0.5, rel=0.03)
    assert shares.independent_spread == pytest.approx(shuffled.mean() ** 0.5, rel=0.03)


def test_many_ranks_have_few_windows_open_at_once(sources, monkeypatch):
    read, open_now, most_open = Shuffle.read, set(), []

    def watched(self, lane, cursor):
        open_now.add(lane.seat.index)
        most_open.append(len(open_now))
        try:
            yield from read(self, lane, cursor)
        finally:
            open_now.discard(lane.seat.index)

    monkeypatch.setattr(Shuffle, "read", watched)
    report = ld.inspect(STREAMS["shuffled rows"](sources), 2, world_size=64, by_step=2).report
    assert report.lanes == len(most_open) == 64 and max(most_open) <= 2


def test_the_command_prints_each_step_and_the_page_draws_them(tmp_path):
    recipe = write(tmp_path, "name: causal, max_length: 32", weights=WEIGHTS, **{name: rows_of(name) for name in WORDS})
    flags = "--world-size", 2, "--batch-size", 4, "--by-step", 5
    tokens = json.loads(printed(recipe, *flags, "--json"))["steps"]["tokens"]
    text = printed(recipe, *flags, "--html", tmp_path / "page.html")
    lines = [line.split() for line in text.splitlines()]
    for step in range(5):
        assert [str(step), "256", *(f"{source['by_step'][step]:.1%}" for source in tokens["sources"])] in lines
    spread = f"spreads by {100 * tokens['spread']:.2f} points"
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert spread in text and spread in Page(page).text and page.count("<svg") == 6
    assert CliRunner().invoke(app, ["inspect", str(recipe), "--by-step", "5", "--show", "1"]).exit_code == 2


def test_hundreds_of_steps_take_a_line_for_each_source_and_hide_no_spike(tmp_path):
    names = [f"source{number:02}" for number in range(20)]
    write(tmp_path, **{name: ["text"] * 5 for name in names})
    usual = dict.fromkeys(names, 1) | {"source00": 0}
    spike = dict.fromkeys(names, 0) | {"source00": 1}
    streams = {name: ld.source(tmp_path / f"{name}.jsonl") for name in names}
    stream = ld.mix(streams, weights=usual, schedule={1500: spike, 1510: usual})
    lines = repr(ld.inspect(stream, 10, by_step=300)).splitlines()
    rows = [line for line in lines if line.startswith("source")]
    assert len(rows) == 20 and len(lines) < 30 and max(map(len, rows)) <= 80
    chart = rows[0].split()[-1]
    assert set(chart) == {"·", "█"} and abs(chart.index("█") - len(chart) / 2) <= 1
