import pytest

import lazydata as ld
from corpus import take, write_rows
from toy import toy_tokenizer

RECIPE = """
sources:
  wiki: {path: data/wiki, weight: 0.23}
  web: {path: "data/web/*.jsonl", weight: 0.77}
task: {name: sop, tokenizer: tokenizer, max_length: 64}
shuffle: 100
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "my [run]"
    write_rows(folder / "data" / "wiki", [20], documents=True)
    write_rows(folder / "data" / "web", [20, 20], first=100, format="jsonl", documents=True)
    toy_tokenizer().save_pretrained(folder / "tokenizer")
    return folder


def loaded(folder, text, encoding="utf-8"):
    (folder / "recipe.yaml").write_text(text, encoding=encoding)
    return ld.load(folder / "recipe.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_is_the_same_stream_as_the_code(folder, encoding):
    sources = {name: ld.source(folder / "data" / name) for name in ["wiki", "web"]}
    task = ld.SOP(toy_tokenizer(), max_length=64)
    code = ld.mix(sources, weights={"wiki": 0.23, "web": 0.77}).build(task).shuffle(100)
    assert take(loaded(folder, RECIPE, encoding).batches(4), 10) == take(code.batches(4), 10)


def test_a_recipe_with_one_source_needs_no_weight(folder):
    recipe = loaded(folder, "sources: {only: {path: data/wiki}}\nshuffle: 5")
    assert take(recipe.batches(4), 10) == take(ld.source(folder / "data" / "wiki").shuffle(5).batches(4), 10)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("shuffle:", "shufle:", "'shufle'; did you mean 'shuffle'"),
        ("weight: 0.23", "wieght: 0.23", r"sources.*did you mean 'weight'"),
        (", weight: 0.23", "", "one weight for each"),
        ("max_length", "max_lenght", "did you mean 'max_length'"),
        ("name: sop", "name: sopp", "did you mean 'sop'"),
        ("shuffle: 100", "shuffle: [", "not valid YAML"),
        ("  web:", "  wiki:", "'wiki' is given twice"),
        ("max_length: 64", "max_length: long", "max_length: 'long'"),
        pytest.param("shuffle: 100", "shuffle: " + "[" * 5000, "nested too deeply", id="deep"),
        ("shuffle: 100", "version: 2", "version"),
        ("shuffle: 100", "shuffle: !!python/object/apply:os.getpid []", "not valid YAML"),
    ],
)
def test_mistakes_are_named(folder, right, wrong, message):
    with pytest.raises(ld.LazyDataError, match=message):
        loaded(folder, RECIPE.replace(right, wrong))


@pytest.mark.parametrize("name", ["no", "2024-01-01", "1.10", "007", "NA"])
def test_text_that_looks_like_something_else_stays_text(tmp_path, name):
    (tmp_path / name).mkdir()
    (tmp_path / name / "rows.jsonl").write_text(f'{{"{name}": "found"}}')
    loader = loaded(tmp_path, f"sources:\r\n  {name}: {{path: {name}, columns: [{name}]}}").batches(1, epochs=1)
    assert take(loader) == [{name: ["found"]}]
    assert list(loader.stats()["sources"]) == [name]


def test_another_encoding_is_named(folder):
    with pytest.raises(ld.LazyDataError, match="save it as UTF-8"):
        loaded(folder, "# café" + RECIPE, "cp1252")


def test_a_missing_recipe_is_named(tmp_path):
    with pytest.raises(ld.LazyDataError, match=r"none\.yaml"):
        ld.load(tmp_path / "none.yaml")


def test_a_number_of_lines_to_skip_is_a_number(tmp_path):
    (tmp_path / "a.csv").write_text("a note\nid,text\n1,ba\n")
    (tmp_path / "recipe.yaml").write_text("sources: {a: {path: a.csv, skip_lines: 1}}")
    assert [row["text"] for row in ld.load(tmp_path / "recipe.yaml")] == ["ba"]
