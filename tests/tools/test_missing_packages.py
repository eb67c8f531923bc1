"""A missing optional package gives the command that installs it."""

import importlib
import re
import sys

import fsspec
import pytest

import lazydata as ld
from lazydata.compat.model_garden import QADataConfig, write_records
from lazydata.sources.source import make_source
from lazydata.text import sentences
from toy import toy_tokenizer


def asks_for(requirement):
    return pytest.raises(ld.LazyDataError, match=re.escape(f'pip install "{requirement}"'))


@pytest.mark.parametrize(
    ("url", "package", "requirement"),
    [
        ("s3://bucket/a.parquet", "s3fs", "lazydata[s3]"),
        ("zip://*.jsonl::s3://bucket/a.zip", "s3fs", "lazydata[s3]"),
        ("gs://bucket/a.parquet", "gcsfs", "fsspec[gs]"),
        ("az://container/a.parquet", "adlfs", "fsspec[abfs]"),
    ],
)
def test_stores(monkeypatch, url, package, requirement):
    monkeypatch.setitem(sys.modules, package, None)
    for scheme in "s3", "gs", "az":
        monkeypatch.delitem(sys.modules["fsspec.registry"]._registry, scheme, raising=False)
    monkeypatch.setattr(fsspec.core, "url_to_fs", lambda *_, **__: pytest.fail("it would have connected"))
    with asks_for(requirement):
        make_source(url).describe()


def test_jieba(monkeypatch):
    tokenizer = toy_tokenizer()
    monkeypatch.setitem(sys.modules, "jieba", None)
    with asks_for("lazydata[chinese]"):
        ld.MLM(tokenizer, words="jieba")


@pytest.mark.parametrize("package", ["sentencepiece", "google.protobuf"])
def test_sentencepiece(monkeypatch, tmp_path, package):
    from transformers import AlbertTokenizer, BertTokenizer  # noqa: F401 - They must not be loaded without it.

    monkeypatch.setitem(sys.modules, package, None)
    (model := tmp_path / "spiece.model").touch()
    with asks_for("lazydata[sentencepiece]"):
        write_records("squad.json", tmp_path / "out", QADataConfig(vocab_file=model, tokenization="SentencePiece"))


def test_a_tokenizer_that_is_only_a_sentencepiece_model(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "sentencepiece", None)
    monkeypatch.setitem(sys.modules, "tiktoken", None)
    (tmp_path / "spiece.model").write_bytes(b"\n\x01a")
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "AlbertTokenizer"}')
    with asks_for("lazydata[sentencepiece]"):
        ld.Encoder(tmp_path)


def test_accelerate(monkeypatch):
    importlib.import_module("lazydata.integrations.trainer")
    monkeypatch.delitem(sys.modules, "lazydata.integrations.trainer")
    monkeypatch.setitem(sys.modules, "accelerate", None)
    with asks_for("lazydata[trainer]"):
        importlib.import_module("lazydata.integrations.trainer")


def test_bnlp(monkeypatch):
    monkeypatch.setitem(sys.modules, "bnlp", None)
    sentences._bnlp.cache_clear()
    with asks_for("bnlp_toolkit"):
        sentences.bnlp_sentences("a")
