"""Real processes that join, die and freeze."""

import json
import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import pytest

from launch import JOBS, environment
from servers import Served, rows_recipe, status_of, wait_until


def tell(peer):
    peer.stdin.write("\n")
    peer.stdin.flush()


@pytest.mark.slow
def test_an_epoch_is_delivered_through_a_late_join_two_kills_and_a_freeze(tmp_path):
    # Lanes are longer than a peer fetches ahead, so each peer holds just one when it fails.
    recipe = rows_recipe(tmp_path, [1200] * 4, "shuffle: 50")
    with Served(recipe, "--lanes=4", "--epochs=1", "--lease-seconds=3") as server, ExitStack() as stack:

        def start(name, pause):
            command = [sys.executable, JOBS / "peer.py", server.address, tmp_path / name, str(pause)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            peer = stack.enter_context(subprocess.Popen(command, env=environment(), **pipes))
            stack.callback(peer.kill)
            return peer

        killed, frozen, late = peers = start("killed", 8), start("frozen", 10), start("late", 30)
        assert [peer.stdout.readline() for peer in peers] == ["ready\n"] * 3
        for peer in killed, frozen:
            tell(peer)
            assert peer.stdout.readline() == "paused\n"
        killed.kill()
        frozen.send_signal(signal.SIGSTOP)
        tell(late)
        assert late.stdout.readline() == "paused\n"

        server.kill()
        tell(late)
        server.start()
        assert status_of(server.address)["acknowledged"] >= 4 * (6 + 9 + 30)
        wait_until(lambda: status_of(server.address)["expired_leases"] >= 2)
        frozen.send_signal(signal.SIGCONT)
        tell(frozen)
        assert [json.loads(peer.communicate(timeout=60)[0])["lost"] for peer in (frozen, late)] == [1, 0]
        assert frozen.returncode == late.returncode == 0
        status = server.status()
        assert server.stop() == 0

    logs = {name: (tmp_path / name).read_text().splitlines() for name in ("killed", "frozen", "late")}
    batches = {name: [json.loads(line) for line in log] for name, log in logs.items()}
    seen = Counter(id for own in batches.values() for batch in own for id in batch)
    unacknowledged = [id for batch in batches["killed"][6:] + batches["frozen"][9:10] for id in batch]
    assert len(unacknowledged) == 12
    assert seen == Counter([*range(4800), *unacknowledged])
    assert (status["acknowledged"], status["expired_leases"], status["lanes"]["finished"]) == (4800, 2, 4)
    assert 12 <= status["repeats"] <= 12 + 2 * 8  # Each of the two may have claimed its next batches.
    assert status["coverage"] == {"rows": {"epochs": 1, "slowest_lane": 1, "seen": 1}}
