"""What one optimizer step sees. Step i of W ranks is slots i·W to (i+1)·W − 1, so one process stands for them all."""

import random
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lazydata as ld
from corpus import assert_resumes_everywhere, seeds, stored, take
from toy import toy_tokenizer

TOKENIZER = toy_tokenizer()
ROWS = 6000
NAMES = "abcde"
FIRST_TOKEN = 10  # Every token of source n is FIRST_TOKEN + n.


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """Each source's rows are sorted by label, and later sources have longer rows."""
    folder, rng, found = tmp_path_factory.mktemp("steps"), np.random.default_rng(0), {}
    for number, name in enumerate(NAMES):
        tokens = [[FIRST_TOKEN + number] * length for length in rng.integers(2, 6 * number + 8, ROWS)]
        table = pa.table({"id": number * ROWS + np.arange(ROWS), "text": tokens})
        pq.write_table(table, folder / f"{name}.parquet")
        found[name] = ld.source(folder / f"{name}.parquet")
    return found


def masked(rows, mask=0):
    return rows.build(ld.MLM(TOKENIZER, max_length=40, mask=mask), keep=["id"])


def causal(rows, **options):
    return rows.build(ld.Causal(TOKENIZER, max_length=32, **options))


def amounts(batch, by):
    """For each item of a batch, how much of each source it holds."""
    if "id" not in batch:
        counts = np.stack([(batch["input_ids"].numpy() == FIRST_TOKEN + n).sum(1) for n in range(len(NAMES))], 1)
        return counts / counts.sum(1, keepdims=True)
    held = np.eye(len(NAMES))[batch["id"].numpy() // ROWS]
    return held * batch["attention_mask"].numpy().sum(1, keepdims=True) if by == "tokens" else held


def steps_of(stream, ranks, size, steps, by="items", seed=0):
    """An array by step, rank, item and source."""
    with stream.batches(size, lanes=ranks, seed=seed) as loader:
        found = [amounts(batch, by) for batch in islice(loader, ranks * steps)]
    return np.reshape(found, (steps, ranks, size, len(NAMES)))


def shares(steps):
    totals = steps.sum((1, 2))
    return totals / totals.sum(1, keepdims=True)


def spread_over_that_of_a_full_shuffle(steps, weights, whole_batches=False):
    """The squared distance of the steps' shares from the weights, over that of the same items dealt at random."""
    rng = np.random.default_rng(0)
    units = steps.reshape(-1, *steps.shape[2 if whole_batches else 3 :])
    dealt = [shares(units[rng.integers(0, len(units), len(units))].reshape(steps.shape)) for _ in range(20)]
    overall = units.reshape(-1, len(NAMES)).sum(0) / units.sum()
    return np.square(shares(steps) - weights).sum(1).mean() / np.square(np.array(dealt) - overall).sum(2).mean()


def as_shares(weights):
    return np.array([weights.get(name, 0) for name in NAMES]) / sum(weights.values())


def mix_of(kind, sources, weights, **options):
    """Return a mix of this kind, and what its weights count."""
    rows = {name: sources[name] for name in weights}
    by = "tokens" if kind.endswith("tokens") else "items"
    if kind in ("rows", "rows, built"):
        mixed = ld.mix(rows, weights=weights, **options)
        return (mixed if kind == "rows" else masked(mixed)), by
    if kind.startswith("turns"):
        built = {name: masked(source, mask=0.1 * (name != "a")) for name, source in rows.items()}
    else:
        built = {name: (causal if kind.startswith("packed") else masked)(source) for name, source in rows.items()}
    return ld.mix(built, weights=weights, by=by, **options), by


KINDS = ["rows", "rows, built", "instances", "instances by tokens", "packed by tokens", "turns", "turns by tokens"]


@pytest.mark.parametrize("kind", KINDS)
def test_no_step_of_a_mix_of_nine_to_one_is_far_from_it(sources, kind):
    weights = {"a": 9, "b": 1}
    stream, by = mix_of(kind, sources, weights)
    steps = steps_of(stream, 32, 1, 60, by)
    assert shares(steps)[:, 1].max() < 0.4
    assert spread_over_that_of_a_full_shuffle(steps, as_shares(weights)) < 1.5


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["rows", "turns"])
def test_the_first_steps_of_many_ranks_favour_no_source(sources, kind):
    stream, by = mix_of(kind, sources, {"a": 9, "b": 1})
    small = shares(steps_of(stream, 1024, 1, 11, by))[:, 1]
    assert np.abs(small - 0.1).max() < 3 * np.sqrt(0.1 * 0.9 / 1024)


@pytest.mark.parametrize("seed", seeds(range(28), quick=6))
def test_whole_steps_of_a_random_pipeline_are_as_mixed_as_a_full_shuffle(sources, seed):
    rng = random.Random(seed)
    kind, ranks, size = KINDS[seed % len(KINDS)], rng.choice([1, 3, 8, 32, 64]), rng.choice([1, 2, 8])
    names = ["a", *rng.sample(NAMES[1:], rng.randint(1, 4))]
    before, after = ({name: rng.choice([1, 2, 3, 9]) for name in names} for _ in range(2))
    rng.choice([before, after])[rng.choice(names)] = 0
    size = max(size, 16 // ranks)
    stream, by = mix_of(kind, sources, before)
    place = int(steps_of(stream, ranks, size, 50, by).sum()) * (32 if kind.startswith("packed") else 1)
    stream, by = mix_of(kind, sources, before, schedule={place: after})
    if rng.random() < 0.7:
        stream = stream.shuffle(rng.choice([100, 10_000 // ranks]))
    steps = steps_of(stream, ranks, size, 106, by, seed)
    margin = 4 if by == "tokens" else 1  # The tokens of 50 steps were counted in another run.
    for phase, weights in (steps[: 50 - margin], before), (steps[50 + margin :], after):
        absent = as_shares(weights) == 0
        if weights is after and kind.startswith("turns"):  # Those that share a task end their batches first.
            assert phase[..., absent].any((2, 3)).sum(0).max() <= 3
            continue
        assert not phase[..., absent].any()
        if sum(~absent) > 1:
            assert spread_over_that_of_a_full_shuffle(phase, as_shares(weights), kind.startswith("turns")) < 1.7


@pytest.mark.parametrize("ranks", [1, 32, 256])
def test_shuffled_steps_of_sorted_rows_have_the_labels_of_a_full_shuffle_and_no_row_twice(sources, ranks):
    stream = ld.mix({name: sources[name] for name in "ab"}).shuffle()
    size = 256 // ranks
    with stream.batches(size, lanes=max(ranks, 8)) as loader:
        steps = np.reshape([batch["id"].numpy() for batch in islice(loader, 32 * ranks)], (32, 256))
    assert len(np.unique(steps)) == steps.size
    shuffled = np.random.default_rng(0).permutation(2 * ROWS)[: steps.size].reshape(steps.shape)
    labels, reference = (np.mean([len(set(step // 40)) for step in found]) for found in (steps, shuffled))
    assert labels > 0.98 * reference


@pytest.mark.parametrize("shuffle", [False, True])
def test_packing_brings_no_row_of_the_next_epoch_forward(tmp_path, shuffle):
    rng = np.random.default_rng(0)
    rows = [rng.integers(10, 200, length).tolist() for length in rng.integers(8, 60, 1000)]
    pq.write_table(pa.table({"text": rows}), tmp_path / "rows.parquet")
    stream = ld.source(tmp_path).build(ld.Causal(TOKENIZER, max_length=256, packing="best_fit"))
    batches = take((stream.shuffle() if shuffle else stream).batches(1, lanes=8), 96)
    packs = [batch["input_ids"][0] for batch in batches]
    seen = [tuple(pack[end - 8 : end]) for pack in packs for end, id in enumerate(pack) if id == TOKENIZER.eos_token_id]
    assert len(set(seen)) == len(seen) > 600


def test_lanes_go_through_a_small_source_together_however_many_of_its_epochs_a_window_holds(sources):
    stream = ld.mix({"a": sources["a"], "b": sources["b"].take(640)}).shuffle()
    with stream.batches(4, lanes=32) as loader:
        found = np.concatenate([batch["id"].numpy() for batch in islice(loader, 320)])
    small = found[found >= ROWS][:576]
    assert len(set(small)) == len(small) == 576


def from_b(stream, lanes, size, batches, **options):
    """Whether each item holds any of source b."""
    with stream.batches(size, lanes=lanes, **options) as loader:
        return np.concatenate([amounts(batch, "items")[:, 1] > 0 for batch in islice(loader, batches)])


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize(
    "steps",
    [
        lambda rows: rows.shuffle(),
        lambda rows: masked(rows.map(lambda row: {}).shuffle(100)).shuffle(),
        lambda rows: ld.mix({"only": masked(rows)}).shuffle(),
    ],
)
def test_a_shuffle_leaves_each_change_of_weights_in_its_place(sources, lanes, steps):
    schedule = {3200: {"a": 1, "b": 3}, 4800: {"a": 1, "b": 0}}
    rows = ld.mix({name: sources[name] for name in "ab"}, weights={"a": 1, "b": 0}, schedule=schedule)
    counts = from_b(steps(rows), lanes, 20, 320).reshape(4, 1600).sum(1)
    assert counts[[0, 1, 3]].tolist() == [0, 0, 0]
    assert counts[2] == pytest.approx(1200, abs=lanes)


@pytest.mark.parametrize("packing", ["cut", "best_fit"])
def test_packing_brings_no_token_of_a_source_forward(sources, packing):
    rows = ld.mix({name: sources[name] for name in "ab"}, weights={"a": 1, "b": 0}, schedule={4000: {"a": 0, "b": 1}})
    has_b = from_b(causal(rows, packing=packing).shuffle(), 8, 1, 1200).reshape(-1, 8)
    assert not has_b[:60].any()
    assert has_b[-1].all()
    assert (np.diff(has_b.astype(int), axis=0) >= 0).all()


def test_a_schedule_inside_another_mix_keeps_its_place_and_resumes(sources):
    inner = ld.mix({name: sources[name] for name in "ab"}, weights={"a": 1, "b": 0}, schedule={200: {"a": 0, "b": 1}})
    stream = ld.mix({"inner": inner, "c": sources["c"]}, weights={"inner": 1, "c": 3}).shuffle()
    has_b = from_b(stream, 2, 20, 80)
    assert not has_b[:760].any()
    assert has_b[840:].mean() == pytest.approx(0.25, abs=0.05)
    assert_resumes_everywhere(lambda: stream.batches(20, lanes=2), 60, every=4)


def test_a_schedule_counts_what_was_given_even_after_a_source_has_ended(sources):
    streams = {"a": sources["a"], "b": sources["b"], "short": sources["c"].take(100)}
    weights = {"a": 1, "b": 0, "short": 9}
    stream = ld.mix(streams, weights=weights, schedule={2000: {"a": 0, "b": 1, "short": 0}})
    assert from_b(stream, 4, 10, 300, epochs=1).tolist() == [False] * 2000 + [True] * 1000


def test_the_next_weights_begin_when_the_present_ones_have_nothing_left(sources):
    streams = {"a": sources["a"].take(100), "b": sources["b"].take(100)}
    stream = ld.mix(streams, weights={"a": 1, "b": 0}, schedule={2000: {"a": 0, "b": 1}})
    assert from_b(stream, 2, 10, None, epochs=1).tolist() == [False] * 100 + [True] * 100
    assert_resumes_everywhere(lambda: stream.batches(10, lanes=2, epochs=1))


def turns_of_a_group(sources, weights, schedule, **options):
    """Sources a and b share batches, which take turns with those of c."""
    built = {name: masked(sources[name], mask=0.1 * (name == "c")) for name in "abc"}
    schedule = {start: dict(zip("abc", later, strict=True)) for start, later in schedule.items()}
    return ld.mix(built, weights=dict(zip("abc", weights, strict=True)), schedule=schedule, **options)


def test_tasks_that_take_turns_go_on_with_full_batches_when_some_lose_their_weight(sources):
    stream = turns_of_a_group(sources, (1, 1, 2), {1000: (0, 0, 1)}, until="first")
    batches = take(stream.batches(8, lanes=16, drop_last=True), 320)
    assert [len(batch["id"]) for batch in batches] == [8] * 320
    assert {batch["task"] for batch in batches[128:]} == {"c"}


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_task_that_pauses_brings_no_source_forward(sources, shuffle):
    stream = turns_of_a_group(sources, (1, 0, 1), {1024: (0, 0, 1), 4096: (0, 1, 1)})
    stream = stream.shuffle(100) if shuffle else stream
    has_b = from_b(stream, 8, 8, 700)
    assert not has_b[:4096].any()
    assert has_b[4400:].mean() == pytest.approx(0.5, abs=0.05)
    assert_resumes_everywhere(lambda: stream.batches(64, lanes=2), 80, every=7)


def test_a_change_leaves_the_schedule_of_shuffled_turns_in_its_place(sources):
    first, second = (turns_of_a_group(sources, (n, 1, 0), {8000: (0, 0, 1)}).shuffle() for n in (1, 2))
    with first.batches(100, lanes=2) as loader, second.batches(100) as changed:
        take(loader, 32)
        changed.load_state_dict(stored(loader.state_dict()), allow=["weights"])
        assert [batch["task"] for batch in take(changed, 60)] == ["a+b"] * 48 + ["c"] * 12


def test_turns_within_turns_give_each_item_once_and_one_short_batch_for_each_task(sources):
    counts = {"a": 13, "b": 9, "c": 8}
    built = {name: masked(sources[name].take(count), mask=count / 100) for name, count in counts.items()}
    stream = ld.mix({"inner": ld.mix({name: built[name] for name in "ab"}), "c": built["c"]})
    for seed in range(40):
        batches = take(stream.batches(8, lanes=1, epochs=1, seed=seed))
        assert sorted(len(batch["id"]) for batch in batches) == [1, 5, 8, 8, 8]
        assert len({id for batch in batches for id in batch["id"]}) == 30


def test_steps_are_mixed_at_once_after_a_change_of_weights(sources):
    with mix_of("packed by tokens", sources, {"a": 1, "b": 1})[0].batches(1, lanes=32) as loader:
        take(loader, 96)
        state = stored(loader.state_dict())
    with mix_of("packed by tokens", sources, {"a": 9, "b": 1})[0].batches(1) as loader:
        loader.load_state_dict(state, allow=["weights"])
        steps = np.reshape([amounts(batch, "tokens") for batch in islice(loader, 32 * 40)], (40, 32, 1, -1))
    assert spread_over_that_of_a_full_shuffle(steps, as_shares({"a": 9, "b": 1})) < 1.5
