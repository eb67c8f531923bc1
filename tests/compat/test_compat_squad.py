import hashlib
import json
import subprocess
import sys
import threading

import numpy as np
import pytest
from transformers import BertTokenizer

from lazydata import LazyDataError
from lazydata.compat import squad
from standin_hub import Fault, StandinHub

PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "who", "?", "row", "##s", "boat", "."]
QAS = [{"id": f"q{n}", "question": "Who rows?", "answers": [{"text": "Boats", "answer_start": 1}]} for n in range(3)]
CONTEXT = " Boats\u202frow.\t\r\nrow\xa0boat \u200b oar"  # Model-written.
WORDS = ["Boats", "row.", "row\xa0boat", "\u200b", "oar"]
EXAMPLES = [{"id": f"q{n}", "question": "Who rows?", "context": WORDS, "answers": ["Boats"]} for n in range(3)]


@pytest.fixture
def tokenizer():
    return BertTokenizer(vocab={piece: number for number, piece in enumerate(PIECES)})


@pytest.fixture
def path(tmp_path):
    text = json.dumps({"data": [{"title": "t", "paragraphs": [{"context": CONTEXT, "qas": QAS}]}]})
    (tmp_path / "small.json").write_text(text)
    return tmp_path / "small.json"


@pytest.fixture
def server(path, tmp_path, monkeypatch):
    """Serves `path` in the place of the dev set, with an empty cache."""
    with StandinHub() as hub:
        monkeypatch.setattr(squad, "DEV_URL", hub.add_file(path))
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
        yield hub


@pytest.mark.slow
def test_the_dev_set_matches_the_originals_digests(data, pretrained):
    ids, segments = hashlib.sha256(), hashlib.sha256()
    examples = windows = flags = words = 0
    for features, _ in squad.iterate(pretrained("google-bert/bert-base-uncased"), path=data / "squad/dev-v1.1.json"):
        examples += 1
        for feature in features:
            windows += 1
            ids.update(feature["input_ids"].astype("<i4").tobytes())
            segments.update(feature["segment_ids"].astype("<i4").tobytes())
            flags += sum(feature["token_is_max_context"].values())
            words += sum(feature["token_to_orig_map"].values())
    assert (examples, windows, flags, words) == (10_570, 10_833, 1_701_764, 140_703_646)
    assert (ids.hexdigest()[:16], segments.hexdigest()[:16]) == ("b75291371c078f31", "e3923a65eeb01663")


def test_every_field_of_a_feature(path, tokenizer):
    [([feature], example)] = squad.iterate(tokenizer, 2, path)
    assert example == EXAMPLES[2]
    tokens = "[CLS] who row ##s ? [SEP] boat ##s row . row boat [UNK] [SEP]".split()  # noqa: SIM905
    assert feature["tokens"] == tokens
    assert feature["token_to_orig_map"] == {6: 0, 7: 0, 8: 1, 9: 1, 10: 2, 11: 2, 12: 4}
    assert feature["token_is_max_context"] == dict.fromkeys(range(6, 13), True)
    expected = {"input_ids": [*map(PIECES.index, tokens)], "input_mask": [1] * 14, "segment_ids": [0] * 6 + [1] * 8}
    for name, values in expected.items():
        np.testing.assert_array_equal(feature[name], np.float32([values + [0] * 370]), strict=True)


def test_a_long_question_is_cut_and_windows_step_by_128(tokenizer):
    features = squad.convert_example_to_features({"question": "who " * 70, "context": ["row"] * 500}, tokenizer)
    assert [feature["token_to_orig_map"][66] for feature in features] == [0, 128, 256]
    assert sum(sum(feature["token_is_max_context"].values()) for feature in features) == 500
    assert squad.convert_example_to_features({"question": "who", "context": []}, tokenizer) == []


def test_tokens_added_between_calls_are_used(tokenizer):
    assert squad.convert_example_to_features(EXAMPLES[0], tokenizer)[0]["tokens"][-2] == "[UNK]"
    tokenizer.add_tokens(["oar"])
    assert squad.convert_example_to_features(EXAMPLES[0], tokenizer)[0]["tokens"][-2] == "oar"


def test_bad_arguments(path, tokenizer):
    with pytest.raises(LazyDataError, match="list of words"):
        squad.convert_example_to_features({"question": "who", "context": "boats row"}, tokenizer)
    with pytest.raises(LazyDataError, match="BertTokenizer"):
        squad.convert_example_to_features(EXAMPLES[0], tokenizer.backend_tokenizer)
    with pytest.raises(LazyDataError, match="start=-1"):
        next(squad.iterate(tokenizer, -1, path))


def test_the_dev_set_is_fetched_once(server, path, tmp_path):
    assert squad.init_dataset() == EXAMPLES
    server.log.clear()
    assert squad.init_dataset() == EXAMPLES
    assert not server.log
    assert [file.read_bytes() for file in (tmp_path / "cache/lazydata/squad").iterdir()] == [path.read_bytes()]


def test_a_failed_or_wrong_download_leaves_nothing(server, path, tmp_path):
    faults = iter([None, Fault(cut=True), Fault(status=404)])
    server.hook = lambda request: next(faults, None)
    with pytest.raises(LazyDataError, match="404"):
        squad.init_dataset()
    text = path.read_text()
    path.write_text("<html>Sign in to this network</html>")
    with pytest.raises(LazyDataError, match="did not give SQuAD JSON"):
        squad.init_dataset()
    assert not list((tmp_path / "cache/lazydata/squad").iterdir())
    path.write_text(text)
    assert squad.init_dataset() == EXAMPLES


def test_a_killed_download_does_not_look_complete(server, tmp_path):
    downloading = threading.Event()

    def stall(request):
        if request.range != "bytes=0-0":
            downloading.set()
            return Fault(delay=60)
        return None

    server.hook = stall
    script = "import sys; from lazydata.compat import squad; squad.DEV_URL = sys.argv[1]; squad.init_dataset()"
    with subprocess.Popen([sys.executable, "-c", script, squad.DEV_URL], env=server.environment()) as child:
        reached = downloading.wait(120)
        child.kill()
    assert reached
    assert not (tmp_path / "cache/lazydata/squad/dev-v1.1.json").exists()
    server.hook = lambda request: None
    assert squad.init_dataset() == EXAMPLES


def test_a_cache_that_cannot_be_written_names_the_remedy(server, path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(path))
    with pytest.raises(LazyDataError, match="XDG_CACHE_HOME"):
        squad.init_dataset()
