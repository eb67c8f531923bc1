import pickle
import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

import lazydata as ld
from lazydata.text.tokenizer import Tokenizer
from test_encoder import CORPUS, own_ids, trained


def wrapped(name, **options):
    return PreTrainedTokenizerFast(tokenizer_object=trained(name), unk_token="<unk>", pad_token="<s>", **options)


def test_every_way_to_name_a_tokenizer_gives_the_same_one(tmp_path):
    wrapper = wrapped("bytes")
    wrapper.save_pretrained(tmp_path / "full")
    (tmp_path / "bare").mkdir()
    wrapper.backend_tokenizer.save(str(tmp_path / "bare" / "tokenizer.json"))
    ways = [wrapper, wrapper.backend_tokenizer, Tokenizer(wrapper), str(tmp_path / "full"), tmp_path / "bare"]
    ways += [tmp_path / "full" / "tokenizer.json", pickle.loads(pickle.dumps(Tokenizer(wrapper)))]
    assert len({Tokenizer(way).fingerprint for way in ways}) == 1
    assert Tokenizer(wrapper).fingerprint != Tokenizer(wrapped("bengali")).fingerprint
    for way in ways:
        assert ld.Encoder(way).encode(CORPUS).to_pylist() == own_ids("bytes", CORPUS)
    assert Tokenizer(tmp_path / "full").wrapper.pad_token == ways[-1].wrapper.pad_token == "<s>"


@pytest.mark.parametrize("name", ["bert-cased", "strip"])
def test_padding_and_truncation_neither_leak_in_nor_are_cleared(name):
    wrapper = wrapped(name)
    fingerprint = Tokenizer(wrapper).fingerprint
    wrapper(CORPUS, truncation=True, max_length=3, padding="max_length")
    encoder = ld.Encoder(wrapper)
    assert wrapper.backend_tokenizer.truncation["max_length"] == 3
    wrapper(CORPUS, truncation=True, max_length=200, padding="max_length")
    assert encoder.encode(CORPUS).to_pylist() == own_ids(name, CORPUS)
    assert encoder.tokenizer.fingerprint == fingerprint


def test_split_special_tokens_is_honoured_and_survives_pickling():
    wrapper = wrapped("bytes", split_special_tokens=True)
    encoder = pickle.loads(pickle.dumps(ld.Encoder(wrapper)))
    expected = wrapper(["a<s> b"], add_special_tokens=False)["input_ids"]
    assert encoder.encode(["a<s> b"]).to_pylist() == expected != own_ids("bytes", ["a<s> b"])
    assert encoder.tokenizer.fingerprint != Tokenizer(wrapped("bytes")).fingerprint


@pytest.mark.parametrize(
    ("part", "other"),
    [
        ("normalizer", tokenizers.normalizers.Lowercase()),
        ("pre_tokenizer", tokenizers.pre_tokenizers.WhitespaceSplit()),
        ("post_processor", tokenizers.processors.BertProcessing(("a", 1), ("b", 2))),
    ],
)
def test_the_fingerprint_tells_pipelines_with_one_vocabulary_apart(part, other):
    backend = wrapped("bert-cased").backend_tokenizer
    before = Tokenizer(backend).fingerprint
    setattr(backend, part, other)
    assert Tokenizer(backend).fingerprint != before


def test_pickling_keeps_every_digit_of_unigram_scores():
    rng = random.Random(0)
    pieces = [("<unk>", 0.0), *((f"p{index}", float(np.float32(-10 * rng.random()))) for index in range(500))]
    original = tokenizers.Tokenizer(tokenizers.models.Unigram(pieces, 0, False))
    assert pickle.loads(pickle.dumps(Tokenizer(original))).serialized() == original.to_str()


def test_a_python_tokenizer_gives_ids_and_marks_but_no_spans():
    wrapper = ByT5Tokenizer()
    encoder = pickle.loads(pickle.dumps(ld.Encoder(wrapper)))
    assert encoder.path == "tokenizer (written in Python)"
    assert encoder.tokenizer.fingerprint == Tokenizer(ByT5Tokenizer()).fingerprint
    assert encoder.encode(CORPUS).to_pylist() == wrapper(CORPUS, add_special_tokens=False)["input_ids"]
    assert encoder.tokenize(pa.array(["One. Two.", "Hi. Bye."]), marks=np.array([4, 12])).marks.tolist() == [4, 12]
    with pytest.raises(ld.LazyDataError, match="use a fast tokenizer"):
        encoder.tokenize(pa.array(CORPUS), spans=True)


def test_a_custom_component_runs_but_is_not_pickled():
    class Shouting:
        def normalize(self, text):
            text.uppercase()

    tokenizer = tokenizers.Tokenizer.from_str(trained("bytes").to_str())
    tokenizer.normalizer = tokenizers.normalizers.Normalizer.custom(Shouting())
    encoder = ld.Encoder(tokenizer)
    assert encoder.encode(["the ferry"]).to_pylist() == own_ids("bytes", ["THE FERRY"])
    with pytest.raises(ld.LazyDataError, match="num_workers=0"):
        pickle.dumps(encoder)


def test_what_is_no_tokenizer_is_refused(tmp_path):
    (tmp_path / "broken.json").write_text("{")
    with pytest.raises(ld.LazyDataError, match="is not a tokenizer"):
        Tokenizer(None)
    for path in (tmp_path, tmp_path / "broken.json", tmp_path / "missing"):
        with pytest.raises(ld.LazyDataError, match="cannot load the tokenizer"):
            Tokenizer(path)


def test_a_worker_imports_transformers_only_for_the_wrapper():
    script = (
        "import pickle, sys; pickle.load(sys.stdin.buffer).backend.encode('a'); print('transformers' in sys.modules)"
    )
    pickled = pickle.dumps(Tokenizer(wrapped("bytes")))
    assert subprocess.check_output([sys.executable, "-c", script], input=pickled).strip() == b"False"
