"""What peers see of an epoch together, and what the status says of it."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import cycle, islice

import pytest

import lazydata as ld
from corpus import ids, take, write_rows
from servers import RawPeer, in_process, rows_recipe, status_of, wait_until


def ids_of_crowd(address, speeds, batch_size, items, every=None):
    """Peers take turns, each with as many batches as its speed. With `every`, they acknowledge after so many."""
    with ExitStack() as stack:
        mode = "manual" if every else "auto"
        peers = [stack.enter_context(ld.connect(address, batch_size, acknowledge=mode)) for _ in speeds]
        turns = cycle([peer for peer, speed in zip(peers, speeds, strict=True) for _ in range(speed)])
        seen, taken = [], Counter()
        for peer in islice(turns, items // batch_size):
            [batch] = take(peer, 1)
            assert len(batch["id"]) == batch_size
            seen += batch["id"]
            taken[peer] += 1
            if every and taken[peer] % every == 0:
                peer.acknowledge()
        for peer in peers:
            peer.acknowledge()
    return seen


@pytest.mark.parametrize(
    ("speeds", "rows", "every"),
    [
        ([1], 3000, None),
        ([1] * 3, 1000, None),
        ([1, 3, 10], 12_000, None),
        ([1] * 3, 12_000, 8),
        pytest.param([1] * 10, 10_000, None, marks=pytest.mark.slow),
        pytest.param([1, 2] * 20, 40_000, None, marks=pytest.mark.slow),
        pytest.param([1] * 64, 32_768, None, marks=pytest.mark.slow),
    ],
    ids=lambda value: str(len(value) if isinstance(value, list) else value),
)
def test_an_epochs_worth_of_batches_has_nearly_every_row(tmp_path, speeds, rows, every):
    with in_process(rows_recipe(tmp_path, [rows], "shuffle: 10000", group=1000)) as address:
        seen = ids_of_crowd(address, speeds, 32, rows, every)
        status = status_of(address)
    assert len(set(seen)) >= 0.97 * len(seen)
    assert status["coverage"]["rows"]["seen"] == pytest.approx(len(set(seen)) / rows, abs=0.01)
    assert (status["acknowledged"], status["repeats"]) == (len(seen), 0)


def test_a_small_source_in_a_mix_is_seen_whole_before_it_repeats(tmp_path):
    write_rows(tmp_path / "small", [12_800], group=5000)
    write_rows(tmp_path / "large", [200_000], first=100_000, group=5000)
    (recipe := tmp_path / "recipe.yaml").write_text(
        "sources: {small: {path: small}, large: {path: large}}\nshuffle: 1000"
    )
    with in_process(recipe) as address:
        seen = ids_of_crowd(address, [1] * 3, 32, 25_600)
        coverage = status_of(address)["coverage"]
    small, large = {id for id in seen if id < 100_000}, {id for id in seen if id >= 100_000}
    assert len(small) >= 0.97 * 12_800
    assert coverage["small"]["seen"] == pytest.approx(len(small) / 12_800, abs=0.02)
    assert coverage["large"]["seen"] == pytest.approx(len(large) / 200_000, abs=0.005)


@pytest.mark.parametrize(("format", "extra"), [("parquet", "shuffle: 10000"), ("jsonl", ""), ("jsonl", "shuffle: 500")])
@pytest.mark.parametrize("lanes", [8, 2], ids=["level", "no lane to move to"])
def test_status_tells_the_share_seen_also_after_a_restart(tmp_path, format, extra, lanes):
    recipe = rows_recipe(tmp_path, [2000] * 4, extra, first=10_000, group=500, format=format)
    with in_process(recipe, lanes=lanes) as address:
        seen = ids_of_crowd(address, [1, 5], 50, 6000)
    with in_process(recipe, lanes=lanes) as address:
        coverage = status_of(address)["coverage"]["rows"]
    assert coverage["epochs"] == pytest.approx(6000 / 8000, abs=0.01)
    assert coverage["seen"] == pytest.approx(len(set(seen)) / 8000, abs=0.01)


def test_every_epoch_is_whole_through_batches_of_several_lanes_and_restarts(tmp_path):
    recipe, seen = rows_recipe(tmp_path, [210], "shuffle: 100"), []
    for size in 7, 32, 12:
        with in_process(recipe, lanes=16, epochs=3) as address, ld.connect(address, size) as peer:
            seen += ids(take(peer, None if size == 12 else 9))
            peer.acknowledge()
    assert Counter(seen) == Counter([*range(210)] * 3)


def test_lanes_that_a_peer_only_fetches_ahead_go_to_those_who_wait(tmp_path):
    with in_process(rows_recipe(tmp_path, [64]), lanes=8) as address, ExitStack() as stack:
        take(stack.enter_context(ld.connect(address, 4, lanes=4)), 1)
        wait_until(lambda: status_of(address)["lanes"]["leased"] > 1)
        for _ in range(7):
            assert take(stack.enter_context(ld.connect(address, 4)), 1)
        assert [len(peer["lanes"]) for peer in status_of(address)["peers"]] == [1] * 8


def test_peers_on_threads_that_come_and_go_lose_and_repeat_nothing(tmp_path):
    def visit(size):
        with ld.connect(address, size, acknowledge="manual", wait=True) as peer:
            kept = ids(take(peer, 5))
            peer.acknowledge()
            take(peer, size % 3)
        return kept

    recipe = rows_recipe(tmp_path, [500, 30, 270], "shuffle: 100")
    with in_process(recipe, lanes=6, epochs=3) as address, ThreadPoolExecutor(5) as pool:
        seen = [id for kept in pool.map(visit, [*range(3, 18)] * 2) for id in kept]
        seen += ids(take(ld.connect(address, 16)))
    assert Counter(seen) == Counter([*range(800)] * 3)


def test_lanes_that_are_closed_for_memory_give_the_same_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("lazydata.service.builders._ALWAYS_OPEN", 0)
    recipe = rows_recipe(tmp_path, [3000], "shuffle: 500")
    with in_process(recipe, lanes=1, epochs=1, memory_mb=1) as address:
        ballast = bytearray(b"x") * (64 << 20)
        found = take(ld.connect(address, 8))
    assert ballast and found == take(ld.load(recipe).batches(8, lanes=1, epochs=1))


def test_a_capped_peer_cannot_go_faster_by_any_route(tmp_path):
    with in_process(rows_recipe(tmp_path, [64_000], group=1000), max_rate=100) as address:
        seen, done = [], threading.Event()
        threading.Timer(1.5, done.set).start()
        while not done.is_set():
            with ld.connect(address, 10, name="greedy") as peer:
                seen += ids(take(peer, 5))
                peer.acknowledge()
        assert 50 <= len(seen) <= 100 * 3.5
        assert status_of(address)["totals"][0]["acknowledged"] == len(seen)
        raw = RawPeer(address)
        raw.acquire()
        raw.fetch(batches=200)
        assert "--max-rate" in raw.report(800)["error"]


def test_a_bad_line_in_a_source_held_in_memory_stops_the_server_at_once(tmp_path):
    recipe = rows_recipe(tmp_path, [500, 500], "shuffle: 100", format="jsonl")
    sound = (path := tmp_path / "rows" / "part-001.jsonl").read_text()
    path.write_text(sound + "{broken\n" + sound)
    with pytest.raises(ld.LazyDataError, match=r"part-001\.jsonl, line 501"), in_process(recipe):
        pass
    path.write_text(sound)
    with in_process(recipe) as address:
        assert take(ld.connect(address, 4), 1)
