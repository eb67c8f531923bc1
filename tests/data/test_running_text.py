"""A causal task gets plain text as it runs, whatever the size and number of the files."""

import gzip
import json
import lzma
import tarfile
from collections import Counter

import pytest

import lazydata as ld
from corpus import stored, take
from lazydata.cli import export
from toy import toy_documents, toy_tokenizer

PLAY = "KA:\nke ki\n\n\nKO:\n  ka\n"
TOKENIZER = toy_tokenizer("bpe")
TOKENIZER.bos_token = "[CLS]"
BOOK = "".join(f"{number} {text}\n" for number, text in enumerate(toy_documents(900)))


def causal(**options):
    return ld.Causal(TOKENIZER, max_length=64, **{"bos": True} | options)


def ids_in(batches):
    return [token for batch in batches for token in batch["input_ids"][batch["labels"] != -100].tolist()]


def text_of(stream):
    return TOKENIZER.decode([token for item in stream for token in item["input_ids"]]).replace("[PAD]", "")


def written(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def test_a_file_is_one_document_unless_a_unit_is_named(tmp_path, recwarn):
    path = written(tmp_path / "play.txt", "\ufeff" + PLAY.replace("\n", "\r\n"))
    assert text_of(ld.source(path).build(causal())) == f"[CLS]{PLAY}</s>"
    assert text_of(ld.source(path, unit="line").build(causal(bos=False))) == "KA:</s>ke ki</s>KO:</s>  ka</s>"
    assert [row["text"] for row in ld.source(path)] == ["KA:", "ke ki", "KO:", "  ka"] and not recwarn


SHAPES = {
    "lines": BOOK,
    "one line": BOOK.replace("\n", " "),
    "no spaces": "কা" * 60_000,
    "ends at a cut": "ka\n" * 60_000,
}


@pytest.mark.parametrize(("shape", "text"), SHAPES.items(), ids=SHAPES)
def test_a_long_file_loses_and_gains_nothing_at_its_cuts(tmp_path, monkeypatch, shape, text):
    monkeypatch.setattr("lazydata.sources.formats.lines.MAX_DOCUMENT_BYTES", 1000)
    text = text[: 9 * 16384 + 8192] if shape == "ends at a cut" else text
    stream = ld.source(written(tmp_path / "a.txt", text)).build(causal())
    expected = TOKENIZER.encode(f"[CLS]{text}</s>", add_special_tokens=False)
    assert ids_in(stream.batches(64, epochs=1)) == expected


@pytest.mark.parametrize("name", ["a.txt.gz", "a.txt.xz", "utf16.txt", "a.tgz"])
def test_a_stream_that_cannot_seek_runs_too(tmp_path, name):
    data = BOOK.replace("\n", "\r\n").encode("utf-16" if "utf16" in name else "utf-8")
    path = written(tmp_path / name, {"gz": gzip.compress, "xz": lzma.compress}.get(name[-2:], bytes)(data))
    if name == "a.tgz":
        with tarfile.open(path, "w:gz") as archive:
            archive.add(written(tmp_path / "a.txt", data), "a.txt")
    stream = ld.source(path, encoding="utf-16" if "utf16" in name else "utf-8").build(causal())
    assert TOKENIZER.decode(ids_in(stream.batches(64, epochs=1))) == f"[CLS]{BOOK}</s>"


@pytest.mark.parametrize("last_block_bytes", [100, 8192, 50_000])
def test_all_ranks_share_one_shuffled_file_and_resume_in_it(tmp_path, last_block_bytes):
    text = (BOOK * 2).encode()[: (1 << 19) + last_block_bytes].decode(errors="ignore")
    stream, given = ld.source(written(tmp_path / "a.txt", text)).build(causal()).shuffle(500), []
    for rank in range(4):
        first, second = (stream.batches(16, epochs=1, rank=rank, world_size=4, tail="uneven") for _ in "ab")
        batches = take(first, 5)
        second.load_state_dict(stored(first.state_dict()))
        given.append([token for batch in batches for row in batch["labels"] for token in row] + ids_in(second))
    assert Counter(token for ids in given for token in ids if token != -100) == Counter(
        TOKENIZER.encode(f"[CLS]{text}</s>", add_special_tokens=False)
    )
    assert min(map(len, given)) > 0.7 * max(map(len, given))


def test_many_small_files_are_a_document_each(tmp_path):
    texts = [f"ka {number}\n\nki\n" if number % 50 else " \n" for number in range(300)]
    for number, text in enumerate(texts):
        written(tmp_path / f"{number:03}.txt", text)
    assert text_of(ld.source(tmp_path).build(causal())) == "".join(f"[CLS]{t}</s>" for t in texts if t.strip())


def test_text_runs_through_mixes_renames_shuffles_and_recipes(tmp_path):
    play = ld.source(written(tmp_path / "play.txt", PLAY), columns={"text": "line"}).rename_columns({"line": "text"})
    other = ld.source(written(tmp_path / "a.jsonl", '{"text": "bo"}')).filter(bool)
    stream = ld.mix({"play": play.shuffle(10), "other": other}).shuffle(10).build(causal(bos=False))
    assert sorted(text_of(stream).split("</s>")) == ["", PLAY, "bo"]
    TOKENIZER.save_pretrained(tmp_path / "tokenizer")
    recipe = {"sources": {"play": {"path": "play.txt"}}, "task": {"name": "causal", "tokenizer": "./tokenizer"}}
    assert PLAY in text_of(ld.load(written(tmp_path / "recipe.yaml", json.dumps(recipe))))


STEPS = {
    ".filter": lambda path, **unit: ld.source(path, **unit).filter(bool),
    ".map": lambda path, **unit: ld.mix({"a": ld.source(path, **unit)}).map(dict),
    ".holdout": lambda path, **unit: ld.source(path, **unit).holdout(0.01, key="text")[0],
    ".take": lambda path, **unit: ld.source(path, **unit).take(2),
    "where=": lambda path, **unit: ld.source(path, where=[["text", "!=", "x"]], **unit),
}


@pytest.mark.parametrize("step", STEPS)
def test_a_step_that_sees_the_rows_needs_a_unit(tmp_path, step):
    path = written(tmp_path / "play.txt", PLAY)
    with pytest.raises(ld.LazyDataError, match=f"{step} sees its rows.*unit='file'"):
        STEPS[step](path).build(causal()).head()
    assert PLAY.strip() in text_of(STEPS[step](path, unit="file").build(causal()))
    # A stored run had lines, as if it had named them.
    old = STEPS[step](path, unit="line").build(causal()).batches(1, order=2)
    (resumed := STEPS[step](path).build(causal()).batches(1)).load_state_dict(stored(old.state_dict()))
    assert take(resumed, 2) == take(old, 2)


def test_only_a_damaged_line_is_skipped(tmp_path):
    path = written(tmp_path / "a.txt", BOOK.encode() + b"k\xff\n" + BOOK.encode())
    with pytest.raises(ld.LazyDataError, match=f"line {BOOK.count(chr(10)) + 1}: the line is not valid UTF-8"):
        ids_in(ld.source(path).build(causal()).batches(64, epochs=1))
    loader = ld.source(path, on_error="skip").build(causal()).batches(64, epochs=1)
    assert TOKENIZER.decode(ids_in(loader)) == f"[CLS]{BOOK * 2}</s>"
    assert loader.stats()["dropped"]["damaged_rows"] == 1


@pytest.mark.parametrize("is_stored_as_lines", [False, True])
@pytest.mark.parametrize("is_built_apart", [False, True])
def test_a_run_keeps_its_rows_as_its_source_grows_moves_pauses_and_leaves(tmp_path, is_stored_as_lines, is_built_apart):
    def mixed(*names, **options):
        rows = {name: ld.source(tmp_path / name) for name in names}
        if is_built_apart:
            return ld.mix({name: source.build(causal()) for name, source in rows.items()}, **options)
        return ld.mix(rows, **options).build(causal())

    written(tmp_path / "a" / "0.txt", BOOK[:40_000])
    written(tmp_path / "b" / "0.txt", PLAY)
    unit, order = ({"unit": "line"}, 2) if is_stored_as_lines else ({}, 3)
    loader = ld.source(tmp_path / "a", **unit).build(causal()).batches(4, epochs=1, order=order)
    given = [token for batch in take(loader, 3) for row in batch["input_ids"] for token in row]
    written(tmp_path / "a" / "1.txt", "ka ki ko\n" * 120_000)  # With it, a new run would cut larger pieces.
    (moved := mixed("a", "b").batches(4, epochs=1)).load_state_dict(stored(loader.state_dict()), allow=["sources"])
    for stream in mixed("b"), mixed("a", "b", weights={"a": 0, "b": 1}):
        stream.batches(4, epochs=1).load_state_dict(stored(moved.state_dict()), allow=["sources", "weights"])
    expected = ids_in(ld.source(tmp_path / "a", **unit).build(causal()).batches(64, epochs=1))
    assert Counter(given + ids_in(moved)) == Counter(expected + ids_in(mixed("b").batches(1, epochs=1)))


def test_the_marks_at_cuts_reach_no_kept_column_and_no_token_store(tmp_path):
    (tmp_path / "book.txt").write_text(text := "ba ko\nma de\n" * 9000)
    tokenizer = toy_tokenizer("bpe")
    kept = {item["text"] for item in ld.source(tmp_path / "book.txt").build(ld.Causal(tokenizer), keep=["text"])}
    assert all(len(piece) < len(text) and piece in text for piece in kept)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (recipe := tmp_path / "r.yaml").write_text(
        "sources: {a: {path: book.txt}}\ntask: {name: causal, tokenizer: tokenizer}"
    )
    with pytest.raises(ld.LazyDataError, match=r"the export sees its rows.*unit="):
        export.run(recipe, str(tmp_path / "out"), to="tokens", words=None, batch_size=None, seed=None, held_out=False)
