"""Which files of a folder are read: splits and cards as `datasets` has them, and a word about all that is left out."""

import json
import zipfile

import pytest

import lazydata as ld
from corpus import stored, take
from lazydata.sources.catalog import splits
from lazydata.sources.file_source import FileSource
from standin_hub import StandinHub


def folder_of(root, files):
    """Without a content of its own, a file has one row whose text is its name."""
    for name, content in (files if isinstance(files, dict) else dict.fromkeys(files)).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content or (json.dumps({"text": name}) if ".json" in name else name))
    return root


def texts(*what, **options):
    return sorted(row["text"] for row in ld.source(*what, **options))


def card(*lines):
    return "---\nconfigs:\n- config_name: default\n" + "".join(f"  {line}\n" for line in lines) + "---\nAbout it.\n"


LAYOUTS = [
    ["train.jsonl", "eval.jsonl"],
    ["training.jsonl", "evaluation.jsonl", "dev.jsonl"],
    ["train-00000-of-00001.jsonl", "unsupervised-00000-of-00001.jsonl"],
    [f"data/{split}-00000-of-00001.jsonl" for split in ("train", "train_extra", "test_matched")],
    ["eng.train.txt", "eng.testa.txt", "eng.testb.txt"],
    ["train/a.jsonl", "train/b.jsonl", "val/a.jsonl", "unsup/a.jsonl"],
    ["latest.jsonl", "device.jsonl", "contest.jsonl"],
]


@pytest.mark.slow
def test_splits_are_those_of_datasets(tmp_path):
    folders = [folder_of(tmp_path / str(number), names) for number, names in enumerate(LAYOUTS)]
    script = """
        import json, sys, datasets
        sets = (datasets.load_dataset(folder, streaming=True) for folder in sys.argv[1:])
        print(json.dumps([{split: sorted(row["text"] for row in own[split]) for split in own} for own in sets]))
    """
    with StandinHub() as hub:
        expected = json.loads(hub.run(script, *folders))
    for folder, theirs in zip(folders, expected, strict=True):
        assert {split: texts(folder, split=split) for split in theirs} == theirs
        assert texts(folder) == theirs["train"]


def test_datasets_is_asked_about_every_word_that_it_knows():
    from datasets.data_files import SPLIT_KEYWORDS

    assert all(splits.MAY_HAVE_SPLIT.search(word) for words in SPLIT_KEYWORDS.values() for word in words)


@pytest.mark.parametrize(
    ("train", "others"),
    [
        (["Train.jsonl"], ["TEST.jsonl"]),
        (["split=train/0.jsonl"], ["split=test/0.jsonl"]),
        (["part-0.jsonl", "part-1.jsonl"], ["validation.jsonl"]),
        (["train data.txt"], ["test data.txt"]),
        (["train.jsonl"], ["extra.jsonl", "stats.csv", "notes.md", "_raw.jsonl", "state.json", "license.txt", "a.bin"]),
        (["a.csv.jsonl"], ["a.csv.zip"]),
        (["train set.txt"], ["test set.txt", "extra.txt"]),
        (["my train data/a.txt"], ["the test data/a.txt", "extra.txt"]),
        (["train.csv.txt"], ["test.jsonl", "stats.json"]),
        (["a.jsonl"], ["train_log.txt"]),
        (["test-0.jsonl", "test-1.jsonl"], []),
    ],
)
def test_every_file_is_read_or_named(tmp_path, caplog, train, others):
    assert texts(folder_of(tmp_path, [*train, *others, "README.md", "_SUCCESS", ".DS_Store"])) == train
    assert all(repr(name) in caplog.text for name in others)
    assert bool(caplog.text) == bool(others) and "README" not in caplog.text


@pytest.mark.parametrize(
    ("train", "held_out", "split"),
    [
        (["trainset.jsonl"], "testset.jsonl", "test"),
        (["TrainData.jsonl"], "DevSet.jsonl", "validation"),
        (["a.jsonl", "latest.jsonl", "hin_Deva.jsonl"], "valset.jsonl", "validation"),
        (["a.jsonl"], "heldout.jsonl", "test"),
        (["a.jsonl"], "hold_out/a.jsonl", "test"),
        (["a.jsonl"], "eval.jsonl", "test"),
        (["a.jsonl"], "test1.jsonl", "test"),
        (["a.txt"], "eng.testa.txt", "validation"),
        (["training_data/a.jsonl"], "training_data/test.jsonl", "test"),
    ],
)
def test_a_held_out_file_is_not_trained_on(tmp_path, train, held_out, split):
    folder, train = folder_of(tmp_path, [*train, held_out]), sorted(train)
    assert texts(folder) == train
    with pytest.raises(ld.LazyDataError, match=r"sound held out.*split='train'.*split='all'"):
        texts(folder / "**/*")
    for what, options in (folder, {}), (folder / "**/*", {}), (folder, {"data_files": "**/*"}):
        assert texts(what, split="train", **options) == train
        assert texts(what, split="all", **options) == sorted([*train, held_out])
    assert texts(folder, split=split) == texts(folder / "**/*", split=split) == [held_out]
    assert texts([folder / name for name in (*train, held_out)]) == sorted([*train, held_out])


@pytest.mark.parametrize("names", [["train/a.jsonl", "train/squad_dev.jsonl"], ["a.jsonl", "myTest.jsonl"]])
def test_a_file_that_may_be_held_out_stops_the_run(tmp_path, names):
    with pytest.raises(ld.LazyDataError, match=r"sound held out.*split='all'"):
        texts(folder_of(tmp_path, names))
    assert texts(tmp_path, split="all") == names


@pytest.mark.parametrize(
    "stems",
    [
        *("NLPTrain NLPTest", "SMSTrain SMSDev", "fulltrain balancedtest", "europarl newstest2014"),
        *("atis_tr atis_tst", "训练集 测试集", "训练 验证", "banglatrain banglatest", "mytrain myval"),
    ],
)
def test_a_held_out_word_counts_though_it_is_glued_short_or_chinese(tmp_path, stems):
    folder = folder_of(tmp_path, [f"{stem}.jsonl" for stem in stems.split()])
    for what in folder, folder / "*.jsonl":
        with pytest.raises(ld.LazyDataError, match=rf"sound held out, such as \['[^']*{stems.split()[1]}.jsonl'\]"):
            texts(what, split="train")


def test_words_that_only_end_like_a_split_are_innocent(tmp_path):
    stems = "a latest LATEST2 contest codecontests protests greatest hottest shortest interval medieval 软件测试方法"
    names = sorted(f"{stem}.jsonl" for stem in stems.split())
    assert texts(folder_of(tmp_path, names), split="train") == names


def test_titles_are_no_splits(tmp_path, caplog):
    titles = ["dev and the kite.txt", "night train.txt", "river.txt", "the holdout.txt", "the test of time.txt"]
    assert texts(folder_of(tmp_path, titles)) == texts(tmp_path / "*.txt") == titles and not caplog.text


@pytest.mark.slow
def test_a_hub_repo_is_split_by_names_unless_its_card_names_the_files(tmp_path):
    script = """
        import json, lazydata as ld
        def texts(what, **options):
            try:
                return [row["text"] for row in ld.source(what, **options)]
            except ld.LazyDataError as error:
                return "refused" if "sound held out" in str(error) else str(error)
        found = [texts("org/bare"), texts("org/bare", split="test"), texts("org/bare", split="all"), texts("org/card")]
        for given in {}, {"split": "train"}, {"split": "all"}:
            found.append(texts("org/bare", data_files="*.jsonl", **given))
        print(json.dumps(found))
    """
    test, train = both = ["testset.jsonl", "trainset.jsonl"]
    with StandinHub() as hub:
        hub.add_repo("org/bare", folder_of(tmp_path / "bare", both))
        hub.add_repo(
            "org/card", folder_of(tmp_path / "card", {"README.md": card("data_files: '*.jsonl'")} | dict.fromkeys(both))
        )
        assert json.loads(hub.run(script)) == [[train], [test], both, both, "refused", [train], both]


def test_a_state_of_the_second_release_does_not_gain_the_files_that_are_now_chosen(tmp_path):
    folder = folder_of(tmp_path, ["train.jsonl", "trainset.jsonl"])
    state = ld.source(folder / "train.jsonl").batches(1, order=2, epochs=1).state_dict()
    (loader := ld.source(folder).batches(1, epochs=1)).load_state_dict(state)
    assert list(loader) == [{"text": ["train.jsonl"]}] and len(texts(folder)) == 2


def test_a_small_file_does_not_hide_the_data_beside_it(tmp_path):
    folder = folder_of(tmp_path, {"info.json": '{"text": "a"}', "b.txt": "a story that is longer"})
    with pytest.raises(ld.LazyDataError, match=r"several formats.*'info.json' and 'b.txt'.*format="):
        texts(folder)
    assert texts(folder, format="text") == ["a story that is longer"]


@pytest.mark.parametrize(
    ("pattern", "options"), [("", {}), ("*.jsonl", {}), ("*.jsonl", {"split": "test", "unit": "file"})]
)
def test_a_state_of_the_second_release_keeps_its_files_also_in_a_mix(tmp_path, monkeypatch, pattern, options):
    rows = {name: "".join(f'{{"text": "{name}{row}"}}\n' for row in range(3)) for name in ("testset", "trainset")}
    what = folder_of(tmp_path / "a", {f"{name}.jsonl": lines for name, lines in rows.items()}) / pattern
    with monkeypatch.context() as second_release:
        released = ld.source(what, **options)._plan.source.as_released(2)
        second_release.setattr("lazydata.plan.sourcing.make_source", lambda *_, **__: released)
        old = ld.source(what).batches(1, order=2, epochs=1)
    assert take(old, 1) == [{"text": ["testset0"]}]
    rest = ["testset1", "testset2", "trainset0", "trainset1", "trainset2"]
    mix = ld.mix({"a": ld.source(what, **options), "b": ld.source(folder_of(tmp_path / "b", ["b.jsonl"]))})
    for stream, added in (ld.source(what, **options), []), (mix, ["b.jsonl"]):
        loader = stream.batches(1, epochs=1)
        loader.load_state_dict(stored(old.state_dict()), allow=["sources"])
        assert sorted(batch["text"][0] for batch in loader) == added + rest


def test_a_card_holds_for_the_files_that_it_names_and_for_those_chosen_beside_it(tmp_path, caplog):
    readme = card("data_files: [a.jsonl, b.txt]", "sample_by: document")
    folder = folder_of(tmp_path, {"README.md": readme, "a.jsonl": None, "b.txt": "b\nb", "c.txt": "c\nc"})
    assert texts(folder) == ["a.jsonl", "b\nb"] and texts(folder, data_files="c.txt") == ["c\nc"] and not caplog.text
    assert texts(folder / "a.jsonl", unit="line") == ["a.jsonl"]
    with pytest.raises(ld.LazyDataError, match=r"delimiter= does not apply.*format="):
        texts(folder / "c.txt", delimiter="\t")


def test_a_split_that_is_asked_for_must_be_there(tmp_path, caplog):
    folder = folder_of(tmp_path, ["test.jsonl", "valid.jsonl"])
    assert texts(folder, split="dev") == ["valid.jsonl"] and not caplog.text
    with pytest.raises(ld.LazyDataError, match=r"no split 'train'.*\['test', 'validation'\]"):
        texts(folder, split="train")
    assert texts(folder / "valid.jsonl", split="validation") == ["valid.jsonl"]
    with pytest.raises(ld.LazyDataError, match=r"test.jsonl is not named for it.*\.holdout"):
        texts(folder / "test.jsonl", split="validation")
    for split in "train[:10%]", "train+test":
        with pytest.raises(ld.LazyDataError, match=r"\.take\(n\)"):
            ld.source(folder / "test.jsonl", split=split)


def test_files_without_an_extension_are_named_beside_notes(tmp_path, caplog):
    assert texts(folder_of(tmp_path, ["AA/wiki_00", "notes.txt"]), format="text") == ["notes.txt"]
    assert "AA/wiki_00" in caplog.text


def test_markdown(tmp_path):
    folder = folder_of(tmp_path, {"a.md": "# A\n\nOne.\n", "b.md": "# B\n", "README.md": "About."})
    for what, options in (folder, {}), (folder, {"format": "text"}), (folder / "*.md", {}):
        assert texts(what, unit="file", **options) == ["# A\n\nOne.", "# B"]


def test_zip_archives(tmp_path):
    for name, members in {"a.csv.zip": ["a.csv", "__MACOSX/._a.csv"], "b.csv.zip": ["a.csv", "b.csv"]}.items():
        with zipfile.ZipFile(tmp_path / name, "w", zipfile.ZIP_DEFLATED) as archive:
            for member in members:
                archive.writestr(member, "text\nabc\n")
    assert texts(tmp_path / "a.csv.zip") == ["abc"]
    for path in tmp_path / "b.csv.zip", (tmp_path / "a.csv.zip").rename(tmp_path / "a.zip"):
        with pytest.raises(ld.LazyDataError, match=r"zip://\*\*/\*\.csv::"):
            texts(path)
    assert texts(f"zip://**/*.csv::{tmp_path / 'b.csv.zip'}") == ["abc", "abc"]


def test_a_local_card_names_splits_and_configs(tmp_path):
    readme = card("data_files:", "- {split: train, path: a/*}", "- {split: test, path: b/*}")
    readme = readme.replace("---\nAbout", "- config_name: more\n  data_dir: c\n---\nAbout")
    names = ["a/x.jsonl", "b/y.jsonl", "c/train.jsonl", "c/eval.jsonl"]
    folder = folder_of(tmp_path, {"README.md": readme, **dict.fromkeys(names)})
    found = texts(folder), texts(folder, split="test"), texts(folder, "more"), texts(folder, "more", split="test")
    assert list(found) == [[name] for name in names]
    with pytest.raises(ld.LazyDataError, match=r"no config 'less'.*'default', 'more'"):
        texts(folder, "less")
    (folder / "README.md").write_text(card("data_files: 7"))
    with pytest.raises(ld.LazyDataError, match=r"the card of .* is not valid"):
        texts(folder)


CARDS = {
    "names": ("d.csv", "1,a\n0,b\n", ["column_names: [label, text]"], ["a", "b"]),
    "renamed": ("d.csv", "x;y\n1;a\n", ["names: [label, text]", "header: 0", "sep: ';'"], ["a"]),
    "quoting": ("d.tsv", 'text\tn\n"a\t1\nb"\t2\n', ["quoting: 3"], ['"a', 'b"']),
    "document": ("d.txt", "a\nb", ["sample_by: document"], ["a\nb"]),
    "field": ("d.json", '{"rows": [{"text": "a"}]}', ["field: rows", "chunksize: 5"], ["a"]),
    "refused": ("d.csv", "text\n#a\n", ["comment: '#'"], "comment"),
}


@pytest.mark.slow
def test_a_cards_options_are_followed_or_refused_by_name_in_a_folder_and_on_the_hub(tmp_path):
    script = """
        import json, sys, lazydata as ld
        def texts(what):
            try:
                return [row["text"] for row in ld.source(what)]
            except ld.LazyDataError as error:
                return "comment" if "{'comment': '#'}" in str(error) else str(error)
        print(json.dumps(list(map(texts, sys.argv[1:]))))
    """
    with StandinHub() as hub:
        for name, (file, content, lines, _) in CARDS.items():
            folder = folder_of(tmp_path / name, {file: content, "README.md": card(f"data_files: {file}", *lines)})
            hub.add_repo(f"org/{name}", folder)
        found = hub.run(script, *(tmp_path / name for name in CARDS), *(f"org/{name}" for name in CARDS))
    assert json.loads(found) == 2 * [expected for *_, expected in CARDS.values()]


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["train.jsonl", "eval.jsonl", "test.jsonl", "a.md"], ["eval.jsonl", "train.jsonl"]),
        ({"d.txt": "a\nb", "README.md": card("data_files: d.txt", "sample_by: document")}, ["a", "b"]),
        ({"d.csv": "text\na\n#b", "README.md": card("data_files: d.csv", "comment: '#'")}, ["a", "#b"]),
    ],
)
def test_a_state_of_the_first_release_goes_on_with_the_files_that_it_had(
    tmp_path, monkeypatch, caplog, files, expected
):
    folder = folder_of(tmp_path, files)
    with monkeypatch.context() as first_release:
        released = ld.source(folder)._plan.source.as_released(1)
        first_release.setattr("lazydata.plan.sourcing.make_source", lambda *_, **__: released)
        old = ld.source(folder).batches(1, order=1)
    assert isinstance(released, FileSource) and take(old, 1) == [{"text": expected[:1]}]
    for _ in range(2):
        state, old = stored(old.state_dict()), ld.source(folder).batches(1)
        old.load_state_dict(state)
        assert take(old, 2) == [{"text": [text]} for text in expected[::-1]]
    assert "that its run began with" in caplog.text


def test_a_split_is_advised_only_where_it_helps(tmp_path):
    plain, doubtful = (
        folder_of(tmp_path / "one", ["train.jsonl", "test.jsonl"]),
        folder_of(tmp_path / "two", ["a.jsonl", "newstest2014.jsonl"]),
    )
    with pytest.raises(ld.LazyDataError, match="pass split='train'"):
        texts(plain / "*.jsonl")
    assert texts(plain / "*.jsonl", split="train") == ["train.jsonl"]
    with pytest.raises(ld.LazyDataError, match="name the others with a list"):
        texts(doubtful / "*.jsonl")
