"""Runs the kernels on random input with bounds checks on: `fuzz_kernels.py FIRST_SEED STOP_SEED TARGET...`."""

import contextlib
import random
import sys
import traceback
import warnings
from collections import Counter
from itertools import pairwise

import fuzz_pointers
import numba
import numpy as np
import pyarrow as pa
import pytest
from fuzz_tokenizers import SPECIALS, add_random_tokens, numbered, random_alphabet, random_text, random_tokenizer
from google.protobuf.unknown_fields import UnknownFieldSet
from tokenizers import pre_tokenizers, processors

import lazydata as ld
from lazydata.base.buffers import utf8
from lazydata.base.errors import RowError
from lazydata.sources.base.utf8 import is_utf8
from lazydata.sources.formats.tfrecord import framing, proto
from lazydata.sources.formats.tfrecord.blocks import RecordChunk
from lazydata.sources.formats.tfrecord.examples import Examples
from lazydata.tasks.parts.answers import AMBIGUOUS, FOUND, MISSING, REPAIRED, _place
from lazydata.text.fast import engine, speller
from lazydata.text.punctuation import sentence_ends
from test_encoder import assert_same_as, trained
from test_encoder_bpe import BYTE_LEVEL, EDGES, UNSPLIT, assemble
from test_encoder_recipes import NUMERALS, random_recipe

BROKEN = [b"\x80", b"\xe0", b"\xe0\xa5", b"\xf0\x9f", b"\xff", b"\xc3", b"\xed\xa0\x80", b"\xf4\x90\x80\x80"]


def checks(rng):
    """The checks do fail: on a wide load past the text, a store past the scratch space, and an array."""
    tokenizer, small = trained("bert-cased"), speller.new_work(0, 1)
    for module, name, value in (engine, "PADDING", 0), (speller.Scratch, "work", lambda *_: small):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(IndexError, match="pointer out of bounds"):
            patch.setattr(module, name, value)
            ld.Encoder(tokenizer).encode(["a" * 80])
    with pytest.raises(IndexError):
        sentence_ends(utf8(pa.array(["One. Two. Three."]))[0], np.array([0, 1]))


def panics(tokenizer, texts):
    """tokenizers itself fails on a few constructed pipelines, with an exception that cannot be imported."""
    try:
        for text in texts:
            tokenizer.encode(text)
    except BaseException as error:
        if type(error).__name__ != "PanicException":
            raise
        return True
    return False


def random_bpe(rng, alphabet):
    """A pipeline of a published kind, whose merges and whole pieces are stretches of likely text."""
    name = rng.choice([*BYTE_LEVEL, *UNSPLIT])
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    text = "".join(rng.choices(alphabet, k=300))
    text = text.replace(" ", "▁") if name in UNSPLIT else spell(text)[0][0]
    pieces, merges = [symbol for symbol in sorted(set(text)) if rng.random() < 0.8] + ["▁"], []
    symbols, crosses = list(text), name in BYTE_LEVEL or rng.random() < 0.1
    for _ in range(rng.choice([0, 40, 200])):
        at = rng.randrange(len(symbols) - 1)
        left, right = symbols[at : at + 2]
        if left in pieces and right in pieces and (crosses or right[0] != "▁" or left[-1] == "▁"):
            merges.append((left, right))
            pieces.append(left + right)
            symbols[at : at + 2] = [left + right]
    pieces += [text[at : at + rng.randint(2, 4)] for at in range(60)] + [" a", "\n"]
    if name in BYTE_LEVEL and rng.random() < 0.8:
        pieces += sorted(pre_tokenizers.ByteLevel.alphabet())
    if rng.random() < 0.3:
        rng.shuffle(merges)
    tokenizer = assemble(name, numbered(rng, SPECIALS + pieces), merges)
    if name in BYTE_LEVEL and rng.random() < 0.5:
        tokenizer.post_processor = processors.ByteLevel(trim_offsets=True, add_prefix_space=rng.random() < 0.5)
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.encode_special_tokens = rng.random() < 0.2
    if rng.random() < 0.7:
        add_random_tokens(rng, tokenizer)
    return tokenizer


def encoder(rng):
    alphabet = random_alphabet(rng)
    compare(rng, random_tokenizer(rng, alphabet), alphabet)


def bpe(rng):
    alphabet = [*random_alphabet(rng), *rng.sample(EDGES, 8)]
    compare(rng, random_bpe(rng, alphabet), alphabet)


def recipes(rng):
    alphabet = [*random_alphabet(rng), *rng.sample(NUMERALS, 2)]
    compare(rng, random_recipe(rng, alphabet), alphabet)


def compare(rng, tokenizer, alphabet):
    speller.PORTION_BYTES, engine.PORTION_BYTES = 0, rng.choice([1, 1 << 16])  # No scratch space is larger than asked.
    engine.TABLE_BYTES = rng.choice([1 << 10, 1 << 16])
    ours = ld.Encoder(tokenizer)
    texts = [random_text(rng, alphabet) for _ in range(100)]
    texts += [rng.choice(alphabet) * rng.choice([31, 32, 33, 64, 65, 129]), random_text(rng, alphabet, 200)]
    later = [text + "a b" for text in texts[-3:]]
    if panics(tokenizer, texts + later):
        return
    assert_same_as(tokenizer, ours, texts)
    assert_same_as(tokenizer, ours, later)
    spoiled = [texts[0].encode(), texts[1].encode() + rng.choice(BROKEN) + rng.choice([b"", b" a"]), b"\xa4 "]
    with pytest.raises(RowError, match="UTF-8"):
        ours.encode(pa.array(spoiled).view(pa.string()))


def sentences(rng):
    """A text's ends are inside it and do not depend on its neighbours or on its place in the buffer."""
    pieces = [piece.encode() for piece in [*' .!?\n|৷।。؟“”")aA1১ক,\xa0\u3000😀', "Mr", ". ", "। ক", "ক| "]]
    pieces = rng.sample(pieces + BROKEN, 8)
    texts = [b"".join(rng.choices(pieces, k=rng.randrange(30))) for _ in range(40)]
    texts[0] = b"x" * rng.randrange(200)
    data, offsets = utf8(pa.array(texts).view(pa.string()))
    alone = []
    for start, stop in pairwise(offsets):
        ends = sentence_ends(data[start:stop], np.array([0, stop - start]))
        assert (np.diff([0, *ends, stop - start]) > 0).all() or start == stop, data[start:stop].tobytes()
        alone += (ends + start).tolist()
    assert sentence_ends(data, offsets).tolist() == alone


def validity(rng):
    """Python's decoder agrees, wherever in a block of 64 bytes a character or a fault falls."""
    edges = [0x7F, 0x80, 0x8F, 0x90, 0x9F, 0xA0, 0xBF, 0xC0, 0xC1, 0xC2, 0xDF, 0xE0, 0xED, 0xEF, 0xF0, 0xF4, 0xF5]
    for _ in range(100):
        odd = bytes([rng.choice(edges), *rng.choices(edges[1:7], k=rng.randrange(4))])
        raw = b"x" * rng.choice([0, rng.randrange(56, 66), 125]) + odd + "".join(rng.choices("aéক😀", k=3)).encode()
        raw = raw[: len(raw) - rng.choice([0, 0, rng.randrange(9)])]
        cut = rng.choice([0, rng.randint(0, len(raw))])
        texts = [raw[:cut], raw[cut:]]
        expected = all(text.decode(errors="ignore").encode() == text for text in texts)
        assert is_utf8(pa.array(texts, pa.large_binary()).view(pa.large_string())) == expected, texts


def tasks(rng):
    """Every task with kernels gives ids of the vocabulary within its length, at the smallest lengths too."""
    alphabet = [*random_alphabet(rng), *rng.sample([". A", "\n\n", "। ", "。", "? ", "ab" * 9], 3)]
    tokenizer, length = random_tokenizer(rng, alphabet), rng.choice([6, 6, 7, 8, 9, 12, 20, 64])
    texts = [random_text(rng, alphabet, rng.choice([3, 20, 300])) for _ in range(12)]
    if panics(tokenizer, texts):
        return
    starts = [rng.randrange(len(text) + 1) for text in texts]
    labels = [
        {"text": [text[start : start + rng.randrange(6)]], "answer_start": [rng.choice([start, start, -1, 1 << 40])]}
        for text, start in zip(texts, starts, strict=True)
    ]
    rows = pa.record_batch({"text": [*texts, None], "other": [None, *texts], "answers": [*labels, None]})
    masking = {"max_length": length, "mask": rng.choice([0, 0.15, 1]), "whole_word": rng.random() < 0.5}
    padding = rng.choice(["longest", "max_length"])
    windows = {"max_question": 1, "step": rng.randint(1, 9), "order": rng.choice(["bert", "xlnet"]), "features": True}
    windows |= {"context": "text", "question": "other", "evaluation": rng.random() < 0.5}
    sides = {"inputs": "text", "targets": "other", "max_input": length, "max_target": rng.randint(2, 40)}
    for task in (
        ld.SOP(tokenizer, padding=padding, **masking),
        ld.MLM(tokenizer, padding=padding, views=rng.randint(1, 2), **masking),
        ld.QA(tokenizer, max_length=length, padding=padding, **windows),
        ld.Seq2Seq(tokenizer, pack=rng.random() < 0.7, padding=padding, **sides),
    ):
        instances, _ = task.build(rows, random_keys(rng, len(rows)), Counter())
        if task.describe().get("pack") and len(instances):
            instances, *_ = task._joining.pack(instances)
        if len(instances):
            ids = task.layout.collate(instances, random_keys(rng, len(instances)))["input_ids"]
            assert ids.shape[1] <= length and ids.min() >= 0 and ids.max() < tokenizer.get_vocab_size()


def answers(rng):
    """Answers are placed as Python's own search places them."""
    context, answer = ("".join(rng.choices("aaé", k=rng.randrange(*sizes))) for sizes in ((20,), (1, 6)))
    claims = np.arange(-2, len(context) + 2)
    given = *utf8(pa.array([answer] * len(claims))), claims, *utf8(pa.array([context])), np.zeros_like(claims)
    places = [place for place in range(len(context)) if context.startswith(answer, place)]
    for claim, outcome, start in zip(claims, *_place(*given), strict=True):
        if claim in places:
            assert (outcome, start) == (FOUND, claim)
        elif len(places) == 1:
            assert (outcome, start) == (REPAIRED, places[0])
        else:
            assert outcome == (AMBIGUOUS if places else MISSING)


def random_keys(rng, count):
    return np.array([rng.getrandbits(64) for _ in range(count)], np.uint64)


def tfrecord(rng):
    """What is read agrees with protobuf, and a damaged frame is never taken for a sound one."""
    import test_sources_tfrecord as records

    numbers = [rng.getrandbits(rng.choice([7, 7, 14, 63])) * rng.choice([1, 1, -1]) for _ in range(rng.randint(1, 20))]
    sound = records.example(i=numbers, b=[rng.randbytes(rng.randrange(4)) for _ in range(3)], f=[0.5])
    packed, _ = proto.pack_ints(np.array(numbers), np.array([0, len(numbers)]))
    assert proto.delimit(packed, np.array([0, len(packed)]), 1, packed[:0])[0].tobytes() in sound
    for _ in range(40):
        payload = bytearray(rng.choice([*records.UNUSUAL, sound, sound]))
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(payload))
            patch = rng.choice([b"\xff" * 9, b"\x80", b"\x0a", b"\0", b"\x08", rng.randbytes(1), rng.randbytes(1)])
            payload[at : at + rng.choice([0, 1, len(patch), len(patch)])] = patch
        raw = records.framed(bytes(payload))
        assert framing.frame(np.frombuffer(payload, np.uint8), np.array([0, len(payload)])).tobytes() == raw
        data = np.frombuffer(raw, np.uint8)
        with contextlib.suppress(RowError, records.DecodeError):
            found = Examples(RecordChunk(0, data, framing.record_bounds(data, len(data)))).batch(None, {}).to_pydict()
            # This protobuf sets aside a whole entry that has an unknown field, and so may keep an earlier namesake.
            unknown = UnknownFieldSet(records.example_pb2.Example.FromString(bytes(payload)).features)
            if any(field.field_number == 1 for field in unknown):
                continue
            for name, values in records.parsed(payload).items():
                assert repr(found[name]) == repr([values]), payload
        at = rng.randrange(len(raw))
        data = np.frombuffer(raw[:at] + rng.choice([b"", bytes([raw[at] ^ 1]) + raw[at + 1 :]]), np.uint8)
        bounds = framing.record_bounds(data, len(raw))
        assert len(bounds) == 1 or framing.first_damaged(data, bounds) == 0
        assert framing.find_header(data) == (0 if at >= framing.HEADER_BYTES else -1)


if __name__ == "__main__":
    assert numba.config.BOUNDSCHECK and numba.config.CACHE_DIR, "set NUMBA_BOUNDSCHECK=1 and a fresh NUMBA_CACHE_DIR"
    warnings.filterwarnings("ignore", "(?s).*Cannot cache")
    fuzz_pointers.install()
    first, stop, *names = sys.argv[1:]
    failures = Counter()
    for target in (globals()[name] for name in names):
        for seed in [0] if target is checks else range(int(first), int(stop)):
            try:
                target(random.Random(seed))
            except (Exception, pytest.fail.Exception):
                failures[target.__name__] += 1
                print(f"{target.__name__}, seed {seed}: {traceback.format_exc(-2)[-600:]}", flush=True)
    sys.exit(f"failed: {dict(failures)}" if failures else 0)
