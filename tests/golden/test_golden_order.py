"""Order 1, from states that the first release wrote. A failure here means that users' checkpoints are broken.

Every pin starts from a stored state, so it holds whichever order is the default for new runs.
"""

import json
from itertools import islice

import pytest
from torch.utils.data import DataLoader

import lazydata as ld
from corpus import without_checks
from golden_cases import CASES, JOBS, digest, expected, job_options, legs, resumed, state_of
from lazydata.plan.state import sound_state

pytestmark = [pytest.mark.xdist_group("golden"), pytest.mark.filterwarnings("ignore:.*the work is repeated")]


def comparable(record):
    """States are now written in format 3, so they are compared in that, less what the first release did not store."""
    if isinstance(record, list):
        return list(map(comparable, record))
    if "digest" in record:
        return record | {"state": comparable(record["state"])}
    state = {name: value for name, value in sound_state(record).items() if name not in ("checks", "sources", "tally")}
    if state["readers"] > 1:  # A rank now leaves out the lanes of the others, which alters the sum too.
        count = state.pop("lane_count", len(state["lanes"]))
        own = {slot % count for slot in range(state["reader"], count * state["readers"], state["readers"])}
        state |= {"lanes": [place for place in state["lanes"] if place[0] % count in own], "checksum": count}
    return state | {"lanes": without_checks(state["lanes"])}


def assert_same(found, recorded):
    assert comparable(found) == comparable(recorded)


def assert_goes_on(make, run, **options):
    """From the run's first state to its end, and from each later state to the next."""
    counts = [leg["count"] for leg in run["legs"]]
    assert_same(legs(resumed(make, run["start"], **options), counts), run["legs"])
    for before, leg in zip(run["legs"], run["legs"][1:], strict=False):
        assert_same(legs(resumed(make, before["state"], **options), [leg["count"]]), [leg])


def test_every_case_has_a_record():
    assert (set(CASES), set(JOBS)) == (set(expected("order")), set(expected("ranks")))


@pytest.mark.parametrize("name", CASES)
def test_a_stored_state_goes_on(name):
    assert_goes_on(CASES[name], expected("order")[name])


@pytest.mark.parametrize("name", JOBS)
def test_each_rank_goes_on_from_its_own_state(name):
    for options, run in zip(job_options(name), expected("ranks")[name]["ranks"], strict=True):
        assert_goes_on(CASES[JOBS[name][0]], run, **options)


@pytest.mark.parametrize("name", JOBS)
def test_the_ranks_states_merge(name):
    job = expected("ranks")[name]
    assert_same(ld.merge_states([run["legs"][0]["state"] for run in job["ranks"]]), job["merged"])
    assert_same(ld.merge_states([run["legs"][-1]["state"] for run in job["ranks"]]), job["merged last"])


@pytest.mark.parametrize("name", JOBS)
def test_a_merged_state_goes_on_in_another_topology(name):
    (case, _, topologies), job = JOBS[name], expected("ranks")[name]
    for later, ranks in zip(topologies, job["resumed"], strict=True):
        for options, leg in zip(job_options(name, later), ranks, strict=True):
            assert_same(legs(resumed(CASES[case], job["merged"], **options), [leg["count"]]), [leg])


@pytest.mark.parametrize("name", ["files", "peer", "recipe-pairs"])
def test_set_epoch(name):
    run = expected("epochs")[name]
    loader = resumed(CASES[name], expected("order")[name]["legs"][0]["state"])
    loader.set_epoch(3)
    assert_same(state_of(loader), run["start"])
    assert_same(legs(loader, [leg["count"] for leg in run["legs"]]), run["legs"])
    assert_goes_on(CASES[name], run)


def test_a_finished_state_gives_nothing_and_the_next_pass_restarts():
    run = expected("order")["files"]
    loader = resumed(CASES["files"], run["legs"][-1]["state"])
    assert list(loader) == []
    assert_same(legs(loader, [leg["count"] for leg in run["legs"]]), run["legs"])


def test_skip():
    run = expected("order")["recipe-pairs"]
    loader = resumed(CASES["recipe-pairs"], run["start"])
    loader.skip(run["legs"][0]["count"])
    assert_same(state_of(loader), run["legs"][0]["state"])
    assert_same(legs(loader, [run["legs"][1]["count"]]), run["legs"][1:2])


@pytest.mark.filterwarnings("ignore:.*(fork|worker processes)")
def test_workers_go_on_from_a_stored_state():
    first, second, _ = expected("order")["default-lanes"]["legs"]
    loader = resumed(CASES["default-lanes"], first["state"])
    batches = DataLoader(loader, batch_size=None, num_workers=2, multiprocessing_context="fork")
    assert digest(islice(batches, second["count"])) == second["digest"]


def test_a_state_as_a_distributed_checkpoint_holds_it():
    first, second, _ = expected("order")["default-lanes"]["legs"]
    loader = resumed(CASES["default-lanes"], {"lazydata": json.dumps(first["state"])})
    assert_same(legs(loader, [second["count"]]), [second])
