"""Altered states are refused or mean the same; altered cursors, as a peer may send, never crash or hang a lane."""

import json
import random
from contextlib import closing, suppress

import pytest

import lazydata as ld
from corpus import stored, take, without_checks, write_rows
from lazydata.order.slots import ALONE
from lazydata.order.stage import fits
from toy import toy_tokenizer

ODD = [None, True, -1, 0, 1, 7, 2**31, 2**48 - 1, 2**63, 1.5, "", "1", [], [0], {}, [[[[]]]]]


@pytest.fixture(scope="module")
def stream(tmp_path_factory):
    folder, task = tmp_path_factory.mktemp("states"), ld.Causal(toy_tokenizer(), max_length=32)
    first = (
        ld.source(write_rows(folder / "a", [9, 9], documents=True))
        .shuffle(4, max_bytes=10**6)
        .filter(lambda row: row["id"] != 3)
    )
    second = ld.source(write_rows(folder / "b", [12], format="jsonl", documents=True))
    return ld.mix({"a": first.build(task), "b": second.build(task)}, by="tokens").shuffle(10)


def mutated(value, rng):
    if not isinstance(value, list | dict) or not value or rng.random() < 0.1:
        return rng.choice(ODD)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = mutated(value[key], rng)
    return value


@pytest.mark.slow
def test_an_altered_state_is_refused_or_changes_nothing(stream):
    loader, rng = stream.batches(3, lanes=2), random.Random(0)
    take(loader, 15)
    state, expected, refused = stored(loader.state_dict()), take(loader, 2), 0
    text = json.dumps(state)
    digits = [f"{text[:at]}{int(c) % 9 + 1}{text[at + 1 :]}" for at, c in enumerate(text) if c.isdigit()]
    for altered in [*map(json.loads, digits), *(mutated(state, rng) for _ in range(500)), {"lazydata": "{"}]:
        with suppress(ld.LazyDataError):
            ld.merge_states([altered, state])
        try:
            loader.load_state_dict(altered)
        except ld.LazyDataError:
            refused += 1
        else:
            assert take(loader, 2) == expected
    assert refused > 500


@pytest.mark.timeout(120)
@pytest.mark.slow
def test_any_well_formed_cursor_can_be_read_from(stream):
    loader, rng, plan, tried = stream.batches(3, lanes=1), random.Random(0), stream._plan, 0
    take(loader, 15)
    cursor = without_checks(loader.state_dict()["lanes"][0][2])
    with closing(loader._job.open(loader._job.start(ALONE))) as runtime:
        for _ in range(1000):
            if fits(plan, altered := mutated(cursor, rng)):
                tried += 1
                assert len(plan.open(runtime.lane(0), altered).take(30)) == 30, altered
    assert tried > 60
