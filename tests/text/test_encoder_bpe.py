"""The pipelines of published BPE tokenizers, around vocabularies trained here. The text is model-written."""

import json
from functools import cache

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

import lazydata as ld
from lazydata.text.fast.speller import Speller
from test_encoder import CORPUS, TRAPS, assert_same_as, random_texts
from test_encoder_corpora import samples

LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN35 = LLAMA3.replace(r"?\p{L}+|\p{N}{1,3}", r"?[\p{L}\p{M}]+|\p{N}").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
O200K = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TIKTOKEN = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]++[\r\n]*"
    r"|\s*[\r\n]|\s+(?!\S)|\s+"
)
TEKKEN = O200K.replace("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", "").replace("{1,3}", "")
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥぀-ゟ゠-ヿ]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*|\\s*[\r\n]+|\\s+(?!\\S)|\\s+",
]
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)


def split_by(*patterns):
    return pre.Sequence([*(pre.Split(Regex(pattern), "isolated") for pattern in patterns), BYTES])


BYTE_LEVEL = {
    "llama3": (None, split_by(LLAMA3)),
    "inverted": (None, pre.Sequence([pre.Split(Regex(LLAMA3), "removed", invert=True), BYTES])),
    "qwen2": (norm.NFC(), split_by(LLAMA3.replace("{1,3}", ""))),
    "qwen35": (norm.NFC(), split_by(QWEN35)),
    "o200k": (None, split_by(O200K)),
    "tekken": (None, split_by(TEKKEN)),
    "deepseek": (norm.Sequence([]), split_by(*DEEPSEEK)),
    "smollm2": (None, pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)])),
    "composed": (norm.NFC(), pre.ByteLevel()),
    "tiktoken": (None, split_by(TIKTOKEN)),
    "digit-pairs": (None, split_by(TIKTOKEN.replace("{1,3}", "{1,2}"))),
    "uncased": (norm.Lowercase(), pre.ByteLevel(add_prefix_space=False)),
    "compatible": (norm.NFKC(), pre.ByteLevel()),
    "decomposed": (norm.Sequence([norm.NFKD(), norm.Lowercase()]), split_by(LLAMA3)),
    "neox": (norm.NFC(), pre.ByteLevel(add_prefix_space=False)),
}
UNSPLIT = {
    "llama2": (norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")]), None),
    "unknown": (None, pre.Metaspace(prepend_scheme="first", split=False)),
    "gemma": (norm.Replace(" ", "▁"), pre.Split(" ", "merged_with_previous")),
    **{scheme: (None, pre.Metaspace(prepend_scheme=scheme, split=False)) for scheme in ("first", "always", "never")},
}
NAMES = [*BYTE_LEVEL, *UNSPLIT]
EDGES = [
    *["'S", "'LL", "'rE", "'Ve", "'\u017f", "'d", "12345", "১২৩৪", "  1", "²", "!\r\n", ".\n\n", " \n ", "\r", "\t"],
    *["</s>", "</s> ", " </s>", "</s>\n", "▁", " ▁", "e\u0301", "\u09df", "\U0001d160", "\u2000", "\u0344"],
    *[
        "aB",
        "AB",
        "ABc",
        "ǅ",
        "ʰ",
        "A\u0301",
        "Aক",
        "কA",
        "/",
        ".\n/",
        "!\u0301",
        "\u200d",
        "\x01\x02",
        "\u200dক",
        ".a",
    ],
    *[
        "中",
        "かな",
        "・",
        "゛",
        "\u3099",
        "\u3040",
        "ー",
        "龦",
        "。",
        "中1",
        "Ⅷ",
        "_a",
        "$é",
        ">",
        "> </",
        "<|end|>",
        "\n\n\n",
    ],
]


def assemble(name, vocab, merges, **options):
    if name == "unknown":
        vocab, options = {"[UNK]": len(vocab)} | vocab, {"unk_token": "[UNK]"} | options
    elif name in UNSPLIT:
        vocab = vocab | {f"<0x{byte:02X}>": len(vocab) + byte for byte in range(256)}
    options = {
        "byte_fallback": name in UNSPLIT,
        "ignore_merges": name in ("llama3", "o200k"),
        "fuse_unk": True,
    } | options
    tokenizer = Tokenizer(models.BPE(vocab, merges, **options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (BYTE_LEVEL | UNSPLIT)[name]
    return tokenizer


@cache
def learned(unsplit, texts, size):
    """Byte-level merges are learned across piece boundaries, so that a wrong split shows in the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre.Split(Regex("▁*[^▁]*"), "isolated") if unsplit else BYTES
    tokenizer.normalizer = UNSPLIT["llama2"][0] if unsplit else None
    options = {"limit_alphabet": size // 4} if unsplit else {"initial_alphabet": pre.ByteLevel.alphabet()}
    lines = [text[start : start + 40] for text in texts for start in range(0, len(text), 40)]
    tokenizer.train_from_iterator(lines, trainers.BpeTrainer(vocab_size=size, show_progress=False, **options))
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(merge) for merge in model["merges"]]


def trained(name, texts, size):
    vocab, merges = learned(name in UNSPLIT, tuple(texts), size)
    # Pieces that have lost their merge can be reached only with ignore_merges.
    tokenizer = assemble(name, vocab, [merge for rank, merge in enumerate(merges) if rank % 10 != 9])
    tokenizer.add_special_tokens([AddedToken("<s>", normalized=True), "</s>", AddedToken("[MASK]", lstrip=True)])
    tokenizer.add_special_tokens([AddedToken("<|end|>", lstrip=name == "inverted", rstrip=True)])
    if name in ("neox", "gemma"):
        blanks = ("  ", "   ") if name == "neox" else ("▁▁", "\n", "\n\n")
        tokenizer.add_tokens([AddedToken(own, normalized=name == "neox") for own in blanks])
    return tokenizer


@pytest.mark.parametrize("name", NAMES)
def test_tokens_and_offsets_match_on_random_strings(name):
    tokenizer = trained(name, CORPUS * 9 + random_texts(300, seed=5, extra=EDGES * 3), 1500)
    encoder, texts = ld.Encoder(tokenizer), CORPUS + TRAPS + EDGES + random_texts(1500, seed=0, extra=EDGES * 3)
    assert encoder.path == "fast (BPE)"
    assert_same_as(tokenizer, encoder, [*texts, "a<0x0A>", "\U0001d160" * 300, "ferry" * 300, "𓀀" * 600])
    assert_same_as(tokenizer, encoder, texts[::-3])


@pytest.mark.parametrize("name", ["llama2", "first", "gemma", "llama3", "qwen2", "qwen35", "o200k", "deepseek"])
def test_tokens_and_offsets_match_on_real_text(name, data):
    texts = samples(data)
    tokenizer = trained(name, texts[::2], 3000)
    encoder = ld.Encoder(tokenizer)
    assert encoder.path == "fast (BPE)"
    assert_same_as(tokenizer, encoder, texts)


@pytest.mark.parametrize("name", NAMES)
def test_ordinary_words_never_reach_the_tokenizer(name, monkeypatch):
    monkeypatch.setattr(Speller, "_ask", lambda _, word, flags: pytest.fail(word.decode()))
    tokenizer = trained(name, CORPUS, 500)
    assert_same_as(tokenizer, ld.Encoder(tokenizer), [*CORPUS, " IT'S 12345 😀,\n \r হ\u09df cafe\u0301"])
    assert_same_as(tokenizer, ld.Encoder(tokenizer), ["</s>a</s>\n b<|end|>\t c [MASK].\n\n    d  e"])


@pytest.mark.parametrize(
    "merge, options, path",
    [
        (("a", "▁"), {}, "joins words"),
        ((">", "▁"), {}, "fast"),
        (("a", "<0x62>"), {}, "a merge of fallback bytes"),
        (("▁", "a"), {"byte_fallback": False}, "without a fallback"),
        (("▁", "a"), {"ignore_merges": True}, "ignore_merges"),
        (("a", "\n"), {}, "fast"),
        (("▁", "▁"), {}, "fast"),
    ],
)
def test_whole_texts_are_cut_only_where_no_merge_can_reach(merge, options, path):
    vocab = {"a": 0, "▁": 1, "\n": 2, ">": 3, "".join(merge): 4}
    tokenizer = assemble("llama2", vocab, [merge], **options)
    encoder = ld.Encoder(tokenizer)
    assert path in encoder.path
    assert_same_as(tokenizer, encoder, ["a a  ab a\na▁ a> a >  a", " a"])


def test_the_first_token_keeps_its_space_after_a_word_that_vanishes():
    tokenizer = assemble("llama3", {"a": 0, "Ġ": 1}, [])
    tokenizer.post_processor = processors.ByteLevel(trim_offsets=True, add_prefix_space=True)
    assert_same_as(tokenizer, ld.Encoder(tokenizer), [". a", "a a"])


def test_another_split_pattern_runs_through_the_tokenizer():
    tokenizer = trained("llama3", CORPUS, 500)
    tokenizer.pre_tokenizer = split_by(LLAMA3.replace("{1,3}", "+"))
    assert ld.Encoder(tokenizer).path == "tokenizer (an unknown Split pattern)"
