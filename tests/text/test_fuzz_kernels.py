"""A seeded run of the kernels under bounds checks, longer with LAZYDATA_TEST_FULL=1, and what fuzzing has found."""

import os
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

import lazydata as ld
from launch import run
from lazydata.text.sentences import splitter
from test_encoder import assert_same_as
from toy import toy_tokenizer

pytestmark = pytest.mark.slow

SEEDS = 5000 if os.environ.get("LAZYDATA_TEST_FULL") == "1" else 100


@pytest.mark.timeout(1800)
def test_kernels_stay_in_bounds_and_agree_with_their_references(tmp_path):
    targets = "checks", "encoder", "bpe", "recipes", "sentences", "validity", "tasks", "answers", "tfrecord"
    # Optimizing the code would take longer than running it.
    settings = {"NUMBA_BOUNDSCHECK": 1, "NUMBA_CACHE_DIR": tmp_path, "NUMBA_OPT": 0}
    result = run("fuzz_kernels.py", 0, SEEDS, *targets, timeout=1700, check=False, **settings)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-2000:]


def test_a_mark_that_is_composed_and_then_decomposed_keeps_the_offsets_of_its_letter():
    tokenizer = Tokenizer(models.WordPiece({"[UNK]": 0, "s": 1, "##\u0301": 2}, unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), normalizers.NFKD()])
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    assert_same_as(tokenizer, ld.Encoder(tokenizer), ["s s\u0301 s"])


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_a_run_of_literal_unknown_pieces_is_fused_as_the_tokenizer_fuses_it(byte_fallback):
    pieces = [("?", -1.0), ("??", -9.0), ("▁", -1.0), ("a", -1.0), ("<0x3F>", -9.0)]
    tokenizer = Tokenizer(models.Unigram(pieces, 0, byte_fallback))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    assert_same_as(tokenizer, ld.Encoder(tokenizer), ["a ? ?? a???"])


def test_a_stray_continuation_byte_does_not_repeat_a_sentence_end():
    texts = pa.array([b"One. \x80\nTwo"]).view(pa.string())
    assert splitter("auto")(texts).tolist() == [4, 6]


@pytest.mark.parametrize("shift", [0, 1])
def test_a_long_answer_that_nearly_matches_everywhere_is_found(shift):
    """Comparing afresh at each place would take trillions of steps."""
    half = 2_000_000
    answers = {"text": ["a" * half + "b"], "answer_start": [half + shift]}
    rows = pa.record_batch({"question": ["ka"], "context": ["a" * 2 * half + "b"], "answers": [answers]})
    counts = Counter()
    instances, _ = ld.QA(toy_tokenizer(), features=True).build(rows, np.zeros(1, np.uint64), counts)
    assert instances["is_impossible"].to_pylist() == [False]
    assert counts["repaired.answers"] == shift
