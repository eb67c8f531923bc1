"""`.exclude`: what is planted is found, and nothing else."""

import random
import re
import unicodedata

import pytest

import lazydata as ld
from corpus import write_jsonl
from toy import toy_documents

QUESTION = "If Zoë's well-known café sells 1,200 loaves a week, how many does it sell in three and a half years?"


@pytest.fixture
def kept(tmp_path):
    def kept(texts, tests, **options):
        rows = ld.source(write_jsonl(tmp_path / "rows.jsonl", [{"text": text} for text in texts]))
        return [row["text"] for row in rows.exclude(ld.source(write_jsonl(tmp_path / "test.jsonl", tests)), **options)]

    return kept


def test_case_punctuation_spacing_and_normal_form_do_not_hide_a_question(kept):
    forms = [QUESTION.upper(), re.sub(r"[^\w ]", "", QUESTION), re.sub(r"\W", " ", QUESTION)]
    forms += [QUESTION.replace(" ", ",\n"), unicodedata.normalize("NFD", QUESTION), QUESTION.replace("'", "’")]
    texts = [frame.format(form) for form in forms for frame in ("{}", "Ka ke: “{}” ki.")]
    assert kept([*texts, None, "", "ka"], [{"question": QUESTION, "answer": "218,400"}]) == [None, "", "ka"]


@pytest.mark.parametrize("words", [8, 12])
def test_a_text_is_dropped_just_if_it_shares_that_many_words(kept, words):
    rng = random.Random(0)

    def words_of(count):
        return ["".join(rng.choices("abcdefকখগি", k=rng.randint(4, 8))) for _ in range(count)]

    tests, texts, wanted = [words_of(30) for _ in range(300)], [], []
    for test in tests:
        start, size = rng.randint(0, 15), rng.randint(words - 3, words + 2)
        texts.append(" ".join(words_of(rng.randint(0, 9)) + test[start : start + size] + words_of(rng.randint(0, 9))))
        wanted += texts[-1:] * (size < words)
    assert kept(texts, [{"text": " ".join(test)} for test in tests], words=words) == wanted


def test_a_short_question_counts_whole_and_a_very_short_one_is_reported(kept):
    texts = ["So, who first climbed Mount Kenya?", "Who first climbed Mount Meru?", "Yes, it is."]
    with pytest.warns(UserWarning, match="1 of the 2 rows"):
        assert kept(texts, [{"text": "Who first climbed Mount Kenya"}, {"text": "Yes, it is."}]) == texts[1:]
    with pytest.raises(ld.LazyDataError, match="none of the 1 rows"):
        kept(texts, [{"text": "Yes", "label": 1}])


@pytest.mark.parametrize(
    ("test", "text", "is_found"),
    [
        ("مَنْ عَلَّمَ الطُّلَّابَ الْكِتَابَةَ فِي الْمَدْرَسَةِ؟", "من علم الطلاب الكتابة في المدرسة", True),
        ("Does water boil at 90℃ on a mountain?", "does water boil at 90°C on a mountain", True),
        ("İstanbul hangi denizin kıyısında kurulmuştur?", "istanbul hangi denizin kıyısında kurulmuştur", True),
        ("2008年奥运会是在哪个城市举办的？", "请问2008年奥运会是在哪个城市举办的", True),
        ("Who won the final of round X?", "The team who won the final of round XLIX was happy.", False),
    ],
)
def test_other_scripts_and_ends_of_words(kept, test, text, is_found):
    assert kept([text], [{"text": test}]) == [text] * (not is_found)


def test_a_short_answer_drops_nothing(kept):
    texts = ["It grew in the 1960s and 1970s.", "When did the town grow? Nobody knows."]
    test = {"context": QUESTION, "question": "When did the town grow?", "answer": "the 1960s and 1970s"}
    assert kept(texts, [test]) == texts[:1]


def test_vowel_signs_tell_words_apart_and_chinese_needs_no_spaces(kept):
    bengali, chinese = (
        "গাছে অনেক কুল ধরেছে কি না বলো",
        "我的朋友在河边种了很多树春天的时候花开得很好看大家都来拍照留念一直到晚上",
    )
    texts = [bengali, bengali.replace("কুল", "কল"), f"据说{chinese[2:20]}，{chinese[20:]}吧", chinese[:15]]
    assert kept(texts, [{"text": bengali}, {"text": chinese}]) == texts[1::2]


def test_texts_are_found_at_any_depth_of_the_test_set(kept):
    texts = toy_documents(5)
    tests = [{"choices": {"text": [texts[0], "a"]}, "mixed": texts[1]}, {"mixed": [1, {"deep": texts[2]}]}]
    assert kept(texts, tests) == texts[3:]
