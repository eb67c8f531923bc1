"""States and a ledger that the second release wrote. A failure here means that users' checkpoints are broken."""

import sqlite3
from contextlib import closing
from itertools import islice

import pytest

import lazydata as ld
from golden_cases import EXPECTED, expected, state_of
from golden_second_cases import CHANGED, UNCHANGED, add_files, digest_of_tokens
from golden_service import served

pytestmark = [pytest.mark.xdist_group("golden-2"), pytest.mark.filterwarnings("ignore:at this change")]
RECORD = expected("second_release")


@pytest.fixture(autouse=True)
def files():
    add_files()


def assert_goes_on(make, stop, allow=()):
    """The stored run gives the recorded batches, although this release saves and loads it again on the way."""
    with make() as first, make() as second:
        first.load_state_dict(stop["state"], allow=allow)
        batches = list(islice(first, 3))
        second.load_state_dict(state_of(first))
        batches += islice(second, stop["count"] - 3)
    assert digest_of_tokens(batches) == stop["digest"]


def test_every_case_has_a_record():
    assert (set(UNCHANGED), set(CHANGED)) == (set(RECORD["unchanged"]), set(RECORD["changed"]))


@pytest.mark.parametrize("name", UNCHANGED)
def test_a_stored_state_goes_on(name):
    assert_goes_on(UNCHANGED[name], RECORD["unchanged"][name])


@pytest.mark.parametrize("name", CHANGED)
def test_a_stored_state_is_changed(name):
    _, after, allow = CHANGED[name]
    assert_goes_on(after, RECORD["changed"][name]["before"], allow)


@pytest.mark.parametrize("name", CHANGED)
def test_the_state_of_a_changed_run_goes_on(name):
    stop = RECORD["changed"][name]["after"]
    assert stop["state"]["version"] == 2
    assert_goes_on(CHANGED[name][1], stop)


def test_the_ledger_of_a_changed_run_goes_on(tmp_path):
    with closing(sqlite3.connect(ledger := tmp_path / "run.ledger")) as database:
        database.executescript((EXPECTED / "ledger_changed.sql").read_text(encoding="utf-8"))
    with served("changed", ledger, ["--lanes=1"]) as address, ld.connect(address, 8) as peer:
        assert digest_of_tokens(islice(peer, RECORD["ledger"]["count"])) == RECORD["ledger"]["digest"]
