"""Small real files, and ways to compare what loaders give."""

import json
import random
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from toy import toy_documents


def write_rows(folder, sizes, *, group=10, first=0, format="parquet", documents=False):
    """One file for each of `sizes`, with ids that count on from `first`. Returns the folder as a string."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, size in enumerate(sizes):
        ids = list(range(first, first + size))
        texts = toy_documents(size, first) if documents else [f"row {id}" for id in ids]
        table = pa.table({"id": pa.array(ids, pa.int64()), "text": pa.array(texts, pa.string())})
        path = folder / f"part-{number:03}.{format}"
        if format == "parquet":
            pq.write_table(table, path, row_group_size=group)
        else:
            with pa.output_stream(path) as file:
                file.write("".join(json.dumps(row) + "\n" for row in table.to_pylist()).encode())
        first += size
    return str(folder)


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def write_questions(path, count=24, unanswerable=True):
    """Nested SQuAD JSON. Every third question has no answer."""
    paragraphs = []
    for number, context in enumerate(toy_documents(count)):
        words = context.split(" ")
        at = random.Random(number).randrange(1, len(words))
        answer = {"text": words[at].split()[0].strip(".?।"), "answer_start": len(" ".join(words[:at])) + 1}
        answers = [] if unanswerable and number % 3 == 0 else [answer]
        paragraphs.append({"context": context, "qas": [{"id": f"q{number}", "question": "ba ko?", "answers": answers}]})
    path.write_text(json.dumps({"version": "v2.0", "data": [{"title": "toy", "paragraphs": paragraphs}]}))
    return path


def plain(batch):
    return {name: value.tolist() if isinstance(value, torch.Tensor) else value for name, value in batch.items()}


def take(loader, count=None):
    """The next batches as plain dicts of lists."""
    return [plain(batch) for batch in islice(loader, count)]


def ids(batches):
    return [int(id) for batch in batches for id in batch["id"]]


def stored(state):
    """The state as it comes back from a JSON file."""
    return json.loads(json.dumps(state))


def assert_resumes_everywhere(make, count=None, every=1):
    """A loader from `make()`, restored after any batch, goes on as the unbroken one does."""
    loader = make()
    states, batches = [stored(loader.state_dict())], []
    for batch in islice(loader, count):
        batches.append(plain(batch))
        states.append(stored(loader.state_dict()))
    assert batches
    for done in range(0, len(states), every):
        resumed = make()
        resumed.load_state_dict(states[done])
        assert take(resumed, None if count is None else count - done) == batches[done:], f"after {done} batches"


def without_checks(value):
    """Cursors as the earlier releases wrote them."""
    if not isinstance(value, list):
        return value
    return [without_checks(part) for part in value if not (isinstance(part, str) and part.startswith("#"))]


def seeds(numbers, quick=8):
    """Seeds for a property test, of which all but the first few are slow tests."""
    return [pytest.param(seed, marks=[pytest.mark.slow] * (seed >= quick)) for seed in numbers]
