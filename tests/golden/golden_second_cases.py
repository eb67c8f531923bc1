"""The streams whose states the second release, 0e6905b, stored. Only public names are used."""

import io
import json
import tarfile
from functools import cache

import lazydata as ld
from golden_cases import CASES, case, digest, rows, shards, tokenizer
from golden_corpus import Dice, corpus, documents, json_lines

_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_BENGALI = [consonant + vowel for consonant in "কগতনবমরলস" for vowel in "ািুে"]


def _conversations(dice):
    """Some have a mark or a text that later releases treat in another way."""
    for number in range(400):
        turns = range(2 * dice.between(1, 3))
        messages = [{"role": ("user", "assistant")[turn % 2], "content": dice.words(4)} for turn in turns]
        if number % 23 == 5:
            messages[0]["content"] += "<|im_end|>"
        yield {"id": number, "messages": messages}


def _archive(texts):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for number, text in enumerate(texts):
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = len(text)
            archive.addfile(member, io.BytesIO(text))
    return packed.getvalue()


def _generated():
    dice = Dice(3)
    yield "chats.jsonl", json_lines(_conversations(dice))
    completions = ({"prompt": dice.words(5), "completion": dice.words(number % 7)} for number in range(300))
    yield "completions.jsonl", json_lines(completions)
    pairs = (
        {"prompt": dice.words(4), "chosen": " " + dice.words(3), "rejected": " " + dice.words(5)} for _ in range(300)
    )
    yield "pairs.jsonl", json_lines(pairs)
    labelled = ({"text": dice.words(dice.between(2, 9)), "label": "abc"[number // 100]} for number in range(300))
    yield "labelled.jsonl", json_lines(labelled)
    stops = ("".join(dice.words(5, _BENGALI) + dice.pick(["। ", "৷ ", " | "]) for _ in range(9)) for _ in range(150))
    yield "stops.jsonl", json_lines({"text": text} for text in stops)
    thai = (" ".join(dice.words(6, ["กา", "มี", "ดู", "ไป"]).replace(" ", "") for _ in range(9)) for _ in range(100))
    yield "thai.jsonl", json_lines({"text": text} for text in thai)
    yield "play.txt", "".join(dice.words(6) + dice.pick(["\n", "\n", "\n\n"]) for _ in range(900)).encode()
    yield "books.tar", _archive("\n".join(dice.words(4) for _ in range(40)).encode() for _ in range(9))
    quoted = (f"{number}\t{dice.words(3)}{chr(34) * (number % 40 == 9)}\n" for number in range(400))
    yield "quotes.tsv", "".join(["id\ttext\n", *quoted]).replace("0\t", '0\t"', 1).encode()
    for name, first in ("trainset", 2000), ("testset", 3000):
        yield f"sets/{name}.jsonl", json_lines(documents(120, first))
    recipe = {"sources": {"wiki": {"path": "../wiki.jsonl", "weight": 1}}, "shuffle": 60}
    recipe["task"] = {"name": "mlm", "tokenizer": "../tokenizers/wordpiece.json", "max_length": 48}
    yield "recipes/before-change.yaml", json.dumps(recipe).encode()
    recipe["sources"]["web"] = {"path": "../web", "weight": 2}
    yield "recipes/changed.yaml", json.dumps(recipe).encode()


@cache
def add_files():
    for name, data in _generated():
        (corpus() / name).parent.mkdir(exist_ok=True)
        (corpus() / name).write_bytes(data)


def digest_of_tokens(batches):
    """The positions of a batch that does not isolate are left out: they have been corrected in every order."""
    return digest(batch if "use_cache" in batch else batch | {"position_ids": None} for batch in batches)


def instruct_tokenizer():
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(
        tokenizer_file=tokenizer("bpe"),
        eos_token="<|im_end|>",
        extra_special_tokens=["<|im_start|>", "<|endoftext|>"],
        chat_template=_TEMPLATE,
    )


def _built(name, task, kind=None, window=40, **options):
    built = rows(name).build(getattr(ld, task)(tokenizer(kind) if kind else instruct_tokenizer(), **options))
    return built.shuffle(window)


def _mixed(task=None, window=40, **weights):
    sources = {"wiki": rows("wiki.jsonl"), "web": rows("web"), "stops": rows("stops.jsonl")}
    mixed = ld.mix({name: sources[name] for name in weights}, weights=weights)
    return (mixed.build(task) if task else mixed).shuffle(window)


def _causal(length):
    return ld.Causal(tokenizer("bos"), max_length=length)


def _sop(length):
    return ld.SOP(tokenizer("wordpiece"), max_length=length)


def _split_twice(side, **options):
    return shards(8).holdout(0.1, key="id")[0].holdout(0.3, key="id", **options)[side].shuffle(30)


def _two_lanes(stream, batch_size=8, **options):
    return case(stream, batch_size, lanes=2, **options)


UNCHANGED = CASES | {
    "chat": _two_lanes(lambda: _built("chats.jsonl", "Chat", max_length=64)),
    "chat-packed": _two_lanes(lambda: _built("chats.jsonl", "Chat", max_length=256, pack=True, loss="last")),
    "chat-completions": _two_lanes(lambda: _built("completions.jsonl", "Chat"), epochs=1),
    "preference": _two_lanes(lambda: _built("pairs.jsonl", "Preference", max_length=32)),
    "classify": _two_lanes(lambda: _built("labelled.jsonl", "Classify", "wordpiece", labels=["c", "b", "a"])),
    "causal-isolated": _two_lanes(lambda: _built("wiki.jsonl", "Causal", "bos", max_length=64, isolate=True)),
    "causal-best-fit": _two_lanes(lambda: _built("wiki.jsonl", "Causal", "bpe", max_length=256, packing="best_fit")),
    "causal-instruct": _two_lanes(lambda: _built("wiki.jsonl", "Causal", max_length=64)),
    "causal-lines": _two_lanes(lambda: _built("play.txt", "Causal", "bpe", max_length=32)),
    "sop-other-stops": _two_lanes(lambda: _built("stops.jsonl", "SOP", "wordpiece", max_length=64)),
    "mlm-thai": _two_lanes(lambda: _built("thai.jsonl", "MLM", "bpe", max_length=96, mask=0.5)),
    "window-like-a-seed": _two_lanes(lambda: _built("wiki.jsonl", "MLM", "wordpiece", window=42, max_length=32)),
    "window-in-bytes": _two_lanes(lambda: rows("wiki.jsonl").shuffle(1000, max_bytes=9000)),
    "holdout-twice-train": _two_lanes(lambda: _split_twice(0)),
    "holdout-twice-held-out": _two_lanes(lambda: _split_twice(1)),
    "holdout-seeded": _two_lanes(lambda: _split_twice(1, seed=4)),
    "where": _two_lanes(lambda: rows("shards", where=[["id", ">", 600]]).rename_columns({"id": "n"}).shuffle(30)),
    "take": _two_lanes(lambda: shards(8).take(150).shuffle(30)),
    "lengths": _two_lanes(lambda: _built("wiki.jsonl", "MLM", "bpe", max_length=64).filter_length(min_tokens=40)),
    "filter-lists": _two_lanes(lambda: shards(8).filter(lambda b: [id % 3 > 0 for id in b["id"]], batched="dict")),
    "mix-until-first": _two_lanes(lambda: ld.mix({"a": shards(3), "b": rows("web")}, until="first"), epochs=1),
    "drop-last": _two_lanes(lambda: shards(3).shuffle(30), epochs=1, drop_last=True),
    "folder-with-test-set": _two_lanes(lambda: rows("sets").shuffle(30)),
    "archive-as-text": _two_lanes(lambda: rows("books.tar", format="text")),
    "stray-quotes": _two_lanes(lambda: rows("quotes.tsv", on_error="skip").shuffle(30)),
}

# The run before its change, the run after it, and the words that allow it.
CHANGED = {
    "weights": (_two_lanes(lambda: _mixed(wiki=1, web=1)), _two_lanes(lambda: _mixed(wiki=1, web=4)), ["weights"]),
    "source-added": (
        _two_lanes(lambda: _mixed(_sop(48), wiki=1, web=1)),
        _two_lanes(lambda: _mixed(_sop(48), wiki=1, web=1, stops=1)),
        ["sources"],
    ),
    "source-paused": (
        _two_lanes(lambda: _mixed(_causal(32), wiki=1, web=1)),
        _two_lanes(lambda: _mixed(_causal(32), wiki=1, web=0)),
        ["weights"],
    ),
    "files-added": (_two_lanes(lambda: shards(5).shuffle(30)), _two_lanes(lambda: shards(8).shuffle(30)), ["sources"]),
    "causal-length": (
        _two_lanes(lambda: _mixed(_causal(32), wiki=1, web=1)),
        _two_lanes(lambda: _mixed(_causal(64), window=20, wiki=1, web=1)),
        ["task"],
    ),
    "sop-length": (
        _two_lanes(lambda: _mixed(_sop(48), wiki=1, web=1)),
        _two_lanes(lambda: _mixed(_sop(64), wiki=1, web=1)),
        ["task"],
    ),
    "chat-window": (
        UNCHANGED["chat"],
        _two_lanes(lambda: _built("chats.jsonl", "Chat", window=20, max_length=64)),
        ["task"],
    ),
    "lanes": (
        _two_lanes(lambda: _mixed(_causal(32), wiki=1, web=1), epochs=2),
        case(lambda: _mixed(_causal(32), wiki=1, web=1), 8, epochs=2, lanes=4),
        ["lanes"],
    ),
    "first-order": (
        _two_lanes(lambda: _mixed(_sop(48), wiki=1, web=1), order=1),
        _two_lanes(lambda: _mixed(_sop(48), wiki=3, web=1)),
        ["weights"],
    ),
}
