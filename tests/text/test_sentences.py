import json
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import pyarrow as pa
import pytest

from lazydata.base.errors import LazyDataError, RowError
from lazydata.text.sentences import splitter


def marked(text, sentences="auto"):
    """The text with a bar at each sentence end."""
    data = text.encode()
    cuts = [0, *splitter(sentences)(pa.array([text])), len(data)]
    return "|".join(data[start:stop].decode() for start, stop in pairwise(cuts))


def noise(count, seed):
    rng = random.Random(seed)
    parts = [*'৷।॥.?!。！؟۔"”)\n\n    \u00a0\u3000,aB১ক中😀', "Mr", "Word", "\r\n"]
    return ["".join(rng.choices(parts, k=rng.randrange(40))) for _ in range(count)]


@pytest.mark.parametrize(
    "expected",
    [
        "আমি যাব।| তুমি যাবে?| না!| বেশ।",
        "সে বলল, “চলো।”| আমরা গেলাম।|তারপর বৃষ্টি এল॥| শেষ।  ",
        "ড. সেন ১০।১২ দিন ছিলেন।।| তিনি বি.এ. পাস।",
        'সে বলল, “যাব।“| "না। "| তবে ... থাক।| “বেশ।”',
        "Mr. J. K. Rao paid $3.50 in the U.S. Senate, e.g. on Monday.| Why?!| Nobody knows...| It isn't.| Fine.",
        '"Really?" she asked.| (He left.)| See example.com/a?B=1 now.',
        "你好。|他说：“走吧！”|好吗？|好。",
        "هل أنت بخير؟| نعم.| یہ اچھا ہے۔| شکریہ",
        "Title|\n\nA line that is\nwrapped.| \r\nNext|\r\n\r\nlower paragraph\n",
        "\n\n  Only one.\n\n",
        "",
    ],
)
def test_auto_finds_the_marked_ends(expected):
    assert marked(expected.replace("|", "")) == expected


def test_ends_lie_between_words_of_one_text():
    for text in noise(2000, seed=0):
        pieces = marked(text).split("|")
        assert len(pieces) == 1 or all(piece.strip() for piece in pieces)
        assert all(piece == piece.rstrip() for piece in pieces[:-1])


def test_ends_do_not_depend_on_neighbours_slices_or_threads():
    texts = [*noise(3000, seed=1), None, "。a" * 5000, "।" * 5000 + " a"]
    random.Random(0).shuffle(texts)
    split, expected, start = splitter("auto"), [], 0
    for text in texts[7:]:
        expected += (start + split(pa.array([text], pa.string()))).tolist()
        start += len((text or "").encode())
    with ThreadPoolExecutor(4) as pool:
        assert all(ends.tolist() == expected for ends in pool.map(split, [pa.array(texts)[7:]] * 8))
    assert len(expected) > 5000
    assert len(split(pa.array([], pa.string()))) == 0


def test_a_function_is_located_in_the_text():
    assert marked(" ক খ;  ক খ; ;গ; ", lambda text: text.split(";")) == " ক খ|;  ক খ|; ;গ; "
    split = pickle.loads(pickle.dumps(splitter(str.splitlines)))
    assert split(pa.array(["ক\nb", None, " ", "c \nd\n"])).tolist() == [3, 7]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda text: [text.upper()], "not in the rest of the text"),
        (lambda text: text.split()[::-1], "not in the rest of the text"),
        (lambda text: text if " " in text else [text], "list of strings"),
        (lambda text: None if " " in text else [text], "list of strings"),
        (lambda text: [str(int(text))], "ValueError"),
    ],
)
def test_a_faulty_function_is_reported_with_its_row(function, message):
    with pytest.raises(RowError, match=message) as caught:
        splitter(function)(pa.array(["1", "a b"]))
    assert caught.value.index == 1


@pytest.mark.parametrize("sentences", ["nltk", None, 3])
def test_an_unknown_splitter_is_refused(sentences):
    with pytest.raises(LazyDataError, match='"auto", "bnlp"'):
        splitter(sentences)


def test_choosing_bnlp_does_not_import_it():
    code = (
        "import pickle, sys; from lazydata.text.sentences import splitter;"
        "pickle.loads(pickle.dumps(splitter('bnlp'))); assert 'bnlp' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.usefixtures("bnlp")
def test_bnlp_splits_any_text():
    assert marked("ড. সেন XTEMPDOT এলেন। তুমি যাবে? না।", "bnlp") == "ড. সেন XTEMPDOT এলেন।| তুমি যাবে?| না।"
    for text in noise(300, seed=2):
        assert marked(text, "bnlp").replace("|", "") == text


@pytest.mark.usefixtures("bnlp")
@pytest.mark.slow
def test_auto_is_at_least_as_good_as_bnlp_on_bengali(data):
    script = Path(__file__).parents[2] / "benchmarks" / "sentence_f1.py"
    scores = json.loads(subprocess.check_output([sys.executable, script, "--data", data, "--json"]))["results"]
    assert scores["Bengali, auto"]["f1"] >= scores["Bengali, bnlp"]["f1"] > 0.9
    assert all(scores[f"{language}, auto"]["f1"] > 0.85 for language in ("Hindi", "English", "Chinese"))


def pieces_of(text, **options):
    data = text.encode()
    cuts = [0, *splitter("auto", **options)(pa.array([text])), len(data)]
    return [data[start:stop].decode() for start, stop in pairwise(cuts)]


@pytest.mark.parametrize("mark", ["৷", "|", " ৷", " |", "৷৷", "||"])
@pytest.mark.parametrize(
    "sentences",
    [
        ["আমি কাল যাব।", " তুমি যাবে?", " সে যাবে না।"],
        ["সে বলল, “এখন চলো।”", " আমরা সবাই গেলাম।", "তারপর বৃষ্টি এল।"],
        ["তার জন্ম সাল ১৯৭১।", " সে ১০।১২ দিন ছিল।", " \nপরের লাইন এখানে।", " BBC তা জানায়।"],
        ["मैं कल जाऊँगा।", " तुम भी चलो।"],
    ],
)
def test_a_stand_in_for_the_danda_ends_a_sentence(sentences, mark):
    expected = [sentence.replace("০।১", "০/১").replace("।", mark) for sentence in sentences]
    assert pieces_of("".join(expected)) == expected
    assert pieces_of("".join(expected), stand_ins=False) != expected


@pytest.mark.parametrize(
    "text",
    [
        "| নাম কী তার | বাড়ি কোথায় তার |\n|---|---|\n| রহিম মিয়া নাম | ঢাকা শহরে থাকে |",
        "তার নাম কী| তার বাড়ি কোথায়?\n--- | ---\nতার নাম রহিম| সে ঢাকায় থাকে.",
        "{| শ্রেণি\n! নাম কী || বয়স কত\n|-\n| রহিম মিয়া || বিশ বছর\n|}",
        "নাম | বয়স | শহর\nরহিম মিয়া | বিশ বছর | ঢাকা শহর",
        "নাম|বয়স|শহর|\nরহিম|২০|ঢাকা|",
        "নাম| বয়স| শহর",
        "প্রথম প্রশ্নের উত্তর | সে কাল ঢাকায় যাবে।",
        "আজকের সব খবর এখানে পড়ুন | দৈনিক নদী",
        "সে [[ঢাকা জেলা|ঢাকায়]] থাকে আর {{তথ্য| নাম}} লেখে.",
        'grep "আমার নাম" নথি| wc -l',
        "$ echo আমার নাম| ./গোনো",
        "এই ছাঁচ (আম|জাম) আর `ক | খ` দুটি ফল খুঁজে দেয়.",
        "```\nফল = আম গাছ| জাম গাছ|\n```",
        "Home| About us| Contact us today| More to read.",
        "দাম ১৷০ আর ২৷৷০ আর ৷৵০ আর ৩৷৪ আর ৸৷ টাকা",
    ],
)
def test_tables_code_and_sums_end_no_sentence(text):
    assert pieces_of(text) == pieces_of(text, stand_ins=False)


def test_prose_goes_on_after_a_table_or_code_and_in_the_next_text():
    prose = "আমি কাল যাব| তুমি যাবে না|"
    for markup in "ক | খ\n--- | ---\nগ | ঘ\n\n", "```\nক | খ\n```\n":
        assert pieces_of(markup + prose)[-1] == " তুমি যাবে না|"
    assert len(splitter("auto")(pa.array(["```ফল| আম|", prose]))) == 1
