"""What is kept on disk about a tokenizer must never change a result."""

import json
import pickle
import subprocess
import sys

import pytest
from tokenizers import AddedToken, Tokenizer, normalizers
from transformers import AutoTokenizer

import lazydata as ld
from lazydata.text import disk_cache
from lazydata.text.fast import speller
from test_encoder import CORPUS, TRAPS, assert_same_as, trained
from test_tokenizer import wrapped

TEXTS = CORPUS + TRAPS
SCRIPT = """
import json, sys
import lazydata as ld
encoder = ld.Encoder(sys.argv[1])
ids = encoder.encode(json.load(sys.stdin)).to_pylist()
print(json.dumps([ids, ld.MLM(sys.argv[1], mask=0).describe(), "transformers" in sys.modules]))
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv(disk_cache.FOLDER_VARIABLE, str(tmp_path / "cache"))
    monkeypatch.setattr("lazydata.text.tokenizer._SMALL", 0)
    return tmp_path / "cache"


def ids_of(tokenizer):
    return [tokenizer.encode(text, add_special_tokens=False).ids for text in TEXTS]


def assert_exact(tokenizer):
    assert_same_as(tokenizer, ld.Encoder(tokenizer), TEXTS)


@pytest.mark.parametrize("name", ["bytes", "bengali", "bert-uncased"])
def test_a_second_encoder_builds_nothing_and_is_exact(name, monkeypatch):
    assert_exact(trained(name))
    monkeypatch.setattr(speller, "build_lexicon", lambda *_: pytest.fail("it was built again"))
    assert_exact(trained(name))


@pytest.mark.parametrize("name", ["sahajbert", "openai-community/gpt2"])
@pytest.mark.slow
def test_a_later_process_gives_the_same_without_transformers(name, pretrained, tmp_path):
    pretrained(name).save_pretrained(tmp_path / "saved")
    command = [sys.executable, "-c", SCRIPT, tmp_path / "saved"]
    first, second = (json.loads(subprocess.check_output(command, input=json.dumps(TEXTS), text=True)) for _ in "ab")
    own = AutoTokenizer.from_pretrained(tmp_path / "saved")
    expected = [own(TEXTS, add_special_tokens=False)["input_ids"], ld.MLM(own, mask=0).describe()]
    assert (first, second) == ([*expected, True], [*expected, False])


def test_a_folder_that_is_saved_again_is_loaded_again(tmp_path):
    for name in "bytes", "bengali", "bytes":
        wrapped(name).save_pretrained(tmp_path / "saved")
        for _ in range(2):
            encoder = pickle.loads(pickle.dumps(ld.Encoder(tmp_path / "saved")))
            own = AutoTokenizer.from_pretrained(tmp_path / "saved").backend_tokenizer
            assert encoder.encode(TEXTS).to_pylist() == ids_of(own)
            assert encoder.tokenizer.wrapper.pad_token == "<s>"


def test_tokenizers_that_differ_in_anything_share_no_entry():
    tokenizer = Tokenizer.from_str(trained("bert-uncased").to_str())
    assert_exact(tokenizer)
    tokenizer.add_special_tokens([AddedToken("ferry", normalized=False)])
    assert_exact(tokenizer)
    tokenizer.encode_special_tokens = True
    assert_exact(tokenizer)
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=False)
    assert_exact(tokenizer)


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_part_that_is_changed_later_changes_no_encoder(is_kept):
    original = trained("bert-uncased")
    if is_kept:
        assert_exact(original)
    tokenizer = Tokenizer.from_str(original.to_str())
    encoder = ld.Encoder(tokenizer)
    assert encoder.tokenizer.fingerprint
    tokenizer.normalizer[0].lowercase = False
    assert ids_of(tokenizer) != ids_of(original)
    for own in encoder, pickle.loads(pickle.dumps(encoder)), ld.Encoder(original):
        assert_same_as(original, own, TEXTS)


@pytest.mark.parametrize("damage", ["cut", "flipped"])
def test_a_damaged_entry_is_made_again(folder, damage):
    assert_exact(trained("bytes"))
    for file in folder.iterdir():
        raw = bytearray(file.read_bytes())
        raw[len(raw) // 2 : None if damage == "cut" else len(raw) // 2 + 1] = [raw[len(raw) // 2] ^ 1]
        file.write_bytes(raw)
        assert disk_cache.read(file) is None
    assert_exact(trained("bytes"))
    assert all(disk_cache.read(file) for file in folder.iterdir())


@pytest.mark.parametrize("where", ["", "file/below"])
def test_it_may_be_off_or_unwritable(where, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(disk_cache.FOLDER_VARIABLE, where)
    monkeypatch.setattr(speller.Alphabet, "learn_common", lambda *_: pytest.fail("work that cannot be kept"))
    assert_exact(trained("bytes"))
    assert [own.name for own in tmp_path.iterdir()] == ["file"]


def test_only_its_own_oldest_entries_make_room(folder, monkeypatch):
    assert_exact(trained("bengali"))
    (folder / "mine.npz").write_bytes(bytes(100))
    old = set(folder.glob("*.lazydata.npz"))
    monkeypatch.setattr(disk_cache, "_MOST_BYTES", max(file.stat().st_size for file in old) + 100_000)
    assert_exact(trained("bert-uncased"))
    left = set(folder.glob("*.lazydata.npz"))
    assert left - old and not old <= left and (folder / "mine.npz").exists()
