"""examples/collaborative.py as real hivemind peers on loopback."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, suppress
from importlib.util import find_spec

import psutil
import pytest

import lazydata as ld
from corpus import ids, take, write_rows
from launch import EXAMPLES, environment
from servers import Served
from toy import toy_tokenizer

# Not importorskip: importing hivemind changes how torch shares tensors in this process.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not find_spec("hivemind"), reason="hivemind is missing; install lazydata[hivemind]"),
    pytest.mark.xdist_group("distributed"),
    pytest.mark.timeout(600),
    pytest.mark.flaky(reruns=3, only_rerun="AveragerStuck"),
]
STUCK_ROUNDS = 5


class AveragerStuck(Exception):
    """Now and then hivemind's peers stop finding each other for good. That says nothing of the batches they are fed."""


class Peer:
    def __init__(self, folder, name, *options):
        self.out, self.log = folder / f"{name}.out", folder / f"{name}.log"
        command = [sys.executable, EXAMPLES / "collaborative.py", folder / "tokenizer", f"--name={name}", *options]
        command += ["--width=16", "--layers=1", "--batch-size=4", "--items-per-step=1536", "--matchmaking-seconds=1.5"]
        with self.out.open("w") as out, self.log.open("w") as log:
            env = environment(CUDA_VISIBLE_DEVICES="")
            self.process = subprocess.Popen(command, env=env, stdout=out, stderr=log, start_new_session=True)

    def until(self, condition):
        deadline = time.monotonic() + 150
        while not (result := condition()):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log.read_text()[-4000:]
            time.sleep(0.1)
        return result

    def address(self):
        return self.until(lambda: re.search(r"--join (\S+)\n", self.out.read_text()))[1]

    def steps(self):
        """For each step that this peer made: the items that it put in, and the checksum of its weights."""
        found = re.findall(r"step (\d+): (\d+) items, loss [\d.]+, checksum (\S+)\n", self.out.read_text())
        return {int(step): (int(items), float(checksum)) for step, items, checksum in found}

    def steps_among(self, peers):
        """The steps whose gradients were averaged among so many peers, by hivemind's own account."""
        pattern = rf"Averaged gradients with {peers} peers.*?Transitioning to epoch (\d+)"
        return set(map(int, re.findall(pattern, self.log.read_text(), re.DOTALL))) & set(self.steps())

    def failed_rounds(self):
        """The number of rounds of averaging gradients that have failed since the last that worked."""
        return self.log.read_text().rpartition("Averaged gradients with")[2].count("Averaging gradients failed")

    def daemon(self):
        [daemon] = [each for each in psutil.Process(self.process.pid).children(True) if each.name() == "p2pd"]
        return daemon

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.fixture
def recipe(tmp_path):
    toy_tokenizer().save_pretrained(tmp_path / "tokenizer")
    write_rows(tmp_path / "rows", [4000] * 4, group=1000, documents=True)
    path = tmp_path / "recipe.yaml"
    path.write_text(
        "sources: {toy: {path: rows/*.parquet}}\n"
        "task: {name: sop, tokenizer: tokenizer, max_length: 32, keep: [id]}\n"
        "shuffle: 100\n"
    )
    return path


def assert_share_steps(first, late, *, count, after=0):
    """Wait for steps that both made from averaged gradients, and that left them with the same weights.

    Each began with random weights of its own. On a busy machine a round may time out, so not every step is such.
    """

    def checksums():
        if late.failed_rounds() >= STUCK_ROUNDS:
            raise AveragerStuck(first.log.read_text()[-4000:])
        shared = first.steps_among(2) & late.steps_among(2)
        pairs = [(first.steps()[step][1], late.steps()[step][1]) for step in shared if step > after]
        return {one for one, other in pairs if abs(one - other) < 2e-4}

    late.until(lambda: len(checksums()) >= count)


def assert_on_loopback_and_leave_cleanly(peers):
    daemons = [peer.daemon() for peer in peers]
    for daemon in daemons:
        assert {"-natPortMap=0", "-autonat=0", "-relay=0", "-autoRelay=0"} <= set(daemon.cmdline())
        assert {end.ip for link in daemon.net_connections() for end in (link.laddr, link.raddr) if end} == {"127.0.0.1"}
    for peer in peers:
        peer.process.terminate()
    for peer in peers:
        assert peer.process.wait(60) == 0, peer.log.read_text()[-4000:]
    for daemon in psutil.wait_procs(daemons, timeout=2)[1]:
        assert daemon.status() == psutil.STATUS_ZOMBIE


def ids_by_step(recipe):
    """For each peer and step, the rows of the batches that its receipts give again."""
    stream, found = ld.load(recipe), {}
    for path in recipe.parent.glob("*.receipts"):
        for line in map(json.loads, path.read_text().splitlines()):
            parts = [part for receipt in line["receipts"] for part in receipt["parts"]]  # Quicker than one at a time.
            found[path.stem, line["step"]] = ids([stream.replay(line["receipts"][0] | {"parts": parts})])
    return found


def test_receipts_account_for_every_row_through_slow_killed_and_late_peers_and_a_rollback(recipe):
    def start(name, *options):
        feed = f"--server={server.address}", f"--receipts={folder / name}.receipts", f"--out={folder / name}"
        return running.enter_context(Peer(folder, name, *feed, *options))

    folder = recipe.parent
    with Served(recipe, "--lanes=8", "--epochs=1", "--lease-seconds=600") as server, ExitStack() as running:
        founder = start("founder", "--steps=2")
        assert founder.process.wait(150) == 0, founder.log.read_text()[-4000:]

        # All that these two train will be rolled back.
        first = start("first", f"--start={folder / 'founder'}")
        late = start("late", "--join", first.address())
        assert_share_steps(first, late, count=1)
        assert min(first.steps()) == 3
        assert {peer["name"] for peer in server.status()["peers"]} == {"first", "late"}
        assert_on_loopback_and_leave_cleanly([first, late])
        assert server.stop() == 0
        rollback = [sys.executable, "-m", "lazydata", "rollback", f"--ledger={folder / 'recipe.ledger'}", "--step=2"]
        subprocess.run(rollback, env=environment(), check=True)
        server.start()

        steady = start("steady", f"--start={folder / 'founder'}")
        slow = start("slow", "--join", steady.address())
        assert_share_steps(steady, slow, count=1)
        server.kill()
        server.start()
        # Frozen, it misses steps, so on waking it throws away the batches that it holds.
        behind, frozen_at = slow.out.read_text().count("fell behind"), max(steady.steps())
        slow.process.send_signal(signal.SIGSTOP)
        steady.until(lambda: max(steady.steps()) >= frozen_at + 2)
        slow.process.send_signal(signal.SIGCONT)
        slow.until(lambda: slow.out.read_text().count("fell behind") > behind)
        assert_share_steps(steady, slow, count=1, after=frozen_at + 2)
        made = len(slow.steps())
        slow.until(lambda: len(slow.steps()) > made)  # Between two steps, its receipts are those that it acknowledged.
        os.killpg(slow.process.pid, signal.SIGKILL)
        assert_on_loopback_and_leave_cleanly([steady])
    with Served(recipe, "--lanes=8", "--epochs=1", "--lease-seconds=2") as server:
        rest = ids(take(ld.connect(server.address, 4096, wait=True)))
        status = server.status()
    trained = ids_by_step(recipe)
    kept = [id for (name, _), step in trained.items() if name not in ("first", "late") for id in step]
    assert Counter(kept + rest) == Counter(ids(ld.load(recipe).batches(4096, lanes=8, epochs=1)))
    assert kept and rest and status["expired_leases"] >= 1
    assert status["acknowledged"] == len(kept + rest) and status["coverage"]["toy"]["seen"] == 1


def test_peers_with_no_server_share_steps(recipe):
    with Peer(recipe.parent, "first", f"--recipe={recipe}") as first:
        first.until(first.steps)
        with Peer(recipe.parent, "late", f"--recipe={recipe}", "--join", first.address()) as late:
            assert_share_steps(first, late, count=2)
            assert min(late.steps()) > 1
            assert_on_loopback_and_leave_cleanly([first, late])
