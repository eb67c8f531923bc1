"""A user's subclass of a built-in task, against the built-in task on a file that was changed in the same way."""

import pickle
import threading

import pyarrow as pa
import pytest

import lazydata as ld
from corpus import assert_resumes_everywhere, stored, take, write_jsonl
from toy import chat, chat_tokenizer, sentinel_tokenizer, toy_documents, toy_tokenizer

TOKENIZER = toy_tokenizer()


def row_of(number, text):
    words = text.split()[:6]
    return {
        "id": str(number),
        "text": text,
        "inputs": text[:20],
        "targets": words[0],
        "label": "yes",
        "tokens": words,
        "tags": ["O"] * len(words),
    }


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.jsonl"
    return ld.source(write_jsonl(path, [row_of(*numbered) for numbered in enumerate(toy_documents(30))]))


def doubled(value):
    """Fails on a null, as most users' code would."""
    if isinstance(value, list):
        return [doubled(item) for item in value]
    return value | {"content": doubled(value["content"])} if isinstance(value, dict) else value.replace("a", "aka")


def doubling(kind, column):
    class Doubling(kind):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.columns += ("id",)

        def build(self, rows, keys, counts):
            assert rows["id"].null_count == 0
            changed = pa.array([doubled(value) for value in rows[column].to_pylist()])
            return super().build(rows.drop_columns(column).append_column(column, changed), keys, counts)

    return Doubling


@pytest.mark.parametrize(
    ("kind", "column", "options"),
    [
        (ld.Causal, "text", {"max_length": 32}),
        (ld.MLM, "text", {"max_length": 32}),
        (ld.SOP, "text", {"max_length": 32}),
        (ld.Spans, "text", {"max_input": 32}),
        (ld.Seq2Seq, "inputs", {"max_input": 32}),
        (ld.Classify, "text", {"labels": ["no", "yes"], "max_length": 32}),
        (ld.Tag, "tokens", {"labels": ["O"]}),
    ],
)
def test_an_overridden_build_gets_real_rows_and_makes_the_instances(rows, tmp_path, kind, column, options):
    tokenizer = sentinel_tokenizer() if kind is ld.Spans else TOKENIZER
    own = rows.build(doubling(kind, column)(tokenizer, **options))
    plain = kind(tokenizer, **options)
    changed = [row | {column: doubled(row[column])} for row in rows.head(30)]
    mapped = ld.source(write_jsonl(tmp_path / "rows.jsonl", changed)).build(plain)
    assert take(own.batches(4), 3) == take(mapped.batches(4), 3) != take(rows.build(plain).batches(4), 3)


def test_a_subclass_of_chat(tmp_path):
    class Short(ld.Chat):
        def __init__(self, tokenizer, length):
            super().__init__(tokenizer, max_length=length)

        def build(self, rows, keys, counts):
            counts["dropped.pretended_rows"] += len(rows)
            return super().build(rows, keys, counts)

    rows = ld.source(write_jsonl(tmp_path / "chats.jsonl", [{"messages": chat("ka", "ke")}] * 4))
    loader = rows.build(Short(chat_tokenizer(), 64)).batches(2, epochs=1)
    assert take(loader) == take(rows.build(ld.Chat(chat_tokenizer(), max_length=64)).batches(2, epochs=1))
    assert loader.stats()["dropped"]["pretended_rows"] == 4


class PassesOn(ld.Causal):
    def __init__(self, *arguments, word="ka", **options):
        super().__init__(*arguments, **options)
        self.word = word

    def build(self, rows, keys, counts):
        texts = [f"{self.word} {text}" for text in rows["text"].to_pylist()]
        return super().build(pa.record_batch({"text": texts}), keys, counts)


class NamesItsOwn(PassesOn):
    def __init__(self, word, tok, max_length, lock=None):
        super().__init__(tok, max_length=max_length, word=word)
        self.word_id = tok.convert_tokens_to_ids(word)


MAKERS = {
    "passes on": lambda word, length: PassesOn(TOKENIZER, word=word, max_length=length),
    "by position": lambda word, length: NamesItsOwn(word, TOKENIZER, length, threading.Lock()),
    "by name": lambda word, length: NamesItsOwn(word, tok=TOKENIZER, max_length=length, lock=threading.Lock()),
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_subclass_shows_pickles_resumes_and_is_inspected(rows, make):
    stream = rows.build(make("ke", 32)).shuffle(20)
    assert "(<WordPiece tokenizer>, max_length=32, word='ke'" in repr(stream)
    assert take(pickle.loads(pickle.dumps(stream)).batches(2), 3) == take(stream.batches(2), 3)
    assert_resumes_everywhere(lambda: stream.batches(2, lanes=2), 4, every=2)
    assert "tokens" in repr(ld.inspect(stream, 2, lanes=1, batches=2))


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_subclass_goes_on_at_its_next_token_with_another_length(rows, make):
    def tokens(loader, count):
        return [token for batch in take(loader, count) for sequence in batch["input_ids"] for token in sequence]

    first, second, unbroken = (rows.build(make("ke", length)).batches(1) for length in (16, 24, 16))
    before = tokens(first, 3)
    second.load_state_dict(stored(first.state_dict()), allow=["task"])
    assert before + tokens(second, 20) == tokens(unbroken, 33)


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_a_subclass_s_own_options_are_part_of_the_state(rows, make):
    first, second = (rows.build(make(word, 16)).shuffle(20).batches(2, lanes=1) for word in ("ke", "ki"))
    take(first, 3)
    with pytest.raises(ld.LazyDataError, match=r"(?s)word.*allow=\['task'\]"):
        second.load_state_dict(first.state_dict())
    with pytest.warns(UserWarning, match="half"):
        second.load_state_dict(first.state_dict(), allow=["task"])
    assert take(second, 3)


def test_a_subclass_is_told_from_its_base_except_in_the_orders_that_never_did(rows):
    class Preset(ld.Causal):
        def __init__(self, tokenizer):
            super().__init__(tokenizer, max_length=16)
            self.note = "mine"

    base, own = rows.build(ld.Causal(TOKENIZER, max_length=16)), rows.build(Preset(TOKENIZER))
    with pytest.raises(ld.LazyDataError, match="Preset"):
        own.batches(2).load_state_dict(base.batches(2).state_dict())
    for order in 1, 2:
        earlier, resumed = base.batches(2, order=order), own.batches(2)
        take(earlier, 3)
        resumed.load_state_dict(earlier.state_dict())
        assert take(resumed, 3) == take(earlier, 3)


def test_an_overridden_build_is_not_given_pieces_of_running_text(tmp_path):
    (tmp_path / "book.txt").write_text("ke ki\nko ku\n")
    with pytest.raises(ld.LazyDataError, match=r"PassesOn\.build sees its rows.*unit="):
        take(ld.source(tmp_path).build(PassesOn(TOKENIZER)).batches(1, epochs=1))
    [batch] = take(ld.source(tmp_path, unit="file").build(PassesOn(TOKENIZER, max_length=6)).batches(1, epochs=1))
    assert TOKENIZER.decode(batch["input_ids"][0]) == "ka ke ki ko ku </s>"
