"""Simple classifiers try to read the order off the shape of a pair, on real text."""

import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lazydata.base.rng import draws
from lazydata.tasks.sop import SOP
from toy import KINDS, toy_tokenizer


def build(task, texts):
    counts, parts = Counter(), []
    for start in range(0, len(texts), 50):
        chunk = texts[start : start + 50]
        keys = draws(1, np.arange(start, start + len(chunk)))
        parts.append(task.build(pa.record_batch({"text": chunk}), keys, counts)[0])
    return pa.concat_batches(parts), counts


def shapes(task, instances):
    """For each kind of clue, its value in both segments of every pair. The template must end with a token."""
    batch = task.layout.collate(instances, np.zeros(len(instances), np.uint64))
    text = np.pad(1 - batch["special_tokens_mask"], ((0, 0), (1, 0)))
    rows, starts = (found.reshape(-1, 2) for found in np.nonzero(np.diff(text) == 1))
    stops = np.nonzero(np.diff(text) == -1)[1].reshape(-1, 2)
    ids, lengths = batch["input_ids"], stops - starts
    clues = {
        "longer": (lengths > lengths[:, ::-1]).astype(int),
        "length": lengths * 16 // task.layout.length,
        "first token": ids[rows, starts],
        "last token": ids[rows, stops - 1],
    }
    return clues, batch["sentence_order_label"]


def accuracy(values, labels):
    """Held-out accuracy of guessing the commoner label of each pair of values, or of each value alone if better."""
    # Rare values are pooled: which word opens a sentence is content, and predicting from content is the task.
    common = np.bincount(values.ravel()) >= 0.01 * len(values)
    values = np.unique(np.where(common[values], values, -1), return_inverse=True)[1].reshape(-1, 2)
    kinds, signs, best = values.max() + 1, 2 * labels - 1, 0
    for features in ([values[:, 0] * kinds + values[:, 1]], [values[:, 0], values[:, 1]]):
        correct = 0
        for fold in range(5):
            held = np.arange(len(labels)) % 5 == fold
            score = 0
            for feature in features:
                seen = np.bincount(feature[~held], minlength=kinds**2) + 10
                score = score + (np.bincount(feature[~held], signs[~held], kinds**2) / seen)[feature[held]]
            correct += ((score > 0) == labels[held]).sum()
        best = max(best, correct / len(labels))
    return best


def read(folder, count=None):
    return pq.read_table(folder, columns=["text"])["text"].combine_chunks()[:count]


def assert_no_clue(task, instances, excused=None):
    clues, labels = shapes(task, instances)
    noise = 3 * 0.5 / len(labels) ** 0.5
    assert abs(labels.mean() - 0.5) < noise
    scores = {name: accuracy(values, labels) for name, values in clues.items() if name != excused}
    assert max(scores.values()) < 0.52 + noise, scores


@pytest.mark.parametrize("corpus", ["wikipedia", "prose"])
def test_bengali_reaches_the_batch_without_clues(data, pretrained, corpus):
    task = SOP(pretrained("sahajbert"), mask=0)
    instances, counts = build(task, read(data / "bn" / corpus))
    kept = (task.layout.tokens(instances) - 3).sum()
    assert kept >= 0.99 * counts["tokens"]
    assert kept + sum(count for name, count in counts.items() if name.endswith("_tokens")) == counts["tokens"]
    # Articles open with their subject and go on with pronouns. That clue is the language's, as the next test shows.
    assert_no_clue(task, instances, excused="first token")


def test_first_tokens_give_no_clue_once_the_sentences_are_in_random_order(data, pretrained):
    rng, texts = np.random.default_rng(0), []
    for text in read(data / "bn" / "wikipedia").to_pylist():
        sentences = re.split(r"(?<=।)\s*(?=\S)", text)
        texts.append(" ".join(sentences[index] for index in rng.permutation(len(sentences))))
    task = SOP(pretrained("sahajbert"), mask=0)
    assert_no_clue(task, build(task, pa.array(texts))[0])


@pytest.mark.parametrize(
    ("name", "corpus", "max_length"),
    [
        ("sahajbert", "bn/wikipedia", 32),
        ("FacebookAI/roberta-base", "bn/wikipedia", 512),
        ("FacebookAI/roberta-base", "en/wikipedia", 128),
        ("google-bert/bert-base-uncased", "en/wikipedia", 128),
    ],
)
def test_cut_sentences_and_line_breaks_give_no_clue(data, pretrained, name, corpus, max_length):
    task = SOP(pretrained(name), max_length=max_length, mask=0)
    assert_no_clue(task, build(task, read(data / corpus, 150))[0])


def test_the_classifier_finds_a_planted_clue():
    labels = np.random.default_rng(0).integers(0, 2, 2000)
    values = np.zeros((2000, 2), int)
    values[np.arange(400), labels[:400]] = 1
    assert accuracy(values, labels) > 0.57


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("between", [" ", "\n", "\n\n"])
def test_the_edges_of_one_pair_documents_give_no_clue(kind, between):
    """Each document starts without whitespace and ends without a danda, unlike every sentence inside it."""
    texts = [f"।{between}".join(["কা গি তু নে"] * 4) + "\n" * (index % 2) for index in range(600)]
    task = SOP(toy_tokenizer(kind), max_length=128, mask=0)
    assert_no_clue(task, build(task, pa.array(texts))[0])
