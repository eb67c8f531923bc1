import json
import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import torch

import lazydata as ld
from corpus import take, write_jsonl, write_rows
from servers import in_process
from toy import sentinel_tokenizer, toy_documents, toy_tokenizer

TOKENIZER = sentinel_tokenizer()
SENTINELS, EOS = [len(TOKENIZER) - 1 - number for number in range(100)], TOKENIZER.eos_token_id


def t5_runs(length, density, mean_span, rng):
    """The lengths of kept runs and spans in turn, as T5's random_spans_noise_mask draws them."""
    noise = min(max(round(length * density), 1), length - 1)
    spans = max(round(noise / mean_span), 1)

    def segments(items):
        begins = [True] * (spans - 1) + [False] * (items - spans)
        rng.shuffle(begins)
        return [b - a for a, b in pairwise([0, *(at + 1 for at in range(items - 1) if begins[at]), items])]

    return tuple(run for pair in zip(segments(length - noise), segments(noise), strict=True) for run in pair)


def restored(batches):
    """Yield each row's raw tokens and runs, once its input and target are seen to be what T5 makes of those."""
    for batch in batches:
        assert list(batch) in (
            ["input_ids", "attention_mask", "labels"],
            ["input_ids", "attention_mask", "labels", "task"],
        )
        for ids, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True):
            sides = []
            for *side, end in ids[: sum(mask)], [label for label in labels if label != -100]:
                marks = [at for at, token in enumerate(side) if token >= SENTINELS[-1]]
                assert end == EOS and [side[at] for at in marks] == SENTINELS[: len(marks)]
                sides.append([side[a + 1 : b] for a, b in pairwise([-1, *marks, len(side)])])
            (*kept, rest), (before, *hidden) = sides
            runs = [run for pair in zip(kept, hidden, strict=True) for run in pair]
            assert all(runs) and not before and len(rest) == (not runs)
            yield [token for run in (*runs, rest) for token in run], tuple(map(len, runs))


def tokens_of(batches):
    return [token for tokens, _ in restored(batches) for token in tokens]


@pytest.fixture
def rows(tmp_path):
    return ld.source(write_rows(tmp_path / "a", [40], documents=True))


@pytest.mark.parametrize("document_eos", [False, True])
def test_every_token_is_in_an_input_or_a_target_and_only_the_last_row_is_padded(rows, document_eos):
    batches = take(rows.build(ld.Spans(TOKENIZER, document_eos=document_eos)).batches(4, epochs=1))
    documents = TOKENIZER(toy_documents(40), add_special_tokens=False).input_ids
    assert tokens_of(batches) == [token for ids in documents for token in ids + [EOS] * document_eos]
    assert {(len(tokens), len(runs)) for tokens, runs in list(restored(batches))[:-1]} == {(568, 56)}
    assert {(len(batch["input_ids"][0]), len(batch["labels"][0])) for batch in batches} == {(512, 114)}


@pytest.mark.parametrize(("density", "mean_span"), [(0.15, 3), (0.5, 3), (0.5, 64), (0.15, 1), (0.9, 1)])
def test_sequences_of_any_length_have_t5s_counts(tmp_path, density, mean_span):
    layout = ld.Spans(TOKENIZER, max_input=100, density=density, mean_span=mean_span).layout
    layout = ld.Layout.from_json(json.loads(json.dumps(layout.to_json())))
    sequences = [list(range(6, 6 + length)) for length in range(1, layout.corruption.raw_length(100) + 1)]
    sequences = [[6 + token % 99 for token in sequence] for sequence in sequences]
    instances = pa.record_batch({"input_ids": sequences})
    batch = layout.collate(instances, np.arange(len(sequences), dtype=np.uint64))
    found = list(restored([{name: values.tolist() for name, values in batch.items()}]))
    assert [tokens for tokens, _ in found] == sequences and batch["attention_mask"][-1].all()
    assert layout.tokens(instances).tolist() == batch["attention_mask"].sum(1).tolist()
    for tokens, runs in found[1:] if density <= 0.5 else ():  # Beyond that, T5 may lack kept tokens for its spans.
        expected = t5_runs(len(tokens), density, mean_span, random)
        assert (len(runs), sum(runs[1::2])) == (len(expected), sum(expected[1::2]))


def test_spans_are_distributed_as_t5s(rows):
    task, rng = ld.Spans(TOKENIZER, max_input=9, density=0.5, mean_span=1.7), random.Random(0)
    ours = Counter(runs for _, runs in restored(take(rows.build(task).batches(1000), 12)))
    theirs = Counter(t5_runs(sum(next(iter(ours))), 0.5, 1.7, rng) for _ in range(12_000))
    assert ours.keys() == theirs.keys() and len(ours) == 36
    chi_square = sum((ours[runs] - theirs[runs]) ** 2 / (ours[runs] + theirs[runs]) for runs in ours)
    assert chi_square < 67  # The 99.9th percentile for 35 degrees of freedom.


def test_each_epoch_has_new_spans(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": [7] * 568}])
    assert len({runs for _, runs in restored(take(ld.source(path).build(ld.Spans(TOKENIZER)).batches(4), 2))}) == 8


def test_sentinels_and_eos_in_the_text_are_left_out(tmp_path):
    texts = ["ka <extra_id_0> ke </s> ki </s>", "<extra_id_5>", None, "ko"]
    rows = ld.source(write_jsonl(tmp_path / "a.jsonl", [{"text": text} for text in texts]))
    loader = rows.build(ld.Spans(TOKENIZER)).batches(1, epochs=1)
    assert TOKENIZER.decode(tokens_of(take(loader))) == "ka ke ki ko"
    assert loader.stats()["dropped"] == {"reserved_tokens": 3, "null_rows": 1, "blank_rows": 1}


def test_bad_options_and_too_few_sentinels_are_refused():
    for tokenizer, count in (toy_tokenizer(), 0), (sentinel_tokenizer(27), 27):
        with pytest.raises(ld.LazyDataError, match=f"<extra_id_27>, and the tokenizer has {count} of them"):
            ld.Spans(tokenizer)
    for name, value in ("density", 0), ("density", 1), ("density", "a"), ("mean_span", 0.5), ("max_input", 2):
        with pytest.raises(ld.LazyDataError, match=f"{name}=.* is not usable"):
            ld.Spans(TOKENIZER, **{name: value})


def test_a_budget_and_the_statistics_count_corrupted_inputs(rows):
    loader = rows.build(ld.Spans(TOKENIZER)).shuffle(20).batches(max_tokens=1024)
    assert {np.shape(batch["input_ids"]) for batch in take(loader, 5)} == {(2, 512)}
    assert (loader.stats()["padding_share"], loader.stats()["tokens"]) == (0, 5120)


@pytest.mark.parametrize("options", [{"batch_size": 3}, {"max_tokens": 128}])
def test_a_mix_resumes_exactly(rows, options):
    settings = {"a": {}, "b": {"max_input": 24}, "c": {"density": 0.5}}
    tasks = {name: ld.Spans(TOKENIZER, **{"max_input": 32} | own) for name, own in settings.items()}
    stream = ld.mix({name: rows.build(task) for name, task in tasks.items()}, by="tokens").shuffle(30)
    expected = take(stream.batches(**options), 40)
    assert {batch["task"] for batch in expected} == {"a+b", "c"} and tokens_of(expected)
    take(first := stream.batches(**options), 13)
    (second := stream.batches(**options)).load_state_dict(first.state_dict())
    assert take(second, 27) == expected[13:]


def test_max_input_may_change_at_a_checkpoint_with_no_token_lost(rows):
    def loader(**options):
        return rows.build(ld.Spans(TOKENIZER, **options)).shuffle(10).batches(2, epochs=1, lanes=2)

    before = take(first := loader(max_input=32), 9)
    with pytest.raises(ld.LazyDataError, match="max_input was 32 and is now 64"):
        loader(max_input=64).load_state_dict(first.state_dict())
    (second := loader(max_input=64, density=0.3)).load_state_dict(first.state_dict(), allow=["task"])
    after = take(second)
    assert {len(batch["input_ids"][0]) for batch in after} == {64}
    assert Counter(tokens_of(before + after)) == Counter(tokens_of(take(loader(max_input=32))))


def test_a_recipe_is_inspected_and_served(tmp_path, rows):
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")
    task = "task: {name: spans, tokenizer: ./tokenizer, max_input: 64, density: 0.2, mean_span: 2.5}"
    (recipe := tmp_path / "recipe.yaml").write_text(f"sources: {{a: {{path: a}}}}\n{task}")
    report = repr(ld.inspect(ld.load(recipe), 4, show=1, batches=2))
    assert report.count("<extra_id_1>") == 2 and "64 tokens" in report
    with in_process(recipe, lanes=1, epochs=1) as address, ld.connect(address, 4) as peer:
        assert take(peer) == take(ld.load(recipe).batches(4, lanes=1, epochs=1))


@pytest.mark.slow
def test_pretrained_t5_fills_the_spans(data, pretrained):
    from transformers import T5ForConditionalGeneration

    task = ld.Spans(pretrained("google-t5/t5-small"), max_input=128)
    try:
        model = T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    except OSError:
        pytest.skip("the model google-t5/t5-small is not available")
    [batch] = ld.source(data / "en" / "wikipedia").build(task).shuffle(500).batches(8, steps=1)
    with torch.no_grad():
        own, others = (model(**batch | {"labels": batch["labels"].roll(shift, 0)}).loss for shift in (0, 1))
    assert own < 3.2 and others > own + 2
