"""The scanner of JSON Lines gives what Python's parser gives, or nothing."""

import json
import random
from contextlib import closing

import pyarrow.json
import pytest

from lazydata.base.values.json_text import dicts_of
from lazydata.sources.base.session import Session
from lazydata.sources.formats.json import jsonl
from lazydata.sources.formats.json.by_line import load_lines
from lazydata.sources.formats.json.members import GIVE_UP, KEEP, SKIP, MemberScanner
from lazydata.sources.formats.limits import MAX_NESTING
from lazydata.sources.formats.lines import line_count
from lazydata.sources.source import make_source

NAMES = ["text", "শিরোনাম"]
SCANNER = MemberScanner(dict.fromkeys(NAMES, KEEP["text"]), others=SKIP)
PIECES = ["a", " ", "plain words " * 6, '"', "\\", "/", "\n\t\b\f\r", "\0", "\x7f", "é", "নদী", "\uffff", "😀", "{["]
EDITS = ["", *'{}[]",:\\ \t\r\n\x0c\x01u0e.-+', "null", "NaN", "\\ud83d", "\\uDE00", "\\u00", '"text":"x",', "\n\n"]


def random_text(rng):
    return "".join(rng.choices(PIECES, k=rng.randrange(6)))


def random_value(rng, depth=0):
    kind = rng.randrange(4 if depth < 3 else 2)
    if kind == 0:
        return random_text(rng)
    if kind == 1:
        return rng.choice([None, True, False, 0, -7, 10**30, 0.5, -1e-9, 1e300, float("inf"), float("-inf")])
    items = [random_value(rng, depth + 1) for _ in range(rng.randrange(3))]
    return items if kind == 2 else dict(zip(["text", "k"], items, strict=False))


def random_line(rng):
    members = [(name, rng.choice([random_text(rng), random_text(rng), None])) for name in NAMES]
    members += [(name, random_value(rng)) for name in ("meta", "tex", "")]
    row = dict(rng.sample(members, rng.randrange(6)))
    separators = rng.choice([(",", ":"), (", ", ": "), (" ,\t", " : ")])
    return json.dumps(row, ensure_ascii=rng.random() < 0.5, separators=separators) + rng.choice(["\n", "\r\n", "\n \n"])


def scan(chunk, scanner=SCANNER):
    table = scanner.read(chunk, line_count(chunk))
    return None if table is None else table.to_pylist()


def test_changed_lines_are_read_as_python_reads_them_or_not_at_all():
    rng, read = random.Random(0), 0
    for case in range(15_000):
        text = list("".join(random_line(rng) for _ in range(rng.randint(1, 3))))
        for _ in range(case % 3):
            at = rng.randrange(len(text))
            text[at : at + rng.randrange(2)] = rng.choice(EDITS)
        chunk = "".join(text).encode()
        found = scan(chunk)
        assert found or case % 3
        if found is not None:
            rows, faults = load_lines(chunk, is_lenient=True)
            assert (found, faults) == ([{name: row.get(name) for name in NAMES} for row in rows.values()], {})
            read += 1
    assert 6000 < read < 12_000


def test_a_line_that_is_cut_anywhere_is_refused():
    line = json.dumps({"a": [-1.5e-7, True], "text": "word " * 30 + "\n😀"}).encode()
    assert [length for length in range(len(line) + 1) if scan(line[:length])] == [len(line)]


def test_every_character_is_unescaped():
    text = "".join(chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000)
    assert scan(json.dumps({"text": text}).encode())[0]["text"] == text


@pytest.mark.parametrize(
    "line",
    [
        rb'{"text": "a", "text": "b"}',
        rb'{"text": null, "t\u0065xt": "b"}',
        rb'{"text": "\ud83d"}',
        rb'{"text": "\ude00\ud83d"}',
        rb'{"text": 1}',
        rb'{"text": ["a"]}',
        rb'{"text": "a"} {"text": "b"}',
        rb'{"text": "a",}',
        rb'{"n": 01}',
        rb'{"n": -NaN}',
        b'{"n": ' + b"1" * 5000 + b"}",
        b'{"text":\n"a"}',
        b'{"text": "a\tb"}',
        b'{"n": ' + b"[" * MAX_NESTING + b"]" * MAX_NESTING + b"}",
        b"null",
        b"[]",
    ],
    ids=lambda line: ascii(line[:40]),
)
def test_an_unusual_line_is_left_to_the_other_parsers(line):
    assert scan(b'{"text": "a"}\n' + line + b"\n") is None


def test_nesting_up_to_the_limit_is_read():
    assert scan(b'{"n": ' + b"[" * (MAX_NESTING - 1) + b"]" * (MAX_NESTING - 1) + b"}")


def test_a_key_can_be_forbidden():
    scanner = MemberScanner({"late": GIVE_UP, "text": KEEP["text"]}, others=SKIP)
    assert scan(b'{"text": "a", "other": {"late": 1}}', scanner) == [{"text": "a"}]
    assert scan(b'{"text": "a", "late": 1}', scanner) is None


def test_a_short_column_does_not_hold_the_memory_of_its_lines():
    table = SCANNER.read(chunk := json.dumps({"text": "a", "other": "b" * 100_000}).encode(), 0)
    alone = MemberScanner({"text": KEEP["text"]}, others=SKIP).read(chunk, 0)
    assert max(table.get_total_buffer_size(), alone.get_total_buffer_size()) < 1000


def batches_of(path, columns):
    with closing(Session()) as session:
        reader = make_source(path).open(session, columns)
        return list(reader.read(0, 0, slice(0, None)))


@pytest.mark.parametrize("columns", [["text"], NAMES, None])
def test_batches_are_the_same_without_the_scanner(tmp_path, monkeypatch, columns):
    rng = random.Random(2)
    (path := tmp_path / "a.jsonl").write_text("".join(random_line(rng) for _ in range(15_000)), encoding="utf-8")
    scanned = batches_of(path, columns)
    monkeypatch.setattr(jsonl, "_scanner_for", lambda *_: None)
    assert list(map(dicts_of, scanned)) == list(map(dicts_of, batches_of(path, columns)))


def test_arrow_parses_only_the_head_of_a_file_of_strings(tmp_path, monkeypatch):
    (path := tmp_path / "a.jsonl").write_text((json.dumps({"id": 1, "text": "word " * 100}) + "\n") * 6000)
    calls, read_json = [], pyarrow.json.read_json
    monkeypatch.setattr(pyarrow.json, "read_json", lambda *given: calls.append(1) or read_json(*given))
    assert len(batches_of(path, ["text"])) > len(calls) == 1


def test_line_breaks_are_counted_at_any_length():
    text = bytes(random.Random(3).choices(b"a\n\x8a", k=5000))
    assert all(line_count(text[:length]) == text[:length].count(b"\n") for length in range(4000, 4300))
