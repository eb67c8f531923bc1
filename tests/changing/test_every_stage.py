"""What must hold for every kind of stage. A new one fails here until it has a stream in `STREAMS`."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from itertools import combinations, islice, product
from pathlib import Path
from pkgutil import walk_packages

import numpy as np
import pyarrow.parquet as pq
import pytest

import lazydata as ld
from corpus import assert_resumes_everywhere, ids, stored, take, write_rows
from counted import Corpus, counting_tokenizer, tokens_in
from lazydata.order.stage import Stage
from lazydata.order.stages.transform import Made, Transform, kept
from lazydata.plan.changing.resuming import WORDS
from lazydata.text.cleaning.rules import Rules

ALL = [word for word in WORDS if word != "repeats"]

ONLY_LENGTH = dict.fromkeys(Rules.checked("gopher", "en", {}).thresholds) | {"min_words": 6}


def causal(rows, **options):
    return rows.build(ld.Causal(counting_tokenizer(), max_length=8, **options))


def masked(rows):
    return rows.build(ld.MLM(counting_tokenizer(), max_length=8))


# For each stage's name, a stream that has it, made of one path.
STREAMS = {
    "data": ld.source,
    "where": lambda path: ld.source(path, where=[["id", ">", 300]]),
    "filter": lambda path: ld.source(path).filter(lambda row: row["id"] % 3),
    "map": lambda path: ld.source(path).map(lambda row: {"text": row["text"][:4]}),
    "normalize": lambda path: ld.source(path).normalize(text="title"),
    "clean": lambda path: ld.source(path).clean("gopher", text="title", **ONLY_LENGTH),
    "exclude": lambda path: ld.source(path).exclude(ld.source(path, where=[["id", ">", 600]]), text="title"),
    "holdout": lambda path: ld.source(path).holdout(0.3, key="id")[0],
    "rename": lambda path: ld.source(path).rename_columns({"id": "number"}),
    "take": lambda path: ld.source(path).take(90),
    "shuffle": lambda path: ld.source(path).shuffle(20),
    "mix": lambda path: ld.mix({"inner": ld.source(path)}),
    "build": lambda path: masked(ld.source(path)),
    "lengths": lambda path: masked(ld.source(path)).filter_length(min_tokens=5),
    "cut": lambda path: causal(ld.source(path)),
    "pack": lambda path: causal(ld.source(path), packing="best_fit"),
    "turns": lambda path: ld.mix(
        {
            "x": causal(ld.source(path, where=[["id", ">", 300]])),
            "y": masked(ld.source(path, where=[["id", "<=", 300]])),
        }
    ),
}


@pytest.fixture
def path(tmp_path):
    corpus = Corpus(tmp_path)
    corpus.add("a", [[1, 9, 20] * 20] * 2)
    for file in Path(corpus.path("a")).iterdir():
        table = pq.read_table(file)
        titles = [f"the title of row {id}" + " too" * (id % 2) for id in table["id"].to_pylist()]
        pq.write_table(
            table.append_column("title", [titles]), file, row_group_size=pq.read_metadata(file).row_group(0).num_rows
        )
    return corpus.path("a")


def subclasses(kind):
    return {kind}.union(*map(subclasses, kind.__subclasses__()))


def test_every_stage_has_a_stream(path):
    for package in "lazydata.order", "lazydata.plan":
        for module in walk_packages(import_module(package).__path__, f"{package}."):
            import_module(module.name)
    kinds = [kind for kind in subclasses(Stage) if kind.__module__.startswith("lazydata.")]
    names = [name for kind in kinds if isinstance(name := vars(kind).get("name"), str)]
    assert sorted(names) == sorted(STREAMS)
    for name, stream in STREAMS.items():
        assert name in {stage.name for _, stage in stream(path)._plan.walk()}


@pytest.mark.parametrize("name", STREAMS)
def test_it_resumes_exactly(path, name):
    assert_resumes_everywhere(lambda: STREAMS[name](path).batches(7, lanes=2), 12, every=5)


@pytest.mark.parametrize("name", STREAMS)
def test_it_goes_on_exactly_on_more_lanes_or_says_why_not(path, name):
    stream = STREAMS[name](path)
    with stream.batches(3, lanes=1, epochs=1) as first:
        before = tokens_in(islice(first, 5))
    second = stream.batches(3, lanes=2, epochs=1)
    if name == "take":
        with pytest.raises(ld.LazyDataError, match="cannot be changed"):
            second.load_state_dict(first.state_dict(), allow=ALL)
        return
    second.load_state_dict(stored(first.state_dict()), allow=ALL)
    assert before + tokens_in(second) == tokens_in(stream.batches(3, epochs=1))


def test_going_from_any_stream_to_any_other_is_refused_or_exact(path):
    accepted = set()
    for old, make in STREAMS.items():
        with make(path).batches(3, lanes=1, epochs=1) as first:
            before = tokens_in(islice(first, 5))
        for new in STREAMS.keys() - {old}:
            second = STREAMS[new](path).batches(3, lanes=1, epochs=1)
            with suppress(ld.LazyDataError):
                second.load_state_dict(first.state_dict(), allow=["task", "filters", "weights"])
                accepted.add((old, new))
            if (old, new) in accepted and not second.stats()["dropped"].get("half_used_rows"):
                whole = tokens_in(STREAMS[new](path).batches(3, epochs=1))
                passed_over = Counter()
                if old in ("lengths", "clean", "exclude"):
                    passed_over = whole - tokens_in(make(path).batches(3, epochs=1))
                assert tokens_in(second) - passed_over == whole - before - passed_over, (old, new)
    both_ways = [("build", "lengths"), ("cut", "pack")]
    bare = "data", "mix", "normalize", "clean", "exclude"
    both_ways += combinations(bare, 2)
    assert accepted == {*both_ways, *(pair[::-1] for pair in both_ways), *product(bare, ["filter", "where"])}


@dataclass(frozen=True)
class Multiples(Transform):
    """All that a new stage needs."""

    divisor: int

    name = "multiples"

    def apply(self, rows, lane):
        return kept(rows, rows.data["id"].to_numpy() % self.divisor == 0, lane, "other_rows")


@dataclass(frozen=True)
class Twice(Transform):
    name = "twice"

    def apply(self, rows, lane):
        parents = np.repeat(np.arange(len(rows)), 2)
        return Made(rows.data.take(parents), parents)


@pytest.fixture
def mixed(tmp_path):
    sources = {
        name: ld.source(write_rows(tmp_path / name, [300], first=first)) for name, first in [("a", 0), ("b", 300)]
    }

    def loader(stage, weight=1):
        rows = ld.Stream(stage(ld.mix(sources, weights={"a": weight, "b": 1})._plan))
        return rows.shuffle(30).batches(7, lanes=2, epochs=1)

    return loader


def test_a_new_stage_survives_a_change_of_weights_and_refuses_its_own_changes(mixed):
    before = take(first := mixed(lambda rows: Multiples(rows, 3)), 5)
    second = mixed(lambda rows: Multiples(rows, 3), weight=4)
    second.load_state_dict(stored(first.state_dict()), allow=["weights"])
    assert sorted(ids(before) + ids(second)) == list(range(0, 600, 3))
    for other in lambda rows: Multiples(rows, 2), lambda rows: rows, lambda rows: Twice(Multiples(rows, 3)):
        with pytest.raises(ld.LazyDataError, match="no word allows that"):
            mixed(other).load_state_dict(first.state_dict(), allow=ALL)


def test_a_new_stage_that_cannot_tell_what_it_has_given_of_a_row_refuses_a_change(mixed):
    take(first := mixed(Twice), 5)
    with pytest.raises(ld.LazyDataError, match="hides which of them were given"):
        mixed(Twice, weight=4).load_state_dict(first.state_dict(), allow=ALL)


def test_a_new_stage_is_shown_and_counted_and_needs_a_name_of_its_own(tmp_path):
    rows = ld.source(write_rows(tmp_path, [300]))
    thirds = ld.Stream(Multiples(rows._plan, 3))
    assert repr(thirds).endswith(".multiples(divisor=3)>")
    assert ld.weights_by_size({"all": rows, "thirds": thirds}) == pytest.approx({"all": 0.75, "thirds": 0.25})
    with pytest.raises(TypeError, match="Filter already has the name"):
        type("Other", (Transform,), {"name": "filter"})


def test_a_source_that_has_moved_into_a_mix_is_named_as_the_difference(tmp_path):
    rows = ld.source(write_rows(tmp_path, [20]))
    take(first := rows.batches(4), 1)
    with pytest.raises(ld.LazyDataError, match="the source was not in a mix") as refusal:
        ld.mix({"only": rows}).batches(4).load_state_dict(first.state_dict())
    assert "files" not in str(refusal.value)
