"""Every row of a CSV or TSV file is given or counted, or the file is refused, and sound files are read."""

import gzip
import random
from contextlib import closing

import pytest

import lazydata as ld
from lazydata.base.errors import LazyDataError
from lazydata.base.rows import BlockSizes
from reading import force_block_sizes
from test_sources_damage import read
from test_sources_formats import as_csv, saved

LENIENT = BlockSizes(is_lenient=True)
LAYOUTS = {
    "text last": ("id,text", "{number},{text}"),
    "text first": ("text,label", "{text},ham"),
    "spaced": ("text, label", "{text}, 1"),
    "two texts": ("text,other", "{text},some more words"),
    "one column": ("text", "{text}"),
}
# What each row that has stray quotes looks like, and how many rows skipping loses.
STRAYS = {
    "closed much later": ({100: '"{}', 2500: '{}"'}, 1),
    "closed soon, twice": ({5: '"{}', 34: '{}"', 2000: '"{}', 2029: '{}"'}, 2),
    "never closed": ({2000: '"{}'}, 1),
    "closed inside a field": ({0: '"{}', 1500: '{} "go" he said'}, 1),
}


def with_strays(layout, strays, count=3000):
    header, line = LAYOUTS[layout]
    texts = [strays.get(number, "{}").format(f"row {number}") for number in range(count)]
    return "\n".join([header, *(line.format(number=number, text=text) for number, text in enumerate(texts))]), texts


@pytest.mark.parametrize("strays", STRAYS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("name", "line_end"), [("a.csv", "\n"), ("a.tsv", "\r\n"), ("a.csv.gz", "\r")])
def test_stray_quotes_are_refused_or_cost_only_their_own_row(tmp_path, name, line_end, layout, strays):
    marked, lost = STRAYS[strays]
    content, texts = with_strays(layout, marked)
    content = content.replace("\n", line_end).replace(",", "\t" if "tsv" in name else ",").encode()
    path, sizes = (
        saved(tmp_path, name, gzip.compress(content) if "gz" in name else content),
        BlockSizes(stream_bytes=9000),
    )
    with pytest.raises(LazyDataError, match=f"line {min(marked) + 2}: .*quoted=False"):
        read(path, sizes=sizes)
    rows, damage = read(path, sizes=sizes, on_error="skip")
    assert [row["text"] for row in rows] == [text for text in texts if text[0] != '"']
    assert damage == {"damaged_rows": lost}
    assert [row["text"] for row in read(path, sizes=sizes, quoted=False)[0]] == texts


@pytest.mark.parametrize("lanes", [1, 5])
def test_a_shuffled_loader_gives_or_counts_every_row(tmp_path, monkeypatch, lanes):
    force_block_sizes(monkeypatch, BlockSizes(stream_bytes=4000))
    path = saved(tmp_path, "a.csv", with_strays("text last", STRAYS["closed much later"][0])[0])
    with closing(ld.source(path, on_error="skip").shuffle(500).batches(64, epochs=1, lanes=lanes)) as loader:
        assert sorted(int(number) for batch in loader for number in batch["id"]) == [*range(100), *range(101, 3000)]
        assert loader.stats()["dropped"] == {"damaged_rows": 1}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", 'text\tn\n"We left\t1\nIt rained\t0\nand came back"\t2\nThe end\t0\n'),
        ("a.csv", 'text,n\r\n"We left,1\r\nand came back",2'),
        ("a.csv", 'text,n\n"Well, we left,1\n\nIt rained,0\nand came back",2\nThe end,0\n'),
        ("a.csv", 'n,text\n1,"We left\n2,It rained\n3,at 5"\n4,"Two\nlines"\n5,"Yes, no"\n'),
    ],
)
def test_a_few_joined_rows_are_refused_unless_the_quotes_are_vouched_for(tmp_path, name, content):
    path = saved(tmp_path, name, content)
    with pytest.raises(LazyDataError, match=r"line 2: a quote joins.*quoted=False.*quoted=True"):
        read(path)
    assert "\n" in read(path, quoted=True)[0][0]["text"]
    assert read(path, sizes=LENIENT) == read(path, quoted=True)


@pytest.mark.parametrize(
    ("labels", "field"),
    [("0 1 0 1", "fine, thanks"), ("1 2 3 4", "fine, thanks"), ("ham spam ham spam", "a, b"), ("0 1 0 1", "a\nb")],
)
@pytest.mark.parametrize("line", ["{0},{1}\n", "{1},{0}\n"])
def test_two_joined_lines_are_refused_where_numbers_or_classes_show_them(tmp_path, line, labels, field):
    texts = [f'"{field}"', '"We left at dawn', 'and never came back"', "The end"]
    content = line.format("label", "text") + "".join(map(line.format, labels.split(), texts))
    with pytest.raises(LazyDataError, match="a quote joins"):
        read(saved(tmp_path, "a.csv", content))


def test_a_number_at_the_start_of_a_line_is_no_class(tmp_path):
    rows = [
        {"label": str(number % 2), "text": text} for number, text in enumerate(["a\nb", "c d", "Of\n1,000 men"] * 9)
    ]
    assert read(saved(tmp_path, "a.csv", as_csv(rows))) == (rows, {})


@pytest.mark.parametrize("lines", [5, 11])
def test_rare_fields_of_many_lines_in_a_single_column_are_stray_quotes(tmp_path, lines):
    strays = {start + step: form for start in range(9, 3000, 300) for step, form in ((0, '"{}'), (lines - 1, '{}"'))}
    rows, damage = read(saved(tmp_path, "a.csv", with_strays("one column", strays)[0]), on_error="skip")
    assert (len(rows), damage) == (2990, {"damaged_rows": 10})


def test_joined_rows_among_many_small_files_are_refused(tmp_path):
    for number in range(300):
        saved(tmp_path, f"{number}.csv", 'text,n\n"a,1\nb",2\n' if number == 150 else "text,n\na,1\n")
    with pytest.raises(LazyDataError, match=r"150\.csv, line 2: a quote joins"):
        list(ld.source(tmp_path).batches(7, epochs=1))


def test_an_earlier_order_loses_the_joined_rows_but_counts_them(tmp_path):
    path = saved(tmp_path, "a.csv", with_strays("text last", STRAYS["never closed"][0])[0])
    rows, damage = read(path, sizes=LENIENT, on_error="skip")
    assert (len(rows), damage) == (2000, {"damaged_rows": 1000})


def test_a_real_field_that_is_cut_short_is_one_row_and_gives_no_pieces(tmp_path):
    path = saved(tmp_path, "a.csv", 'id,text\n1,a\n2,"Dear Ann,\nthanks, and\nsee you,soon')
    assert read(path, on_error="skip") == ([{"id": "1", "text": "a"}], {"damaged_rows": 1})


REAL_FIELDS = [
    "Yes, we left\nand came back",
    "Dear Ann,\nthanks,\nBob",
    "Roses are red,\nviolets are blue,\n" * 15 + "and so on",
    "One line, with a comma\n" * 40,
    "a,b\n1,2\n3,4",
    "1,a table in a cell\n" * 50,
    "def f():\n\treturn 1",
    'She said "go"\n\n"Now"',
]


@pytest.mark.parametrize("field", REAL_FIELDS)
@pytest.mark.parametrize("columns", [("id", "text"), ("text", "id"), ("text",), ("title", "text")])
@pytest.mark.parametrize("delimiter", [",", "\t"])
def test_a_real_field_of_several_lines_among_plain_rows_is_read(tmp_path, delimiter, columns, field):
    rows = [{"id": str(number), "title": "A title", "text": "plain words"} for number in range(60)]
    rows[55]["text"] = field
    rows = [{name: row[name] for name in columns} for row in rows]
    path = saved(tmp_path, "a.csv" if delimiter == "," else "a.tsv", as_csv(rows, delimiter=delimiter))
    if columns == ("text",) and delimiter == "\t" and field.startswith("Roses"):
        # Nothing tells these lines from rows, so the user has to.
        with pytest.raises(LazyDataError, match="quoted=True"):
            read(path)
        assert read(path, quoted=True) == (rows, {})
    else:
        assert read(path) == (rows, {})


@pytest.mark.parametrize("columns", [("text", "label"), ("label", "text"), ("text", "other"), ("text",)])
def test_a_file_full_of_real_fields_is_read_though_some_look_like_rows(tmp_path, columns):
    rng = random.Random(0)
    lines = ["It cost 1,000", "f(a,b)", "no comma here", "Well, then", "Hello,", ""]

    def text():
        return "\n".join(["x", *rng.choices(lines, k=rng.randrange(30))][rng.randrange(2) :]).strip() or "x"

    rows = [{name: "ham" if name == "label" else text() for name in columns} for _ in range(3000)]
    assert read(saved(tmp_path, "a.csv", as_csv(rows))) == (rows, {})


def test_a_quote_in_the_header_may_not_take_in_rows(tmp_path):
    with pytest.raises(LazyDataError, match="a quote in the header"):
        read(saved(tmp_path, "a.csv", 'id,"text\n1,a\n2,b"\n3,c\n'), columns=["id"])
    assert read(saved(tmp_path, "a.csv", 'id,"long\nname"\n1,a\n'))[0] == [{"id": "1", "long\nname": "a"}]


def test_a_header_that_lacks_a_name_is_not_taken_for_a_title(tmp_path):
    with pytest.raises(LazyDataError, match="header is unclear"):
        read(saved(tmp_path, "a.csv", "my text,my label\nfirst,hello,ham\nsecond,win now,spam\nthird,bye,ham\n"))


@pytest.mark.parametrize(("place", "columns"), [(70, None), (70, ["text"]), (3, ["text"])])
def test_text_in_a_nameless_column_is_not_dropped(tmp_path, place, columns):
    lines = ["label,text,,", *["ham,hello,,"] * 80]
    lines[place] = "ham,see you, at noon,"
    path = saved(tmp_path, "a.csv", "\n".join(lines))
    with pytest.raises(LazyDataError, match=f"line {place + 1}: field 3 holds text.*header="):
        read(path, columns=columns)
    rows, damage = read(path, columns=columns, on_error="skip")
    assert (len(rows), damage) == (79, {"damaged_rows": 1})
    assert read(path, header=["label", "text", "more", "most"], skip_lines=1)[0][place - 1]["more"] == " at noon"
    assert len(read(path, sizes=LENIENT, columns=columns)[0]) == 80


def test_a_nameless_column_that_most_rows_fill_stops_nothing(tmp_path):
    path = saved(tmp_path, "a.csv", ",text,\n0,a,x\n1,b,y\n")
    assert read(path, columns=["text"]) == ([{"text": "a"}, {"text": "b"}], {})
