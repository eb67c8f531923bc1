"""A server goes on from a ledger of the first release, and answers that release's messages as it did."""

import sqlite3
import sys
from contextlib import closing
from itertools import islice

import pytest
from pyarrow import flight

import lazydata as ld
from golden_cases import EXPECTED, digest, expected
from golden_service import RUNS, call, served

pytestmark = pytest.mark.xdist_group("golden")

# Turns as long as that release had them, so that a peer goes through the lanes in the recorded order.
WITH_LONG_TURNS = [
    sys.executable,
    "-c",
    "from lazydata.cli.main import main; from lazydata.service.coverage import Coverage;"
    "Coverage.turn_items = lambda *_: 50_000; main()",
]


def assert_holds(found, recorded, where):
    """Objects may have gained fields. Where a value depends on the clock or is wording, the record is "<any>"."""
    if isinstance(recorded, dict):
        assert isinstance(found, dict) and set(found) >= set(recorded), where
        for name, value in recorded.items():
            assert_holds(found[name], value, f"{where}.{name}")
    elif isinstance(recorded, list):
        assert isinstance(found, list) and len(found) == len(recorded), where
        for index, value in enumerate(recorded):
            assert_holds(found[index], value, f"{where}[{index}]")
    elif recorded != "<any>":
        assert found == recorded, where


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_ledger_and_the_wire(name, tmp_path):
    run, ledger = expected("service")[name], tmp_path / "run.ledger"
    with closing(sqlite3.connect(ledger)) as database:
        database.executescript((EXPECTED / f"ledger_{name}.sql").read_text(encoding="utf-8"))

    def replay(calls):
        for number, recorded in enumerate(calls):
            request = recorded["request"]
            if recorded["answer"]["reply"].get("outcome") == "granted":  # The last free lane is not for fetching ahead.
                request = request | {"behind": None}
            found = call(address, run["token"], recorded["verb"], request)
            assert_holds(found, recorded["answer"], f"call {number}, {recorded['verb']}")

    with served(name, ledger, program=WITH_LONG_TURNS) as address:
        with pytest.raises(flight.FlightUnauthenticatedError):
            call(address, run["revoked token"], "hello", None)
        replay(run["calls"])
        with ld.connect(address, 8, token=run["token"]) as loader:
            assert digest(islice(loader, RUNS[name][1])) == run["digest"]
            loader.acknowledge()
            assert set(loader.stats()) >= set(run["stats"])
        loader.close()
        replay(run["last calls"])
