"""Tokenizers that are trained by the usual recipes of the `tokenizers` library take the fast path."""

import random
from functools import cache

import pytest
import tokenizers
from tokenizers import AddedToken, Tokenizer, models, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

import lazydata as ld
from jobs.fuzz_tokenizers import (
    ADDED,
    NORMALIZERS,
    SPECIALS,
    add_random_tokens,
    by_character,
    numbered,
    random_alphabet,
    random_text,
)
from lazydata.text.fast.pipeline import BYTE_PIECES
from lazydata.text.fast.speller import Speller
from test_encoder import CONVERTED, CORPUS, TRAPS, assert_same_as, random_texts
from test_encoder_corpora import samples

UNCASED = [norm.NFD(), norm.Lowercase(), norm.StripAccents()]
UNKNOWN = {"unk_token": "[UNK]"}
BOTH_AFFIXES = {"continuing_subword_prefix": "##", "end_of_word_suffix": "</w>"}
# Each has a model, its options, the trainer's options, the normalizers and the pre-tokenizers.
ASSEMBLED = {
    "quicktour": ("BPE", UNKNOWN, {}, [], [pre.Whitespace()]),
    "no-unknown": ("BPE", {}, {}, [], [pre.Whitespace()]),
    "fused": ("BPE", UNKNOWN | {"fuse_unk": True}, {}, UNCASED, [pre.BertPreTokenizer()]),
    "prefix": ("BPE", UNKNOWN, {"continuing_subword_prefix": "##"}, [], [pre.WhitespaceSplit()]),
    "affixes": ("BPE", UNKNOWN, BOTH_AFFIXES, [], [pre.Whitespace()]),
    "word-level": ("WordLevel", UNKNOWN, {}, [norm.Lowercase()], [pre.Whitespace()]),
    "digit-runs": ("WordPiece", UNKNOWN, {}, [], [pre.Whitespace(), pre.Digits()]),
    "spaces-last": ("WordPiece", UNKNOWN, {}, UNCASED, [pre.Digits(True), pre.Punctuation(), pre.WhitespaceSplit()]),
}
CLASSES = {
    "byte-level": tokenizers.ByteLevelBPETokenizer,
    "byte-level-uncased": lambda: tokenizers.ByteLevelBPETokenizer(lowercase=True, unicode_normalizer="nfkc"),
    "bert": tokenizers.BertWordPieceTokenizer,
    "characters": tokenizers.CharBPETokenizer,
    "sentencepiece-bpe": tokenizers.SentencePieceBPETokenizer,
}
NUMERALS = ["½", "²", "12", "১২", "Ⅷ", "1½", "½$", "©", "</w>", "[UNK]"]


@cache
def trained(name, texts, size):
    options = {"vocab_size": size, "show_progress": False}
    if name in CLASSES:
        wrapper = CLASSES[name]()
        wrapper.train_from_iterator(texts, **options)
        return Tokenizer.from_str(wrapper.to_str())
    kind, model_options, trainer_options, normalizers, splitters = ASSEMBLED[name]
    tokenizer = Tokenizer(getattr(models, kind)(**model_options))
    tokenizer.normalizer = norm.Sequence(normalizers) if normalizers else None
    tokenizer.pre_tokenizer = pre.Sequence(splitters)
    trainer = trainers.BpeTrainer if kind == "BPE" else getattr(trainers, f"{kind}Trainer")
    tokenizer.train_from_iterator(texts, trainer(special_tokens=SPECIALS, **options, **trainer_options))
    return tokenizer


def random_bpe_model(rng, alphabet):
    """Return BPE over characters, with any affixes and any way to treat a character that it lacks."""
    prefix, suffix = rng.choice(["", "", "##", "a"]), rng.choice(["", "", "</w>", "b"])
    characters = sorted({*"".join(alphabet), *norm.NFKD().normalize_str("".join(alphabet)), "▁"})
    forms = [
        before + character + after for character in characters for before in ("", prefix) for after in ("", suffix)
    ]
    pieces, merges = [form for form in dict.fromkeys(forms) if rng.random() < 0.85], []
    for _ in range(rng.choice([0, 30, 300])):
        left, right = rng.choice(pieces[:60]), rng.choice(pieces)
        if right.startswith(prefix):
            merges.append((left, right))
            pieces.append(left + right.removeprefix(prefix))
    if rng.random() < 0.3:
        rng.shuffle(merges)
    options = {"fuse_unk": rng.random() < 0.5, "byte_fallback": rng.random() < 0.4}
    options |= {"continuing_subword_prefix": prefix, "end_of_word_suffix": suffix}
    if rng.random() < 0.8:
        options["unk_token"] = rng.choice(["[UNK]", "[UNK]", "[UNK]", pieces[0]])
    fallbacks = rng.choice([BYTE_PIECES, BYTE_PIECES, BYTE_PIECES[::2], []])
    return models.BPE(numbered(rng, SPECIALS + pieces + fallbacks), merges, **options)


def random_recipe(rng, alphabet):
    """Return one of the fuzzer's tokenizers, with some of its parts replaced by those of a recipe."""
    tokenizer, choice = by_character(rng, alphabet), rng.random()
    if choice < 0.7:
        tokenizer.model = random_bpe_model(rng, alphabet)
    elif choice < 0.85:
        words = [random_text(rng, alphabet, 4) for _ in range(100)]
        tokenizer.model = models.WordLevel(numbered(rng, [*SPECIALS, *alphabet, *words, "▁", "▁a"]), "[UNK]")
    if rng.random() < 0.3:
        splitters = rng.sample([pre.Digits(True), pre.Digits(False), pre.Punctuation()], rng.randrange(3))
        splitters.append(rng.choice([pre.Whitespace, pre.WhitespaceSplit, pre.BertPreTokenizer])())
        rng.shuffle(splitters)
        tokenizer.pre_tokenizer = pre.Sequence(splitters)
    tokenizer.add_special_tokens(SPECIALS)
    if rng.random() < 0.2:
        tokenizer.normalizer = norm.Sequence([*rng.sample(NORMALIZERS, rng.randrange(3)), *CONVERTED])
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=rng.choice(["always", "first", "never"]))
        # `tokenizers` can allocate without end on a normalized token that Strip leaves empty.
        tokenizer.add_tokens([AddedToken(rng.choice(ADDED), normalized=False, lstrip=rng.random() < 0.5)])
    elif rng.random() < 0.5:
        add_random_tokens(rng, tokenizer)
    return tokenizer


@pytest.mark.parametrize("name", [*ASSEMBLED, *CLASSES])
def test_a_recipe_is_fast_and_exact_on_random_strings(name):
    tokenizer = trained(name, (*CORPUS, " ".join(NUMERALS)) * 3, 500)
    encoder, texts = ld.Encoder(tokenizer), CORPUS + TRAPS + random_texts(800, seed=0, extra=NUMERALS * 3)
    assert encoder.path == f"fast ({type(tokenizer.model).__name__})"
    assert_same_as(tokenizer, encoder, [*texts, "ferry" * 300, "𓀀" * 1100])
    assert_same_as(tokenizer, encoder, texts[::-3])


@pytest.mark.parametrize("name", ["quicktour", "word-level", "characters", "sentencepiece-bpe"])
def test_a_recipe_is_exact_on_real_text(name, data):
    texts = samples(data)
    tokenizer = trained(name, tuple(texts[::2]), 3000)
    assert_same_as(tokenizer, ld.Encoder(tokenizer), texts)


@pytest.mark.parametrize("name", ["quicktour", "fused", "affixes", "word-level", "characters", "sentencepiece-bpe"])
def test_unknown_characters_never_reach_the_tokenizer(name, monkeypatch):
    monkeypatch.setattr(Speller, "_ask", lambda _, word, flags: pytest.fail(word.decode()))
    tokenizer = trained(name, tuple(CORPUS) * 3, 500)
    assert_same_as(tokenizer, ld.Encoder(tokenizer), [CORPUS[0], CORPUS[2], "ferЖЖry Ж 😀😀 12345"])


@pytest.mark.parametrize("seed", range(30))
def test_random_variants_of_the_recipes_are_exact(seed):
    rng = random.Random(seed)
    alphabet = [*random_alphabet(rng), *rng.sample(NUMERALS, 2)]
    tokenizer = random_recipe(rng, alphabet)
    assert_same_as(tokenizer, ld.Encoder(tokenizer), [random_text(rng, alphabet) for _ in range(100)])


def test_bytes_of_a_suffix_keep_the_offsets_that_the_tokenizer_gives_them():
    vocab = {piece: index for index, piece in enumerate(["a", "a</w>", *BYTE_PIECES])}
    tokenizer = Tokenizer(models.BPE(vocab, [], byte_fallback=True, end_of_word_suffix="</w>"))
    tokenizer.pre_tokenizer = pre.Whitespace()
    assert_same_as(tokenizer, ld.Encoder(tokenizer), ["aaaa aa b a"])


def test_a_word_that_vanishes_after_a_precompiled_normalizer_is_exact():
    empty_trie = (1024).to_bytes(4, "little") + bytes(1024)
    tokenizer = Tokenizer(models.BPE({"b": 0}, []))
    tokenizer.normalizer, tokenizer.pre_tokenizer = norm.Precompiled(empty_trie), pre.Metaspace()
    assert_same_as(tokenizer, ld.Encoder(tokenizer), ["b c b", "c"])


@pytest.mark.parametrize("strips", [False, True])
@pytest.mark.parametrize(
    "replacing",
    [
        [norm.Replace("--", "")],
        [norm.Replace("--", " ")],
        [norm.Replace("--", "."), norm.Replace(".", " ")],
        [norm.Replace(tokenizers.Regex("(?<=[b-])-"), "")],
    ],
)
def test_a_replacement_that_exposes_whitespace_is_exact(replacing, strips):
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0.0), *((piece, -1.0) for piece in "▁bx-\n")], 0))
    spaces = norm.Replace(tokenizers.Regex(" {2,}"), "▁" if strips else " ")
    tokenizer.normalizer = norm.Sequence([*replacing, *[norm.Strip(left=False)] * strips, spaces])
    tokenizer.pre_tokenizer = pre.Metaspace()
    assert_same_as(tokenizer, ld.Encoder(tokenizer), ["b\n-- x", "b-- x", "b -- x"])


def test_a_ready_made_class_of_the_library_is_taken_as_it_is():
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(CORPUS, 300, show_progress=False)
    assert ld.Encoder(tokenizer).encode(CORPUS).to_pylist() == [tokenizer.encode(text).ids for text in CORPUS]
