import gzip
import random

import pytest

import lazydata as ld
from corpus import take
from lazydata.base.rows import BlockSizes
from reading import force_block_sizes, read
from toy import toy_tokenizer

FOUR_COLUMNS = """-DOCSTART- -X- -X- O

# # B-NP O
Oslo NNP B-NP B-LOC
" " O O


-DOCSTART- -X- O O

#tag NN B-NP O
1 CD I-NP O
"""
CONLLU = """# newdoc id = a
# text = Zum 1 000 #
1-2	Zum	_	_	_	_	_	_	_	_
1	Zu	zu	ADP	APPR	_	3	case	_	_
2	dem	der	DET	ART	_	3	det	_	_
2.1	ging	gehen	VERB	VVFIN	_	_	_	0:root	_
3	1 000	1 000	NUM	CARD	_	0	root	_	_
4	#	#	SYM	XY	_	3	dep	_	SpaceAfter=No

# a comment by itself

1	নদী	নদী	NOUN	NN	_	0	root	_	_
"""


def pairs(tmp_path, text, name="a.conll", **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return [list(zip(row["tokens"], row["tags"], strict=True)) for row in read(tmp_path / name, **options)]


@pytest.mark.parametrize("separator", [" ", "\t", "  ", " \t\t"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", " \t\n"])
def test_columns_are_read_however_they_are_divided(tmp_path, separator, ending):
    text = FOUR_COLUMNS.replace(" ", separator).replace("\n", ending)
    expected = [[("#", "O"), ("Oslo", "B-LOC"), ('"', "O")], [("#tag", "O"), ("1", "O")]]
    assert pairs(tmp_path, text) == pairs(tmp_path, "\ufeff" + text.rstrip()) == expected
    assert pairs(tmp_path, gzip.compress(text.encode()), "a.conll.gz") == expected
    assert pairs(tmp_path, text.encode("utf-16"), "eng.train", format="conll", encoding="utf-16") == expected
    assert pairs(tmp_path, text, tag_column=1)[1] == [("#tag", "NN"), ("1", "CD")]


def test_conllu_gives_its_words_and_nothing_else(tmp_path):
    expected = [[("Zu", "ADP"), ("dem", "DET"), ("1 000", "NUM"), ("#", "SYM")], [("নদী", "NOUN")]]
    assert pairs(tmp_path, CONLLU, "a.conllu") == expected
    assert pairs(tmp_path, CONLLU, word_column="lemma", tag_column="deprel")[0][1] == ("der", "det")


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("#\tO\nNew York\tB-LOC\n \tO\n", {}, [("#", "O"), ("New York", "B-LOC"), ("", "O")]),
        ("# id 7\tdomain=en\nka _ _ O\n", {}, [("ka", "O")]),
        ("# id 7 en\n# text = ka\n#\n# _ _ O\nka _ _ O\n", {}, [("#", "O"), ("ka", "O")]),
        ("1 O\n2 O\n", {}, [("1", "O"), ("2", "O")]),
        ("1 ka O\n2 ke B-LOC\n", {}, [("ka", "O"), ("ke", "B-LOC")]),
        ("#\tsource\t[2009]\n1\tka\tB-LOC\tO\n", {"tag_column": 2}, [("ka", "B-LOC")]),
        ("O\tka\n", {"word_column": -1, "tag_column": 0}, [("ka", "O")]),
    ],
)
def test_dialects(tmp_path, text, options, expected):
    assert pairs(tmp_path, text, **options) == [expected]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1\tka\tB-LOC\tO\n", {}, "choose the tags with tag_column="),
        ("ka O\n", {"tag_column": 2}, "has 2 columns"),
        ("ka O\n", {"tag_column": "upos"}, "is not CoNLL-U"),
        ("".join(f"doc1 0 {number} ka NN *\n" for number in range(9)), {}, "repeats a name"),
        ("ka O\n", {"tag_column": "ner"}, "is not usable"),
        ("ka O\n", {"word_column": 1}, "both words and tags"),
        ("ka\nke\n", {"columns": ["tokens", "tags"]}, "has no column 'tags'"),
    ],
)
def test_unclear_columns_are_refused(tmp_path, text, options, message):
    with pytest.raises(ld.LazyDataError, match=message):
        pairs(tmp_path, text, **options)


def test_blocks_of_any_size_have_each_sentence_once(tmp_path, monkeypatch):
    rng = random.Random(0)
    expected = [[(f"{number}ক", rng.choice("OX"))] * rng.randint(1, 30) for number in range(60)]
    text = "".join("# a = b\r\n" + "".join(f"{word} {tag}\r\n" for word, tag in row) + "\r\n" for row in expected)
    for size in 7, 64, 1000:
        assert pairs(tmp_path, text, sizes=BlockSizes(stream_bytes=size), batch_bytes=50) == expected
    force_block_sizes(monkeypatch, BlockSizes(stream_bytes=300))
    batches = take(ld.source(tmp_path / "a.conll").batches(1, lanes=4, epochs=1))
    assert sorted(batch["tokens"][0][0] for batch in batches) == sorted(row[0][0] for row in expected)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"ki", "line 203: the line has 1 column,"),
        (b"k i O", "line 203: .* 3 columns"),
        (b"\xff O", "line 202: .*UTF-8"),
    ],
)
def test_damage_names_its_line_or_costs_its_sentence(tmp_path, line, message):
    text = b"ka O\n\n" * 100 + b"\nke O\n" + line + b"\nke O\n\nko O\n"
    with pytest.raises(ld.LazyDataError, match=rf"a\.conll, {message}"):
        pairs(tmp_path, text, sizes=BlockSizes(stream_bytes=128))
    loader = ld.source(tmp_path / "a.conll", on_error="skip").batches(999, epochs=1)
    assert take(loader)[0]["tokens"] == [["ka"]] * 100 + [["ko"]] and loader.stats()["dropped"] == {"damaged_rows": 1}


def test_a_task_names_the_line_on_which_a_sentence_begins(tmp_path):
    (tmp_path / "a.conll").write_text(FOUR_COLUMNS + "\nka NN I-NP B-ORG\n")
    with pytest.raises(ld.LazyDataError, match=r"a\.conll.*line 13.*'B-ORG'"):
        list(ld.source(tmp_path / "a.conll").build(ld.Tag(toy_tokenizer(), labels=["O", "B-LOC"])))


def test_a_folder_gives_conll_before_text_but_not_beside_a_copy_in_json(tmp_path):
    for name in "a.conllu", "a.txt":
        (tmp_path / name).write_text(CONLLU, encoding="utf-8")
    assert [row["tags"][0] for row in read(tmp_path)] == ["ADP", "NOUN"]
    (tmp_path / "a.jsonl").write_text('{"tags": ["X"]}\n' * 50)
    assert read(tmp_path) == [{"tags": ["X"]}] * 50


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    ("name", "pattern", "card"),
    [("b.conll", "", ""), ("train.conll", "", ""), ("_b.conll", "*", ""), ("b.conll", "", "[a.txt, b.conll]")],
)
def test_a_released_run_keeps_its_files(tmp_path, order, name, pattern, card):
    (tmp_path / "a.txt").write_text("ka\nke\n")
    (tmp_path / name).write_text("ki O\n")
    if card:
        (tmp_path / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files: {card}\n---\n")
    take(old := ld.source(tmp_path / "a.txt").batches(1, order=order, epochs=1), 1)
    (loader := ld.source(tmp_path / pattern).batches(1, epochs=1)).load_state_dict(old.state_dict())
    assert take(loader) == [{"text": ["ke"]}]
