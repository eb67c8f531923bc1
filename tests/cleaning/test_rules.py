"""`.clean`, against the same rules in plain Python."""

import random

import pyarrow as pa
import pytest

import lazydata as ld
from corpus import assert_resumes_everywhere, write_jsonl
from lazydata.text.cleaning.languages import known_languages
from lazydata.text.cleaning.rules import Rules
from plain_cleaning import c4_lines, measures_of
from prose import page

PARTS = [
    "এবং",
    "করে",
    "নদী",
    "ka",
    "Ké",
    "😀",
    "𠀀",
    "1",
    "20",
    "২",
    *",.:/#-•।…\\",
    "...",
    *"   \t\n\n\n\r\xa0\u2028",
    "\r\n",
]


def rows_of(tmp_path, texts):
    return ld.source(write_jsonl(tmp_path / "a.jsonl", [{"id": id, "text": text} for id, text in enumerate(texts)]))


def measures(texts, preset, language, **settings):
    rules = Rules.checked(preset, language, settings)
    return rules.judge(pa.array(texts, pa.large_string()), in_full=True).measures


def test_every_measure_is_that_of_plain_python():
    rng, texts = random.Random(0), [page("bn", 0, 200)]
    for _ in range(1500):
        phrases = ["".join(rng.choices(PARTS, k=rng.randint(1, 12))) for _ in range(rng.randint(1, 6))]
        texts.append("".join(rng.choices(phrases, k=rng.randint(1, 20))))
    found = measures(texts, "fineweb", "bn", max_duplicate_paragraphs=1, stop_words=["এবং", "করে", "ka"])
    for row, text in enumerate(texts):
        assert {name: values[row] for name, values in found.items()} == measures_of(text, ["এবং", "করে", "ka"]), text


@pytest.mark.parametrize(
    ("language", "text", "words"),
    [
        ("en", "Don't e-mail Dr. Sen's friends, (really)!", "Do n't e - mail Dr. Sen 's friends , ( really ) !"),
        ("en", 'It cost $5.50... "ok" 10km 3-4 and/or 50%', 'It cost $ 5.50 ... " ok " 10 km 3 - 4 and / or 50 %'),
        ("en", "See https://a.org/b-c or J. Roy in the U.S. #now", "See https://a.org/b-c or J. Roy in the U.S. # now"),
        ("fr", "L'eau qu’il boit.", "L' eau qu’ il boit ."),
    ],
)
def test_words_are_those_of_spacy(language, text, words):
    """Each word is found, since it counts as a stop word, and there is no other."""
    wanted = words.split()
    found = measures([text], "gopher", language, stop_words=wanted)
    assert found["stop_words"][0] == len(set(wanted))
    assert found["letter_words"][0] == sum(any(map(str.isalpha, word)) for word in wanted) / len(wanted)


def test_c4_keeps_the_lines_that_plain_python_keeps(tmp_path):
    parts = [
        "ka ",
        "নদী 😀 ",
        "ke ki ",
        "[1]",
        "[১২]",
        "[edit]",
        "[",
        "]",
        ".",
        ".\n",
        "...\n",
        '"\r\n',
        "\n",
        " ",
        "x" * 600,
    ]
    rare = ["Lorem Ipsum", "JavaScript", "{", "terms of use", "We USE cookies", "[citation needed]"]
    rng = random.Random(0)
    texts = ["".join(rng.choices(parts * 5 + rare, k=rng.randint(0, 60))) for _ in range(1500)]
    kept = {
        row["id"]: row["text"] for row in rows_of(tmp_path, texts).clean("c4", min_sentences=0, check_language=False)
    }
    assert kept == {id: lines for id, text in enumerate(texts) if (lines := c4_lines(text)) is not None}
    assert 500 < sum(map(bool, kept.values())) < 1400


GOOD = page("en", 1)
JUNK = {
    "max_duplicate_paragraphs": "\n\n".join([GOOD, "a", "a", "a"]),
    "max_duplicate_lines": GOOD + "\nMenu" * 9,
    "max_top_2grams": GOOD + " buy now" * 60,
    "max_duplicate_5grams": GOOD + " " + GOOD[:400].replace("\n", " "),
    "min_words": GOOD[:200],
    "max_hashes": GOOD + "".join(f" #t{n}" for n in range(30)),
    "max_bullet_lines": "- " + GOOD.replace("\n", "\n• "),
    "max_ellipsis_lines": GOOD.replace(".", "...", 3),
    "min_letter_words": GOOD + "".join(f" {n}00" for n in range(40)),
    "min_stop_words": GOOD.upper(),
    "max_lorem_ipsum": GOOD + "\nLorem ipsum dolor.",
    "max_curly_brackets": GOOD + "\nif (a) { b }",
    "min_sentences": GOOD.replace(".\n", " "),
    "min_punctuated_lines": GOOD.replace(".", " x"),
    "max_short_lines": GOOD + "".join(f"\n{letter}ak {letter}ek {letter}ik." for letter in "abcdefghijklmnopqrst"),
    "max_repeated_chars": GOOD + "\nSee you soon, friend." * 2,
}


def test_each_drop_is_counted_for_its_rule_and_each_threshold_is_a_keyword(tmp_path):
    rows = rows_of(tmp_path, [f"Home\n{GOOD}[1]", None, *JUNK.values()])
    loader = rows.clean("fineweb").batches(100, epochs=1)
    assert [batch["text"] for batch in loader] == [[GOOD]]
    assert loader.stats()["dropped"] == {"null_rows": 1, "boilerplate_lines": 1} | {f"{name}_rows": 1 for name in JUNK}
    assert [row["id"] for row in rows.clean("fineweb", min_stop_words=None, max_hashes=0.5)] == [0, 11]
    assert rows.clean("gopher").count() == 7


@pytest.mark.parametrize("preset", ["fineweb", "gopher", "c4"])
def test_bengali_is_kept_by_its_own_rules_and_never_emptied_by_english_ones(tmp_path, preset):
    rows = rows_of(tmp_path, [page("bn", seed) for seed in range(30)])
    assert rows.clean(preset, language="bn").count() == rows.clean(preset, language="ben_Beng").count() == 30
    with pytest.raises(ld.LazyDataError, match="stop words of the language 'en'"):
        rows.clean(preset).head()
    assert rows.clean(preset, check_language=False).count() == 0


def test_one_source_of_a_mix_in_another_language_is_named(tmp_path):
    for language in "en", "bn":
        write_jsonl(tmp_path / f"{language}.jsonl", [{"text": page(language, seed)} for seed in range(50)])
    mixed = ld.mix({language: ld.source(tmp_path / f"{language}.jsonl") for language in ("en", "bn")})
    with pytest.raises(ld.LazyDataError, match=r"source 'bn'.*language="):
        mixed.clean("gopher").count()


@pytest.mark.parametrize(
    "words", ["der Fluss steigt nach dem Regen und alle Bauern ziehen weiter", "河 水 上 涨 农 民 。 ，"]
)
def test_short_prose_in_another_language_is_noticed(tmp_path, words):
    rng, gap = random.Random(0), " " * words.isascii()
    with pytest.raises(ld.LazyDataError, match="stop words"):
        rows_of(tmp_path, [gap.join(rng.choices(words.split(), k=55 if gap else 90)) for _ in range(30)]).clean(
            "gopher"
        ).head()


def test_a_stretch_in_another_language_stops_no_resume(tmp_path):
    texts = [page("bn" if 300 < id < 900 else "en", id) for id in range(1000)]
    assert_resumes_everywhere(lambda: rows_of(tmp_path, texts).clean("gopher").batches(100, epochs=1))


def test_an_unknown_language_says_how_to_give_thresholds(tmp_path):
    rows = rows_of(tmp_path, ["我的朋友在河边种了很多树，春天的时候花开得很好看。"])
    with pytest.raises(ld.LazyDataError, match="pass at least stop_words="):
        rows.clean("gopher", language="zh")
    own = {"stop_words": ["的", "在"], "min_word_length": 1, "max_word_length": 3, "min_words": 20}
    assert rows.clean("gopher", language="zh", **own, max_top_4grams=None, max_top_3grams=None).count() == 1
    assert rows.clean("c4", language="zh", line_words=5, min_sentences=1).count() == 1
    with pytest.raises(ld.LazyDataError, match="single ones"):
        rows.clean("gopher", language="zh", **own | {"stop_words": ["我们"]})
    assert all(rows.clean("fineweb", language=code).count() == 0 for code in known_languages())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"preset": "web"}, "use one of"),
        ({"min_word": 3}, "did you mean min_words"),
        ({"min_words": "many"}, "pass a number"),
        ({"stop_words": "the"}, "pass a list"),
        ({"text": "body"}, "no column 'body'"),
        ({"text": "id"}, "not text"),
    ],
)
def test_bad_options_are_named(tmp_path, options, message):
    with pytest.raises(ld.LazyDataError, match=message):
        rows_of(tmp_path, [GOOD]).clean(**{"preset": "gopher"} | options).head()
