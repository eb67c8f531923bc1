"""Steps that fail, receipts, and going back."""

import json
import sqlite3
import time
from contextlib import closing

import pytest
from typer.testing import CliRunner

import lazydata as ld
from corpus import ids, plain, take, write_rows
from launch import free_port
from lazydata.cli.main import app
from servers import in_process, rows_recipe, status_of, wait_until
from toy import toy_tokenizer

SOP = "task: {name: sop, tokenizer: tokenizer, max_length: 64, keep: [id]}\nshuffle: 30\n"


def command(*words):
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).stdout


def manual(address, size=4, **options):
    return ld.connect(address, size, acknowledge="manual", **options)


def die(peer):
    """The peer stops calling, as if it were killed."""
    peer._producer.client.channel.close()


@pytest.fixture
def pairs(tmp_path):
    toy_tokenizer().save_pretrained(tmp_path / "tokenizer")
    return rows_recipe(tmp_path, [40] * 2, SOP, documents=True)


def test_rewind_gives_the_unacknowledged_batches_again(pairs):
    with in_process(pairs) as address, manual(address) as peer:
        batches = iter(peer)
        take(batches, 2)
        peer.acknowledge()
        spoiled = next(batches)
        first = [plain(spoiled), *take(batches, 5)]
        spoiled["input_ids"].zero_()
        peer.rewind()
        assert take(batches, 4) == first[:4]
        peer.rewind()
        assert take(batches, 1) == first[:1]
        peer.acknowledge()
        assert status_of(address)["acknowledged"] == 12
        peer.rewind()
        assert take(batches, 5) == first[1:]


def test_an_epoch_with_failed_steps_has_every_row_once(tmp_path):
    trained = []
    with in_process(rows_recipe(tmp_path), lanes=4, epochs=1) as address, manual(address, 8) as peer:
        batches = iter(peer)
        for attempt in range(100):
            step = ids(take(batches, 3))
            if attempt % 2:
                trained += step
                peer.acknowledge()
            else:
                peer.rewind()
        assert status_of(address)["repeats"] == 0
    assert sorted(trained) == list(range(400))


def test_a_rewind_after_a_lost_lease_skips_nothing(tmp_path):
    with in_process(rows_recipe(tmp_path), lanes=1, epochs=1, stall_seconds=1) as address, manual(address) as peer:
        take(peer, 3)
        wait_until(lambda: peer.stats()["leases"]["lost"])
        peer.rewind()
        assert ids(take(peer, 5)) == list(range(20))


@pytest.mark.parametrize("decided_first", [True, False])
@pytest.mark.parametrize("outcome", ["made", "failed", "restarted"])
def test_an_announced_batch_of_a_dead_peer_counts_only_if_its_step_was_made(tmp_path, outcome, decided_first):
    recipe = rows_recipe(tmp_path)
    with in_process(recipe, lanes=4, epochs=1, lease_seconds=1) as address, manual(address, name="dead") as dead:
        announced, survivor = ids(take(dead, 2)), manual(address)
        trained = ids(take(survivor, 1))
        dead.announce(7)
        survivor.announce(7)
        die(dead)
        if not decided_first:
            wait_until(lambda: status_of(address)["expired_leases"])
        if outcome != "made":
            survivor.rewind() if outcome == "failed" else survivor.close()
            trained = ids(take(survivor, 1))
            survivor.announce(7)
        survivor.acknowledge(step=7)
        survivor.close()
        trained += ids(take(ld.connect(address, 4)))
        totals = {found["name"]: found for found in status_of(address)["totals"]}
    assert sorted(trained + announced * (outcome == "made")) == list(range(400))
    assert totals["dead"]["acknowledged"] == 8 * (outcome == "made")


@pytest.mark.parametrize(("model_step", "is_trained"), [(None, False), (6, False), (7, True)])
def test_a_peer_that_announced_nothing_settles_a_dead_peers_step_by_its_rewind(tmp_path, model_step, is_trained):
    with in_process(rows_recipe(tmp_path), lanes=4, epochs=1, lease_seconds=1) as address, manual(address) as dead:
        announced = ids(take(dead, 2))
        dead.announce(7)
        die(dead)
        with manual(address) as survivor:
            take(survivor, 1)
            survivor.rewind(model_step)
            trained = ids(take(survivor, 1))
            survivor.acknowledge(step=8 if is_trained else 7)
        trained += ids(take(ld.connect(address, 4)))
    assert sorted(trained + announced * is_trained) == list(range(400))


def test_batches_of_a_lost_lease_cannot_be_announced(tmp_path):
    with in_process(rows_recipe(tmp_path), lanes=1, epochs=1, stall_seconds=1) as address, manual(address) as peer:
        take(peer, 3)
        wait_until(lambda: status_of(address)["expired_leases"])
        assert not peer.announce(1)
        peer.rewind(step=1)
        assert ids(take(peer, 1)) == [0, 1, 2, 3]
        assert peer.announce(2)


def test_an_idle_peer_gets_none_and_not_the_lane_of_a_step_that_is_under_way(tmp_path):
    with (
        in_process(rows_recipe(tmp_path), lanes=2, epochs=1, lease_seconds=1) as address,
        manual(address) as dead,
        manual(address) as survivor,
        manual(address, idle=True) as joiner,
    ):
        trained = ids(take(dead, 1) + take(survivor, 1))
        assert dead.announce(1) and survivor.announce(1)
        die(dead)
        wait_until(lambda: status_of(address)["expired_leases"])
        assert next(iter(joiner)) is None
        survivor.acknowledge(step=1)
        assert not set(ids(take(joiner, 1))) & set(trained)


@pytest.mark.parametrize("lateness", ["for a failed attempt", "after the step", "and rewinds"])
def test_a_late_announcement_loses_no_row(tmp_path, lateness):
    with in_process(rows_recipe(tmp_path), lanes=4, epochs=1, lease_seconds=1) as address, manual(address) as late:
        take(late, 1)
        with manual(address) as other:
            trained = ids(take(other, 1))
            other.announce(7)
            if lateness == "for a failed attempt":
                other.rewind(step=6)
                assert ids(take(other, 1)) == trained and other.announce(7)
            if lateness == "after the step":
                other.acknowledge(step=7)
            late.announce(7)
            other.acknowledge(step=7)
            other.acknowledge(step=8)
        if lateness == "and rewinds":
            late.rewind(step=7)
        die(late)
        trained += ids(take(ld.connect(address, 4)))
    assert sorted(trained) == list(range(400))


def test_an_announcement_that_nobody_decides_holds_its_lane_only_for_a_stall(tmp_path):
    with in_process(rows_recipe(tmp_path), lanes=2, stall_seconds=1) as address, manual(address) as dead:
        announced = ids(take(dead, 1))
        dead.announce(1)
        die(dead)
        with ld.connect(address, 4) as other:
            wait_until(lambda: ids(take(other, 1)) == announced)


def test_steps_need_manual_acknowledgements():
    with pytest.raises(ld.LazyDataError, match="acknowledge='manual'"):
        ld.connect("grpc://127.0.0.1:1", 4).announce(1)


def test_a_rollback_shuts_out_earlier_peers_and_goes_by_what_most_steps_say(tmp_path):
    recipe, network = rows_recipe(tmp_path), {"port": free_port()}
    with in_process(recipe, lanes=2, network=network) as address:
        straggler, dead = manual(address), manual(address)
        for step in 10**6, 1, 2, 3, 4, 5:
            take(straggler, 1)
            if step == 3:
                take(dead, 1)
                dead.announce(3)
                die(dead)
            straggler.acknowledge(step=step)
    assert "to 20 acknowledged" in command("rollback", "--ledger", recipe.with_suffix(".ledger"), "--step=3")
    with (
        in_process(recipe, lanes=2, network=network),
        straggler,
        dead,
        pytest.raises(ld.LazyDataError, match="rolled back"),
    ):
        straggler.acknowledge(step=6)


def test_a_lone_peer_that_restarts_after_its_step_repeats_nothing(tmp_path):
    recipe = rows_recipe(tmp_path)
    with in_process(recipe, lanes=1, lease_seconds=1) as address, manual(address) as peer:
        take(peer, 3)
        peer.announce(1)
        die(peer)
    with in_process(recipe, lanes=1, lease_seconds=1) as address, manual(address, wait=True) as peer:
        peer.acknowledge(step=1)
        assert ids(take(peer, 1)) == [12, 13, 14, 15]


@pytest.mark.parametrize("budget", [{"batch_size": 5}, {"max_tokens": 256, "pad_to_multiple_of": 8}])
def test_receipts_give_each_batch_again_with_no_server(pairs, budget):
    found = []
    for _ in range(2):
        with in_process(pairs, lanes=16, seed=3) as address, ld.connect(address, **budget) as peer:
            found += [(take(peer, 1)[0], json.dumps(peer.receipt())) for _ in range(70)]
    stream = ld.load(pairs)
    assert all(plain(stream.replay(json.loads(receipt))) == batch for batch, receipt in found)
    assert max(len(receipt) for _, receipt in found) < 400
    assert any(len(json.loads(receipt)["parts"]) > 1 for _, receipt in found) == ("batch_size" in budget)


def test_receipts_of_tasks_in_turns_and_of_a_changed_run(tmp_path):
    write_rows(tmp_path / "rows", [40], documents=True)
    toy_tokenizer().save_pretrained(tmp_path / "tokenizer")
    text = "sources:\n  a: {path: rows, task: {name: mlm, tokenizer: tokenizer, max_length: 32}, weight: W}\n"
    text += "  b: {path: rows, task: {name: causal, tokenizer: tokenizer, max_length: 32}, weight: 1}\nshuffle: 20"
    for weight, lanes in (1, 2), (3, 4):
        (recipe := tmp_path / "recipe.yaml").write_text(text.replace("W", str(weight)))
        with in_process(recipe, lanes=lanes, allow=["weights", "lanes"]) as address, ld.connect(address, 4) as peer:
            found = [(take(peer, 1)[0], peer.receipt()) for _ in range(25)]
        assert all(plain(ld.load(recipe).replay(receipt)) == batch for batch, receipt in found)


def test_a_receipt_that_does_not_fit_is_refused(tmp_path):
    recipe = rows_recipe(tmp_path, [100], format="jsonl")
    with in_process(recipe, lanes=1) as address, ld.connect(address, 4) as peer:
        with pytest.raises(ld.LazyDataError, match="no batch has been delivered"):
            peer.receipt()
        take(peer, 2)
        receipt = peer.receipt()
    [[lane, offset, count, cursor, check]] = receipt["parts"]
    for given, problem in [
        ("text", "not a receipt"),
        (receipt | {"receipt": 2}, "upgrade"),
        (receipt | {"run": [1, None, 1, 3]}, "another stream"),
        (receipt | {"parts": [[5, offset, count, cursor, check]]}, "damaged"),
        (receipt | {"parts": [[lane, offset, 10**9, cursor, check]]}, "damaged"),
        (receipt | {"parts": [[lane, offset, count, ["x"], check]]}, "damaged"),
        (receipt | {"parts": [[lane, offset, count, None, check]]}, "has changed"),
        (receipt | {"pasts": {"rows": 1}}, "damaged"),
    ]:
        with pytest.raises(ld.LazyDataError, match=problem):
            ld.load(recipe).replay(given)
    path = tmp_path / "rows" / "part-000.jsonl"
    path.write_text(path.read_text().replace('"row 5"', '"ROW 5"'))
    with pytest.raises(ld.LazyDataError, match="has changed"):
        ld.load(recipe).replay(receipt)


def train(address, steps):
    """Return the ids of each step, in which two peers have two batches each."""
    found = {}
    with manual(address, 8, name="ann") as ann, manual(address, 8, name="bo") as bo:
        for step in steps:
            found[step] = ids(take(ann, 2) + take(bo, 2))
            ann.acknowledge(step=step)
            bo.acknowledge(step=step)
    return found


def test_inspect_shows_a_receipt_and_a_step(tmp_path):
    def shown(*flags):
        instances = json.loads(command("inspect", recipe, "--json", *flags))["instances"]
        return [int(instance["places"][0].rpartition(" ")[2]) for instance in instances], str(instances)

    recipe = rows_recipe(tmp_path, [400], "shuffle: 50")
    with in_process(recipe, lanes=16) as address, manual(address) as peer:
        steps = train(address, range(1, 10))
        rows, text = shown("--ledger", recipe.with_suffix(".ledger"), "--step", 6)
        batch = ids(take(peer, 1))
        (tmp_path / "receipt.json").write_text(json.dumps(peer.receipt()))
    assert sorted(rows) == sorted(steps[6]) and "Peer 'bo'" in text
    assert shown("--receipt", tmp_path / "receipt.json")[0] == batch
    with pytest.raises(ld.LazyDataError, match="steps 1 to 9"):
        shown("--ledger", recipe.with_suffix(".ledger"), "--step", 10)


def test_a_rollback_loses_nothing_of_a_latecomer_who_counts_its_own_steps(tmp_path):
    recipe = rows_recipe(tmp_path, [400], "shuffle: 50")
    with in_process(recipe, lanes=8, epochs=1) as address:
        steps = train(address, range(1, 8))
        train(address, range(1, 4))
    command("rollback", f"--ledger={tmp_path / 'recipe.ledger'}", "--step=4")
    with in_process(recipe, lanes=8, epochs=1) as address, ld.connect(address, 8) as peer:
        assert sorted([id for step in range(1, 5) for id in steps[step]] + ids(peer)) == list(range(400))


def test_the_last_peer_waits_for_the_lane_of_a_silent_one_even_within_a_step(tmp_path):
    with in_process(rows_recipe(tmp_path), lanes=2, epochs=1, lease_seconds=2) as address, manual(address) as dead:
        take(dead, 1)
        die(dead)
        time.sleep(1.1)
        with manual(address) as last:
            assert sorted(ids(last)) == list(range(400))


def test_a_dry_run_before_the_first_start_writes_nothing(tmp_path):
    assert "A new run would begin" in command("serve", rows_recipe(tmp_path), "--dry-run")
    assert not list(tmp_path.glob("*.ledger*"))


@pytest.mark.parametrize("by", ["step", "snapshot"])
def test_after_a_rollback_the_later_rows_come_again_and_no_others(tmp_path, by):
    recipe, ledger = rows_recipe(tmp_path, [400], "shuffle: 50"), f"--ledger={tmp_path / 'recipe.ledger'}"
    target = ["--step=4"] if by == "step" else ["--to", tmp_path / "four"]
    with in_process(recipe, lanes=8, epochs=1) as address:
        kept = [id for step in train(address, range(1, 5)).values() for id in step]
        command("snapshot", tmp_path / "four", ledger)
        later = [id for step in train(address, range(5, 10)).values() for id in step]
        with pytest.raises(ld.LazyDataError, match="stop it first"):
            command("rollback", ledger, *target)
    token = command("token", "add", "cy", ledger).strip()
    assert f"to {len(kept)} acknowledged" in command("rollback", ledger, *target)
    assert f"to {len(kept + later)} acknowledged" in command(
        "rollback", ledger, "--to", tmp_path / "recipe.ledger.before-rollback"
    )
    command("rollback", ledger, *target)
    with in_process(recipe, lanes=8, epochs=1) as address:
        rest = ids(take(ld.connect(address, 8, token=token)))
    assert sorted(rest + kept) == list(range(400))


def test_a_snapshot_undoes_a_change_and_a_dry_run_changes_nothing(tmp_path):
    recipe, path = rows_recipe(tmp_path, [400], "shuffle: 50"), tmp_path / "recipe.ledger"
    with in_process(recipe, lanes=4) as address:
        train(address, [1, 2])
        command("snapshot", tmp_path / "two", "--ledger", path)
        train(address, [3])
        before = path.read_bytes()
        assert "unchanged" in command("serve", recipe, "--lanes=4", "--dry-run")
        said = command("serve", recipe, "--lanes=8", "--dry-run")
        with pytest.raises(ld.LazyDataError, match="seed was 0"):
            command("serve", recipe, "--lanes=4", "--seed=1", "--dry-run")
        assert "lanes was 4 and is now 8" in said and "--allow lanes" in said and path.read_bytes() == before
    with in_process(recipe, lanes=8, allow=["lanes"]):
        pass
    with pytest.raises(ld.LazyDataError, match="recipe has changed"):
        command("rollback", "--ledger", path, "--step=2")
    command("rollback", "--ledger", path, "--to", tmp_path / "two")
    with in_process(recipe, lanes=4) as address:
        assert status_of(address)["acknowledged"] == 64
    with in_process(other := rows_recipe(tmp_path / "other")):
        pass
    with pytest.raises(ld.LazyDataError, match="another run"):
        command("rollback", "--ledger", other.with_suffix(".ledger"), "--to", tmp_path / "two")


def test_the_ledger_leaves_the_write_ahead_log_of_earlier_formats(tmp_path):
    with in_process(recipe := rows_recipe(tmp_path)):
        pass
    with closing(sqlite3.connect(recipe.with_suffix(".ledger"))) as database:
        database.execute("PRAGMA journal_mode = WAL")
    with in_process(recipe) as address:
        train(address, [1])
        assert not [*tmp_path.glob("*-wal"), *tmp_path.glob("*-shm")]


def test_python_serves_a_stream_with_functions(tmp_path):
    rows = ld.source(write_rows(tmp_path / "rows", [100]))
    stream, seen = rows.filter(lambda row: row["id"] % 2).map(lambda row: {"twice": 2 * row["id"]}).shuffle(), []
    for count in 3, None:
        with (
            ld.serve(stream, tmp_path / "ledger", port=0, lanes=4, epochs=1, lease_seconds=5) as server,
            ld.connect(server.address, 4) as peer,
        ):
            seen += (batches := take(peer, count))
            assert plain(stream.replay(peer.receipt())) == batches[-1]
            peer.acknowledge()
    assert sorted(twice for batch in seen for twice in batch["twice"]) == list(range(2, 200, 4))
    with pytest.raises(ld.LazyDataError, match="max_rate=0"):
        ld.serve(stream, tmp_path / "ledger", max_rate=0)
