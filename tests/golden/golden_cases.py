"""The pinned streams, and how a run of one is compared with its record. Only public names are used."""

import hashlib
import json
from functools import cache
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

import lazydata as ld
from golden_corpus import corpus, small_rows

EXPECTED = Path(__file__).with_name("expected")
_IS_RELEASE = "arrow" not in ld.Stream.map.__doc__  # Whether an earlier release is recording the pins.
_ARROW = _IS_RELEASE or "arrow"
_EOS = 5


@cache
def expected(name):
    return json.loads((EXPECTED / f"{name}.json").read_text(encoding="utf-8"))


def _with_released_positions(batch):
    """Causal positions now run on in every order, where both releases restarted them after each EOS."""
    if batch.get("position_ids") is None or "use_cache" in batch:
        return batch
    ids, running = batch["input_ids"], batch["position_ids"]
    if not torch.equal(running, torch.arange(ids.shape[1]).expand_as(ids)):
        assert _IS_RELEASE, "only an earlier release restarts them"
        return batch
    after_ends = (running + 1) * (ids == _EOS)
    starts = torch.nn.functional.pad(after_ends.cummax(1).values, (1, -1))
    return batch | {"position_ids": (running - starts) * (batch["labels"] != -100)}


def digest(batches):
    """Of the batches' keys, types, shapes and values."""
    total = hashlib.sha256()
    for batch in batches:
        for name, value in sorted(_with_released_positions(batch).items()):
            if isinstance(value, torch.Tensor):
                total.update(f"{name} {value.dtype} {list(value.shape)}".encode() + value.numpy().tobytes())
            else:
                total.update(json.dumps([name, value], sort_keys=True, default=bytes.hex).encode())
        total.update(b"\n")
    return total.hexdigest()[:16]


def state_of(loader):
    return json.loads(json.dumps(loader.state_dict()))


def legs(loader, counts):
    """For each count, the digest of so many batches and the state after them. None stands for all that are left."""
    with loader:
        batches = iter(loader)
        return [{"count": n, "digest": digest(islice(batches, n)), "state": state_of(loader)} for n in counts]


def resumed(make, state, **options):
    loader = make(**options)
    loader.load_state_dict(state)
    return loader


def rows(name, **options):
    return ld.source(str(corpus() / name), **options)


def tokenizer(kind):
    return str(corpus() / "tokenizers" / f"{kind}.json")


def shards(count):
    """Parquet files of 3 to 5 row groups."""
    return ld.source([str(corpus() / "shards" / f"{number:02}.parquet") for number in reversed(range(count))])


def recipe(name):
    return ld.load(corpus() / "recipes" / f"{name}.yaml")


def dataset(count):
    import datasets

    return datasets.Dataset.from_list(small_rows(count))


def wrapped_bos_tokenizer():
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(tokenizer_file=tokenizer("bos"), bos_token="<s>", eos_token="</s>")


class Keyed(ld.Task):
    """A user's task that shows the random keys of its rows, and makes 0 to 2 instances of each."""

    columns = ("id",)
    layout = ld.Layout(pad_id=9, length=4, labels=True)

    def __init__(self):
        self.parts = 3

    def build(self, rows, keys, counts):
        parents = np.repeat(np.arange(len(keys)), (keys % np.uint64(self.parts)).astype(np.int64))
        ids = [[int(keys[row]) >> shift & 0xFFFF for shift in (0, 24, 48)] for row in parents]
        return pa.record_batch({"input_ids": pa.array(ids, pa.list_(pa.int32()))}), parents


def _by_group(batch):
    """Depends on which rows arrive together, and changes their number."""
    ids = batch["id"].to_pylist()
    return pa.record_batch({"id": [100 * id + len(ids) % 97 for id in reversed(ids + ids[:5])]})


def _three_words(text):
    return [text[start : start + 3] for start in range(0, len(text), 3)]


def _web_and_wiki(**options):
    return ld.mix({"wiki": rows("wiki.jsonl"), "web": rows("web")}, **options)


def _built(task, kind, name="wiki.jsonl", keep=(), **options):
    return rows(name).build(getattr(ld, task)(tokenizer(kind), **options), keep=keep)


def _numbers(**options):
    streams = {"b": shards(3), "a": rows("numbers.parquet"), "c": rows("names")}
    return ld.mix(streams, **options)


def _many_numbers():
    """Enough branches and rows that some are due at the very same time, so that the jitter's last bit counts."""
    return ld.mix({f"{number:02}": rows("numbers.parquet").shuffle(5000) for number in range(32)})


def _by_tokens(**options):
    short, long = _built("MLM", "bpe", max_length=16), _built("MLM", "bpe", "web", max_length=64)
    return ld.mix({"short": short, "long": long}, weights={"short": 2, "long": 3}, by="tokens", **options)


def _turns(**options):
    streams = {
        "wiki": _built("SOP", "wordpiece", max_length=48),
        "web": _built("SOP", "wordpiece", "web", max_length=48),
        "squad": _built("QA", "wordpiece", "squad.json", max_length=64, step=16, max_question=12),
    }
    return ld.mix(streams, weights={"wiki": 1, "web": 2, "squad": 2}, **options)


def case(stream, batch_size, verb="batches", **fixed):
    """The function that makes a case's loader. Its keywords join or replace the case's own options."""

    def make(**options):
        return getattr(stream(), verb)(**{"batch_size": batch_size, "seed": 5} | fixed | options)

    return make


def whole(name, batch_size=400, **options):
    """One shuffled epoch on two lanes, so that a row which moves to another block changes the batches."""
    return case(lambda: rows(name, **options).shuffle(batch_size * 3 // 4), batch_size, epochs=1, lanes=2)


CASES = {
    # Formats.
    "parquet": whole("shards/00.parquet", 8),
    "jsonl": whole("big.jsonl"),
    "jsonl-gzip": whole("big.jsonl.gz"),
    "json-array": whole("big.json"),
    "json-field": whole("field.json", 16, field="rows"),
    "squad": whole("squad.json", 64),
    "csv": whole("big.csv"),
    "tsv": whole("big.tsv"),
    "tsv-zstd": whole("small.tsv.zst", 16),
    "text-lines": whole("big.txt"),
    "text-paragraphs": whole("big.txt", 150, unit="paragraph"),
    "text-files": case(
        lambda: ld.source([f"{corpus()}/texts", f"{corpus()}/big.txt"], unit="file"), 2, epochs=1, lanes=2
    ),
    "text-latin1": whole("latin1.txt", encoding="latin-1"),
    "arrow-file": whole("file.arrow", 16),
    "arrow-stream": whole("big.arrows"),
    "arrow-dictionary-stream": whole("dictionary.arrows"),
    "saved-dataset": whole("saved", 16),
    "tfrecord": whole("big.tfrecord"),
    "tfrecord-gzip": whole("small.tfrecord.gz", 16),
    "seqio": whole("seqio", 8, split="validation"),
    "token-store": case(
        lambda: rows("big_ids.npy").build(ld.Causal(tokenizer("bpe"), max_length=2048, text="input_ids")),
        64,
        epochs=1,
        lanes=2,
    ),
    "exported-token-store": case(
        lambda: _built("MLM", "wordpiece", "store", max_length=32, text="input_ids").shuffle(100), 16, lanes=2
    ),
    "dataset": case(lambda: ld.source(dataset(3500)).shuffle(300), 200, epochs=2, lanes=2),
    "iterable-dataset": case(
        lambda: ld.source(dataset(500).to_iterable_dataset(3)).shuffle(100), 32, epochs=2, lanes=2
    ),
    "damage-skipped": whole("damaged", on_error="skip"),
    # Deals. Each runs for more epochs than it has lanes, and so past a redeal.
    "files": case(lambda: shards(8).shuffle(40), 32, epochs=5, lanes=2),
    "files-in-several-pools": case(lambda: shards(19).shuffle(40), 64, epochs=4, lanes=3),
    "files-unshuffled": case(lambda: shards(13), 64, epochs=4, lanes=3),
    "blocks": case(lambda: shards(7).shuffle(40), 32, epochs=5, lanes=2),
    "blocks-unshuffled": case(lambda: shards(2), 16, epochs=4, lanes=3),
    "as-many-blocks-as-lanes": case(lambda: shards(2).shuffle(10), 16, epochs=5, lanes=4),
    "row-ranges": case(lambda: shards(2).shuffle(40), 16, epochs=8, lanes=7),
    "row-ranges-unshuffled": case(lambda: shards(2), 16, epochs=8, lanes=7),
    "strides": case(lambda: rows("names").shuffle(10), 8, epochs=4, lanes=3),
    "strides-unshuffled": case(lambda: rows("names"), 8, epochs=4, lanes=3),
    "strides-of-blocks": case(lambda: rows("big.jsonl", columns=["id"]).shuffle(300), 500, epochs=2, lanes=4),
    "sorted-files": case(lambda: rows("names"), 8, epochs=1),
    "empty-lanes": case(lambda: rows("texts/00.txt"), 1, epochs=6, lanes=5),
    # Windows and the loader's options.
    "full-windows": case(lambda: rows("numbers.parquet").shuffle(10_000), 2500, lanes=2),
    "huge-windows": case(lambda: rows("numbers.parquet").shuffle(200_000), 18_000, lanes=1),
    "two-shuffles": case(lambda: shards(8).shuffle(50).build(Keyed()).shuffle(400), 64, lanes=2),
    "default-lanes": case(lambda: shards(19).shuffle(30), 32),
    "steps": case(lambda: shards(8).shuffle(30), 32, steps=25, seed=-3),
    "peer": case(lambda: rows("numbers.parquet"), 250, peer="ada", lanes=2),
    "peer-shuffled": case(lambda: shards(8).shuffle(100), 32, peer="grace", lanes=2),
    "samples": case(lambda: _built("MLM", "unigram", max_length=32).shuffle(5), 7, "samples", lanes=2),
    # Users' functions.
    "filter": case(lambda: shards(8).filter(lambda row: row["id"] % 3).shuffle(100), 32, lanes=2),
    "filter-batched": case(lambda: shards(19).filter(lambda b: np.arange(len(b)) % 5 > 0, batched=_ARROW), 32, lanes=2),
    "map": case(lambda: shards(8).map(lambda row: {"id": -row["id"]}).build(Keyed()), 32, epochs=2, lanes=2),
    "map-batched": case(lambda: shards(19).map(_by_group, batched=_ARROW).build(Keyed(), keep=["id"]), 32, lanes=2),
    "holdout-train": case(lambda: shards(8).holdout(0.25, key="text")[0].shuffle(100), 32, epochs=2, lanes=2),
    "holdout-held-out": case(lambda: shards(8).holdout(0.25, key="id")[1], 8, epochs=1),
    "own-task": case(lambda: shards(3).build(Keyed(), keep=["text"]), 16, epochs=3, lanes=2),
    # Tasks.
    "sop-wordpiece": case(lambda: _built("SOP", "wordpiece", max_length=48).shuffle(300), 32, epochs=2, lanes=2),
    "sop-bpe": case(lambda: _built("SOP", "bpe", max_length=64, whole_word=False), 32, epochs=2, lanes=2),
    "sop-long-words": case(lambda: _built("SOP", "wordpiece", "long-words.txt", max_length=40), 32, epochs=1),
    "sop-unmasked": case(lambda: _built("SOP", "unigram", mask=0, padding="longest"), 8, epochs=1),
    "sop-own-sentences": case(lambda: _built("SOP", "unigram", max_length=32, sentences=str.splitlines), 32, epochs=1),
    "mlm": case(lambda: _built("MLM", "wordpiece", max_length=32).shuffle(300), 32, epochs=2, lanes=2),
    "mlm-views": case(lambda: _built("MLM", "bpe", max_length=64, views=3, mask=0.4, whole_word=False), 8, lanes=2),
    "mlm-words": case(lambda: _built("MLM", "wordpiece", max_length=32, words=_three_words), 32, epochs=1),
    "causal": case(lambda: _built("Causal", "bpe", keep=["id"], max_length=64).shuffle(300), 16, epochs=2, lanes=2),
    "causal-bos": case(lambda: _built("Causal", "bos", max_length=64).shuffle(30), 16, lanes=2),
    "causal-bos-wrapped": case(lambda: rows("web").build(ld.Causal(wrapped_bos_tokenizer())), 2, epochs=1, lanes=2),
    "qa": case(
        lambda: _built("QA", "wordpiece", "squad.json", max_length=64, step=16, max_question=12).shuffle(300),
        128,
        epochs=1,
        lanes=2,
    ),
    "qa-xlnet": case(
        lambda: _built(
            "QA", "unigram", "squad.json", max_length=64, overlap=8, max_question=None, order="xlnet", features=True
        ),
        16,
        lanes=2,
    ),
    "qa-evaluation": case(lambda: _built("QA", "bpe", "squad.json", max_length=96, step=24, evaluation=True), 16),
    "seq2seq": case(
        lambda: _built("Seq2Seq", "unigram", "examples.jsonl", max_input=24, max_target=12).shuffle(300), 32, lanes=2
    ),
    "seq2seq-packed": case(
        lambda: _built("Seq2Seq", "unigram", "examples.jsonl", ["id"], max_input=64, max_target=32, pack=True).shuffle(
            300
        ),
        64,
        epochs=1,
        lanes=2,
    ),
    "seq2seq-packed-by-targets": case(
        lambda: _built("Seq2Seq", "unigram", "examples.jsonl", max_input=96, max_target=24, pack=True), 16
    ),
    # Mixes.
    "mix": case(lambda: _numbers(weights={"a": 1, "b": 3, "c": 3}), 24, lanes=3),
    "mix-with-ties": case(_many_numbers, 10_000),
    "mix-finite": case(lambda: _web_and_wiki().shuffle(40), 16, epochs=2, lanes=2),
    "mix-of-one": case(lambda: ld.mix({"only": shards(8)}).shuffle(40), 16, lanes=2),
    "mix-nested": case(
        lambda: ld.mix({"in": _numbers(weights={"a": 1, "b": 2, "c": 0}), "out": shards(8).shuffle(30)}), 32, lanes=2
    ),
    "mix-schedule": case(
        lambda: _numbers(schedule={400: {"a": 0, "b": 1, "c": 4}, 1001: {"a": 5, "b": 1, "c": 0}}), 32, lanes=3
    ),
    "mix-by-tokens": case(lambda: _by_tokens().shuffle(300), 32, lanes=2),
    "mix-by-tokens-schedule": case(lambda: _by_tokens(schedule={9000: {"short": 9, "long": 1}}), 32, lanes=2),
    "mix-then-causal": case(lambda: _web_and_wiki().build(ld.Causal(tokenizer("bos"), max_length=32)), 16, lanes=2),
    "turns": case(lambda: _turns().shuffle(30), 16, lanes=2),
    "turns-finite": case(lambda: _turns(by="tokens"), 256, epochs=1, lanes=2),
    "turns-peer": case(lambda: _turns(schedule={300: {"wiki": 1, "web": 0, "squad": 4}}), 16, peer="ada", lanes=2),
    # Stored recipes.
    "recipe-pairs": case(lambda: recipe("pairs"), 16, lanes=2),
    "recipe-causal": case(lambda: recipe("causal"), 16, lanes=2),
    "recipe-turns": case(lambda: recipe("turns"), 8, lanes=2),
    "recipe-sizes": case(lambda: recipe("sizes"), 32, lanes=2),
}

# Runs on several ranks: the case, the options of every rank, and those of the loaders that resume the merged state.
JOBS = {
    "endless": ("recipe-pairs", {"world_size": 2, "lanes": 4}, [{}, {"world_size": 4}, {"batch_size": 5}]),
    "default-lanes": ("default-lanes", {"world_size": 3}, [{}, {"world_size": 9}]),
    "shared-lanes": ("mix-of-one", {"world_size": 2, "lanes": 3}, [{}, {"world_size": 3}]),
    "steps": ("steps", {"world_size": 2}, [{}, {"world_size": 4}]),
    "uneven": ("files", {"world_size": 2, "lanes": 4, "tail": "uneven"}, [{}, {"world_size": 4, "batch_size": 50}]),
    "repeat": ("parquet", {"world_size": 2, "batch_size": 2, "tail": "repeat"}, [{}, {"world_size": 2}]),
}


def job_options(name, later=None):
    """The options of each rank of a job, or of each rank that resumes it with the options `later`."""
    _, options, _ = JOBS[name]
    if later is not None:
        options = options | {"world_size": 1} | later
    return [options | {"rank": rank} for rank in range(options["world_size"])]
