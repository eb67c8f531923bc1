"""Published tokenizers on real text. LAZYDATA_TEST_FULL=1 compares every document, which takes minutes once."""

import gzip
import hashlib
import json
import os
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers

import lazydata as ld
from test_encoder import assert_same_as, random_texts

pytestmark = pytest.mark.slow

FULL = os.environ.get("LAZYDATA_TEST_FULL") == "1"
MODELS = {
    "sahajbert": "Unigram",
    "google-bert/bert-base-multilingual-cased": "WordPiece",
    "openai-community/gpt2": "BPE",
    "FacebookAI/xlm-roberta-base": "Unigram",
    "google-bert/bert-base-uncased": "WordPiece",
    "google-bert/bert-base-chinese": "WordPiece",
    "albert/albert-base-v2": "Unigram",
    "google-t5/t5-small": "Unigram",
    "FacebookAI/roberta-base": "BPE",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "BPE",
    "HuggingFaceTB/SmolLM3-3B": "BPE",
    "answerdotai/ModernBERT-base": "BPE",
    "EleutherAI/pythia-70m": "BPE",
    "allenai/OLMo-2-0425-1B-Instruct": "BPE",
    "ibm-granite/granite-4.0-350m": "BPE",
}


@cache
def documents(folder):
    if folder.name == "zh":
        with gzip.open(folder / "medical.jsonl.gz") as lines:
            return ["\n".join(str(value) for value in json.loads(line).values()) for line in lines]
    files = sorted(folder.glob("*/*.parquet"))
    return [text for file in files for text in pq.read_table(file, columns=["text"])["text"].to_pylist()]


def digest(ids):
    return hashlib.sha256(np.asarray(ids, np.int32).tobytes()).hexdigest()[:16]


@cache
def samples(data):
    texts = [json.loads(line)["text"] for line in (data / "awkward.jsonl").read_bytes().splitlines()]
    texts += random_texts(20_000 if FULL else 1000, seed=1, extra=texts)
    for language in ("bn", "en", "zh"):
        corpus = documents(data / language)
        texts += [text[:800] for text in corpus[:: len(corpus) // (300 if FULL else 25)]]
    return texts


@pytest.mark.parametrize("name", MODELS)
def test_tokens_and_offsets_match_on_samples_and_awkward_strings(name, pretrained, data):
    encoder = ld.Encoder(pretrained(name))
    assert encoder.path == f"fast ({MODELS[name]})"
    assert_same_as(pretrained(name).backend_tokenizer, encoder, samples(data))
    added = [token.content for token in pretrained(name).added_tokens_decoder.values()]
    assert_same_as(pretrained(name).backend_tokenizer, encoder, random_texts(500, seed=2, extra=added[-99:] * 9))


@pytest.mark.skipif(not FULL, reason="set LAZYDATA_TEST_FULL=1 to compare whole corpora")
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("name", MODELS)
def test_ids_match_on_every_document(name, pretrained, data):
    texts = [text for language in ("bn", "en", "zh") for text in documents(data / language)]
    encoder, backend = ld.Encoder(pretrained(name)), pretrained(name).backend_tokenizer
    corpus = hashlib.sha256("\0".join(texts).encode()).hexdigest()[:16]
    saved = Path(tempfile.gettempdir(), f"lazydata-{tokenizers.__version__}-{encoder.tokenizer.fingerprint}-{corpus}")
    if not saved.exists():
        backend.no_truncation()
        batches = (texts[start : start + 50] for start in range(0, len(texts), 50))
        rows = (row for batch in batches for row in backend.encode_batch_fast(batch, add_special_tokens=False))
        saved.write_text(" ".join(digest(row.ids) for row in rows))
    found = [digest(ids.values) for ids in encoder.encode(pa.array(texts))]
    pairs = zip(found, saved.read_text().split(), strict=True)
    assert [row for row, (ours, theirs) in enumerate(pairs) if ours != theirs] == []
