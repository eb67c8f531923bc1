"""What a peer gets, and what becomes of its leases."""

import gc
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from torch.utils.data import DataLoader

import lazydata as ld
from corpus import ids, take, write_rows
from launch import free_port
from lazydata.service.handler import CallHandler
from servers import RawPeer, in_process, rows_recipe, status_of, wait_until
from toy import toy_tokenizer

SOP = "{name: sop, tokenizer: tokenizer, max_length: 64, keep: [id]}"


def test_batches_are_those_of_the_local_lane(tmp_path):
    recipe = rows_recipe(tmp_path, [40] * 3, f"task: {SOP}\nshuffle: 30", documents=True)
    toy_tokenizer().save_pretrained(tmp_path / "tokenizer")
    local = take(ld.load(recipe).batches(4, seed=7, lanes=2), 200)
    with in_process(recipe, lanes=2, seed=7) as address:
        with ld.connect(address, 4, device="cpu") as first, ld.connect(address, 4) as second:
            starts = take(first, 1), take(second, 1)  # With no lane free, each keeps its own.
            assert starts[0] + take(first, 99) == local[0::2]
            assert starts[1] + take(second, 99) == local[1::2]
        stats = first.stats()
    assert (stats["batches"], stats["leases"]) == (100, {"granted": 1, "lost": 0})
    assert stats["tokens"] == sum(sum(row) for batch in local[0::2] for row in batch["attention_mask"])


def test_mixed_tasks_go_on_across_holders_and_restarts(tmp_path):
    write_rows(tmp_path / "rows", [40], documents=True)
    toy_tokenizer().save_pretrained(tmp_path / "tokenizer")
    causal = "{name: causal, tokenizer: tokenizer, max_length: 32}"
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"sources:\n  a: {{path: rows, task: {SOP}}}\n  b: {{path: rows, task: {causal}}}\n")
    found = []
    for _ in range(2):
        with in_process(recipe, lanes=1) as address:
            for count in 7, 13:
                with ld.connect(address, 4) as loader:
                    found += take(loader, count)
                    loader.acknowledge()
    assert found == take(ld.load(recipe).batches(4, lanes=1), 40)
    assert {batch["task"] for batch in found} == {"a", "b"}


@pytest.mark.parametrize(("acknowledge", "kept"), [("auto", 16), ("manual", 8)])
def test_the_next_holder_starts_after_what_was_acknowledged(tmp_path, acknowledge, kept):
    with in_process(rows_recipe(tmp_path), lanes=1) as address:
        with ld.connect(address, 4, acknowledge=acknowledge) as loader:
            take(loader, 2)
            loader.acknowledge()
            assert status_of(address)["acknowledged"] == 8
            take(loader, 3)
        status = status_of(address)
        assert (status["acknowledged"], status["repeats"], status["lanes"]["free"]) == (kept, 20 - kept, 1)
        with ld.connect(address, 3) as loader:
            assert ids(take(loader, 2)) == list(range(kept, kept + 6))


@pytest.mark.parametrize("lanes", [1, 3])
def test_peers_share_epochs_without_repeats(tmp_path, lanes):
    recipe = rows_recipe(tmp_path, [130, 7, 200], "shuffle: 20")
    with in_process(recipe, lanes=40, epochs=2, turn_items=10) as address, ThreadPoolExecutor() as pool:
        parts = pool.map(lambda size: ids(take(ld.connect(address, size, lanes=lanes, wait=True))), [3, 5, 8])
        assert Counter(id for part in parts for id in part) == Counter([*range(337)] * 2)
        assert status_of(address)["repeats"] == 0
        assert take(ld.connect(address, 4)) == []


@pytest.mark.parametrize("turn", [{"turn_items": 200}, {"turn_seconds": 0}])
def test_one_peer_covers_the_lanes_evenly(tmp_path, turn):
    recipe, seen = rows_recipe(tmp_path, [80_000], group=20_000), []
    with in_process(recipe, lanes=4, **turn) as address, ld.connect(address, 100) as loader:
        for _ in range(400):
            seen += ids(take(loader, 1))
            loader.acknowledge()  # Frees a lane that was left now, and not whenever the next heartbeat comes.
    per_lane = Counter(id // 20_000 for id in seen)
    assert len(set(seen)) == 40_000 and len(per_lane) == 4
    # A peer chooses its lane as it fetches, which is up to 15 batches ahead of what it delivers.
    assert max(per_lane.values()) - min(per_lane.values()) <= 2000


def test_a_peer_is_told_that_every_lane_is_taken_or_waits(tmp_path, caplog):
    with in_process(rows_recipe(tmp_path), lanes=1) as address, ThreadPoolExecutor() as pool:
        with ld.connect(address, 4) as holder:
            take(holder, 2)
            with pytest.raises(ld.LazyDataError, match=r"all 1 lanes .* taken.*wait=True"):
                take(ld.connect(address, 4), 1)
            waiting = pool.submit(lambda: take(ld.connect(address, 4, wait=True), 1))
            wait_until(lambda: "waiting for one" in caplog.text)
        assert ids(waiting.result(20)) == [4, 5, 6, 7]


def test_a_peer_that_owes_an_acknowledgement_ends_its_loop(tmp_path):
    with in_process(rows_recipe(tmp_path), lanes=2, epochs=1) as address:
        loader = ld.connect(address, 8, acknowledge="manual")
        assert sorted(ids(take(loader))) == list(range(400))
        assert status_of(address)["lanes"]["finished"] == 0
        loader.acknowledge()
        assert status_of(address)["lanes"]["finished"] == 2
        loader.close()


def test_a_silent_peer_is_fenced(tmp_path):
    with in_process(rows_recipe(tmp_path), lanes=1, lease_seconds=1) as address:
        sleeper = RawPeer(address)
        sleeper.acquire()
        sleeper.fetch(batches=3)
        assert sleeper.report(4, claim=12) == {"lost": []}
        with ld.connect(address, 4, wait=True, acknowledge="manual") as loader:
            assert ids(take(loader, 1)) == [4, 5, 6, 7]
            assert sleeper.report(12, ending="release") == {"lost": [0]}
            assert sleeper.fetch(12) == {"outcome": "lost", "fault": None}
            sleeper.lease["fence"] += 1
            assert sleeper.report(8) == {"lost": [0]}
            status = status_of(address)
    assert [status[name] for name in ("acknowledged", "repeats", "expired_leases")] == [4, 8, 1]


def test_heartbeats_keep_a_lane_only_until_the_peer_counts_as_stalled(tmp_path, caplog):
    recipe = rows_recipe(tmp_path)
    with in_process(recipe, lanes=1, lease_seconds=1, stall_seconds=2) as address, ld.connect(address, 4) as loader:
        take(loader, 3)
        threading.Event().wait(1.3)
        assert status_of(address)["expired_leases"] == 0
        wait_until(lambda: "taking another lane" in caplog.text)
        assert ids(take(loader, 1)) == [8, 9, 10, 11]
        assert loader.stats()["leases"] == {"granted": 2, "lost": 1}


def test_what_an_idle_peer_has_only_fetched_is_no_repeat(tmp_path):
    with in_process(rows_recipe(tmp_path), lanes=1, stall_seconds=1) as address, ld.connect(address, 64) as loader:
        take(loader, 1)
        wait_until(lambda: status_of(address)["expired_leases"])
        assert 64 <= status_of(address)["repeats"] <= 128


def test_the_claim_of_a_rush_is_taken_back_when_steps_slow_down(tmp_path):
    recipe = rows_recipe(tmp_path, [20_000])
    with in_process(recipe, lanes=1) as address, ld.connect(address, 4, acknowledge="manual") as loader:
        take(loader, 1000)
        [lease] = loader._producer.client._leases
        for step in range(30):
            take(loader, 1)
            loader.acknowledge(step)
            threading.Event().wait(0.01)
        assert lease.allowed - lease.delivered.offset <= 25 * 4  # A quarter of a second of such steps.


def test_a_peer_that_waits_fetches_more_at_a_time_and_gets_the_same_rows(tmp_path, monkeypatch):
    fetch, asked = CallHandler.fetch, []
    monkeypatch.setattr(CallHandler, "fetch", lambda self, call: asked.append(call.batches) or fetch(self, call))
    monkeypatch.setattr("lazydata.service.peer.fetched._QUICK_SECONDS", 60)
    recipe = rows_recipe(tmp_path, [40_000])
    with in_process(recipe, lanes=1, epochs=1, turn_items=40_000) as address, ld.connect(address, 32) as loader:
        assert ids(take(loader)) == list(range(40_000))
    assert 512 < 32 * max(asked) <= 2048


def test_a_data_error_reaches_the_peer_and_spares_the_server(tmp_path):
    recipe = rows_recipe(tmp_path, [50, 50], format="jsonl")
    with (tmp_path / "rows" / "part-001.jsonl").open("a") as file:
        file.write("{broken\n")
    with in_process(recipe, lanes=1, epochs=1) as address:
        for _ in range(2):
            with pytest.raises(ld.LazyDataError, match=r"part-001\.jsonl"):
                take(ld.connect(address, 4))
        assert status_of(address)["lanes"] == {"leased": 0, "free": 0, "finished": 0, "stopped": 1}


def test_a_peer_gives_up_on_a_server_that_is_gone_or_has_another_run(tmp_path):
    recipe, network = rows_recipe(tmp_path), {"port": free_port()}
    with in_process(recipe, network=network) as address:
        hasty, patient = ld.connect(address, 64, patience=0.3), ld.connect(address, 64)
        assert take(hasty, 1) and take(patient, 1)
    with pytest.raises(ld.LazyDataError, match="no answer"):
        take(hasty, 1000)
    other = rows_recipe(tmp_path / "other")
    with in_process(other, network=network), pytest.raises(ld.LazyDataError, match="another ledger"):
        take(patient, 1000)


@pytest.mark.parametrize("close", [True, False])
def test_nothing_is_left_after_close_or_drop(tmp_path, close):
    def footprint():
        gc.collect()
        connections = [found for found in psutil.Process().net_connections() if found.raddr and found.raddr[1] == port]
        threads = [thread for thread in threading.enumerate() if thread.name in names and thread not in before]
        return len(connections), len(threads), status_of(address)["lanes"]["leased"]

    port, names, before = free_port(), {"lazydata-heartbeat", "lazydata-prefetch"}, threading.enumerate()
    with in_process(rows_recipe(tmp_path), lanes=4, network={"port": port}) as address:
        loader = ld.connect(address, 4, lanes=2)
        take(loader, 5)
        assert all(footprint())
        if close:
            loader.close()
        else:
            del loader
        wait_until(lambda: footprint() == (0, 0, 0), 3)


def test_workers_and_states_are_refused():
    loader = ld.connect(f"grpc://127.0.0.1:{free_port()}", 4)
    with pytest.raises(ld.LazyDataError, match="num_workers=0"):
        take(DataLoader(loader, None, num_workers=1), 1)
    with pytest.raises(ld.LazyDataError, match="no state to save"):
        loader.state_dict()


@pytest.mark.parametrize(
    "option",
    [
        {"address": "nonsense"},
        {"batch_size": 0},
        {"batch_size": 8193},
        {"lanes": 9},
        {"acknowledge": "no"},
        {"patience": -1},
    ],
)
def test_bad_options_are_refused(option):
    with pytest.raises(ld.LazyDataError, match=next(iter(option))):
        ld.connect(**{"address": f"grpc://127.0.0.1:{free_port()}", "batch_size": 4} | option)


def test_peers_with_any_budgets_go_on_from_each_other_across_restarts(tmp_path):
    task = "task: {name: classify, tokenizer: tokenizer, labels: [a], label: null, keep: [id]}"
    recipe = rows_recipe(tmp_path, [150], f"{task}\nshuffle: 30\nmax_tokens: 1024", documents=True)
    toy_tokenizer().save_pretrained(tmp_path / "tokenizer")
    local, found = take(ld.load(recipe).batches(lanes=1, epochs=1), 6), []
    for budgets in [{}, {}], [{"max_tokens": 600, "pad_to_multiple_of": 8}, {"batch_size": 2}]:
        with in_process(recipe, lanes=1, epochs=1) as address:
            for budget in budgets:
                with ld.connect(address, **budget) as loader:
                    found += (batches := take(loader, 3))
                    loader.acknowledge()
                shapes = [(len(batch["id"]), len(batch["input_ids"][0])) for batch in batches]
                assert all(rows * width <= budget.get("max_tokens", 1024) for rows, width in shapes)
                assert all(rows <= budget.get("batch_size", 1024) for rows, _ in shapes)
    with in_process(recipe, lanes=1, epochs=1) as address:
        with pytest.raises(ld.LazyDataError, match="max_tokens is 16"):
            take(ld.connect(address, max_tokens=16))
        found += take(ld.connect(address, max_tokens=4096))
        assert status_of(address)["lanes"]["finished"] == 1
    assert found[:6] == local
    assert sorted(ids(found)) == list(range(150))


def test_a_peer_needs_a_size_and_a_budget_needs_a_task(tmp_path):
    with in_process(rows_recipe(tmp_path)) as address:
        for options, message in ({}, "pass batch_size, or max_tokens"), ({"max_tokens": 64}, "rows lack"):
            with pytest.raises(ld.LazyDataError, match=message):
                take(ld.connect(address, **options), 1)


def test_a_peer_is_told_that_the_run_had_ended_before_it_came(tmp_path, caplog):
    with in_process(rows_recipe(tmp_path), lanes=1, epochs=1) as address:
        for is_late in False, True:
            with ld.connect(address, 64) as loader:
                assert (take(loader) == []) == is_late == ("run has ended" in caplog.text)
