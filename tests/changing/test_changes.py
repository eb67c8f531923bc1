import json
import shutil
import warnings
from collections import Counter
from itertools import islice

import pyarrow as pa
import pytest

import lazydata as ld
from corpus import assert_resumes_everywhere, ids, stored, take, write_jsonl, write_rows
from counted import Corpus, counting_tokenizer, tokens_in
from lazydata.order import in_memory
from lazydata.sources.file_reader import FileReader
from toy import toy_tokenizer

ALL = ["weights", "sources", "task", "lanes"]


@pytest.fixture
def sources(tmp_path):
    """The ids of a, b and c count from 0, 1000 and 2000."""
    return {name: ld.source(write_rows(tmp_path / name, [200] * 3, first=1000 * n)) for n, name in enumerate("abc")}


def mix(sources, schedule=None, **weights):
    return ld.mix({name: sources[name] for name in weights}, weights=weights, schedule=schedule)


def state_after(loader, count):
    with loader:
        return take(loader, count), stored(loader.state_dict())


def changed(loader, state, allow=ALL):
    loader.load_state_dict(state, allow=allow)
    return loader


def share_of_a(batches):
    return sum(id < 1000 for id in ids(batches)) / len(ids(batches))


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize("window", [None, 64])
def test_new_weights_hold_at_once_with_no_burst(sources, order, window):
    def loader(**weights):
        stream = mix(sources, **weights)
        return (stream.shuffle(window) if window else stream).batches(32, lanes=2, order=order)

    before, state = state_after(loader(a=9, b=1), 15)
    after = take(changed(loader(a=1, b=1), state, ["weights"]), 4)
    assert share_of_a(before) == pytest.approx(0.9, abs=0.02) and share_of_a(after) == pytest.approx(0.5, abs=0.02)
    assert all(abs(share_of_a([batch]) - 0.5) <= (0.2 if window else 0.04) for batch in after)
    assert len(set(ids(before + after))) == 19 * 32


@pytest.mark.parametrize("window", [1, 40])
def test_a_schedule_counts_from_the_start_of_the_run_through_any_changes(sources, window):
    def loader(lanes, **weights):
        return (
            mix(sources, {600: {"a": 0} | dict.fromkeys(list(weights)[1:], 1)}, **weights)
            .shuffle(window, max_bytes=10**6)
            .batches(10, lanes=lanes)
        )

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _, state = state_after(loader(1, a=1, b=1), 21)
        _, state = state_after(changed(loader(2, a=1, b=1, c=1), state), 19)
        after = take(changed(loader(2, a=8, b=1, c=1), state), 40)
    assert sum(id < 1000 for id in ids(after)) == pytest.approx(0.8 * 200, abs=6)
    assert share_of_a(after[26:]) == 0


def test_a_refusal_names_each_difference_and_its_word(sources, tmp_path):
    def loader(stream, length=8, **options):
        return stream.build(ld.Causal(counting_tokenizer(), max_length=length)).shuffle(10).batches(2, **options)

    _, state = state_after(loader(mix(sources, a=1, b=1), lanes=2), 1)
    other = sources | {"a": sources["a"].holdout(0.5, key="id")[0]}
    cases = {
        r"weights were {'a': 0.5, 'b': 0.5} and are now {'a': 0.75, .*allow=\['weights'\]": loader(
            mix(sources, a=3, b=1)
        ),
        r"source 'c' was added \(sources\).*allow=\['sources'\]": loader(mix(sources, a=1, b=1, c=5)),
        r"source 'b' was removed.*allow=\['sources'\]": loader(sources["a"]),
        r"'b' now has no weight.*allow=\['weights'\]": loader(mix(sources, a=1, b=0)),
        r"build.max_length was 8 and is now 16.*allow=\['task'\]": loader(mix(sources, a=1, b=1), 16),
        r"lanes was 2 and is now 4.*allow=\['lanes'\]": loader(mix(sources, a=1, b=1), lanes=4),
    }
    for message, new in cases.items():
        word = message.rpartition("['")[2][:-3]
        with pytest.raises(ld.LazyDataError, match=message):
            new.load_state_dict(state, allow=[own for own in ALL if own != word])
        new.load_state_dict(state, allow=[word])
    never = {
        "seed was 0 and is now 1": loader(mix(sources, a=1, b=1), seed=1),
        "lanes was 2 and is now 1": loader(mix(sources, a=1, b=1), lanes=1),
        "source 'a' has a new holdout step": loader(mix(other, a=1, b=1)),
        "a data.digest was": loader(ld.mix({"a": sources["c"], "b": sources["b"]})),
        "build.task was 'causal'": mix(sources, a=1, b=1).build(ld.MLM(counting_tokenizer())).shuffle(10).batches(2),
        "was shuffled": mix(sources, a=1, b=1).build(ld.Causal(counting_tokenizer(), max_length=8)).batches(2),
    }
    for message, new in never.items():
        with pytest.raises(ld.LazyDataError, match=f"{message}.*no word allows that.*start without it"):
            new.load_state_dict(state, allow=ALL)
    with pytest.raises(ld.LazyDataError, match="some of"):
        loader(mix(sources, a=1, b=1)).load_state_dict(state, allow=["weight"])


def test_what_cannot_be_changed_says_why(sources):
    _, state = state_after(sources["a"].batches(4, rank=0, world_size=2), 1)
    with pytest.raises(ld.LazyDataError, match="merge_states"):
        changed(mix(sources, a=1, b=1).batches(4, rank=0, world_size=2), state)
    _, state = state_after(sources["a"].take(9).batches(4), 1)
    with pytest.raises(ld.LazyDataError, match=r"\.take cannot be changed"):
        changed(sources["a"].take(9).batches(4, lanes=2), state)


def test_allowing_what_has_not_changed_changes_nothing(sources):
    stream = mix(sources, a=2, b=1).shuffle(50)
    unbroken, (_, state) = take(stream.batches(4), 20), state_after(stream.batches(4), 9)
    loader = changed(stream.batches(4), state)
    assert loader.state_dict() == state and take(loader, 11) == unbroken[9:]


def test_a_changed_state_is_an_ordinary_one(sources):
    _, state = state_after(mix(sources, a=9, b=1).shuffle(30).batches(8, lanes=2), 7)
    stream = mix(sources, a=1, b=1, c=1).shuffle(30)
    first = stored(changed(stream.batches(8, lanes=6), state).state_dict())
    assert first["version"] == 3 and first["history"]["changes"][0]["words"] == ["weights", "sources", "lanes"]
    assert_resumes_everywhere(lambda: changed(stream.batches(8), first, ()), 60, every=7)
    alone, last = state_after(changed(stream.batches(8), first, ()), 120)
    assert max(len(json.dumps(last)), len(json.dumps(first))) < 4000
    assert '"=' in json.dumps(first["lanes"]) and '"=' not in json.dumps(last["lanes"])  # The remainders are used up.
    for ranks in 2, 3:
        loaders = [changed(stream.batches(8, lanes=6, rank=n, world_size=ranks), state) for n in range(ranks)]
        found = [take(loader, 120 // ranks) for loader in loaders]
        assert [found[slot % ranks][(slot - 7) // ranks] for slot in range(7, 127)] == alone
        merged = ld.merge_states(loader.state_dict() for loader in loaders)
        assert (merged["lanes"], merged["history"]) == (last["lanes"], last["history"])
    damaged = stored(first)
    damaged["history"]["pasts"]["a"]["segments"][0]["lanes"] = 3
    for bad in damaged, first | {"version": 1}, {name: own for name, own in first.items() if name != "history"}:
        with pytest.raises(ld.LazyDataError, match="damaged"):
            stream.batches(8).load_state_dict(bad)


def test_a_new_epoch_after_a_change_is_that_of_a_new_run(sources):
    _, state = state_after(sources["a"].shuffle(30).batches(8, lanes=2, epochs=1), 7)
    loader, new = (mix(sources, a=1, b=1).shuffle(30).batches(8, lanes=4, epochs=1) for _ in range(2))
    assert len(ids(take(changed(loader, state)))) == 1200 - 56
    new.set_epoch(1)
    assert take(loader) == take(new) and len(loader.stats()["changes"]) == 1


def test_inspect_shows_the_changes_and_traces_rows_of_old_and_new_files(sources, tmp_path):
    _, state = state_after(sources["a"].batches(5, lanes=1), 118)
    shutil.copy(tmp_path / "b" / "part-001.parquet", tmp_path / "a" / "early.parquet")
    stream = ld.source(tmp_path / "a")
    state = changed(stream.batches(5), state).state_dict()
    for skip, place in (0, "part-002.parquet, row 19"), (2, "early.parquet, row "):
        shown = " ".join(repr(ld.inspect(stream, state=state, skip=skip, world_size=1)).split())
        assert place in shown and "118 sources the source had 3 files and now has 4" in shown


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(
    ("files", "format", "order"),
    [(1, "parquet", 2), (200, "jsonl.gz", 2), (300, "jsonl", 2), (6, "parquet", 1), (48, "jsonl", 1)],
)
@pytest.mark.slow
def test_new_lanes_share_the_rows_evenly_and_decode_little_twice(tmp_path, monkeypatch, files, format, order, shuffle):
    monkeypatch.setattr(in_memory, "memory_for", lambda lane: 0)
    monkeypatch.setattr("lazydata.order.deal.by_size.ROUND_BLOCKS", 8)
    stream = ld.source(write_rows(tmp_path / "rows", [12_000 // files] * files, group=25, format=format))
    stream, options = stream.shuffle(20) if shuffle else stream, {"epochs": 1, "order": order, "tail": "uneven"}
    before, state = state_after(stream.batches(10, lanes=2, **options), 30)
    loaders = [changed(stream.batches(10, rank=rank, world_size=6, **options), state) for rank in range(6)]
    opened, read, read_small = Counter(), FileReader.read, FileReader.read_small

    def note(reader, file, block, *arguments):
        opened[file, block] += 1
        return read(reader, file, block, *arguments)

    def note_small(reader, files):
        found = read_small(reader, files)
        opened.update((file, 0) for file in files if found)
        return found

    monkeypatch.setattr(FileReader, "read", note)
    monkeypatch.setattr(FileReader, "read_small", note_small)
    after = [ids(loader) for loader in loaders]
    assert sorted(ids(before) + [id for own in after for id in own]) == list(range(12_000))
    assert min(map(len, after)) > 0.85 * max(map(len, after))
    # Without the division it would be 3. A round of small files, which is read whole, is a large part of so few.
    assert opened.total() < (2.8 if files == 300 and not shuffle else 1.5) * len(opened)


def test_files_may_be_appended_until_there_are_many_small_ones(tmp_path):
    folder = write_rows(tmp_path / "rows", [5] * 250, group=2)
    before, state = state_after(ld.source(folder).batches(7, epochs=2), 20)
    for number in range(10):
        write_jsonl(tmp_path / "rows" / f"part-100-{number}.jsonl", [{"id": 1250 + number, "text": ""}])
    listed = sorted(map(str, (tmp_path / "rows").iterdir()))
    after = ids(changed(ld.source(listed).batches(7, epochs=2), state))
    assert ids(before) + after[:1120] == list(range(1260)) and sorted(after[1120:]) == list(range(1260))


@pytest.mark.parametrize("fate", ["deleted", "first release", "filtered"])
def test_a_source_that_cannot_be_read_again_is_removed_only_with_repeats(sources, tmp_path, fate):
    if fate == "filtered":
        sources["b"] = sources["b"].filter(lambda row: True)
    options = {"lanes": 2, "epochs": 1, "order": 1 if fate == "first release" else 2}
    before, state = state_after(mix(sources, a=1, b=1).shuffle(50).batches(8, **options), 15)
    if fate == "first release":
        del state["sources"]
    if fate != "deleted":
        rest = ids(changed(mix(sources, a=1, b=0).shuffle(50).batches(8, **options), state, ["weights"]))
        assert sorted(rest + [id for id in ids(before) if id < 1000]) == list(range(600))
    else:
        shutil.rmtree(tmp_path / "b")
    loader = mix(sources, a=1).shuffle(50).batches(8, **options)
    with pytest.raises(ld.LazyDataError, match=r"weight of 0.*'repeats'"):
        changed(loader, state)
    with pytest.warns(UserWarning, match="2 lanes give rows of their open window again"):
        changed(loader, state, ["sources", "repeats"])
    seen = Counter(id for id in ids(before) + ids(loader) if id < 1000)
    assert len(seen) == 600 and 0 < seen.total() - 600 <= 2 * 50


def test_a_removed_source_is_read_by_the_arguments_in_the_state_which_hold_no_secret(sources, tmp_path):
    sources["b"] = ld.source(
        tmp_path / "b", columns=["id"], where=[["id", ">", 1100]], storage_options={"key": "s3cret"}
    )
    sources["c"] = ld.source("https://me:s3cret@127.0.0.1:9/rows.jsonl?signature=s3cret")
    before, state = state_after(mix(sources, a=1, b=1, c=0).shuffle(50).batches(8, lanes=2, epochs=1), 15)
    assert "s3cret" not in json.dumps(state)
    rest = ids(changed(sources["a"].shuffle(50).batches(8, epochs=1), state, ["sources"]))
    assert sorted(rest + [id for id in ids(before) if id < 1000]) == list(range(600))


@pytest.mark.parametrize("first, last", [("a", "ab"), ("ab", "a")])
def test_a_source_without_a_name_returns_by_its_files(sources, first, last):
    def loader(names):
        return (sources["a"] if names == "a" else mix(sources, **dict.fromkeys(names, 1))).batches(8, epochs=1)

    before, state = state_after(loader(first), 10)
    _, state = state_after(changed(loader("b"), state), 3)
    assert sorted(id for id in ids(before) + ids(changed(loader(last), state)) if id < 1000) == list(range(600))


@pytest.mark.parametrize("fate", ["mapped", "shortened"])
def test_a_paused_source_must_return_as_it_was(sources, tmp_path, fate):
    _, state = state_after(mix(sources, a=1, b=1).batches(8), 10)
    _, state = state_after(changed(mix(sources, a=0, b=1).batches(8), state), 3)
    fewer = sorted((tmp_path / "a").iterdir())[1:]
    sources["a"] = sources["a"].map(lambda row: row) if fate == "mapped" else ld.source(fewer)
    with pytest.raises(ld.LazyDataError, match="source 'a' was read before, with other files"):
        changed(mix(sources, a=1, b=1).batches(8), state)


def test_a_paused_source_may_return_with_a_further_filter(sources):
    before, state = state_after(mix(sources, a=1, b=1).batches(8, epochs=1), 10)
    _, state = state_after(changed(mix(sources, a=0, b=1).batches(8, epochs=1), state), 3)
    sources["a"] = sources["a"].filter(lambda row: row["id"] % 2)
    after = [id for id in ids(changed(mix(sources, a=1, b=1).batches(8, epochs=1), state)) if id < 1000]
    assert after == [id for id in range(1, 600, 2) if id not in ids(before)]


def test_a_source_whose_task_was_gone_returns_only_with_repeats_and_not_to_its_start(tmp_path):
    corpus, tokenizer = Corpus(tmp_path), counting_tokenizer()
    tasks = {"a": ld.Causal(tokenizer, max_length=8), "b": ld.MLM(tokenizer, max_length=8)}
    for name in tasks:
        corpus.add(name, [[6] * 300])

    def loader(names):
        streams = {name: ld.source(corpus.path(name)).build(tasks[name]).shuffle(10) for name in names}
        return ld.mix(streams).batches(4, lanes=1, epochs=1)

    first = loader("ab")
    before = list(islice(first, 46))
    second = changed(loader("a"), stored(first.state_dict()))
    between, state = list(islice(second, 3)), stored(second.state_dict())
    with pytest.raises(ld.LazyDataError, match=r"source 'b' could not be read again.*'repeats'"):
        changed(loader("ab"), state)
    with pytest.warns(UserWarning, match="give rows of their open window again"):
        seen = tokens_in([*before, *between, *changed(loader("ab"), state, [*ALL, "repeats"])])
    assert seen.keys() == corpus.tokens("a", "b").keys() and seen.total() - len(seen) <= 10 * 6


def test_a_renamed_source_starts_anew_with_a_warning(sources):
    _, state = state_after(mix(sources, a=1, b=1).batches(8), 3)
    with pytest.warns(UserWarning, match="'z' has the files of 'a'"):
        loader = changed(ld.mix({"z": sources["a"], "b": sources["b"]}).batches(8), state)
    assert {0, 1012} < set(ids(take(loader, 1)))


@pytest.mark.parametrize("shuffle", [0, 30])
def test_another_length_drops_the_rest_of_half_used_rows_and_counts_them(tmp_path, shuffle):
    corpus = Corpus(tmp_path)
    rows = corpus.add("a", [[25, 3, 60] * 20] * 2)

    def loader(length):
        stream = ld.source(corpus.path("a")).build(ld.MLM(counting_tokenizer(), max_length=length))
        return (stream.shuffle(shuffle) if shuffle else stream).batches(4, lanes=2, epochs=1)

    with loader(12) as first:
        before = tokens_in(islice(first, 11))
    with pytest.warns(UserWarning, match="half used"):
        second = changed(loader(40), first.state_dict(), ["task"])
    half_used = [row for row in rows if 0 < sum(token in before for token in row) < len(row)]
    assert tokens_in(second) == Counter(token for row in rows if not before.keys() & row for token in row)
    assert 0 < len(half_used) == second.stats()["dropped"]["half_used_rows"] <= 2 * (shuffle + 1)


def test_what_is_left_of_a_document_is_not_filtered_by_its_length(tmp_path):
    corpus = Corpus(tmp_path)
    rows = corpus.add("a", [[21, 3] * 30])

    def loader(length):
        stream = ld.source(corpus.path("a")).build(ld.Causal(counting_tokenizer(), max_length=length))
        return stream.filter_length(min_tokens=20).shuffle(30).batches(4, lanes=1, epochs=1)

    with loader(5) as first:
        seen = tokens_in(islice(first, 4))
    assert seen + tokens_in(changed(loader(16), first.state_dict())) == Counter(t for row in rows[::2] for t in row)


def test_sentence_pairs_of_a_half_used_row_go_on_as_they_would_have(tmp_path):
    stream = ld.source(write_rows(tmp_path / "a", [40], documents=True))
    stream = stream.build(ld.SOP(toy_tokenizer(), max_length=24, mask=0)).shuffle(50)

    def pairs(batches):
        return sorted(row for batch in batches for row in batch["input_ids"])

    before, state = state_after(stream.batches(4, lanes=1, epochs=1), 5)
    after = take(changed(ld.mix({"a": stream}).batches(4, lanes=3, epochs=1), state))
    assert pairs(before + after) == pairs(take(stream.batches(4, lanes=1, epochs=1)))


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: rows.slice(0, len(rows) // 2),
        lambda rows: rows.take(list(reversed(range(len(rows))))),
        lambda rows: rows.sort_by([("text", "descending")]),
    ],
    ids=["fewer", "reversed", "sorted"],
)
def test_a_change_behind_a_map_that_moves_rows_is_refused_or_repeats(sources, function):
    stream = sources["a"].map(function, batched="arrow")
    _, state = state_after(stream.batches(8, epochs=1), 3)
    with pytest.raises(ld.LazyDataError, match=r"hides which of them were given.*'repeats'"):
        changed(ld.mix({"a": stream}).batches(8, epochs=1), state)
    with pytest.warns(UserWarning, match="1 lanes give rows of their open window again"):
        loader = changed(ld.mix({"a": stream}).batches(8, epochs=1), state, [*ALL, "repeats"])
    assert ids(loader) == ids(stream.batches(8, epochs=1))


def test_no_word_adds_a_take(sources):
    _, state = state_after(mix(sources, a=1, b=1).batches(8), 3)
    for stream in mix(sources, a=2, b=1).take(600), mix(sources | {"a": sources["a"].take(600)}, a=2, b=1):
        with pytest.raises(ld.LazyDataError, match=r"has a new take step \(no word allows that\)"):
            changed(stream.batches(8), state, [*ALL, "filters"])


def test_the_instances_of_a_half_used_row_are_still_filtered_by_their_length(tmp_path):
    corpus = Corpus(tmp_path)
    rows = {name: corpus.add(name, [[22] * 20]) for name in "ab"}

    def loader(weight):
        mixed = ld.mix({name: ld.source(corpus.path(name)) for name in "ab"}, weights={"a": weight, "b": 1})
        instances = mixed.build(ld.MLM(counting_tokenizer(), max_length=12)).filter_length(min_tokens=10)
        return instances.batches(1, lanes=1, epochs=1)

    with loader(1) as first:
        seen = tokens_in(islice(first, 5))
    seen += tokens_in(changed(loader(2), first.state_dict(), ["weights"]))
    assert seen == Counter(token for row in rows["a"] + rows["b"] for token in row[:20])


class Copies(ld.Task):
    columns = ("id",)

    def __init__(self, times):
        self.times = times

    def build(self, rows, keys, counts):
        parents = [row for row in range(len(rows)) for _ in range(self.times)]
        return pa.record_batch({"id": rows["id"].take(parents)}), parents


class Opaque(Copies):
    def __init__(self, half):
        super().__init__(2 * half)


def test_a_task_of_ones_own_is_made_again_from_its_attributes(sources):
    _, state = state_after(sources["a"].build(Copies(3)).batches(4), 1)
    with pytest.warns(UserWarning, match="1 rows were half used"):
        assert ids(take(changed(sources["a"].build(Copies(2)).batches(4), state), 1)) == [2, 2, 3, 3]
    _, state = state_after(sources["a"].build(Opaque(3)).batches(4), 1)
    with pytest.raises(ld.LazyDataError, match="attribute of the same name"):
        changed(sources["a"].build(Opaque(2)).batches(4), state)
