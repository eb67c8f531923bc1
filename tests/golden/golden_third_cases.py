"""The streams whose batches and states are pinned in order 3: all the earlier ones, and what came with that order."""

import struct
from functools import cache, partial

import numpy as np
from tokenizers import Tokenizer

import lazydata as ld
from golden_cases import case, recipe, rows, shards, tokenizer
from golden_corpus import Dice, corpus, json_lines
from golden_second_cases import CHANGED as EARLIER_CHANGED
from golden_second_cases import UNCHANGED as EARLIER_UNCHANGED
from golden_second_cases import add_files as add_earlier_files
from golden_second_cases import instruct_tokenizer

_EOS = 5
_LONG_WORDS = ["river", "stones", "garden", "window", "paper", "bright", "evening", "market", "bridge", "with"]
_RECIPES = {
    "cleaned": """
sources:
  pages: {path: ../pages.jsonl}
  wiki: {path: ../wiki.jsonl, clean: null}
normalize: NFC
clean: {preset: fineweb, language: en, min_words: 30}
exclude: [{path: ../exam.jsonl, columns: [question]}]
task: {name: mlm, tokenizer: WORDPIECE, max_length: 64}
shuffle: 40
max_tokens: 256
pad_to_multiple_of: 8
source_ids: true
""",
    "tag": "sources: {a: {path: ../tagged.conll}}\ntask: {name: tag, tokenizer: WORDPIECE, labels: [O, B-X]}",
    "spans": """
sources: {a: {path: ../wiki.jsonl}}
task: {name: spans, tokenizer: ../tokenizers/marked.json, max_input: 64}
""",
    "middles": """
sources: {ids: {path: ../nanogpt, dtype: uint16}, wiki: {path: ../wiki.jsonl}}
task: {name: causal, tokenizer: ../tokenizers/marked.json, max_length: 64, shift: true, fim: 0.5}
""",
}


def _token_files(dice):
    """The same documents as Megatron, datatrove and nanoGPT store them."""
    documents = [[dice.between(10, 90) for _ in range(dice.between(3, 120))] + [_EOS] for _ in range(400)]
    ids, lengths = np.concatenate(documents).astype("<u2").tobytes(), np.array([*map(len, documents)], "<i8")
    ends = lengths.cumsum()
    index = [lengths.astype("<i4"), 2 * (ends - lengths), np.arange(len(lengths) + 1, dtype="<i8")]
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, len(lengths), len(lengths) + 1)
    yield "megatron/a.idx", header + b"".join(part.tobytes() for part in index)
    yield "datatrove/a.ds.index", ends.astype("<u8").tobytes()
    for name in "megatron/a.bin", "datatrove/a.ds", "nanogpt/train.bin":
        yield name, ids


def _page(dice):
    """Prose of 2 to 14 lines. Some repeat a line, lack full stops, or have a line that C4's rules take out."""
    end = dice.pick([".", ".", ".", ""])
    lines = [
        f"See the {dice.words(dice.between(4, 12), _LONG_WORDS)} and cafe\u0301{end}"
        for _ in range(dice.between(2, 14))
    ]
    return "\n".join(lines + dice.pick([[], [], [], lines[:3], ["Home"], ["Please turn javascript on."]]))


def _generated():
    dice = Dice(4)
    yield from _token_files(dice)
    pages = [_page(dice) for _ in range(400)]
    yield "pages.jsonl", json_lines({"id": id, "text": text} for id, text in enumerate(pages))
    yield "exam.jsonl", json_lines({"question": text.upper()[:110]} for text in pages[::7])
    sentences = (dice.words(dice.between(2, 20)).split() for _ in range(300))
    tagged = ("".join(f"{word} {dice.pick(['O', 'O', 'B-X'])}\n" for word in words) for words in sentences)
    yield "tagged.conll", "\n".join(tagged).encode()
    marked = Tokenizer.from_file(tokenizer("bpe"))
    marked.add_special_tokens(["<fim_prefix>", "<fim_suffix>", "<fim_middle>", *(f"<extra_id_{n}>" for n in range(20))])
    yield "tokenizers/marked.json", marked.to_str().encode()
    for name, text in _RECIPES.items():
        yield f"recipes/{name}.yaml", text.replace("WORDPIECE", tokenizer("wordpiece")).encode()


@cache
def add_files():
    add_earlier_files()
    for name, data in _generated():
        (corpus() / name).parent.mkdir(exist_ok=True)
        (corpus() / name).write_bytes(data)


def _built(source, task, kind="bpe", batch_size=8, batches=(), **options):
    def stream():
        return (
            source().build(getattr(ld, task)(tokenizer(kind) if kind else instruct_tokenizer(), **options)).shuffle(40)
        )

    return case(stream, batch_size, **{"lanes": 2, **dict(batches)})


def _file(name, **options):
    return lambda: rows(name, **options)


def _pages(steps):
    return case(lambda: steps(rows("pages.jsonl")).shuffle(30), 8, lanes=2)


def _budget(name, task, kind, **options):
    return _built(_file(name), task, kind, None, {"max_tokens": 256, "pad_to_multiple_of": 8}, **options)


def _text_and_ids():
    return ld.mix({"wiki": rows("wiki.jsonl"), "ids": rows("megatron")}, weights={"wiki": 1, "ids": 2})


_WIKI = _file("wiki.jsonl")

UNCHANGED = EARLIER_UNCHANGED | {
    "budget-sop": _budget("wiki.jsonl", "SOP", "wordpiece", max_length=64),
    "budget-classify": _budget("labelled.jsonl", "Classify", "wordpiece", labels=["c", "b", "a"]),
    "budget-chat": _budget("chats.jsonl", "Chat", None, max_length=128),
    "budget-seq2seq": _budget("examples.jsonl", "Seq2Seq", "unigram", max_input=48, max_target=24),
    "mlm-packed": _built(_WIKI, "MLM", "wordpiece", max_length=128, pack=True),
    "tag": _built(_file("tagged.conll"), "Tag", "wordpiece", labels=["O", "B-X"]),
    "spans": _built(_WIKI, "Spans", "marked", max_input=64),
    "causal-shifted": _built(_WIKI, "Causal", max_length=64, shift=True),
    "causal-middles": _built(_WIKI, "Causal", "marked", max_length=64, fim=0.5),
    "megatron": _built(_file("megatron"), "Causal", max_length=64),
    "datatrove": _built(_file("datatrove"), "Causal", max_length=64, isolate=True),
    "nanogpt": _built(_file("nanogpt", dtype="uint16"), "Causal", max_length=64),
    "text-and-ids": _built(_text_and_ids, "Causal", batches={"source_ids": True}, max_length=64),
    "keyed-filter": case(lambda: shards(8).filter(lambda _, key: key % 3 > 0, with_key=True).shuffle(30), 32, lanes=2),
    "normalize": _pages(lambda pages: pages.normalize("NFC")),
    "gopher": _pages(lambda pages: pages.clean("gopher", language="en")),
    "c4": _pages(lambda pages: pages.clean("c4", language="en")),
    "fineweb": _pages(lambda pages: pages.clean("fineweb", language="en", min_words=30)),
    "exclude": _pages(lambda pages: pages.exclude(rows("exam.jsonl"))),
    "store-with-its-tokenizer": _built(_file("store-3"), "MLM", "wordpiece", max_length=64),
    **{f"recipe-{name}": case(partial(recipe, name), 8, lanes=2) for name in _RECIPES},
}

CHANGED = {name: change for name, change in EARLIER_CHANGED.items() if name != "first-order"} | {
    "cleaning-added": (_pages(lambda pages: pages), UNCHANGED["gopher"], ["filters"]),
    "token-file-added": (
        _built(lambda: ld.mix({"wiki": _WIKI()}, weights={"wiki": 1}), "Causal", max_length=64),
        _built(_text_and_ids, "Causal", max_length=64),
        ["sources"],
    ),
}
